"""LoRA over paged weights: a shrink kernel computes A x, and an expand kernel adds B of that.

A program takes a tile of tokens that share an adapter and loops to that module's true rank.
The tile count is read from the device, so one CUDA graph serves any mix of adapters.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.lora.tiles import RoutedLoraBatch, lora_tile_shape
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs, early_launch
from octavo_kernels.runtime.tensors import AddLora, LoraBatch, LoraLayer

# Beyond these counts, a program takes several tiles or runs of ranks in turn.
_SPARE_TILE_PROGRAMS = 32
_SPARE_ROUTED_PROGRAMS = 256
_MAX_EXPAND_PROGRAMS = 8192
_PARALLEL_RANKS = 64


@triton.jit
def _vector_offsets(
    page_table_ptr: tl.tensor,
    numbers: tl.tensor,
    is_used: tl.tensor,
    width: tl.tensor,
    PAGE_ELEMENTS: tl.constexpr,
) -> tl.tensor:
    length = (width + 15) // 16
    per_page = PAGE_ELEMENTS // 16 // length
    pages = tl.load(page_table_ptr + numbers // per_page, mask=is_used, other=0).to(tl.int64)
    return (pages * (PAGE_ELEMENTS // 16) + numbers % per_page * length) * 16


@triton.jit(do_not_specialize=["first_module", "num_parts"])
def _shrink_kernel(
    x_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,  # float32 [rows, parts, splits, rank_stride]
    pages_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    directory_ptr: tl.tensor,
    num_tiles_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    first_module: int,
    num_parts: int,
    num_inputs: int,
    rank_stride: int,
    table_stride: int,
    MODULES: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    IS_LOOKUP: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    part, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    split_inputs = tl.cdiv(num_inputs, SPLITS * TILE_INPUTS) * TILE_INPUTS
    end = tl.minimum((split + 1) * split_inputs, num_inputs)
    lanes = tl.arange(0, TILE_TOKENS)
    for tile in range(tl.program_id(2), tl.load(num_tiles_ptr), tl.num_programs(2)):
        slot = tl.load(tiles_ptr + tile * 4)
        is_live = lanes < tl.load(tiles_ptr + tile * 4 + 2)
        members = tl.load(tiles_ptr + tile * 4 + 1) + lanes
        rows = tl.load(members_ptr + members, mask=is_live, other=0).to(tl.int64)
        entry_ptr = directory_ptr + (slot * MODULES + first_module + part) * 4
        rank, first_a = tl.load(entry_ptr), tl.load(entry_ptr + 1)
        x_rows = rows
        if IS_ROUTED:
            first_a += tl.load(tiles_ptr + tile * 4 + 3) * rank
            x_rows = rows // ROWS_PER_INPUT
        table_ptr = page_tables_ptr + slot * table_stride
        for first in range(tl.program_id(0) * TILE_RANKS, rank, tl.num_programs(0) * TILE_RANKS):
            ranks = first + tl.arange(0, TILE_RANKS)
            is_rank = ranks < rank
            a_rows = _vector_offsets(table_ptr, first_a + ranks, is_rank, num_inputs, PAGE_ELEMENTS)
            is_output = is_live[:, None] & is_rank[None, :]
            await_inputs()
            if IS_LOOKUP:
                token_ids = tl.load(x_ptr + rows)
                a_ptrs = pages_ptr + a_rows[None, :] + token_ids[:, None]
                acc = tl.load(a_ptrs, mask=is_output, other=0.0).to(tl.float32)
                acc = tl.where(split == 0, acc, 0.0)
            else:
                acc = tl.zeros((TILE_TOKENS, TILE_RANKS), tl.float32)
                for start in range(split * split_inputs, end, TILE_INPUTS):
                    inputs = start + tl.arange(0, TILE_INPUTS)[None, :]
                    inside = inputs < num_inputs
                    x_ptrs = x_ptr + x_rows[:, None] * num_inputs + inputs
                    x = tl.load(x_ptrs, mask=is_live[:, None] & inside, other=0.0)
                    a_ptrs = pages_ptr + a_rows[:, None] + inputs
                    a = tl.load(a_ptrs, mask=is_rank[:, None] & inside, other=0.0)
                    acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
            # Whole tiles of ranks are stored, padded with 0, so that the expand can use wide loads.
            out_rows = ((rows * num_parts + part) * SPLITS + split) * rank_stride
            tl.store(shrunk_ptr + out_rows[:, None] + ranks[None, :], acc, mask=is_live[:, None])
    await_in_first_program()


@triton.jit(do_not_specialize=["first_module", "num_parts"])
def _expand_kernel(
    shrunk_ptr: tl.tensor,
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    directory_ptr: tl.tensor,
    num_tiles_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    first_module: int,
    num_parts: int,
    first_width: int,
    second_width: int,
    third_width: int,
    rank_stride: int,
    table_stride: int,
    MODULES: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    block, part, width, part_start = tl.program_id(0), 0, first_width, 0
    if block >= tl.cdiv(width, TILE_OUTPUTS):
        block -= tl.cdiv(width, TILE_OUTPUTS)
        part, width, part_start = 1, second_width, first_width
        if block >= tl.cdiv(width, TILE_OUTPUTS):
            block -= tl.cdiv(width, TILE_OUTPUTS)
            part, width, part_start = 2, third_width, first_width + second_width
    columns = block * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    inside = columns < width
    y_stride = first_width + second_width + third_width
    lanes = tl.arange(0, TILE_TOKENS)
    for tile in range(tl.program_id(1), tl.load(num_tiles_ptr), tl.num_programs(1)):
        slot = tl.load(tiles_ptr + tile * 4)
        is_live = lanes < tl.load(tiles_ptr + tile * 4 + 2)
        members = tl.load(tiles_ptr + tile * 4 + 1) + lanes
        rows = tl.load(members_ptr + members, mask=is_live, other=0).to(tl.int64)
        entry_ptr = directory_ptr + (slot * MODULES + first_module + part) * 4
        rank, first_b, gain = tl.load(entry_ptr), tl.load(entry_ptr + 2), tl.load(entry_ptr + 3)
        if IS_ROUTED:
            first_b += tl.load(tiles_ptr + tile * 4 + 3) * rank
        if rank > 0:
            table_ptr = page_tables_ptr + slot * table_stride
            y_ptrs = y_ptr + rows[:, None] * y_stride + part_start + columns[None, :]
            is_output = is_live[:, None] & inside[None, :]
            await_inputs()
            y = tl.load(y_ptrs, mask=is_output, other=0.0)
            acc = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
            shrunk_rows = (rows * num_parts + part) * SPLITS * rank_stride
            for first in range(0, rank, TILE_RANKS):
                ranks = first + tl.arange(0, TILE_RANKS)
                is_rank = ranks < rank
                b_rows = _vector_offsets(table_ptr, first_b + ranks, is_rank, width, PAGE_ELEMENTS)
                b_ptrs = pages_ptr + b_rows[:, None] + columns[None, :]
                b = tl.load(b_ptrs, mask=is_rank[:, None] & inside[None, :], other=0.0)
                shrunk_ptrs = shrunk_ptr + shrunk_rows[:, None] + ranks[None, :]
                shrunk = tl.zeros((TILE_TOKENS, TILE_RANKS), tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(shrunk_ptrs + split * rank_stride, is_live[:, None], 0.0)
                acc = tl.dot(shrunk.to(b.dtype), b, acc, input_precision="ieee")
            acc += y.to(tl.float32)
            if gain >= 0:
                gains_ptr = pages_ptr + _vector_offsets(table_ptr, gain, True, width, PAGE_ELEMENTS)
                gains = tl.load(gains_ptr + columns, mask=inside, other=0.0).to(tl.float32)
                unbiased = acc
                if bias_ptr is not None:
                    bias = tl.load(bias_ptr + part_start + columns, mask=inside, other=0.0)
                    unbiased = acc - bias.to(tl.float32)[None, :]
                acc += unbiased * gains[None, :]
            tl.store(y_ptrs, acc, mask=is_output)
    await_in_first_program()


def _add_lora(batch: LoraBatch, layer: LoraLayer, x: Tensor, y: Tensor) -> None:
    pool, num_rows, num_parts = batch.pool, len(y), len(layer.widths)
    shape = lora_tile_shape(num_rows)
    rank_stride = -(-layer.max_rank // shape.ranks) * shape.ranks
    shrunk = y.new_empty(num_rows, num_parts, shape.num_splits, rank_stride, dtype=torch.float32)
    tables = (pool.pages, pool.page_tables, pool.directory)
    work = (batch.num_tiles, batch.tiles, batch.members, layer.first_module, num_parts)
    strides = (
        rank_stride,
        pool.page_tables.stride(0),
        pool.directory.shape[1],
        pool.pages.stride(0),
    )
    is_routed = isinstance(batch, RoutedLoraBatch)
    num_spare = _SPARE_ROUTED_PROGRAMS if is_routed else _SPARE_TILE_PROGRAMS
    tile_programs = min(num_rows, num_rows // shape.tokens + num_spare)
    rank_programs = -(-min(rank_stride, _PARALLEL_RANKS) // shape.ranks)
    _shrink_kernel[(rank_programs, num_parts * shape.num_splits, tile_programs)](
        x,
        shrunk,
        *tables,
        *work,
        layer.num_inputs,
        *strides,
        x.ndim == 1,
        is_routed,
        num_rows // len(x),
        shape.tokens,
        shape.ranks,
        # A float32 tile has half the inputs, to fit the same shared memory.
        shape.inputs * 2 // y.element_size(),
        shape.num_splits,
        num_warps=shape.shrink_warps,
        num_stages=3,
        # Both kernels read the tile list before they wait. A routed list was written by the
        # previous kernel, so this one must not start early.
        **({} if is_routed else early_launch(y.device)),
    )
    num_blocks = sum(-(-width // shape.outputs) for width in layer.widths)
    _expand_kernel[(num_blocks, min(tile_programs, -(-_MAX_EXPAND_PROGRAMS // num_blocks)))](
        shrunk,
        y,
        layer.bias,
        *tables,
        *work,
        *(*layer.widths, 0, 0)[:3],
        *strides,
        is_routed,
        shape.tokens,
        shape.ranks,
        shape.outputs,
        shape.num_splits,
        num_warps=shape.expand_warps,
        num_stages=1,
        **early_launch(y.device),
    )


def bind_lora(batch: LoraBatch) -> AddLora:
    return partial(_add_lora, batch)
