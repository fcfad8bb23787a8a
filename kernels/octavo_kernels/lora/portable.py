"""The LoRA kernels for every card, dtype and size of step, and for embeddings and experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.elementwise.activation import apply_activation, is_gated
from octavo_kernels.lora.pages import find_outputs, load_entry, vector_offsets
from octavo_kernels.lora.tiles import (
    RoutedLoraBatch,
    count_tile_programs,
    lora_tile_shape,
    padded_widths,
)
from octavo_kernels.runtime.hardware import tile_width
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs, early_launch
from octavo_kernels.runtime.tensors import LoraBatch, LoraLayer

# Beyond these counts, a program takes several tiles or runs of ranks in turn.
_MAX_EXPAND_PROGRAMS = 8192
_PARALLEL_RANKS = 64
# An expand program takes a run of outputs, over which it spreads the cost of finding its vectors.
# A run's length is a multiple of every tile's outputs.
_RUN_UNIT, _MAX_RUN_UNITS = 128, 4


@triton.jit(do_not_specialize=["first_module", "num_parts", "rows_per_input"])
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
    rows_per_input: int,  # only for a routed batch
    rank_stride: int,
    table_stride: int,
    MODULES: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    IS_LOOKUP: tl.constexpr,
    IS_ROUTED: tl.constexpr,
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
        rank, first_a, _, _ = load_entry(directory_ptr, slot, first_module + part, MODULES)
        x_rows = rows
        if IS_ROUTED:
            first_a += tl.load(tiles_ptr + tile * 4 + 3) * rank
            x_rows = (rows.to(tl.int32) // rows_per_input).to(tl.int64)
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


class _Module(NamedTuple):
    """One adapter's module, and where a tile's rows have their values for it."""

    rank: tl.tensor
    first_b: tl.tensor
    gain: tl.tensor
    page_table_ptr: tl.tensor
    part_start: tl.tensor  # its first column of y
    shrunk_rows: tl.tensor  # [tokens, 1] pointers


class _Run(NamedTuple):
    """The tokens and outputs that an expand program takes."""

    y_rows: tl.tensor  # [tokens, 1] pointers
    out_rows: tl.tensor  # the same for the results, at the part's first column
    is_live: tl.tensor
    start: tl.tensor
    end: tl.tensor
    width: tl.tensor  # of the part
    pages_ptr: tl.tensor
    rank_stride: tl.tensor


@triton.jit
def _find_b(
    run: _Run, module: _Module, ranks: tl.tensor, PAGE_ELEMENTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pointer to each rank's row of B, and whether the module has that rank."""
    is_rank, numbers = ranks < module.rank, module.first_b + ranks
    at = vector_offsets(module.page_table_ptr, numbers, is_rank, run.width, PAGE_ELEMENTS)
    return run.pages_ptr + at[:, None], is_rank[:, None]


