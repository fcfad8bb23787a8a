"""Cuts a module's codes down to what one rank wants."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.loading.weights import ALL, MatrixPart, MatrixSource
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.schemes import MIN_GROUP_SIZE, Scheme
from octavo_api.runtime.process import StartupError
from octavo_kernels.gemm.quantized_weight import FP8_BLOCK


class ModuleShard:
    """A module's shape, [outputs, inputs], and the index of the part that this rank holds."""

    def __init__(self, source: MatrixSource, part: MatrixPart) -> None:
        self.name = part.module
        self.shape = (part.num_outputs, source.num_inputs)
        self.index = (part.rows, source.columns)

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
        (num_outputs, num_inputs), device = self.shape, values.device
        first_row, end_row, _ = self.index[0].indices(num_outputs)
        rows = torch.arange(first_row, end_row, device=device)
        rows //= scheme.outputs_per_scale or num_outputs
        order = None
        if group_numbers is None:
            size = min(scheme.inputs_per_scale or num_inputs, num_inputs)
            counts = [size] * (num_inputs // size) + [num_inputs % size] * bool(num_inputs % size)
            ascending = torch.arange(num_inputs, device=device) // size
        else:
            counts = group_numbers.unique(return_counts=True)[1].tolist()
            ascending, order = group_numbers.sort(stable=True)
            if torch.equal(ascending, group_numbers):
                order = None
        if order is not None and values.shape[1] != num_inputs:
            raise StartupError(
                f"--tp cannot divide the inputs of {self.name}, whose quantisation groups are in "
                "activation order (desc_act or actorder); use --pp, or a checkpoint without it"
            )
        size = self._group_size(scheme, counts)
        groups = ascending[::size]
        groups = groups[groups_of(self.name, self.index[1], num_inputs, len(groups))]
        quantizes_inputs = scheme.inputs != "plain"
        if scheme.inputs == "per-group":
            quantizes_inputs = size == FP8_BLOCK and len(groups) > 1 and first_row % size == 0
        return Codes(
            scheme.kind,
            values if order is None else values[:, order],
            scales[rows][:, groups],
            None if zeros is None else zeros[rows][:, groups].float(),
            order,
            quantizes_inputs,
            input_scale,
        )

    def _group_size(self, scheme: Scheme, counts: list[int]) -> int:
        """Returns a size that divides every group, given how many inputs each has."""
        start, stop, _ = self.index[1].indices(self.shape[1])
        if scheme.is_fp4:
            size = scheme.inputs_per_scale
            if counts[-1] != size:
                raise StartupError(
                    f"{scheme.name} needs a multiple of {size} inputs, "
                    f"and {self.name} has {self.shape[1]}"
                )
            if start % size or stop % size:
                raise _cuts_a_group(self.name, start, stop, size)
            return size
        if len(counts) == 1:
            return counts[0]
        common = math.gcd(*counts)
        if common % MIN_GROUP_SIZE:
            raise StartupError(
                f"{self.name} has quantisation groups of {sorted(set(counts))} inputs, "
                f"and only multiples of {MIN_GROUP_SIZE} are supported"
            )
        # Groups that the shard cuts become smaller ones with equal scales, where that is possible.
        if (finer := math.gcd(common, start, stop)) % MIN_GROUP_SIZE == 0:
            common = finer
        return common & -common  # the largest power of two in it


def groups_of(module: str, columns: slice, num_inputs: int, num_groups: int) -> slice:
    """Returns the groups that these inputs make up. A whole row's scale serves any part of it."""
    if num_groups == 1:
        return ALL
    size = num_inputs // num_groups
    start, stop, _ = columns.indices(num_inputs)
    if start % size or stop % size:
        raise _cuts_a_group(module, start, stop, size)
    return slice(start // size, stop // size)


def _cuts_a_group(module: str, start: int, stop: int, size: int) -> StartupError:
    return StartupError(
        f"--tp gives a rank inputs {start} to {stop} of {module}, "
        f"which cuts one of its quantisation groups of {size}; choose another --tp"
    )


def cut(codes: Codes, rows: slice, columns: slice) -> Codes:
    """Returns those rows and columns. Columns may be cut only where a row has one group."""
    return replace(
        codes,
        values=codes.values[rows, columns],
        scales=codes.scales[rows],
        zeros=None if codes.zeros is None else codes.zeros[rows],
    )
