"""The matmul of a weight with one or two tokens (GEMV), which is bound by reading the weight.

cuBLAS runs these on the tensor cores, in tiles too large to keep the memory busy from start to end.
Here a program takes a few whole rows of the weight, and starts to load them before its input is
ready.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.overlap import await_inputs, early_launch

_TILE_OUTPUTS = 8
_TILE_INPUTS = 1024
# A thread loads this many values at once, and sums them by itself.
_RUN = tl.constexpr(8)


@triton.jit(do_not_specialize=["num_outputs"])
def _matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_outputs: int,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    tokens = tl.arange(0, TOKENS)
    # Lanes past the last output repeat it, and store the same values again.
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    outputs = tl.minimum(outputs, num_outputs - 1).to(tl.int64)
    inputs = tl.arange(0, TILE_INPUTS)[None, None, :]
    x_ptrs = x_ptr + tokens[:, None, None] * INPUTS + inputs
    weight_ptrs = weight_ptr + outputs[None, :, None] * INPUTS + inputs
    ahead = tl.load(weight_ptrs, inputs < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs()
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
    _matvec_kernel[(-(-num_outputs // _TILE_OUTPUTS),)](
        x.contiguous(),
        weight,
        bias,
        out,
        num_outputs,
        num_inputs,
        num_tokens,
        _TILE_OUTPUTS,
        tile_inputs,
        num_warps=tile_inputs // 256,
        **early_launch(x.device),
    )
    return out
