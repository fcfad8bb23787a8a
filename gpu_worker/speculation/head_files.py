"""Opens the checkpoint of Medusa's heads or EAGLE's layer, which is often a PyTorch pickle."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles, content_digest
from gpu_worker.loading.weights import Checkpoint, RandomWeights, Weights
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings


class HeadFiles:
    def __init__(self, settings: WorkerSettings, file_names: Sequence[str], like: Tensor) -> None:
        """Open the first of `file_names` that exists, or else a model's usual safetensors."""
        assert settings.draft_model
        files = ModelFiles(settings.draft_model, None)
        self.config = Config(files.read_json("config.json", is_required=False))
        self._is_random = settings.random_weights
        self._paths: list[Path] = []
        self.names: list[str] = []
        self.weights: Weights = RandomWeights(like.device, like.dtype)
        if self._is_random:
            return
        path = files.first_of(file_names)
        try:
            self._paths = [path] if path else files.weight_paths()
        except StartupError as error:
            raise StartupError(f"found no {' or '.join(file_names)}, and {error}") from None
        weights: Checkpoint | _Pickled
        if path and path.suffix != ".safetensors":
            weights = _Pickled(path, like.device, like.dtype)
        else:
            weights = Checkpoint(self._paths, like.device, like.dtype)
        self.weights, self.names = weights, weights.unused()

    def has(self, name: str) -> bool:
        return self._is_random or name in self.names

    def digest(self) -> bytes:
        return content_digest(self._paths)


class _Pickled(Weights):
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        try:
            # This unpickler builds tensors and containers only, and runs none of the file's code.
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # Its errors are of many kinds.
            raise StartupError(f"cannot read {path} as plain tensors: {error!r}"[:400]) from None
        if not isinstance(stored, dict):
            raise StartupError(f"{path} does not hold tensors by name")
        self._tensors = {str(k): v for k, v in stored.items() if isinstance(v, Tensor)}

    def has(self, name: str) -> bool:
        return name in self._tensors

    def unused(self) -> list[str]:
        return sorted(self._tensors)

    def read(self, name: str, *shape: int, index: tuple[slice, ...] = ()) -> Tensor:
        tensor = self._tensors.get(name, self._tensors.get(name.removeprefix("model.")))
        if tensor is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        if tensor.shape != shape:
            raise StartupError(f"tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor.detach()[index].to(self.device, self.dtype)
