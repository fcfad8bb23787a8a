"""Writes an INT4 weight out in FP8, for W4A8's large steps.

Unpacking to FP8 inside the matmul is slower, since each tile of tokens would repeat the work.
"""

import torch
import triton
import triton.language as tl

from octavo_kernels.gemm.dequantizing_matmul import dequantize_block
from octavo_kernels.gemm.quantize_tokens import nearest_fp8
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, QuantizedWeight
from octavo_kernels.gemm.tiles import load_tile

_BLOCK = tl.constexpr(BLOCK_INPUTS)
_TILE_OUTPUTS = 64


@triton.jit
def _round_to_fp8_kernel(
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    num_outputs: int,
    num_inputs: int,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    block, first_output = tl.program_id(0), tl.program_id(1) * TILE_OUTPUTS
    rows = tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), num_outputs - 1)[:, None]
    first = block * _BLOCK
    DTYPE: tl.constexpr = groups_ptr.dtype.element_ty
    WORDS: tl.constexpr = _BLOCK // 4
    words = load_tile(
        values_ptr, first_output, block * WORDS, num_outputs, num_inputs // 4, TILE_OUTPUTS, WORDS
    )
    weights = dequantize_block(
        words, groups_ptr, rows, first, num_outputs, num_inputs, GROUP, DTYPE
    )
    inputs = first + tl.arange(0, _BLOCK)[None, :]
    rounded = nearest_fp8(weights.to(tl.float32))
    tl.store(rounded_ptr + rows.to(tl.int64) * num_inputs + inputs, rounded, inputs < num_inputs)


def round_to_fp8(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight must dequantise by block, and its inputs be whole runs."""
    shape = len(weight.values), weight.num_inputs
    values = weight.values.new_empty(shape, dtype=torch.float8_e4m3fn)
    _round_to_fp8_kernel[-(-shape[1] // BLOCK_INPUTS), -(-shape[0] // _TILE_OUTPUTS)](
        weight.values, weight.groups, values, *shape, weight.group_inputs, _TILE_OUTPUTS
    )
    # A matmul that starts early reads its weight before it waits. This ordinary launch comes
    # between, and starts only once the weight is complete.
    weight.scales.new_zeros(1)
    return QuantizedWeight(weight.num_inputs, values, weight.scales, None, True, None)
