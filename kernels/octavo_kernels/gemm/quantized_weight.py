"""A quantised weight as the kernels read it, and tokens that are quantised for one."""

from dataclasses import dataclass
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
# The kernels take this many inputs at a time, and a row's FP4 scales are padded to cover them.
BLOCK_INPUTS = 4 * RUN_INPUTS
# These are the types that hold MXFP4's scales and NVFP4's, and how many inputs share one.
FP4_GROUP_INPUTS = {torch.uint8: 32, torch.int8: 16}
# NVFP4's scales count for this much less than they say, so that the kernels' factors stay finite.
NVFP4_SCALE_DIVISOR = 256
# These are the magnitudes of FP4's (E2M1) codes 0 to 7. Codes 8 to 15 are their negatives.
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# In block-scaled FP8, this many outputs by this many inputs share a scale.
FP8_BLOCK = 128
# With block scales, cuBLAS needs a multiple of this many tokens.
FP8_TOKEN_PADDING = 4
# Up to this many tokens, rounding an INT4 weight to FP8 would take longer than it saves.
MAX_W4A16_TOKENS = 512


class QuantizedWeight(NamedTuple):
    """The weight is (value - its group's zero) * its group's or block's scale * its row's scale."""

    num_inputs: int
    # The values are [outputs, padded inputs] of FP8 or int8, or int16 words of four values each.
    values: Tensor
    scales: Tensor  # float32 [outputs]
    # For integers and FP8 this is [groups, outputs, 2] in the model's dtype: a scale, then a zero.
    # For FP4 values, which have no zeros, it is [words, outputs, 4 scales of a word]. MXFP4's are
    # uint8, each meaning 2 ** (byte - 127) and at most 1. NVFP4's are int8, each the bits of a
    # non-negative FP8 number that NVFP4_SCALE_DIVISOR divides.
    groups: Tensor | None
    quantizes_inputs: bool  # with a scale for each token, so never with groups or blocks
    input_scale: Tensor | None  # float32 [1]. With None each token has its own.
    # Block-scaled FP8 has these instead of `groups`, and its rows' scales are all 1. They are
    # float32 [blocks of outputs, blocks of inputs], and the inputs fill whole blocks.
    # The model's dtype has 16 bits. Matmuls round all but a few tokens by `quantize_token_groups`.
    block_scales: Tensor | None = None
    # With this, a step of over MAX_W4A16_TOKENS multiplies by the INT4 weight's `round_to_fp8`.
    is_w4a8: bool = False

    @property
    def takes_quantized_tokens(self) -> bool:
        return self.quantizes_inputs or self.block_scales is not None

    @property
    def is_packed(self) -> bool:
        return self.values.dtype == torch.int16

    @property
    def is_fp4(self) -> bool:
        return self.groups is not None and self.groups.dtype in FP4_GROUP_INPUTS

    @property
    def packing(self) -> int:
        """Returns the number of inputs that each element of `values` holds."""
        return 4 if self.is_packed else 1

    @property
    def row_units(self) -> int:
        return self.values.shape[1] * self.values.itemsize // _UNIT_BYTES

    @property
    def group_inputs(self) -> int:
        """Returns the number of inputs that share a scale in `groups`."""
        if self.groups is not None and self.is_fp4:
            return FP4_GROUP_INPUTS[self.groups.dtype]
        if self.groups is None or len(self.groups) == 1:
            return _WHOLE_ROW
        return self.num_inputs // len(self.groups)

    @property
    def dequantizes_by_block(self) -> bool:
        """Returns whether `dequantize_block` can read it. `load_weights` reads any, but slowly."""
        return self.is_fp4 or self.group_inputs % RUN_INPUTS == 0

    @property
    def four_bit_format(self) -> str | None:
        """Returns "int4", "mxfp4" or "nvfp4" if Hopper's 4-bit loops can read the weight."""
        if self.is_fp4:
            return "mxfp4" if self.group_inputs == RUN_INPUTS else "nvfp4"
        is_whole = self.group_inputs in (32, 64) or self.group_inputs % BLOCK_INPUTS == 0
        return "int4" if self.is_packed and is_whole else None

    def select(self, rows: slice) -> "QuantizedWeight":
        """Returns those outputs alone, for the references. The kernels cannot take them.

        The result has a row of `block_scales` for each output, since it may start inside a block.
        """
        groups = None if self.groups is None else self.groups[:, rows]
        blocks = self.block_scales
        if blocks is not None:
            outputs = torch.arange(*rows.indices(len(self.values)), device=blocks.device)
            blocks = blocks[outputs if len(blocks) == len(self.values) else outputs // FP8_BLOCK]
        return self._replace(
            values=self.values[rows], scales=self.scales[rows], groups=groups, block_scales=blocks
        )


@dataclass(frozen=True)
class QuantizedTokens:
    """A matmul's input, rounded to eight bits as its weight needs."""

    weight: QuantizedWeight
    # The codes are [tokens, padded inputs] and the scales float32 [tokens, 1]. For a block-scaled
    # weight they are as `quantize_token_groups` returns them. Rows of junk may follow the codes.
    codes: Tensor
    scales: Tensor
    num_tokens: int
    dtype: torch.dtype  # the model's

    def __len__(self) -> int:
        return self.num_tokens

    @property
    def is_cpu(self) -> bool:
        return self.codes.is_cpu


Tokens = Tensor | QuantizedTokens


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


def pack_mxfp4_groups(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Makes a weight's `scales` and `groups` from float32 powers of two, [outputs, groups]."""
    exponents = scales.view(torch.int32) >> 23
    largest = exponents.amax(1, keepdim=True).clamp(min=1)
    relative = (exponents - largest + 127).clamp(min=1).to(torch.uint8)
    return (largest[:, 0] << 23).view(torch.float32), _by_word(relative)


def pack_nvfp4_groups(scales: Tensor, global_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Does the same from float32 scales that FP8 holds exactly, and a second one for each row."""
    bits = scales.to(torch.float8_e4m3fn).view(torch.int8)
    return global_scales * NVFP4_SCALE_DIVISOR, _by_word(bits)


def _by_word(scales: Tensor) -> Tensor:
    per_block = BLOCK_INPUTS // FP4_GROUP_INPUTS[scales.dtype]
    words: Tensor = _padded(scales, per_block).unflatten(1, (-1, 4))
    return words.transpose(0, 1).contiguous()


def _padded(values: Tensor, multiple: int) -> Tensor:
    missing = -values.shape[1] % multiple
    return (F.pad(values, (0, missing)) if missing else values).contiguous()
