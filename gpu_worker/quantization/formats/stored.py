"""What the formats share: one module's tensors, and the way from them to its codes."""

import math
import re
import sys
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import (
    ALL,
    PLAIN_DTYPES,
    Checkpoint,
    Header,
    MatrixPart,
    MatrixSource,
)
from gpu_worker.quantization.codes import Codes, Kind
from gpu_worker.quantization.schemes import MIN_GROUP_SIZE, WHOLE, Scheme
from gpu_worker.quantization.shards import groups_of
from octavo_api.runtime.process import StartupError

_SCALE_DTYPES = (*PLAIN_DTYPES, "F8_E8M0")


class StoredModule:
    """Reads one module's tensors: the wanted part of its weight, and all its scales and zeros."""

    def __init__(self, checkpoint: Checkpoint, source: MatrixSource, part: MatrixPart) -> None:
        self._checkpoint = checkpoint
        self.name, self.is_transposed = part.module, source.is_transposed
        self.shape = (part.num_outputs, source.num_inputs)
        self.index = (part.rows, source.columns)

    def header(self, leaf: str) -> Header | None:
        return self._checkpoint.header(f"{self.name}.{leaf}")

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
        return self._checkpoint.read_stored(f"{self.name}.{leaf}", dtypes, shape, index)

    def read_any(self, leaf: str) -> Tensor | None:
        """Reads a tensor of any type and shape, if it is there."""
        header = self.header(leaf)
        return None if header is None else self.read(leaf, (header.dtype,), header.shape)

    def read_grid(self, leaf: str, dtypes: tuple[str, ...], shape: tuple[int, int]) -> Tensor:
        """Reads scales or zeros as float32. Some writers drop a grid's sides of length 1."""
        header = self.header(leaf)
        is_same = header and [n for n in header.shape if n != 1] == [n for n in shape if n != 1]
        stored = self.read(leaf, dtypes, header.shape if header and is_same else shape)
        grid = stored.to(torch.float32, copy=True).view(shape)
        if not grid.isfinite().all():
            self.refuse(leaf, "is not finite")
        return grid

    def read_scales(self, leaf: str, shape: tuple[int, int]) -> Tensor:
        return self.read_grid(leaf, _SCALE_DTYPES, shape)

    def read_input_scale(self, leaf: str) -> Tensor:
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

    def grid(self, scheme: Scheme) -> tuple[int, int]:
        """Returns the number of scales along the outputs and along the inputs."""
        sizes = (scheme.outputs_per_scale, scheme.inputs_per_scale)
        rows, columns = (-(-n // (size or n)) for n, size in zip(self.shape, sizes, strict=True))
        return rows, columns

    def codes(
        self,
        scheme: Scheme,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        group_numbers: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> Codes:
        """Builds codes from the wanted `values`, and from whole grids of `scales` and `zeros`.

        `group_numbers` gives each input's group, for a format whose groups need not be runs of
        inputs.
        """
        outputs, inputs = (torch.arange(n, device=values.device) for n in self.shape)
        rows = outputs[self.index[0]] // (scheme.outputs_per_scale or len(outputs))
        if group_numbers is None:
            group_numbers = inputs // (scheme.inputs_per_scale or len(inputs))
        ascending, order = group_numbers.sort(stable=True)
        groups = ascending[:: self._group_size(ascending)]
        is_reordered = not torch.equal(order, inputs)
        if is_reordered and values.shape[1] != len(inputs):
            raise StartupError(
                f"--tp cannot divide the inputs of {self.name}, whose quantisation groups are in "
                "activation order (desc_act or actorder); use --pp, or a checkpoint without it"
            )
        groups = groups[groups_of(self.name, self.index[1], len(inputs), len(groups))]
        codes = Codes(
            scheme.kind,
            values,
            scales[rows][:, groups],
            None if zeros is None else zeros[rows][:, groups].float(),
            quantizes_inputs=scheme.inputs != "plain",
            input_scale=input_scale,
        )
        return replace(codes, values=values[:, order], input_order=order) if is_reordered else codes

    def refuse(self, leaf: str, problem: str) -> NoReturn:
        raise StartupError(f"tensor {self.name}.{leaf} {problem}")

    def _group_size(self, group_numbers: Tensor) -> int:
        """Returns a size that divides every group, since the last one may be short."""
        counts: list[int] = group_numbers.unique(return_counts=True)[1].tolist()
        if len(counts) == 1:
            return counts[0]
        common = math.gcd(*counts)
        if common % MIN_GROUP_SIZE:
            raise StartupError(
                f"{self.name} has quantisation groups of {sorted(set(counts))} inputs, "
                f"and only multiples of {MIN_GROUP_SIZE} are supported"
            )
        return common & -common  # the largest power of two in it


class Format(ABC):
    """A format is made from a `quantization_config`, and refuses settings that it cannot honour."""

    name: str  # as in ModelConfig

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
