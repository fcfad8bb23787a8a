"""The grouped matmuls of a mixture of experts, with plain or quantised weights.

A program multiplies one tile of an expert's pairs by a block of that expert's outputs. It gathers
the pairs' inputs as it loads them, and can apply the gated activation before it stores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gemm.dequantize import load_weights
from octavo_kernels.gemm.dequantizing_matmul import BLOCK_INPUTS, dequantize_block, finish_dot
from octavo_kernels.gemm.quantized_weight import RUN_INPUTS, QuantizedWeight
from octavo_kernels.moe.activation import (
    activation_constants,
    apply_activation,
    is_gated,
    operand_row,
)
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.experts import mix_experts
from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.overlap import await_inputs_alone, early_launch

# This many tiles take each block of outputs together, and so share its weights in the L2 cache.
_BAND_TILES = tl.constexpr(8)
# A quantised weight is the left operand, of which each warp takes 16 rows and Hopper at least 64.
_MIN_QUANTIZED_OUTPUTS = 64
_OUTPUTS_PER_WARP = 16


@triton.jit
def _find_work(
    tiles_ptr: tl.tensor, num_tiles: int, OUTPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr
) -> tl.tuple:
    """Returns the program's expert, first member, number of members and block of outputs."""
    BAND_PROGRAMS: tl.constexpr = _BAND_TILES * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    first_tile = tl.program_id(0) // BAND_PROGRAMS * _BAND_TILES
    place, band_size = (
        tl.program_id(0) % BAND_PROGRAMS,
        tl.minimum(num_tiles - first_tile, _BAND_TILES),
    )
    tile_ptr, block = tiles_ptr + (first_tile + place % band_size) * 4, place // band_size
    await_inputs_alone()
    return tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2), block


@triton.jit
def _load_pairs(
    members_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, TILE_PAIRS: tl.constexpr
) -> tl.tuple:
    """Returns the tile's pairs and which of them are real, each [TILE_PAIRS, 1]."""
    lanes = tl.arange(0, TILE_PAIRS)
    is_live = (lanes < count)[:, None]
    return tl.load(members_ptr + first + lanes, mask=lanes < count, other=0).to(tl.int64)[
        :, None
    ], is_live


