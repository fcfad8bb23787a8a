"""Writes a quantised weight out in full, for steps so large that cuBLAS makes up for the cost."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gemm.fp4 import decode_fp4, decode_scales, is_fp4, load_run_scales
from octavo_kernels.gemm.quantized_weight import RUN_INPUTS, QuantizedWeight

RUN = tl.constexpr(RUN_INPUTS)
_TILE_OUTPUTS = 32
_TILE_INPUTS = 128


@triton.jit
def load_group(groups_ptr: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads the scales and zeros at `places`, each of which is group * outputs + output."""
    dtype: tl.constexpr = groups_ptr.dtype.element_ty
    if dtype == tl.float32:
        scales, zeros = tl.load(groups_ptr + 2 * places), tl.load(groups_ptr + 2 * places + 1)
    else:
        # The pair is loaded as one word, since a loop cannot prefetch fewer than four bytes.
        pairs = tl.load(groups_ptr.to(tl.pointer_type(tl.int32)) + places)
        scales, zeros = split_group(pairs, dtype)
    return scales, zeros


@triton.jit
def split_group(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the 16-bit scale and zero that each word holds."""
    scales, zeros = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return scales.to(DTYPE, bitcast=True), zeros.to(DTYPE, bitcast=True)


@triton.jit
def load_weights(
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    num_outputs: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantises float32 weights, [outputs, inputs], without the rows' own scales."""
    rows = outputs.to(tl.int64)
    if values_ptr.dtype.element_ty == tl.int16:
        columns = inputs // RUN * 8 + inputs % 8
        words = tl.load(values_ptr + rows * ROW + columns, columns < ROW, 0)
        values = words >> inputs % RUN // 8 * 4 & 15
    else:
        values = tl.load(values_ptr + rows * ROW + inputs, inputs < ROW, 0.0)
    if groups_ptr is None:
        weights = values.to(tl.float32)
    elif is_fp4(groups_ptr.dtype):
        runs = tl.minimum(inputs // RUN, (INPUTS - 1) // RUN)
        bits = load_run_scales(groups_ptr, runs, outputs, num_outputs)
        scales = decode_scales(bits, inputs % RUN // 16, groups_ptr.dtype.element_ty)
        weights = decode_fp4(values) * scales
    else:
        group = tl.minimum(inputs // GROUP, (INPUTS - 1) // GROUP)
        scales, zeros = load_group(groups_ptr, group * num_outputs + outputs)
        weights = (values.to(tl.float32) - zeros.to(tl.float32)) * scales.to(tl.float32)
    return weights


@triton.jit
def _dequantize_kernel(
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    num_outputs: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    outputs = tl.minimum(outputs, num_outputs - 1)
    rows = outputs.to(tl.int64)
    inputs = tl.program_id(0) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :]
    values = load_weights(values_ptr, groups_ptr, outputs, inputs, num_outputs, INPUTS, GROUP, ROW)
    values *= tl.load(scales_ptr + outputs)
    tl.store(dense_ptr + rows * INPUTS + inputs, values, inputs < INPUTS)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    num_outputs, row = weight.values.shape
    dense = weight.scales.new_empty(num_outputs, weight.num_inputs, dtype=dtype)
    _dequantize_kernel[-(-weight.num_inputs // _TILE_INPUTS), -(-num_outputs // _TILE_OUTPUTS)](
        weight.values,
        weight.groups,
        weight.scales,
        dense,
        num_outputs,
        weight.num_inputs,
        weight.group_inputs,
        row,
        _TILE_OUTPUTS,
        _TILE_INPUTS,
    )
    return dense
