"""Quantises tokens to FP8 or INT8, for a matmul with a weight of the same type.

The norm or the activation that makes the tokens can run in the same kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.elementwise.activation import activation_constants, is_gated, load_activated
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.elementwise.norm import add_and_norm
from octavo_kernels.gemm.quantized_weight import (
    FP8_BLOCK,
    FP8_TOKEN_PADDING,
    MIN_TOKEN_RANGE,
    QuantizedTokens,
    QuantizedWeight,
)
from octavo_kernels.runtime.overlap import await_inputs, early_launch
from octavo_kernels.runtime.tensors import LARGEST_CODES

_MIN_RANGE = tl.constexpr(MIN_TOKEN_RANGE)
# A float32 near this has no bits left for a fraction, so adding it rounds, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_LARGEST_FP8 = tl.constexpr(LARGEST_CODES[torch.float8_e4m3fn])
_GROUP = tl.constexpr(FP8_BLOCK)
# A program of the kernel for groups takes one group of this many tokens.
_TILE_TOKENS = 32
_MATMUL_TILE_TOKENS = (16, 64, 128, 256)


@triton.jit
def round_to_low_bits(x: tl.tensor) -> tl.tensor:
    """Returns an int32 whose low 22 bits are those of the nearest integer."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True)


@triton.jit
def nearest_fp8(x: tl.tensor) -> tl.tensor:
    if not cuda_capability_geq(8, 9):
        # Triton's interpreter rounds to FP8 wrongly, so the values are rounded beforehand.
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 2.0**-6) * (_ROUNDER / 8)
        x = x + rounder - rounder
    return x.to(tl.float8e4nv)


