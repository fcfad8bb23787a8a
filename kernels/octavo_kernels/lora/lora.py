"""LoRA over paged weights: a shrink kernel computes A x, and an expand kernel adds B of that.

A program takes a tile of tokens that share an adapter and loops to that module's true rank.
The tile count is read from the device, so one CUDA graph serves any mix of adapters.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.lora.pages import vector_offsets
from octavo_kernels.lora.tiles import RoutedLoraBatch, lora_tile_shape
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs, early_launch
from octavo_kernels.runtime.tensors import AddLora, LoraBatch, LoraLayer

# Beyond these counts, a program takes several tiles or runs of ranks in turn.
_SPARE_TILE_PROGRAMS = 32
_SPARE_ROUTED_PROGRAMS = 256
_MAX_EXPAND_PROGRAMS = 8192
_PARALLEL_RANKS = 64
# An expand program takes a run of outputs, over which it spreads the cost of finding its vectors.
# A run's length is a multiple of every tile's outputs.
_RUN_UNIT, _MAX_RUN_UNITS = 128, 4
# Layers with up to this many modules share one compiled kernel.
_USUAL_PARTS = 4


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
            a_rows = vector_offsets(table_ptr, first_a + ranks, is_rank, num_inputs, PAGE_ELEMENTS)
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


@triton.jit
def _load_shrunk(
    shrunk_ptrs: tl.tensor,  # [tokens, 1]
    is_live: tl.tensor,
    ranks: tl.tensor,
    rank: tl.tensor,
    rank_stride: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    is_stored = is_live & (ranks < tl.cdiv(rank, 16) * 16)[None, :]
    shrunk = tl.load(shrunk_ptrs + ranks[None, :], is_stored, 0.0)
    for split in tl.static_range(1, SPLITS):
        shrunk += tl.load(shrunk_ptrs + split * rank_stride + ranks[None, :], is_stored, 0.0)
    return shrunk


@triton.jit
def _expand_at_once(
    shrunk_rows: tl.tensor,  # [tokens, 1] pointers
    y_rows: tl.tensor,  # [tokens, 1] pointers
    is_live: tl.tensor,
    pages_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    first_b: tl.tensor,
    rank: tl.tensor,
    rank_stride: tl.tensor,
    width: tl.tensor,
    run_start: tl.tensor,
    run_end: tl.tensor,
    PAGE_ELEMENTS: tl.constexpr,
    RANKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds a module of up to RANKS ranks to a run of outputs."""
    ranks = tl.arange(0, RANKS)
    is_rank = ranks < rank
    b_rows = vector_offsets(page_table_ptr, first_b + ranks, is_rank, width, PAGE_ELEMENTS)
    await_inputs()
    shrunk = _load_shrunk(shrunk_rows, is_live, ranks, rank, rank_stride, SPLITS)
    shrunk = shrunk.to(pages_ptr.dtype.element_ty)
    for start in tl.range(run_start, run_end, TILE_OUTPUTS, num_stages=STAGES):
        columns = start + tl.arange(0, TILE_OUTPUTS)[None, :]
        inside = columns < width
        b = tl.load(pages_ptr + b_rows[:, None] + columns, is_rank[:, None] & inside, 0.0)
        y = tl.load(y_rows + columns, mask=is_live & inside, other=0.0)
        acc = tl.dot(shrunk, b, y.to(tl.float32), input_precision="ieee")
        tl.store(y_rows + columns, acc, mask=is_live & inside)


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
    widths: tl.tuple,
    run_outputs: int,
    rank_stride: int,
    table_stride: int,
    MODULES: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    IS_ROUTED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_RANKS: tl.constexpr,  # of a module that `_expand_at_once` does not take
    TILE_OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    RANK_SIZES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    run, part, width, part_start, y_stride = tl.program_id(0), 0, widths[0], 0, widths[0]
    for later in tl.static_range(1, len(widths)):
        if run >= tl.cdiv(width, run_outputs):
            run -= tl.cdiv(width, run_outputs)
            part, width, part_start = later, widths[later], y_stride
        y_stride += widths[later]
    run_start = run * run_outputs
    run_end = tl.minimum(run_start + run_outputs, width)
    lanes = tl.arange(0, TILE_TOKENS)[:, None]
    for tile in range(tl.program_id(1), tl.load(num_tiles_ptr), tl.num_programs(1)):
        slot = tl.load(tiles_ptr + tile * 4)
        is_live = lanes < tl.load(tiles_ptr + tile * 4 + 2)
        members = tl.load(tiles_ptr + tile * 4 + 1) + lanes
        rows = tl.load(members_ptr + members, mask=is_live, other=0).to(tl.int64)
        entry_ptr = directory_ptr + (slot * MODULES + first_module + part) * 4
        rank, first_b, gain = tl.load(entry_ptr), tl.load(entry_ptr + 2), tl.load(entry_ptr + 3)
        if IS_ROUTED:
            first_b += tl.load(tiles_ptr + tile * 4 + 3) * rank
        table_ptr = page_tables_ptr + slot * table_stride
        y_rows = y_ptr + rows * y_stride + part_start
        shrunk_rows = shrunk_ptr + (rows * num_parts + part) * SPLITS * rank_stride
        # A usual module's ranks fit one matmul, so the loop over its outputs can be pipelined.
        is_due = (rank > 0) | (gain >= 0)
        for index in tl.static_range(len(RANK_SIZES)):
            if is_due & (rank <= RANK_SIZES[index]) & (gain < 0):
                is_due = False
                _expand_at_once(
                    shrunk_rows,
                    y_rows,
                    is_live,
                    pages_ptr,
                    table_ptr,
                    first_b,
                    rank,
                    rank_stride,
                    width,
                    run_start,
                    run_end,
                    PAGE_ELEMENTS,
                    RANK_SIZES[index],
                    TILE_OUTPUTS,
                    SPLITS,
                    STAGES,
                )
        if is_due:
            await_inputs()
            for start in range(run_start, run_end, TILE_OUTPUTS):
                columns = start + tl.arange(0, TILE_OUTPUTS)[None, :]
                inside = columns < width
                acc = tl.load(y_rows + columns, mask=is_live & inside, other=0.0).to(tl.float32)
                # An offset may cancel a large bias, so it comes first.
                at = vector_offsets(table_ptr, gain + 1, True, width, PAGE_ELEMENTS)
                offset_mask = columns < tl.where(gain >= 0, width, 0)
                offsets = tl.load(pages_ptr + at + columns, offset_mask, 0.0).to(tl.float32)
                acc += offsets
                for first in range(0, rank, TILE_RANKS):
                    ranks = first + tl.arange(0, TILE_RANKS)
                    used = ranks < rank
                    b_rows = vector_offsets(table_ptr, first_b + ranks, used, width, PAGE_ELEMENTS)
                    b = tl.load(pages_ptr + b_rows[:, None] + columns, used[:, None] & inside, 0.0)
                    shrunk = _load_shrunk(shrunk_rows, is_live, ranks, rank, rank_stride, SPLITS)
                    acc = tl.dot(shrunk.to(b.dtype), b, acc, input_precision="ieee")
                if gain >= 0:
                    unbiased = acc - offsets
                    if bias_ptr is not None:
                        bias = tl.load(bias_ptr + part_start + columns, mask=inside, other=0.0)
                        unbiased -= bias.to(tl.float32)
                    at = vector_offsets(table_ptr, gain, True, width, PAGE_ELEMENTS)
                    acc += unbiased * tl.load(pages_ptr + at + columns, inside, 0.0).to(tl.float32)
                tl.store(y_rows + columns, acc, mask=is_live & inside)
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
        num_stages=shape.shrink_stages,
        # Both kernels read the tile list before they wait. A routed list was written by the
        # previous kernel, so this one must not start early.
        **({} if is_routed else early_launch(y.device)),
    )
    # A step of a few rows has too few tiles to fill the GPU with long runs.
    run_outputs = _RUN_UNIT * min(-(-num_rows // 2), _MAX_RUN_UNITS)
    num_runs = sum(-(-width // run_outputs) for width in layer.widths)
    _expand_kernel[(num_runs, min(tile_programs, -(-_MAX_EXPAND_PROGRAMS // num_runs)))](
        shrunk,
        y,
        layer.bias,
        *tables,
        *work,
        (*layer.widths, *[0] * (_USUAL_PARTS - num_parts)),
        run_outputs,
        *strides,
        is_routed,
        shape.tokens,
        shape.rank_sizes[-1],
        shape.outputs * 2 // y.element_size(),
        shape.num_splits,
        shape.rank_sizes,
        shape.expand_stages,
        num_warps=4,
        maxnreg=shape.expand_registers,
        num_stages=1,
        **early_launch(y.device),
    )


def bind_lora(batch: LoraBatch) -> AddLora:
    return partial(_add_lora, batch)
