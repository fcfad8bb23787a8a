"""The gated activations of MLPs, and soft caps."""

import math

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.overlap import await_inputs, early_launch

_BLOCK = 1024
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Triton's interpreter lacks libdevice's tanh, and the hardware's is accurate to only 11 bits.
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _gated_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:
    BLOCKS_PER_TOKEN: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS_PER_TOKEN).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS_PER_TOKEN * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate_ptrs = gate_up_ptr + token * (2 * WIDTH) + columns
    await_inputs()
    gate = tl.load(gate_ptrs, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, mask=inside, other=0.0).to(tl.float32)
    logit = gate
    if IS_GELU:
        # (1 + tanh(y)) / 2 is sigmoid(2 y).
        logit = _GELU_SLOPE * (gate + 0.044715 * gate * gate * gate)
    tl.store(out_ptr + token * WIDTH + columns, gate * tl.sigmoid(logit) * up, mask=inside)


@triton.jit
def _soft_cap_kernel(
    x_ptr: tl.tensor, cap: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    BLOCKS_PER_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS_PER_ROW).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS_PER_ROW * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x_ptrs = x_ptr + row * WIDTH + columns
    x = tl.load(x_ptrs, mask=inside, other=0.0).to(tl.float32)
    tl.store(x_ptrs, tanh(x / cap) * cap, mask=inside)


@triton.jit
def _sigmoid_gate_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    BLOCKS_PER_TOKEN: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS_PER_TOKEN).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS_PER_TOKEN * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x_ptrs = x_ptr + token * WIDTH + columns
    await_inputs()
    x = tl.load(x_ptrs, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + token * GATE_STRIDE + columns, mask=inside, other=0.0)
    tl.store(x_ptrs, x * tl.sigmoid(gate.to(tl.float32)), mask=inside)


def _gated(gate_up: Tensor, is_gelu: bool) -> Tensor:
    num_tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid = (num_tokens * -(-width // _BLOCK),)
    _gated_kernel[grid](gate_up, out, width, _BLOCK, is_gelu, **early_launch(out.device))
    return out


def gated_silu(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, is_gelu=False)


def gated_gelu(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, is_gelu=True)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    num_tokens, width = x.shape
    grid = (num_tokens * -(-width // _BLOCK),)
    _sigmoid_gate_kernel[grid](x, gate, gate.stride(0), width, _BLOCK, **early_launch(x.device))
    return x


def soft_cap(x: Tensor, cap: float) -> Tensor:
    num_rows, width = x.shape
    _soft_cap_kernel[(num_rows * -(-width // _BLOCK),)](x, cap, width, _BLOCK)
    return x
