"""The MLPs' activation functions, as a kernel and as a step of other kernels, and soft caps."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU, Activation
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_BLOCK = 1024
_LOG2_E = tl.constexpr(math.log2(math.e))
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def activation_constants(activation: Activation | None) -> dict[str, object]:
    """Returns the arguments that describe an activation to a kernel."""
    return dict(zip(("KIND", "SLOPE", "LIMIT"), activation or ("", 1.0, 0.0), strict=True))


@triton.constexpr_function
def is_gated(kind: str) -> bool:
    return kind not in ("", "relu2")


@triton.jit
def operand_row(
    columns: tl.tensor, operand: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Returns the outputs that hold the gates (operand 0) or ups (1) of a result's columns."""
    return 2 * columns + operand if KIND == "clamped_swiglu" else columns + operand * WIDTH


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Triton's interpreter lacks libdevice's tanh, and the hardware's is accurate to only 11 bits.
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(7):
        # Triton's own takes three times the instructions, to care for subnormal numbers.
        y = tl.inline_asm_elementwise(
            "{ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;}",
            "=f,f",
            [x * -_LOG2_E],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        y = tl.sigmoid(x)
    return y


@triton.jit
def apply_activation(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """A function with no gate ignores `gate`. NaN stays NaN."""
    if KIND == "swiglu":
        up *= gate * _sigmoid(gate)
    elif KIND == "geglu":
        # (1 + tanh(y)) / 2 is sigmoid(2 y).
        up *= gate * _sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)
    elif KIND == "clamped_swiglu":
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = (up + 1) * gate * _sigmoid(gate * SLOPE)
    elif KIND == "relu2":
        up = tl.where(up < 0, 0.0, up * up)
    return up


@triton.jit
def load_activated(
    row_ptr: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Returns these columns of the activation of one row of a matmul's outputs, in float32."""
    gate = tl.load(row_ptr + operand_row(columns, 0, WIDTH, KIND), inside, 0.0)
    up = gate
    if is_gated(KIND):
        up = tl.load(row_ptr + operand_row(columns, 1, WIDTH, KIND), inside, 0.0)
    return apply_activation(gate.to(tl.float32), up.to(tl.float32), KIND, SLOPE, LIMIT)


@triton.jit
def _activate_kernel(
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    BLOCKS_PER_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    OPERANDS: tl.constexpr = 2 if is_gated(KIND) else 1
    row = (tl.program_id(0) // BLOCKS_PER_ROW).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS_PER_ROW * BLOCK + tl.arange(0, BLOCK)
    y_ptr += row * (OPERANDS * WIDTH)
    await_inputs()
    out = load_activated(y_ptr, columns, columns < WIDTH, WIDTH, KIND, SLOPE, LIMIT)
    tl.store(out_ptr + row * WIDTH + columns, out, columns < WIDTH)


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


def activate(y: Tensor, activation: Activation) -> Tensor:
    width = y.shape[1] // activation.num_operands
    out = y.new_empty(len(y), width)
    _activate_kernel[(len(y) * -(-width // _BLOCK),)](
        y, out, width, _BLOCK, **activation_constants(activation), **early_launch(y.device)
    )
    return out


def gated_silu(gate_up: Tensor) -> Tensor:
    return activate(gate_up, SWIGLU)


def gated_gelu(gate_up: Tensor) -> Tensor:
    return activate(gate_up, GEGLU)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    num_tokens, width = x.shape
    grid = (num_tokens * -(-width // _BLOCK),)
    _sigmoid_gate_kernel[grid](x, gate, gate.stride(0), width, _BLOCK, **early_launch(x.device))
    return x


def soft_cap(x: Tensor, cap: float) -> Tensor:
    num_rows, width = x.shape
    _soft_cap_kernel[(num_rows * -(-width // _BLOCK),)](x, cap, width, _BLOCK)
    return x