@triton.jit
def _block_outputs(
    block: tl.tensor, OUTPUTS: tl.constexpr, KIND: tl.constexpr, TILE_OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Returns the rows of the expert's matrix that make up a block. Past the end they wrap."""
    outputs = (block * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)) % OUTPUTS
    if is_gated(KIND):
        # Each gate output then lies beside the up output that it multiplies.
        outputs = operand_row(outputs // 2, outputs % 2, OUTPUTS // 2, KIND)
    return outputs


@triton.jit
def _store_block(
    y: tl.tensor,  # [pairs, outputs of the block]
    y_ptr: tl.tensor,
    pairs: tl.tensor,
    is_live: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS // 2 if is_gated(KIND) else OUTPUTS
    COLUMNS: tl.constexpr = y.shape[1] // 2 if is_gated(KIND) else y.shape[1]
    gate = y
    if is_gated(KIND):
        gate, y = tl.split(tl.reshape(y, (y.shape[0], COLUMNS, 2)))
    y = apply_activation(gate, y, KIND, SLOPE, LIMIT)
    columns = (block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    y_ptrs = y_ptr + pairs * WIDTH + columns
    tl.store(y_ptrs, y, mask=is_live & (columns < WIDTH))


@triton.jit(do_not_specialize=["num_tiles"])
def _grouped_matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_tiles: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # of one expert's matrix
    PAIRS_PER_INPUT: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    expert, first, count, block = _find_work(tiles_ptr, num_tiles, OUTPUTS, TILE_OUTPUTS)
    if count == 0:
        return
    pairs, is_live = _load_pairs(members_ptr, first, count, TILE_PAIRS)
    outputs = _block_outputs(block, OUTPUTS, KIND, TILE_OUTPUTS)
    inputs = tl.arange(0, TILE_INPUTS)
    x_ptrs = x_ptr + pairs // PAIRS_PER_INPUT * INPUTS + inputs[None, :]
    weight_ptrs = weight_ptr + (expert.to(tl.int64) * OUTPUTS + outputs)[None, :] * INPUTS
    weight_ptrs += inputs[:, None]
    acc = tl.zeros((TILE_PAIRS, TILE_OUTPUTS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        if INPUTS % TILE_INPUTS == 0:
            x = tl.load(x_ptrs + start, mask=is_live, other=0.0)
            weight = tl.load(weight_ptrs + start)
        else:
            inside = start + inputs < INPUTS
            x = tl.load(x_ptrs + start, mask=is_live & inside[None, :], other=0.0)
            weight = tl.load(weight_ptrs + start, mask=inside[:, None], other=0.0)
        acc = tl.dot(x, weight, acc, input_precision="ieee")
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert * OUTPUTS + outputs)[None, :]
    _store_block(acc, y_ptr, pairs, is_live, block, OUTPUTS, KIND, SLOPE, LIMIT)


@triton.jit(do_not_specialize=["num_tiles"])
def _quantized_grouped_matmul_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_tiles: int,
    num_rows: int,  # of all the experts together
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW: tl.constexpr,
    GROUP: tl.constexpr,
    PACKING: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    expert, first, count, block = _find_work(tiles_ptr, num_tiles, OUTPUTS, TILE_OUTPUTS)
    if count == 0:
        return
    pairs, is_live = _load_pairs(members_ptr, first, count, TILE_PAIRS)
    rows = (expert * OUTPUTS + _block_outputs(block, OUTPUTS, KIND, TILE_OUTPUTS))[:, None]
    x_ptrs = x_ptr + pairs // PAIRS_PER_INPUT * INPUTS
    acc = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    for turn in range((INPUTS + TILE_INPUTS - 1) // TILE_INPUTS):
        start = turn * TILE_INPUTS
        inputs = (start + tl.arange(0, TILE_INPUTS))[None, :]
        if BY_BLOCK:
            columns = (turn * (TILE_INPUTS // PACKING) + tl.arange(0, TILE_INPUTS // PACKING))[
                None, :
            ]
            values = tl.load(values_ptr + rows.to(tl.int64) * ROW + columns, columns < ROW, 0.0)
            weight = dequantize_block(
                values, groups_ptr, rows, start, num_rows, INPUTS, GROUP, DTYPE
            )
        else:
            weight = load_weights(
                values_ptr, groups_ptr, rows, inputs, num_rows, INPUTS, GROUP, ROW
            )
        x = tl.load(x_ptrs + inputs, is_live & (inputs < INPUTS), 0.0)
        acc = finish_dot(tl.dot(weight.to(DTYPE), x.T, acc, input_precision="ieee"))
    acc *= tl.load(scales_ptr + rows)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows)
    _store_block(acc.T, y_ptr, pairs, is_live, block, OUTPUTS, KIND, SLOPE, LIMIT)


def grouped_matmul(x: Tensor, weight: Tensor, routing: Routing, epilogue: Epilogue) -> Tensor:
    num_outputs, shape = len(weight) // routing.num_experts, routing.shape
    num_pairs, num_tiles = len(routing.members), len(routing.tiles)
    y = x.new_empty(num_pairs, epilogue.width(num_outputs))
    _grouped_matmul_kernel[(num_tiles * -(-num_outputs // shape.outputs),)](
        x,
        weight,
        epilogue.bias,
        y,
        routing.members,
        routing.tiles,
        num_tiles,
        weight.shape[1],
        num_outputs,
        num_pairs // len(x),
        shape.pairs,
        shape.outputs,
        shape.input_bytes // x.element_size(),
        num_warps=shape.num_warps,
        num_stages=shape.num_stages,
        **activation_constants(epilogue.activation),
        **early_launch(x.device),
    )
    return y if epilogue.shares is None else mix_experts(y, epilogue.shares, routing)


def quantized_grouped_matmul(
    x: Tensor, weight: QuantizedWeight, routing: Routing, epilogue: Epilogue
) -> Tensor:
    num_rows, row_size = weight.values.shape
    num_outputs, tile_pairs = num_rows // routing.num_experts, routing.shape.pairs
    num_pairs, num_tiles = len(routing.members), len(routing.tiles)
    y = x.new_empty(num_pairs, epilogue.width(num_outputs))
    # The other way fetches a scale for each value, which is slower and works for any weight.
    by_block = x.dtype != torch.float32 and weight.group_inputs % RUN_INPUTS == 0
    tile_outputs = max(tile_pairs, _MIN_QUANTIZED_OUTPUTS)
    _quantized_grouped_matmul_kernel[(num_tiles * -(-num_outputs // tile_outputs),)](
        x,
        weight.values,
        weight.groups,
        weight.scales,
        epilogue.bias,
        y,
        routing.members,
        routing.tiles,
        num_tiles,
        num_rows,
        weight.num_inputs,
        num_outputs,
        row_size,
        weight.group_inputs,
        weight.packing,
        num_pairs // len(x),
        by_block,
        tile_pairs,
        tile_outputs,
        BLOCK_INPUTS if by_block else RUN_INPUTS,
        num_warps=tile_outputs // _OUTPUTS_PER_WARP,
        num_stages=3,
        **activation_constants(epilogue.activation),
        **early_launch(x.device),
    )
    return y if epilogue.shares is None else mix_experts(y, epilogue.shares, routing)
