"""The residual addition and the RMSNorm or LayerNorm after it, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.overlap import await_inputs, early_launch


@triton.jit
def add_and_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # only for LayerNorm
    columns: tl.tensor,
    inside: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Waits for the inputs, adds this program's row to the residual, and returns the sum's norm."""
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    await_inputs()
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        total = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + offsets, total, mask=inside)
        x = total.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    out = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    return out


@triton.jit
def _add_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # only for LayerNorm
    out_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    out = add_and_norm(x_ptr, residual_ptr, weight_ptr, bias_ptr, columns, inside, eps, WIDTH)
    tl.store(out_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns, out, mask=inside)


@triton.jit
def _load_row(
    pointer: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(pointer + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _unit_rms(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def _sandwich_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    next_weights_ptr: tl.tensor,
    other_ptr: tl.tensor,
    branch_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    eps: float,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = _load_row(weight_ptr, 0, WIDTH, BLOCK)
    await_inputs()
    x = _load_row(x_ptr, token, WIDTH, BLOCK)
    total = _load_row(residual_ptr, token, WIDTH, BLOCK)
    if other_ptr is not None:
        other = _unit_rms(_load_row(other_ptr, token, WIDTH, BLOCK), eps, WIDTH)
        x = _unit_rms(x, eps, WIDTH) * _load_row(branch_weights_ptr, 0, WIDTH, BLOCK)
        x += other * _load_row(branch_weights_ptr, 1, WIDTH, BLOCK)
    stored = ((total + _unit_rms(x, eps, WIDTH) * weight) * scale).to(residual_ptr.dtype.element_ty)
    tl.store(residual_ptr + token * WIDTH + columns, stored, mask=columns < WIDTH)
    normed = _unit_rms(stored.to(tl.float32), eps, WIDTH)
    for n in tl.static_range(OUTPUTS):
        out = normed * _load_row(next_weights_ptr, n, WIDTH, BLOCK)
        row = n * tl.num_programs(0) + token
        tl.store(out_ptr + row * WIDTH + columns, out, mask=columns < WIDTH)


def row_options(x: Tensor) -> dict[str, Any]:
    """Returns the launch options of a kernel whose programs each take a whole row of x."""
    block = 1 << (x.shape[1] - 1).bit_length()
    num_warps = min(max(block // 512, 1), 16)
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": num_warps, **early_launch(x.device)}


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return add_layer_norm(x, residual, weight, None, eps)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x)
    _add_norm_kernel[(len(x),)](x, residual, weight, bias, out, eps, **row_options(x))
    return out, x if residual is None else residual


def sandwich_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    scale: float,
    next_weights: Tensor,
    eps: float,
    branch: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    out = x.new_empty(len(next_weights), *x.shape)
    tensors = (x, weight, residual, next_weights, *(branch or (None, None)), out)
    _sandwich_norm_kernel[(len(x),)](*tensors, scale, eps, len(out), **row_options(x))
    return out
