"""Where a model's tensors come from."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo_api.process import StartupError

_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")


class Weights(ABC):
    """Hands out tensors by name, on the device and in the model's dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a tensor that a model can do without is stored."""

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor: ...


class Checkpoint(Weights):
    def __init__(self, paths: list[Path], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._files = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt", device=str(device))
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        # A model saved without its head's wrapper, as GPT-2 was, lacks the name's first part.
        key = (
            name
            if name in self._files
            else name.removeprefix("transformer.").removeprefix("model.")
        )
        if key not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        stored = self._files[key].get_slice(key)
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"tensor {name} has shape {stored.get_shape()}, "
                f"and config.json calls for {list(shape)}"
            )
        if stored.get_dtype() not in _PLAIN_DTYPES:
            raise StartupError(f"tensor {name} has the unsupported type {stored.get_dtype()}")
        tensor: Tensor = self._files[key].get_tensor(key)
        # On the CPU the tensor maps the file, which may be overwritten while we serve.
        return tensor.to(self.dtype, copy=self.device.type == "cpu")


class RandomWeights(Weights):
    """The same non-zero weights each time, at the scale that transformers initialises with."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        is_norm_scale = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        return tensor.normal_(float(is_norm_scale), 0.02, generator=self._generator)
