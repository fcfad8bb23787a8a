"""Lists the tensors in a safetensors file or a PyTorch pickle, without reading them yet."""

import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo_api.runtime.process import StartupError

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Header(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class StoredTensor(Protocol):
    def header(self) -> Header: ...

    def read(self, index: tuple[slice, ...] = ()) -> Tensor:
        """Return the tensor, or that part of it, on the device. It may map the file."""


class _InSafetensors(NamedTuple):
    file: Any
    key: str

    def header(self) -> Header:
        stored = self.file.get_slice(self.key)
        return Header(stored.get_dtype(), tuple(stored.get_shape()))

    def read(self, index: tuple[slice, ...] = ()) -> Tensor:
        file, key = self
        tensor: Tensor = file.get_slice(key)[index] if index else file.get_tensor(key)
        return tensor


class OnHost(NamedTuple):
    tensor: Tensor
    device: torch.device  # where it is wanted

    def header(self) -> Header:
        dtype = self.tensor.dtype
        return Header(_DTYPE_NAMES.get(dtype, str(dtype)), tuple(self.tensor.shape))

    def read(self, index: tuple[slice, ...] = ()) -> Tensor:
        return self.tensor.detach()[index].to(self.device).contiguous()


def open_tensors(path: Path, device: torch.device) -> dict[str, StoredTensor]:
    if path.suffix != ".safetensors":
        return {name: OnHost(tensor, device) for name, tensor in _unpickle(path).items()}
    try:
        file = safe_open(path, framework="pt", device=str(device))
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"cannot read {path}, which may be cut short or damaged: {error}"
        ) from None
    return {key: _InSafetensors(file, key) for key in file.keys()}  # noqa: SIM118


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        # This unpickler builds tensors and containers only, and runs none of the file's code.
        # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Its errors are of many kinds, and advise an unsafe load.
        raise StartupError(
            f"cannot read {path} as plain tensors ({type(error).__name__}): it is cut short or "
            "damaged, or holds objects that only running its code could build"
        ) from None
    if not isinstance(stored, dict):
        raise StartupError(f"{path} does not hold tensors by name")
    return {str(name): it for name, it in stored.items() if isinstance(it, Tensor)}
