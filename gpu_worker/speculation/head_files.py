"""Opens the checkpoint of Medusa's heads or EAGLE's layer, which is often a PyTorch pickle."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles, content_digest
from gpu_worker.loading.weights import Checkpoint, RandomWeights, Weights
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings


class HeadFiles:
    def __init__(self, settings: WorkerSettings, file_names: Sequence[str], like: Tensor) -> None:
        """Open the first of `file_names` that exists, or else a model's usual files."""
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
        weights = Checkpoint(self._paths, like.device, like.dtype)
        self.weights, self.names = weights, weights.unused()

    def has(self, name: str) -> bool:
        return self._is_random or name in self.names

    def digest(self) -> bytes:
        return content_digest(self._paths)
