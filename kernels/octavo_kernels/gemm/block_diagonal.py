"""The matmul with a block-diagonal matrix, for the small projections inside recurrent layers."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.overlap import await_inputs, early_launch

_TILE_TOKENS = 64
_TILE_OUTPUTS = 128
_TILE_INPUT_BYTES = 128


@triton.jit(do_not_specialize=["num_tokens"])
def _block_diagonal_matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    X_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    outputs = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    block = tl.program_id(1)
    tokens = (tl.program_id(2).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    is_token, is_output = tokens < num_tokens, outputs < OUTPUTS
    x_ptrs = x_ptr + tokens * X_STRIDE + block * INPUTS
    weight_ptrs = weight_ptr + block * INPUTS * OUTPUTS + outputs
    await_inputs()
    total = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        inputs = first + tl.arange(0, TILE_INPUTS)
        is_input = inputs < INPUTS
        x = tl.load(x_ptrs + inputs[None, :], is_token & is_input[None, :], 0.0)
        weight = tl.load(
            weight_ptrs + inputs[:, None] * OUTPUTS, is_input[:, None] & is_output, 0.0
        )
        total = tl.dot(x, weight, total, input_precision="ieee")
    tl.store(out_ptr + (tokens * BLOCKS + block) * OUTPUTS + outputs, total, is_token & is_output)


def block_diagonal_matmul(x: Tensor, weight: Tensor) -> Tensor:
    num_tokens, (num_blocks, num_inputs, num_outputs) = len(x), weight.shape
    out = x.new_empty(num_tokens, num_blocks * num_outputs)
    grid = (-(-num_outputs // _TILE_OUTPUTS), num_blocks, -(-num_tokens // _TILE_TOKENS))
    _block_diagonal_matmul_kernel[grid](
        x,
        weight,
        out,
        num_tokens,
        x.stride(0),
        num_blocks,
        num_inputs,
        num_outputs,
        _TILE_TOKENS,
        _TILE_INPUT_BYTES // x.element_size(),
        _TILE_OUTPUTS,
        num_stages=2,
        **early_launch(x.device),
    )
    return out
