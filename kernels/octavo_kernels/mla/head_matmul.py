"""The matmul of each head with a small matrix of its own, on strided inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.overlap import await_inputs, early_launch

_TILE = 64


@triton.jit(do_not_specialize=["num_tokens"])
def _per_head_matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Neighbouring programs read the same inputs.
    TILES: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    head, lanes = tl.program_id(1), tl.arange(0, TILE)
    tokens = (tl.program_id(0) // TILES * TILE + lanes).to(tl.int64)[:, None]
    outputs = (tl.program_id(0) % TILES * TILE + lanes)[None, :]
    x_ptrs = x_ptr + tokens * TOKEN_STRIDE + head * HEAD_STRIDE
    weight_ptrs = weight_ptr + (head * OUTPUTS + outputs) * INPUTS
    await_inputs()
    acc = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, INPUTS, TILE):
        across, down = (first + lanes)[None, :], (first + lanes)[:, None]
        x = tl.load(x_ptrs + across, mask=(tokens < num_tokens) & (across < INPUTS), other=0.0)
        weight = tl.load(weight_ptrs + down, mask=(outputs < OUTPUTS) & (down < INPUTS), other=0.0)
        acc = tl.dot(x, weight, acc, input_precision="ieee")
    out_ptrs = out_ptr + (tokens * HEADS + head) * OUTPUTS + outputs
    tl.store(out_ptrs, acc, mask=(tokens < num_tokens) & (outputs < OUTPUTS))


def per_head_matmul(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    num_tokens, (num_heads, num_outputs, _) = len(x), weight.shape
    out = x.new_empty(num_tokens, num_heads, num_outputs, dtype=dtype)
    grid = (-(-num_tokens // _TILE) * -(-num_outputs // _TILE), num_heads)
    _per_head_matmul_kernel[grid](
        x, weight, out, num_tokens, *x.stride()[:2], *weight.shape, _TILE, **early_launch(x.device)
    )
    return out
