"""What the formats share: one module's tensors, and the way from them to its codes."""

import re
import sys
from abc import ABC, abstractmethod
from typing import NoReturn

import torch
from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.loading.tensor_files import Header
from gpu_worker.loading.weights import (
    ALL,
    PLAIN_DTYPES,
    Checkpoint,
    MatrixPart,
    MatrixSource,
)
from gpu_worker.quantization.codes import Codes, Kind
from gpu_worker.quantization.schemes import MIN_GROUP_SIZE, WHOLE, Scheme
from gpu_worker.quantization.shards import ModuleShard
from octavo_api.runtime.process import StartupError

_SCALE_DTYPES = (*PLAIN_DTYPES, "F8_E8M0")


class StoredModule(ModuleShard):
    """Reads one module's tensors: the wanted part of its weight, and all its scales and zeros.

    A leaf is the last part of a tensor's name, such as "weight_scale". One expert of a stack looks
    like a module too.
    """

    def __init__(self, checkpoint: Checkpoint, source: MatrixSource, part: MatrixPart) -> None:
        super().__init__(source, part)
        self._checkpoint = checkpoint
        self._expert, self._num_experts = part.expert, source.num_experts
        self.is_transposed = source.is_transposed
        self.is_conv1d = source.is_transposed and part.expert is None

    def header(self, leaf: str) -> Header | None:
        header = self._checkpoint.header(self._tensor_name(leaf))
        if header and self._is_stack(header):
            return header._replace(shape=header.shape[1:])
        return header

    def has_plain_weight(self) -> bool:
        header = self.header("weight")
        return header is not None and header.dtype in PLAIN_DTYPES

    def read(
        self,
        leaf: str,
        dtypes: tuple[str, ...],
        shape: tuple[int, ...],
        index: tuple[slice, ...] = (),
    ) -> Tensor:
        name, expert = self._tensor_name(leaf), self._expert
        header = self._checkpoint.header(name)
        if expert is None or header is None or not self._is_stack(header):
            return self._checkpoint.read_stored(name, dtypes, shape, index)
        own = (slice(expert, expert + 1), *index)
        return self._checkpoint.read_stored(name, dtypes, (self._num_experts, *shape), own)[0]

    def read_rows(
        self, leaf: str, dtypes: tuple[str, ...], shape: tuple[int, int], rows: slice = ALL
    ) -> Tensor:
        """Reads some rows of a tensor that has the outputs first, or last in a transposed stack."""
        if self.is_transposed and not self.is_conv1d:
            return self.read(leaf, dtypes, shape[::-1], (ALL, rows)).T
        return self.read(leaf, dtypes, shape, (rows,))

    def read_any(self, leaf: str) -> Tensor | None:
        """Reads a tensor of any type and shape, if it is there."""
        header = self.header(leaf)
        return None if header is None else self.read(leaf, (header.dtype,), header.shape)

    def read_grid(self, leaf: str, dtypes: tuple[str, ...], shape: tuple[int, int]) -> Tensor:
        """Reads scales or zeros as float32. Some writers drop a grid's sides of length 1."""
        header = self.header(leaf)
        sides = [n for n in shape if n != 1]
        is_same = header and [n for n in header.shape if n != 1] == sides
        if header and is_same and (len(sides) < 2 or len(header.shape) > 2):
            stored = self.read(leaf, dtypes, header.shape)
        else:
            stored = self.read_rows(leaf, dtypes, shape)
        grid = stored.to(torch.float32, copy=True).reshape(shape)
        if not grid.isfinite().all():
            self.refuse(leaf, "is not finite")
        return grid

    def read_scales(self, leaf: str, shape: tuple[int, int]) -> Tensor:
        return self.read_grid(leaf, _SCALE_DTYPES, shape)

    def read_positive(self, leaf: str) -> Tensor:
        """Reads a scale that serves the whole module, as float32 [1]."""
        scale = self.read_scales(leaf, (1, 1))[0]
        if scale <= 0:
            self.refuse(leaf, "is not positive")
        return scale

    def read_group_numbers(self, leaf: str, num_groups: int) -> Tensor:
        numbers = self.read(leaf, ("I32", "I64"), self.shape[1:]).long()
        if numbers.min() < 0 or numbers.max() >= num_groups:
            self.refuse(leaf, f"names a group beyond the module's {num_groups}")
        return numbers

    def read_packed(
        self,
        leaf: str,
        num_bits: int,
        shape: tuple[int, int],
        dim: int,
        index: tuple[slice, slice] = (ALL, ALL),
        places: list[int] | None = None,
    ) -> Tensor:
        """Unpacks int32 words that run along `dim` into uint8. `shape` and `index` count values."""
        per_word = 32 // num_bits
        start, stop, _ = index[dim].indices(shape[dim])
        word_shape, word_index = list(shape), list(index)
        word_shape[dim] = -(-shape[dim] // per_word)
        if (start, stop) != (0, shape[dim]):
            word_index[dim] = slice(start // per_word, -(-stop // per_word))
        words = self.read(leaf, ("I32",), tuple(word_shape), tuple(word_index))
        return unpack(words, num_bits, dim, places).narrow(dim, start % per_word, stop - start)

    def refuse(self, leaf: str, problem: str) -> NoReturn:
        raise StartupError(f"tensor {self._tensor_name(leaf)} {problem}")

    def _tensor_name(self, leaf: str) -> str:
        if self._expert is None:
            return f"{self.name}.{leaf}"
        # A stack is a parameter and not a module, so writers add suffixes to its name.
        names = (self.name + leaf.removeprefix("weight"), f"{self.name}_{leaf}")
        return next(filter(self._checkpoint.header, names), names[leaf != "weight"])

    def _is_stack(self, header: Header) -> bool:
        """Returns whether a tensor has a part for each expert. One scale may serve them all."""
        return self._expert is not None and header.shape not in ((), (1,))


class Format(ABC):
    """A format is made from a `quantization_config`, and refuses settings that it cannot honour."""

    name: str  # as in ModelConfig
    group_inputs: int  # the most inputs that share a scale in any module, or WHOLE

    @abstractmethod
    def scheme_of(self, module: str) -> Scheme | None:
        """Returns how the config alone says that a module is quantised, for random weights."""

    @abstractmethod
    def read(self, module: StoredModule) -> Codes | None:
        """Returns a module's codes, or None if it was left unquantised."""


def unpack(words: Tensor, num_bits: int, dim: int, places: list[int] | None = None) -> Tensor:
    """Unpacks words into uint8, from the low bits up unless `places` gives another order."""
    shifts = [num_bits * place for place in places or range(32 // num_bits)]
    values = [(words >> shift & (1 << num_bits) - 1).to(torch.uint8) for shift in shifts]
    return torch.stack(values, dim + 1).flatten(dim, dim + 1)


def centred(values: Tensor, kind: Kind) -> Tensor:
    """Converts unsigned values or zeros to those of `Codes`, where only 8-bit ones have a sign."""
    return values if kind == "int4" else (values ^ 128).view(torch.int8)


def read_group_size(config: Config, default: int | None = None) -> int:
    size = config.values.get("group_size", default)
    if size == -1:
        return WHOLE
    if type(size) is not int or not 0 < size <= sys.maxsize or size % MIN_GROUP_SIZE:
        config.refuse("group_size", f"expected -1 or a multiple of {MIN_GROUP_SIZE}")
    return size


def read_block_size(config: Config, key: str) -> tuple[int, int]:
    """Returns a block's number of outputs and of inputs."""
    sides = config.values.get(key)
    if isinstance(sides, str):
        sides = [int(side) if side.isdecimal() else None for side in sides.split("x")]
    match sides:
        case [int(rows), int(columns)] if not columns % MIN_GROUP_SIZE:
            if min(rows, columns) > 0 and max(rows, columns) <= sys.maxsize:
                return rows, columns
    config.refuse(key, f"expected two sizes, the second a multiple of {MIN_GROUP_SIZE}")


def read_pattern(config: Config, key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        config.refuse(key, f"{text!r} is not a regular expression: {error}")