@triton.jit
def _load_shrunk(run: _Run, module: _Module, ranks: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    is_stored = run.is_live & (ranks < tl.cdiv(module.rank, 16) * 16)[None, :]
    ptrs = module.shrunk_rows + ranks[None, :]
    shrunk = tl.load(ptrs, is_stored, 0.0)
    for split in tl.static_range(1, SPLITS):
        shrunk += tl.load(ptrs + split * run.rank_stride, is_stored, 0.0)
    return shrunk.to(run.pages_ptr.dtype.element_ty)


@triton.jit
def _load_y(run: _Run, module: _Module, columns: tl.tensor) -> tl.tensor:
    mask = run.is_live & (columns < run.width)
    return tl.load(run.y_rows + module.part_start + columns, mask, 0.0).to(tl.float32)


@triton.jit
def _expand_at_once(
    run: _Run,
    module: _Module,
    up: _Module,
    PAGE_ELEMENTS: tl.constexpr,
    RANKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """Adds modules that have no gains and up to RANKS ranks, in a loop that can be pipelined."""
    ranks = tl.arange(0, RANKS)
    b_rows, is_rank = _find_b(run, module, ranks, PAGE_ELEMENTS)
    if is_gated(KIND):
        up_rows, is_up_rank = _find_b(run, up, ranks, PAGE_ELEMENTS)
    await_inputs()
    shrunk = _load_shrunk(run, module, ranks, SPLITS)
    if is_gated(KIND):
        up_shrunk = _load_shrunk(run, up, ranks, SPLITS)
    for start in tl.range(run.start, run.end, TILE_OUTPUTS, num_stages=STAGES):
        columns = start + tl.arange(0, TILE_OUTPUTS)[None, :]
        inside = columns < run.width
        b = tl.load(b_rows + columns, is_rank & inside, 0.0)
        out = tl.dot(shrunk, b, _load_y(run, module, columns), input_precision="ieee")
        if is_gated(KIND):
            b = tl.load(up_rows + columns, is_up_rank & inside, 0.0)
            ups = tl.dot(up_shrunk, b, _load_y(run, up, columns), input_precision="ieee")
            out = apply_activation(out, ups, KIND, 1.0, 0.0)
        tl.store(run.out_rows + columns, out, mask=run.is_live & inside)


@triton.jit
def _adapt(
    run: _Run,
    module: _Module,
    bias_ptr: tl.tensor,
    columns: tl.tensor,
    PAGE_ELEMENTS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Returns these outputs of a module of any rank, after any gains and offsets."""
    table_ptr, has_gain, inside = module.page_table_ptr, module.gain >= 0, columns < run.width
    # An offset may cancel a large bias, so it comes first.
    at = vector_offsets(table_ptr, module.gain + 1, has_gain, run.width, PAGE_ELEMENTS)
    offset_mask = columns < tl.where(has_gain, run.width, 0)
    offsets = tl.load(run.pages_ptr + at + columns, offset_mask, 0.0).to(tl.float32)
    acc = _load_y(run, module, columns) + offsets
    for first in range(0, module.rank, TILE_RANKS):
        ranks = first + tl.arange(0, TILE_RANKS)
        b_rows, is_rank = _find_b(run, module, ranks, PAGE_ELEMENTS)
        b = tl.load(b_rows + columns, is_rank & inside, 0.0)
        acc = tl.dot(_load_shrunk(run, module, ranks, SPLITS), b, acc, input_precision="ieee")
    if has_gain:
        unbiased = acc - offsets
        if bias_ptr is not None:
            unbiased -= tl.load(bias_ptr + module.part_start + columns, inside, 0.0).to(tl.float32)
        at = vector_offsets(table_ptr, module.gain, True, run.width, PAGE_ELEMENTS)
        acc += unbiased * tl.load(run.pages_ptr + at + columns, inside, 0.0).to(tl.float32)
    return acc


@triton.jit(do_not_specialize=["first_module", "num_parts"])
def _expand_kernel(
    shrunk_ptr: tl.tensor,
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # of the activation, if there is one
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
    TILE_TOKENS: tl.constexpr,
    TILE_RANKS: tl.constexpr,  # of a module that `_expand_at_once` does not take
    TILE_OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    RANK_SIZES: tl.constexpr,
    STAGES: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    y_stride, part, part_start, width, start = find_outputs(widths, tl.program_id(0), run_outputs)
    end = tl.minimum(start + run_outputs, width)
    lanes = tl.arange(0, TILE_TOKENS)[:, None]
    for tile in range(tl.program_id(1), tl.load(num_tiles_ptr), tl.num_programs(1)):
        slot = tl.load(tiles_ptr + tile * 4)
        is_live = lanes < tl.load(tiles_ptr + tile * 4 + 2)
        members = tl.load(tiles_ptr + tile * 4 + 1) + lanes
        rows = tl.load(members_ptr + members, mask=is_live, other=0).to(tl.int64)
        rank, _, first_b, gain = load_entry(directory_ptr, slot, first_module + part, MODULES)
        # This word is a routed tile's expert, and 0 in any other tile.
        first_b += tl.load(tiles_ptr + tile * 4 + 3) * rank
        table_ptr = page_tables_ptr + slot * table_stride
        shrunk_rows = shrunk_ptr + (rows * num_parts + part) * SPLITS * rank_stride
        module = _Module(rank, first_b, gain, table_ptr, part_start, shrunk_rows)
        y_rows = y_ptr + rows * y_stride
        if is_gated(KIND):
            rank, _, first_b, gain = load_entry(directory_ptr, slot, first_module + 1, MODULES)
            up = _Module(rank, first_b, gain, table_ptr, width, shrunk_rows + SPLITS * rank_stride)
            out_rows = out_ptr + rows * width
        else:
            up, out_rows = module, y_rows + part_start
        run = _Run(y_rows, out_rows, is_live, start, end, width, pages_ptr, rank_stride)
        rank, has_gain = tl.maximum(module.rank, up.rank), (module.gain >= 0) | (up.gain >= 0)
        is_due = (rank > 0) | has_gain | is_gated(KIND)
        for index in tl.static_range(len(RANK_SIZES)):
            if is_due & (rank <= RANK_SIZES[index]) & ~has_gain:
                is_due = False
                _expand_at_once(
                    run,
                    module,
                    up,
                    PAGE_ELEMENTS,
                    RANK_SIZES[index],
                    TILE_OUTPUTS,
                    SPLITS,
                    STAGES,
                    KIND,
                )
        if is_due:
            await_inputs()
            for first in range(start, end, TILE_OUTPUTS):
                columns = first + tl.arange(0, TILE_OUTPUTS)[None, :]
                out = _adapt(run, module, bias_ptr, columns, PAGE_ELEMENTS, TILE_RANKS, SPLITS)
                if is_gated(KIND):
                    ups = _adapt(run, up, bias_ptr, columns, PAGE_ELEMENTS, TILE_RANKS, SPLITS)
                    out = apply_activation(out, ups, KIND, 1.0, 0.0)
                tl.store(out_rows + columns, out, mask=is_live & (columns < width))
    await_in_first_program()


def add_lora(
    batch: LoraBatch, layer: LoraLayer, x: Tensor, y: Tensor, kind: str, out: Tensor | None
) -> None:
    """With a `kind` of gated activation, this writes that to `out` and leaves y as it is."""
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
    tile_programs = count_tile_programs(batch, num_rows)
    rank_programs = -(-min(rank_stride, _PARALLEL_RANKS) // shape.ranks)
    _shrink_kernel[(rank_programs, num_parts * shape.num_splits, tile_programs)](
        x,
        shrunk,
        *tables,
        *work,
        layer.num_inputs,
        num_rows // len(x),
        *strides,
        x.ndim == 1,
        is_routed,
        tile_width(shape.tokens),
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
    num_runs = sum(-(-width // run_outputs) for width in layer.widths[: 1 if kind else None])
    _expand_kernel[(num_runs, min(tile_programs, -(-_MAX_EXPAND_PROGRAMS // num_runs)))](
        shrunk,
        y,
        layer.bias,
        out,
        *tables,
        *work,
        padded_widths(layer),
        run_outputs,
        *strides,
        tile_width(shape.tokens),
        shape.rank_sizes[-1],
        # Gates and ups share the room of one tile.
        shape.outputs * (1 if kind else 2) // y.element_size(),
        shape.num_splits,
        shape.rank_sizes,
        shape.expand_stages,
        kind,
        num_warps=4,
        maxnreg=shape.expand_registers,
        num_stages=1,
        **early_launch(y.device),
    )
