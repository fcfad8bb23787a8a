"""Tensors that stay in their files until they are read, in chunks and without torch."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from octavo_api.adapter_format import LENGTH_BYTES, header_size
from scheduler_service.peft.refusals import refuse

MAX_HEADER_BYTES = 4 << 20
ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_CHUNK_BYTES = 2 << 20
# With its sign cleared, a value is infinite or NaN if its bits are at least these.
_INFINITY_BITS = {"F32": 0x7F80_0000, "F16": 0x7C00, "BF16": 0x7F80}

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Tensor:
    label: str  # This is the tensor's name in error messages.
    dtype: str
    shape: tuple[int, ...]
    source: BinaryIO | bytes = b""
    start: int = 0

    @property
    def stored_dtype(self) -> str:
        return "F32" if self.dtype == "F64" else self.dtype

    @property
    def num_stored_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.stored_dtype]

    def chunks(self) -> Iterator[bytes]:
        """Yields the values in `stored_dtype`, and refuses NaN and infinity."""
        for data in self._unchecked_chunks():
            if not _is_finite(data, self.stored_dtype):
                raise refuse(self.label, "holds NaN or infinite values")
            yield data

    def values(self) -> Floats:
        return _widen(b"".join(self.chunks()), self.stored_dtype).reshape(self.shape)

    def rows(self, start: int, stop: int) -> "Tensor":
        """Returns a run of a stored matrix's rows, without reading them."""
        offset = start * self.shape[1] * ITEM_BYTES[self.dtype]
        return replace(self, shape=(stop - start, self.shape[1]), start=self.start + offset)

    def is_zero(self) -> bool:
        return not any(_widen(data, self.stored_dtype).any() for data in self.chunks())

    def digests(self) -> dict[str, str]:
        """Returns the SHA-256 of the values, cast to each dtype that a worker may run in."""
        single, half, brain = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
        for data in self.chunks():
            values = _widen(data, self.stored_dtype)
            single.update(values.data)
            with np.errstate(all="ignore"):
                half.update(values.astype("<f2").data)
            brain.update(data if self.dtype == "BF16" else _round_to_bfloat16(values).data)
        return {
            "float32": single.hexdigest(),
            "float16": half.hexdigest(),
            "bfloat16": brain.hexdigest(),
        }

    def _unchecked_chunks(self) -> Iterator[bytes]:
        end = self.start + math.prod(self.shape) * ITEM_BYTES[self.dtype]
        for offset in range(self.start, end, _CHUNK_BYTES):
            data = self._read(offset, min(_CHUNK_BYTES, end - offset))
            if self.dtype == "F64":
                with np.errstate(all="ignore"):
                    data = np.frombuffer(data, "<f8").astype("<f4").tobytes()
            yield data

    def _read(self, offset: int, count: int) -> bytes:
        if isinstance(self.source, bytes):
            return self.source[offset : offset + count]
        # The file is not mapped, because one that shrinks under a mapping kills the process.
        data = os.pread(self.source.fileno(), count, offset)
        if len(data) != count:
            raise refuse(self.label, "its file was cut short while it was being read")
        return data


@dataclass(frozen=True)
class ComputedTensor(Tensor):
    """A tensor that is computed from others, a piece at a time, when it is read."""

    make: Callable[[], Iterator[Floats]] = field(kw_only=True)

    def _unchecked_chunks(self) -> Iterator[bytes]:
        for values in self.make():
            if self.dtype == "BF16":
                yield _round_to_bfloat16(values).tobytes()
            else:
                yield values.astype(f"<f{ITEM_BYTES[self.dtype]}").tobytes()


def _is_finite(data: bytes, dtype: str) -> bool:
    size = ITEM_BYTES[dtype]
    unsigned = np.frombuffer(data, f"<u{size}") & ((1 << 8 * size - 1) - 1)
    return int(unsigned.max()) < _INFINITY_BITS[dtype]


def _widen(data: bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, f"<f{ITEM_BYTES[dtype]}").astype(np.float32, copy=False)


def _round_to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    """Rounds to the nearest value, with ties to even, as torch does."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def read_safetensors(
    file: BinaryIO, label: str, max_header_bytes: int = MAX_HEADER_BYTES
) -> dict[str, Tensor]:
    file_size = os.fstat(file.fileno()).st_size
    size = header_size(file.read(LENGTH_BYTES))
    if size > file_size:
        raise refuse(label, "is cut short, or is not a safetensors file")
    if size > max_header_bytes:
        raise refuse(label, f"its header is over the limit of {max_header_bytes} bytes")
    try:
        header = json.loads(file.read(size - LENGTH_BYTES))
        header.pop("__metadata__", None)
        entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
        tensors, end = {}, 0
        for name, entry in entries:
            tensors[name] = Tensor(name, entry["dtype"], tuple(entry["shape"]), file, size + end)
            end = _checked_end(name, entry, end)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise refuse(label, "its header is damaged") from None
    if size + end != file_size:
        raise refuse(label, f"has {file_size} bytes, but its header describes {size + end}")
    return tensors


def _checked_end(name: str, entry: dict[str, Any], start: int) -> int:
    dtype, shape = entry["dtype"], entry["shape"]
    if dtype not in ITEM_BYTES:
        raise refuse(name, f"has type {dtype!r:.20}, not one of {', '.join(ITEM_BYTES)}")
    if len(shape) > 8 or not all(type(size) is int and 0 <= size < 1 << 40 for size in shape):
        raise ValueError
    end: int = start + math.prod(shape) * ITEM_BYTES[dtype]
    if entry["data_offsets"] != [start, end]:
        raise ValueError
    return end