@triton.jit
def round_group_to_fp8(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns FP8 codes and scales for a float32 tile, whose groups run along `AXIS`."""
    peaks = tl.max(tl.abs(x), AXIS, keep_dims=True)
    scales = tl.maximum(peaks, _MIN_RANGE) * (1 / _LARGEST_FP8)
    codes = tl.clamp(x * tl.div_rn(1.0, scales), -_LARGEST_FP8, _LARGEST_FP8)
    return nearest_fp8(codes), scales


@triton.jit(do_not_specialize=["num_tokens"])
def _quantize_rows_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,  # None unless x is to be normalised first
    fixed_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    num_tokens: int,
    eps: float,
    INPUTS: tl.constexpr,
    ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
    HAS_GROUPS: tl.constexpr,
    KIND: tl.constexpr,  # These three are an activation's, if x is to go through one first.
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    inputs = tl.arange(0, BLOCK)
    # With groups, the last programs write the tokens of padding.
    inside = inputs < (tl.where(token < num_tokens, INPUTS, 0) if HAS_GROUPS else INPUTS)
    if norm_weight_ptr is not None:
        x = add_and_norm(x_ptr, residual_ptr, norm_weight_ptr, None, inputs, inside, eps, INPUTS)
    else:
        x_ptr += token * (2 * INPUTS if is_gated(KIND) else INPUTS)
        await_inputs()
        x = load_activated(x_ptr, inputs, inside, INPUTS, KIND, SLOPE, LIMIT)
    # Rounding to the model's dtype first gives the codes that separate kernels would.
    x = x.to(x_ptr.dtype.element_ty).to(tl.float32)
    if HAS_GROUPS:
        codes, scales = round_group_to_fp8(x.reshape(BLOCK // _GROUP, _GROUP), 1)
        codes, groups = codes.reshape(BLOCK), tl.arange(0, BLOCK // _GROUP)[:, None]
        tl.store(scales_ptr + groups * tl.num_programs(0) + token, scales, groups < ROW // _GROUP)
    else:
        if fixed_scale_ptr is None:
            scale = tl.maximum(tl.max(tl.abs(x)), _MIN_RANGE) * (1 / LARGEST)
        else:
            scale = tl.load(fixed_scale_ptr)
        codes = tl.clamp(x * tl.div_rn(1.0, scale), -LARGEST, LARGEST)
        if codes_ptr.dtype.element_ty == tl.int8:
            codes = round_to_low_bits(codes)
        else:
            codes = nearest_fp8(codes)
        tl.store(scales_ptr + token, scale)
    tl.store(codes_ptr + token * ROW + inputs, codes.to(codes_ptr.dtype.element_ty), inputs < ROW)


def _quantize_rows(
    x: Tensor,
    weight: QuantizedWeight,
    norm: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0),
    activation: Activation | None = None,
) -> QuantizedTokens:
    """`norm` is the residual, the norm's weight and its epsilon."""
    row, has_groups = weight.values.shape[1], weight.block_scales is not None
    # TMA is slow past a tensor's last row, so the codes have room for the matmul's whole last tile.
    unit = next((it for it in _MATMUL_TILE_TOKENS if len(x) <= it), _MATMUL_TILE_TOKENS[-1])
    codes = x.new_empty(-(-len(x) // unit) * unit, row, dtype=weight.values.dtype)
    num_rows = _padded_for_groups(len(x)) if has_groups else len(x)
    scales = x.new_empty(
        (row // FP8_BLOCK, num_rows) if has_groups else (num_rows, 1), dtype=torch.float32
    )
    (residual, norm_weight, eps), block = norm, 1 << (row - 1).bit_length()
    _quantize_rows_kernel[(num_rows,)](
        x,
        residual,
        norm_weight,
        weight.input_scale,
        codes,
        scales,
        len(x),
        eps,
        weight.num_inputs,
        row,
        block,
        LARGEST_CODES[codes.dtype],
        has_groups,
        **activation_constants(activation),
        num_warps=min(max(block // 1024, 1), 16),
        **early_launch(x.device),
    )
    return QuantizedTokens(weight, codes, scales, len(x), x.dtype)


def quantize_inputs(x: Tensor, weight: QuantizedWeight) -> QuantizedTokens:
    return _quantize_rows(x.contiguous(), weight)


def quantize_norm(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, weight: QuantizedWeight
) -> tuple[QuantizedTokens, Tensor]:
    tokens = _quantize_rows(x, weight, (residual, norm_weight, eps))
    return tokens, x if residual is None else residual


def quantize_activation(
    y: Tensor, activation: Activation, weight: QuantizedWeight
) -> QuantizedTokens:
    return _quantize_rows(y, weight, activation=activation)


@triton.jit(do_not_specialize=["num_tokens", "padded_tokens"])
def _quantize_token_groups_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    num_tokens: int,
    padded_tokens: int,
    INPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    group = tl.program_id(0) % (INPUTS // _GROUP)
    tokens = tl.program_id(0) // (INPUTS // _GROUP) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    tokens = tokens[:, None]
    places = tokens.to(tl.int64) * INPUTS + group * _GROUP + tl.arange(0, _GROUP)[None, :]
    await_inputs()
    x = tl.load(x_ptr + places, tokens < num_tokens, 0.0).to(tl.float32)
    codes, scales = round_group_to_fp8(x, 1)
    tl.store(codes_ptr + places, codes, tokens < padded_tokens)
    tl.store(scales_ptr + group * padded_tokens + tokens, scales, tokens < padded_tokens)


def _padded_for_groups(num_tokens: int) -> int:
    return -(-num_tokens // FP8_TOKEN_PADDING) * FP8_TOKEN_PADDING


def quantize_token_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    num_tokens, num_inputs = x.shape
    padded_tokens = _padded_for_groups(num_tokens)
    codes = x.new_empty(padded_tokens, num_inputs, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(num_inputs // FP8_BLOCK, padded_tokens, dtype=torch.float32)
    _quantize_token_groups_kernel[(len(scales) * -(-padded_tokens // _TILE_TOKENS),)](
        x.contiguous(),
        codes,
        scales,
        num_tokens,
        padded_tokens,
        num_inputs,
        _TILE_TOKENS,
        **early_launch(x.device),
    )
    return codes, scales
