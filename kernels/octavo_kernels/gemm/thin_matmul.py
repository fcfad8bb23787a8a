"""The matmul of a 16-bit weight with a few tokens on Hopper, which is bound by reading the weight.

The weight is the tensor cores' left operand, so the tokens fill their narrow side. TMA streams both
through shared memory, with zeros past their edges. A program takes whole rows of the weight, so no
sum crosses programs and results repeat.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo_kernels.runtime.hardware import THIN_TOKEN_COUNTS, count_sms
from octavo_kernels.runtime.overlap import (
    await_inputs_alone,
    early_launch,
    launch_dependents_if,
    prefetch_lines,
)


class _Tile(NamedTuple):
    outputs: int
    inputs: int


# While each program can have an SM to itself, its stages fill most of that SM's shared memory.
# Beyond that they are halved, so that one program streams while another starts or ends.
_NARROW, _MEDIUM, _WIDE = _Tile(32, 512), _Tile(64, 256), _Tile(64, 128)
_NUM_STAGES = 4
# With narrow tiles, later kernels may start once a program has only this many tiles left to load.
_LEAD_TILES = _NUM_STAGES + 2
_MIN_SHARE_OF_SMS = 0.75
# A cache line holds this many values.
_LINE = tl.constexpr(64)


@triton.jit(do_not_specialize=["num_tokens", "num_outputs", "num_inputs", "lead_inputs"])
def _thin_matmul_kernel(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    weight_ptr: tl.tensor,  # to prefetch from, or None
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    num_inputs: int,
    lead_inputs: int,  # Later kernels may start once only this many inputs are left.
) -> None:
    TOKENS: tl.constexpr = x_tiles.block_shape[0]
    TILE_OUTPUTS: tl.constexpr = weight_tiles.block_shape[0]
    TILE_INPUTS: tl.constexpr = weight_tiles.block_shape[1]
    first_output = tl.program_id(0) * TILE_OUTPUTS
    if weight_ptr is not None:
        # The first tile comes into the cache while the input is still being made.
        lines = tl.arange(0, TILE_OUTPUTS * TILE_INPUTS // _LINE) * _LINE
        rows = tl.minimum(first_output + lines // TILE_INPUTS, num_outputs - 1).to(tl.int64)
        prefetch_lines(weight_ptr + rows * num_inputs + lines % TILE_INPUTS)
    await_inputs_alone()
    y = tl.zeros((TILE_OUTPUTS, TOKENS), tl.float32)
    for first in range(0, num_inputs, TILE_INPUTS):
        weight = weight_tiles.load([first_output, first])
        y = tl.dot(weight, x_tiles.load([0, first]).T, y)
        launch_dependents_if(num_inputs - first <= lead_inputs)
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
    tokens = tl.arange(0, TOKENS)[None, :]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + outputs, outputs < num_outputs, 0.0).to(tl.float32)
    inside = (outputs < num_outputs) & (tokens < num_tokens)
    tl.store(out_ptr + tokens * num_outputs + outputs, y, inside)


def fills_device(weight: Tensor) -> bool:
    """Returns whether the weight has rows for most SMs. If not, cuBLAS's split-K is faster."""
    return len(weight) >= _MIN_SHARE_OF_SMS * count_sms(weight.device) * _NARROW.outputs


def thin_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None, lead_tiles: int = 0
) -> Tensor:
    """The rows of `x` and `weight` must start at multiples of 16 bytes.

    `lead_tiles`, if given, is how many tiles before the end the next kernel may start.
    """
    num_tokens, (num_outputs, num_inputs) = len(x), weight.shape
    if out is None:
        out = x.new_empty(num_tokens, num_outputs)
    tokens = next(count for count in THIN_TOKEN_COUNTS if num_tokens <= count)
    outputs_per_sm = num_outputs / count_sms(x.device)
    tile = next((it for it in (_NARROW, _MEDIUM) if outputs_per_sm <= it.outputs), _WIDE)
    _thin_matmul_kernel[(-(-num_outputs // tile.outputs),)](
        TensorDescriptor.from_tensor(x.contiguous(), [tokens, tile.inputs]),
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs]),
        weight if tile is _WIDE and num_inputs >= tile.inputs else None,
        bias,
        out,
        num_tokens,
        num_outputs,
        num_inputs,
        tile.inputs * (lead_tiles or (_LEAD_TILES if tile is _NARROW else 1)),
        num_stages=_NUM_STAGES,
        **early_launch(x.device),
    )
    return out
