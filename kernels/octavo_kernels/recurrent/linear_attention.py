"""The gated delta net and Mamba-2, which share their kernels, and the gated norm after each."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.conv import convolve
from octavo_kernels.recurrent.linear_decode import decode
from octavo_kernels.recurrent.linear_prefill import prefill
from octavo_kernels.recurrent.linear_tensors import (
    LinearBatch,
    LinearInputs,
    LinearState,
    LinearWeights,
)
from octavo_kernels.recurrent.recurrence import silu
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_NORM_TILE_VALUES = 2048


@triton.jit(do_not_specialize=["num_tokens"])
def _gated_norm_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    num_tokens: int,
    eps: float,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_WEIGHTS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    GATES_FIRST: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = WIDTH // SIZE
    first, dims = tl.program_id(0) % GROUPS * SIZE, tl.arange(0, SIZE_BLOCK)[None, :]
    tokens = (tl.program_id(0) // GROUPS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    mask, x_ptrs = (tokens < num_tokens) & (dims < SIZE), x_ptr + tokens * WIDTH + first + dims
    weight = tl.load(weight_ptr + first % NUM_WEIGHTS + dims + 0 * tokens, mask, 0.0)
    await_inputs()
    x = tl.load(x_ptrs, mask, 0.0).to(tl.float32)
    gate = silu(tl.load(gate_ptr + tokens * GATE_STRIDE + first + dims, mask, 0.0).to(tl.float32))
    measured = x * gate if GATES_FIRST else x
    scale = tl.rsqrt(tl.sum(measured * measured, 1) / SIZE + eps)[:, None]
    tl.store(x_ptrs, x * gate * scale * weight, mask)


def _gated_norm(
    x: Tensor, gate: Tensor, weights: LinearWeights, size: int, gates_first: bool
) -> None:
    """Gates x in place, and applies an RMS norm to each run of `size` channels."""
    (num_tokens, width), size_block = x.shape, 1 << (size - 1).bit_length()
    tile_tokens = max(_NORM_TILE_VALUES // size_block, 1)
    _gated_norm_kernel[(-(-num_tokens // tile_tokens) * (width // size),)](
        x,
        gate,
        weights.norm,
        num_tokens,
        weights.norm_eps,
        gate.stride(0),
        width,
        len(weights.norm),
        size,
        size_block,
        tile_tokens,
        gates_first,
        **early_launch(x.device),
    )


def _run_prefills(
    inputs: LinearInputs, weights: LinearWeights, state: LinearState, batch: LinearBatch
) -> Tensor:
    """Returns a tensor for the outputs, which has those of the prefills before their norm."""
    x = inputs.x
    assert all(it.stride() == x.stride() for it in inputs)
    out = x.new_empty(len(x), weights.shape.value_width)
    if own := batch.prefills:
        convolved = convolve(
            x,
            weights.conv,
            weights.conv_bias,
            state.conv,
            own.batch,
            has_silu=True,
            only_long_rows=True,
        )
        prefill(convolved, inputs, weights, state, own, out)
    return out


def gated_delta_net(
    qkv: Tensor,
    gate: Tensor,
    betas: Tensor,
    time_steps: Tensor,
    weights: LinearWeights,
    state: LinearState,
    batch: LinearBatch,
) -> Tensor:
    inputs = LinearInputs(qkv, gate, time_steps, betas)
    out = _run_prefills(inputs, weights, state, batch)
    if batch.prefills:
        _gated_norm(out, gate, weights, weights.shape.value_dim, gates_first=False)
    decode(inputs, weights, state, batch, out)
    return out


def mamba2(
    xbc: Tensor,
    gate: Tensor,
    time_steps: Tensor,
    weights: LinearWeights,
    state: LinearState,
    batch: LinearBatch,
) -> Tensor:
    inputs, shape = LinearInputs(xbc, gate, time_steps, time_steps), weights.shape
    out = _run_prefills(inputs, weights, state, batch)
    decode(inputs, weights, state, batch, out)
    _gated_norm(out, gate, weights, shape.value_width // shape.num_key_heads, gates_first=True)
    return out
