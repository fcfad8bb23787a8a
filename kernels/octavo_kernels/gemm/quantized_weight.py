"""A quantised weight as the kernels read it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A token of zeros must not get a scale of zero.
MIN_TOKEN_RANGE = 1e-12
# Four-bit values lie in runs of eight int16 words. Nibble j of word i is value 8 j + i of its run,
# so one shift and one mask turn neighbouring words into neighbouring values.
RUN_INPUTS = 32
# Rows are padded to a multiple of this, which is the widest load and what TMA and cuBLAS need.
_UNIT_BYTES = 16
# This group size stands for a whole row. It is a multiple of every tile's width.
_WHOLE_ROW = 1 << 30


class QuantizedWeight(NamedTuple):
    """The weight is (value - its group's zero) * its group's scale * its row's scale."""

    num_inputs: int
    # The values are [outputs, padded inputs] of FP8 or int8, or int16 words of four values each.
    values: Tensor
    scales: Tensor  # float32 [outputs]
    groups: Tensor | None  # [groups, outputs, 2] in the model's dtype: a scale, then a zero
    quantizes_inputs: bool  # never with `groups`
    input_scale: Tensor | None  # float32 [1]. With None each token has its own.

    @property
    def is_packed(self) -> bool:
        return self.values.dtype == torch.int16

    @property
    def packing(self) -> int:
        """Returns the number of inputs that each element of `values` holds."""
        return 4 if self.is_packed else 1

    @property
    def row_units(self) -> int:
        return self.values.shape[1] * self.values.itemsize // _UNIT_BYTES

    @property
    def group_inputs(self) -> int:
        if self.groups is None or len(self.groups) == 1:
            return _WHOLE_ROW
        return self.num_inputs // len(self.groups)

    def select(self, rows: slice) -> "QuantizedWeight":
        """Returns views of those outputs alone. The kernels cannot take them."""
        groups = None if self.groups is None else self.groups[:, rows]
        return self._replace(values=self.values[rows], scales=self.scales[rows], groups=groups)


def pack_values(values: Tensor) -> Tensor:
    """Pads and packs [outputs, inputs] for the kernels. A uint8 holds one 4-bit value."""
    if values.dtype != torch.uint8:
        return _padded(values.view(torch.uint8), _UNIT_BYTES).view(values.dtype)
    nibbles = _padded(values, RUN_INPUTS).unflatten(1, (-1, 4, 8)).unbind(2)
    low, high = nibbles[0] | nibbles[1] << 4, nibbles[2] | nibbles[3] << 4
    return torch.stack((low, high), 3).flatten(1).view(torch.int16)


def pack_groups(scales: Tensor, zeros: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Makes a weight's `scales` and `groups` from float32 scales and zeros, [outputs, groups]."""
    # A power of two costs no precision, and keeps small scales inside float16's range.
    exponents = scales.abs().amax(1).frexp().exponent.clamp(min=-126)
    row_scales = ((exponents + 127) << 23).view(torch.float32)
    groups = torch.stack((scales / row_scales[:, None], zeros), 2)
    return row_scales, groups.transpose(0, 1).to(dtype).contiguous()


def _padded(values: Tensor, multiple: int) -> Tensor:
    missing = -values.shape[1] % multiple
    return (F.pad(values, (0, missing)) if missing else values).contiguous()
