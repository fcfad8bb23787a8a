"""The matmul of a weight with one or two tokens (GEMV), which is bound by reading the weight.

cuBLAS runs these on the tensor cores, in tiles too large to keep the memory busy from start to end.
Here a program takes a few whole rows of the weight, and starts to load them before its input is
ready. It also serves more tokens with a weight as small as a router's, which the L2 cache holds.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.hardware import MAX_MATVEC_TOKENS
from octavo_kernels.runtime.overlap import await_inputs_first, early_launch

_TILE_INPUTS = 1024
# A program takes four rows of up to this many inputs, or eight longer ones.
_SHORT_ROW_INPUTS = 4096
# With more than MAX_MATVEC_TOKENS, each program takes this many tokens.
_TILE_TOKENS = 4
# A thread loads this many values at once, and sums them by itself.
_RUN = tl.constexpr(8)


@triton.jit(do_not_specialize=["num_tokens", "num_outputs"])
def _matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    # Lanes past the last token or output repeat it, and store the same values again.
    tokens = tl.minimum(tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), num_tokens - 1)
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    outputs = tl.minimum(outputs, num_outputs - 1).to(tl.int64)
    inputs = tl.arange(0, TILE_INPUTS)[None, None, :]
    x_ptrs = x_ptr + tokens[:, None, None] * INPUTS + inputs
    weight_ptrs = weight_ptr + outputs[None, :, None] * INPUTS + inputs
    ahead = tl.load(weight_ptrs, inputs < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs_first()
    acc = tl.zeros((TOKENS, TILE_OUTPUTS, TILE_INPUTS // _RUN), tl.float32)
    for first in tl.static_range(0, INPUTS, TILE_INPUTS):
        x = tl.load(x_ptrs + first, inputs < INPUTS - first, 0.0)
        weight = ahead
        if first + TILE_INPUTS < INPUTS:
            inside = inputs < INPUTS - first - TILE_INPUTS
            ahead = tl.load(
                weight_ptrs + first + TILE_INPUTS, inside, 0.0, eviction_policy="evict_first"
            )
        products = weight.to(tl.float32) * x.to(tl.float32)
        acc += tl.sum(products.reshape(TOKENS, TILE_OUTPUTS, TILE_INPUTS // _RUN, _RUN), 3)
    y = tl.sum(acc, axis=2)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + outputs).to(tl.float32)[None, :]
    tl.store(out_ptr + tokens[:, None] * num_outputs + outputs[None, :], y)


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    num_tokens, (num_outputs, num_inputs) = len(x), weight.shape
    if out is None:
        out = x.new_empty(num_tokens, num_outputs)
    tile_inputs = min(max(1 << (num_inputs - 1).bit_length(), 256), _TILE_INPUTS)
    tile_outputs = 4 if num_inputs <= _SHORT_ROW_INPUTS else 8
    tile_tokens = num_tokens if num_tokens <= MAX_MATVEC_TOKENS else _TILE_TOKENS
    _matvec_kernel[-(-num_outputs // tile_outputs), -(-num_tokens // tile_tokens)](
        x.contiguous(),
        weight,
        bias,
        out,
        num_tokens,
        num_outputs,
        num_inputs,
        tile_tokens,
        tile_outputs,
        tile_inputs,
        num_warps=tile_inputs // 256,
        **early_launch(x.device),
    )
    return out
