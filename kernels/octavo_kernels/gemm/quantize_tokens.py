"""Quantises each token to FP8 or INT8, for a matmul with a weight of the same type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.gemm.quantized_weight import MIN_TOKEN_RANGE, QuantizedWeight
from octavo_kernels.runtime.overlap import await_inputs, early_launch
from octavo_kernels.runtime.tensors import LARGEST_CODES

_MIN_RANGE = tl.constexpr(MIN_TOKEN_RANGE)
# A float32 near this has no bits left for a fraction, so adding it rounds, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def round_to_low_bits(x: tl.tensor) -> tl.tensor:
    """Returns an int32 whose low 22 bits are those of the nearest integer."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True)


@triton.jit
def _quantize_tokens_kernel(
    x_ptr: tl.tensor,
    fixed_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    inputs = tl.arange(0, BLOCK)
    await_inputs()
    x = tl.load(x_ptr + token * INPUTS + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    if fixed_scale_ptr is None:
        scale = tl.maximum(tl.max(tl.abs(x)), _MIN_RANGE) * (1 / LARGEST)
    else:
        scale = tl.load(fixed_scale_ptr)
    codes = tl.clamp(x * tl.div_rn(1.0, scale), -LARGEST, LARGEST)
    if codes_ptr.dtype.element_ty == tl.int8:
        codes = round_to_low_bits(codes)
    elif not cuda_capability_geq(8, 9):
        # Triton's interpreter rounds to FP8 wrongly, so the values are rounded beforehand.
        power = (codes.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 2.0**-6) * (_ROUNDER / 8)
        codes = codes + rounder - rounder
    tl.store(codes_ptr + token * ROW + inputs, codes.to(codes_ptr.dtype.element_ty), inputs < ROW)
    tl.store(scales_ptr + token, scale)


def quantize_tokens(x: Tensor, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """Returns codes that are padded like the weight's rows, and float32 scales [tokens, 1]."""
    (num_tokens, num_inputs), row = x.shape, weight.values.shape[1]
    codes = weight.values.new_empty(num_tokens, row)
    scales = x.new_empty(num_tokens, 1, dtype=torch.float32)
    block = 1 << (row - 1).bit_length()
    _quantize_tokens_kernel[(num_tokens,)](
        x,
        weight.input_scale,
        codes,
        scales,
        num_inputs,
        row,
        block,
        LARGEST_CODES[codes.dtype],
        num_warps=min(max(block // 1024, 1), 16),
        **early_launch(x.device),
    )
    return codes, scales
