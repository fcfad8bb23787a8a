"""The grouped matmul for any card, shape and format of weights.

A program multiplies one tile of an expert's pairs by a block of that expert's outputs. It gathers
the pairs' inputs as it loads them, and applies the activation before it stores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.elementwise.activation import (
    activation_constants,
    apply_activation,
    is_gated,
    operand_row,
)
from octavo_kernels.gemm.dequantize import load_weights
from octavo_kernels.gemm.dequantizing_matmul import dequantize_block, finish_dot
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, FP8_BLOCK, RUN_INPUTS
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.operand import Operand
from octavo_kernels.moe.tiles import SortedRouting
from octavo_kernels.runtime.overlap import await_inputs_alone, early_launch

# This many tiles take each block of outputs together, and so share its weights in the L2 cache.
_BAND_TILES = tl.constexpr(8)
_FP8_BLOCK = tl.constexpr(FP8_BLOCK)


class _Tile(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def place_work(number: int, num_tiles: int, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tile of pairs and the block of outputs that a piece of work stands for."""
    first_tile = number // (_BAND_TILES * BLOCKS) * _BAND_TILES
    place = number % (_BAND_TILES * BLOCKS)
    band_size = tl.minimum(num_tiles - first_tile, _BAND_TILES)
    return first_tile + place % band_size, place // band_size


@triton.jit(do_not_specialize=["num_tiles"])
def _grouped_matmul_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_tiles: int,
    ROWS: tl.constexpr,  # of all the experts together
    OUTPUTS: tl.constexpr,  # of one expert
    INPUTS: tl.constexpr,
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
    WIDTH: tl.constexpr = OUTPUTS // 2 if is_gated(KIND) else OUTPUTS
    BLOCKS: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile, block = place_work(tl.program_id(0), num_tiles, BLOCKS)
    await_inputs_alone()
    tile_ptr, lanes = tiles_ptr + tile * 4, tl.arange(0, TILE_PAIRS)[:, None]
    expert, first, count = tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    if count == 0:
        return
    pairs = tl.load(members_ptr + first + lanes, lanes < count, 0).to(tl.int64)
    outputs = (block * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)) % OUTPUTS
    if is_gated(KIND):
        # Each gate output then lies beside the up output that it multiplies.
        outputs = operand_row(outputs // 2, outputs % 2, WIDTH, KIND)
    rows = (expert * OUTPUTS + outputs)[:, None]
    x_ptrs = x_ptr + pairs // PAIRS_PER_INPUT * INPUTS

    # The weight is the left operand, which the tensor cores can take from registers.
    acc = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    for turn in range((INPUTS + TILE_INPUTS - 1) // TILE_INPUTS):
        start = turn * TILE_INPUTS
        inputs = (start + tl.arange(0, TILE_INPUTS))[None, :]
        x = tl.load(x_ptrs + inputs, (lanes < count) & (inputs < INPUTS), 0.0)
        if scales_ptr is None or BY_BLOCK:
            COLUMNS: tl.constexpr = TILE_INPUTS // PACKING
            columns = (turn * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            weight = tl.load(values_ptr + rows.to(tl.int64) * ROW + columns, columns < ROW, 0.0)
            if BY_BLOCK:
                weight = dequantize_block(
                    weight, groups_ptr, rows, start, ROWS, INPUTS, GROUP, DTYPE
                )
        else:
            weight = load_weights(values_ptr, groups_ptr, rows, inputs, ROWS, INPUTS, GROUP, ROW)
        if block_scales_ptr is not None:
            blocks = rows // _FP8_BLOCK * (INPUTS // _FP8_BLOCK) + start // _FP8_BLOCK
            sums = tl.dot(weight.to(DTYPE), x.T, input_precision="ieee")
            acc += sums * tl.load(block_scales_ptr + blocks)
        else:
            acc = tl.dot(weight.to(DTYPE), x.T, acc, input_precision="ieee")
            if scales_ptr is not None:
                acc = finish_dot(acc)

    if scales_ptr is not None:
        acc *= tl.load(scales_ptr + rows)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows)
    gate, y = acc.T, acc.T
    if is_gated(KIND):
        gate, y = y.reshape(TILE_PAIRS, TILE_OUTPUTS // 2, 2).split()
    y = apply_activation(gate, y, KIND, SLOPE, LIMIT)
    stored = (block * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    tl.store(y_ptr + pairs * WIDTH + stored, y, (lanes < count) & (stored < WIDTH))


def _choose_tile(x: Tensor, weight: Operand, tile_pairs: int, by_block: bool) -> _Tile:
    if weight.scales is not None:
        # Each warp takes 16 rows of the left operand, and Hopper at least 64 in all.
        outputs = max(tile_pairs, 64)
        return _Tile(outputs, BLOCK_INPUTS if by_block else RUN_INPUTS, outputs // 16, 3)
    # With few pairs for each expert the matmul only streams weights, which takes many programs.
    outputs, input_bytes = (64, 256) if tile_pairs <= 32 else (128, 128)
    return _Tile(outputs, input_bytes // x.element_size(), 4, 4)


def portable_grouped_matmul(
    x: Tensor, weight: Operand, routing: SortedRouting, epilogue: Epilogue, y: Tensor
) -> None:
    # The other way fetches a scale for each value, which is slower and works for any weight.
    by_block = x.dtype != torch.float32 and weight.dequantizes_by_block
    tile, num_tiles = _choose_tile(x, weight, routing.tile_pairs, by_block), len(routing.tiles)
    _grouped_matmul_kernel[(num_tiles * -(-weight.num_outputs // tile.outputs),)](
        x, weight.values, weight.groups, weight.block_scales, weight.scales, epilogue.bias, y,
        routing.members, routing.tiles, num_tiles, len(weight.values), weight.num_outputs,
        x.shape[1], weight.values.shape[1], weight.group_inputs, weight.packing, len(y) // len(x),
        by_block, routing.tile_pairs, tile.outputs, tile.inputs,
        **activation_constants(epilogue.activation), num_warps=tile.warps, num_stages=tile.stages,
        **early_launch(x.device),
    )  # fmt: skip
