"""The LoRA kernels for steps of up to a few hundred tokens on Hopper, in Gluon.

Such a step is bound by reading the adapters, and by the wait between one kernel and the next. So:

- Weights go from memory straight into the tensor cores' registers. They are the left operand, and
  the tokens fill the narrow side. Staging them in shared memory would take longer than the read.
- A program loads its weights before it waits for the previous kernel.
- If x is known to be complete, the shrink runs beside the end of the base matmul. For one or two
  tokens the same kernel expands too, and only the addition to y is left for afterwards.

The shrink is split along its inputs, and the expand sums the splits in order, so results repeat.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from octavo_kernels.elementwise.activation import apply_activation, is_gated
from octavo_kernels.lora.pages import (
    UNIT,
    find_outputs,
    load_entry,
    load_index,
    vector_offsets,
    vector_units,
)
from octavo_kernels.lora.tiles import (
    RoutedLoraBatch,
    count_tile_programs,
    lora_tile_shape,
    padded_widths,
)
from octavo_kernels.runtime.hardware import MAX_MATVEC_TOKENS, is_hopper
from octavo_kernels.runtime.overlap import early_launch
from octavo_kernels.runtime.pipeline import sync_warps
from octavo_kernels.runtime.tensors import LoraBatch, LoraLayer


class _Tuning(NamedTuple):
    """The shrink's sizes. In each round, a warp multiplies `warp_inputs` of 16 rows of A."""

    max_tokens: int
    num_splits: int
    warp_inputs: int
    rounds_ahead: int  # of A's loads
    registers: int  # A limit lets more programs share an SM.


# Warm-up runs a step of each of these sizes. Larger steps are faster with the portable kernels.
_TUNINGS = (
    _Tuning(MAX_MATVEC_TOKENS, 8, 64, 4, 168),
    _Tuning(64, 8, 32, 2, 80),
    _Tuning(512, 4, 64, 4, 168),
)
_EXPAND_REGISTERS, _GATED_REGISTERS = 128, 168
_WARPS = gl.constexpr(4)
# An expand program takes this many outputs: eight for each of the eight rows of a warp's lanes.
_OUTPUTS = gl.constexpr(64 * _WARPS.value)
# This many of a module's ranks are shrunk side by side, and can be expanded at once.
_USUAL_RANKS = gl.constexpr(64)
# A shrink program takes a group of this many ranks, and pads it with 0.
_RANK_GROUP = gl.constexpr(16)


@dataclass(frozen=True)
class _Sizes:
    """The kernels' compile-time constants."""

    modules: gl.constexpr
    page_elements: gl.constexpr
    tokens: gl.constexpr
    splits: gl.constexpr
    # The rest are the shrink's.
    inputs: gl.constexpr
    warp_inputs: gl.constexpr
    rounds_ahead: gl.constexpr


@gluon.constexpr_function
def _sizes(values: tuple[int, ...]) -> _Sizes:
    return _Sizes(*map(gl.constexpr, values))


class _Work(NamedTuple):
    """The arguments that all the kernels have."""

    shrunk_ptr: gl.tensor  # float32 [rows, parts, splits, rank_stride]
    first_module: gl.tensor
    num_parts: gl.tensor
    rank_stride: gl.tensor
    table_stride: gl.tensor
    pages_ptr: gl.tensor
    page_tables_ptr: gl.tensor
    directory_ptr: gl.tensor
    num_tiles_ptr: gl.tensor
    tiles_ptr: gl.tensor
    members_ptr: gl.tensor


class _Tile(NamedTuple):
    slot: gl.tensor
    first_member: gl.tensor
    num_members: gl.tensor


class _Module(NamedTuple):
    """One adapter's module, which is one part of the layer."""

    part: gl.tensor
    page_table_ptr: gl.tensor
    rank: gl.tensor
    first_a: gl.tensor
    first_b: gl.tensor
    gain: gl.tensor


class _Outputs(NamedTuple):
    """The columns of y that an expand program takes."""

    y_stride: gl.tensor
    part: gl.tensor
    part_start: gl.tensor
    width: gl.tensor  # of the part
    first: gl.tensor  # within the part


class _Block(NamedTuple):
    """One tile's rows of an expand program's columns of y."""

    tile: _Tile
    outputs: _Outputs
    columns: gl.tensor
    y_ptrs: gl.tensor
    mask: gl.tensor


@gluon.constexpr_function
def _powers_of_two(first: int, stop: int) -> list[int]:
    return [1 << it for it in range(first.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def _rows_layout(rows: int) -> Any:
    """Lays out rows of B or y, so that a thread has runs of 16 bytes and `_times` moves nothing."""
    registers = [[0, 1], [0, 2], [0, 4], [1, 0], *([it, 0] for it in _powers_of_two(8, rows))]
    lanes = [[2, 0], [4, 0], [0, 8], [0, 16], [0, 32]]
    warps = [[0, it] for it in _powers_of_two(64, _OUTPUTS.value)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, _OUTPUTS.value])


@gluon.constexpr_function
def _sums_layout(tokens: int, ranks: int) -> Any:
    """Lays out [terms, tokens, ranks] so that each sum's terms are in one thread."""
    run = min(tokens * ranks // (32 * _WARPS.value), 4)
    across = ranks // run
    return gl.BlockedLayout([1, 1, run], [1, 32 // across, across], [1, _WARPS.value, 1], [2, 1, 0])


@gluon.constexpr_function
def _along(axis: int, layout: Any) -> Any:
    """Returns the layout of one axis of a tensor that has three."""
    first, second = (it for it in range(3) if it != axis)
    return gl.SliceLayout(first, gl.SliceLayout(second, layout))


@gluon.jit
def _load_tile(work: _Work, number: gl.tensor, is_there: gl.tensor) -> _Tile:
    ptr = work.tiles_ptr + number * 4
    return _Tile(
        load_index(ptr, is_there, 0),
        load_index(ptr + 1, is_there, 0),
        load_index(ptr + 2, is_there, 0),
    )


@gluon.jit
def _load_module(work: _Work, tile: _Tile, part: gl.tensor, S: gl.constexpr) -> _Module:
    entry = load_entry(work.directory_ptr, tile.slot, work.first_module + part, S.modules)
    return _Module(part, work.page_tables_ptr + tile.slot * work.table_stride, *entry)


@gluon.jit
def _load_rows(work: _Work, tile: _Tile, S: gl.constexpr, LAYOUT: gl.constexpr) -> Any:
    """Returns the row of each of a tile's lanes, and whether the lane has one."""
    lanes = gl.arange(0, S.tokens, LAYOUT)
    is_live = lanes < tile.num_members
    return load_index(work.members_ptr + tile.first_member + lanes, is_live, 0), is_live


@gluon.jit
def _find_vectors(
    module: _Module,
    first_vector: gl.tensor,
    num_vectors: gl.tensor,
    width: gl.tensor,
    S: gl.constexpr,
    RANKS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    # Each thread finds one vector, though it will read from several.
    ranks = gl.arange(0, RANKS, gl.BlockedLayout([1], [32], [_WARPS], [0]))
    units = vector_units(
        module.page_table_ptr, first_vector + ranks, ranks < num_vectors, width, S.page_elements
    )
    return gl.convert_layout(units, LAYOUT) * UNIT


@gluon.jit
def _shrunk_ptrs(work: _Work, module: _Module, rows: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return work.shrunk_ptr + (rows * work.num_parts + module.part) * S.splits * work.rank_stride


@gluon.jit
def _load_round(
    ptrs: gl.tensor,
    mask: gl.tensor,
    inputs: gl.tensor,
    ROUND: gl.constexpr,
    S: gl.constexpr,
    EVICTION: gl.constexpr,
) -> gl.tensor:
    STEP: gl.constexpr = S.splits * _WARPS * S.warp_inputs
    if S.inputs < (ROUND + 1) * STEP:
        is_loaded = mask & (inputs < S.inputs - ROUND * STEP)
    else:
        is_loaded = mask
    return gl.load(ptrs + ROUND * STEP, is_loaded, 0.0, eviction_policy=EVICTION)


@gluon.jit
def _shrink_group(
    work: _Work,
    x_ptr: gl.tensor,
    tile: _Tile,
    module: _Module,
    first_rank: gl.tensor,
    split: gl.tensor,
    S: gl.constexpr,
    IS_X_READY: gl.constexpr,
) -> None:
    """Shrinks a group of ranks. Each warp takes its own inputs, and their results are summed."""
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [_WARPS, 1, 1], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 8)  # [warps, ranks, inputs]
    X: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 8)  # [warps, inputs, tokens]
    SUMS: gl.constexpr = _sums_layout(S.tokens, _RANK_GROUP)
    STEP: gl.constexpr = S.splits * _WARPS * S.warp_inputs
    ROUNDS: gl.constexpr = (S.inputs + STEP - 1) // STEP
    X_AHEAD: gl.constexpr = S.rounds_ahead * 8 // S.tokens

    x_rows, is_live = _load_rows(work, tile, S, _along(2, X))
    out_rows, is_out = _load_rows(work, tile, S, gl.SliceLayout(1, gl.SliceLayout(0, SUMS)))
    num_ranks = module.rank - first_rank
    first_a = module.first_a + first_rank
    a_rows = _find_vectors(module, first_a, num_ranks, S.inputs, S, _RANK_GROUP, _along(1, A))
    is_rank = (gl.arange(0, _RANK_GROUP, _along(1, A)) < num_ranks)[None, :, None]
    is_live = is_live[None, None, :]
    a_inputs = (split * _WARPS + gl.arange(0, _WARPS, _along(0, A)))[:, None, None] * S.warp_inputs
    x_inputs = (split * _WARPS + gl.arange(0, _WARPS, _along(0, X)))[:, None, None] * S.warp_inputs
    a_inputs = a_inputs + gl.arange(0, S.warp_inputs, _along(2, A))[None, None, :]
    x_inputs = x_inputs + gl.arange(0, S.warp_inputs, _along(1, X))[None, :, None]
    a_ptrs = work.pages_ptr + a_rows[None, :, None] + a_inputs
    x_ptrs = x_ptr + x_rows.to(gl.int64)[None, None, :] * S.inputs + x_inputs

    a: gl.tuple = ()
    x: gl.tuple = ()
    for i in gl.static_range(min(S.rounds_ahead, ROUNDS)):
        a += (_load_round(a_ptrs, is_rank, a_inputs, i, S, "evict_first"),)
    if not IS_X_READY:
        gdc_wait()
    for i in gl.static_range(min(X_AHEAD, ROUNDS)):
        x += (_load_round(x_ptrs, is_live, x_inputs, i, S, ""),)
    acc = gl.zeros([_WARPS, _RANK_GROUP, S.tokens], gl.float32, PRODUCT)
    for i in gl.static_range(ROUNDS):
        acc = mma_v2(a[i], x[i], acc)
        if i + S.rounds_ahead < ROUNDS:
            a += (_load_round(a_ptrs, is_rank, a_inputs, i + S.rounds_ahead, S, "evict_first"),)
        if i + X_AHEAD < ROUNDS:
            x += (_load_round(x_ptrs, is_live, x_inputs, i + X_AHEAD, S, ""),)
    total = gl.sum(gl.convert_layout(acc.permute(0, 2, 1), SUMS), 0)
    ranks = first_rank + gl.arange(0, _RANK_GROUP, gl.SliceLayout(0, gl.SliceLayout(0, SUMS)))
    out_ptrs = _shrunk_ptrs(work, module, out_rows, S) + split * work.rank_stride
    gl.store(out_ptrs[:, None] + ranks[None, :], total, is_out[:, None])


@gluon.jit
def _shrink(
    work: _Work,
    x_ptr: gl.tensor,
    tile: _Tile,
    module: _Module,
    first_rank: gl.tensor,
    split: gl.tensor,
    S: gl.constexpr,
    IS_X_READY: gl.constexpr,
) -> None:
    for first in tl.range(first_rank, module.rank, _USUAL_RANKS, disable_licm=True):
        _shrink_group(work, x_ptr, tile, module, first, split, S, IS_X_READY)


@gluon.jit
def _load_b(
    work: _Work,
    module: _Module,
    outputs: _Outputs,
    first_rank: gl.tensor,
    S: gl.constexpr,
    RANKS: gl.constexpr,
) -> gl.tensor:
    B: gl.constexpr = _rows_layout(RANKS)
    first_b, num_ranks = module.first_b + first_rank, module.rank - first_rank
    rows = _find_vectors(module, first_b, num_ranks, outputs.width, S, RANKS, gl.SliceLayout(1, B))
    is_rank = gl.arange(0, RANKS, gl.SliceLayout(1, B)) < num_ranks
    columns = outputs.first + gl.arange(0, _OUTPUTS, gl.SliceLayout(0, B))[None, :]
    mask = is_rank[:, None] & (columns < outputs.width)
    return gl.load(
        work.pages_ptr + rows[:, None] + columns, mask, 0.0, eviction_policy="evict_first"
    )


@gluon.jit
def _find_shrunk(
    work: _Work,
    tile: _Tile,
    module: _Module,
    first_rank: gl.tensor,
    S: gl.constexpr,
    RANKS: gl.constexpr,
) -> Any:
    """Returns pointers to [splits, tokens, ranks], and which of those values were stored."""
    SUMS: gl.constexpr = _sums_layout(S.tokens, RANKS)
    rows, is_live = _load_rows(work, tile, S, _along(1, SUMS))
    splits = gl.arange(0, S.splits, _along(0, SUMS))[:, None, None]
    ranks = first_rank + gl.arange(0, RANKS, _along(2, SUMS))[None, None, :]
    ptrs = _shrunk_ptrs(work, module, rows, S)[None, :, None] + ranks + splits * work.rank_stride
    return ptrs, is_live[None, :, None] & (ranks < gl.cdiv(module.rank, _RANK_GROUP) * _RANK_GROUP)


@gluon.jit
def _times(shrunk: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Multiplies the sum of [splits, tokens, ranks] by [ranks, outputs], into y's layout.

    The outputs are reordered to where the tensor cores expect them, and then back. Every value
    stays in its thread.
    """
    RANKS: gl.constexpr = b.shape[0]
    TOKENS: gl.constexpr = shrunk.shape[1]
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [_WARPS, 1], [16, 8])
    right = gl.sum(shrunk, 0).to(b.dtype).permute(1, 0)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, PRODUCT, 2))
    left = b.reshape(RANKS, _WARPS, 8, 4, 2).permute(3, 1, 4, 2, 0).reshape(_OUTPUTS, RANKS)
    left = gl.convert_layout(left, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
    acc = mma_v2(left, right, gl.zeros([_OUTPUTS, TOKENS], gl.float32, PRODUCT))
    acc = acc.reshape(4, _WARPS, 2, 8, TOKENS).permute(4, 1, 3, 0, 2).reshape(TOKENS, _OUTPUTS)
    return gl.convert_layout(acc, _rows_layout(TOKENS), assert_trivial=True)


@gluon.jit
def _count_shrinks(module: _Module, S: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.minimum(module.rank, _USUAL_RANKS), _RANK_GROUP) * S.splits


@gluon.jit
def _load_y(block: _Block, module: _Module) -> gl.tensor:
    ptrs = block.y_ptrs + (module.part - block.outputs.part) * block.outputs.width
    return gl.load(ptrs, block.mask, 0.0)


@gluon.jit
def _multiply_ranks(
    work: _Work,
    block: _Block,
    modules: gl.tuple,
    counters_ptr: gl.tensor,
    S: gl.constexpr,
    RANKS: gl.constexpr,
) -> Any:
    """Does the work of `_multiply` for each module's first RANKS ranks."""
    places: gl.tuple = ()
    bs: gl.tuple = ()
    ys: gl.tuple = ()
    shrunks: gl.tuple = ()
    sums: gl.tuple = ()
    for i in gl.static_range(len(modules)):
        places += (_find_shrunk(work, block.tile, modules[i], 0, S, RANKS),)
        bs += (_load_b(work, modules[i], block.outputs, 0, S, RANKS),)
    for i in gl.static_range(len(modules)):
        if counters_ptr is None:
            gdc_wait()
            ys += (_load_y(block, modules[i]),)
        else:
            count = _count_shrinks(modules[i], S)
            while gl.atomic_add(counters_ptr + modules[i].part, 0, sem="acquire") < count:
                pass
        shrunks += (gl.load(places[i][0], places[i][1], 0.0),)
    for i in gl.static_range(len(modules)):
        total = _times(shrunks[i], bs[i])
        if counters_ptr is None:
            total += ys[i]
        sums += (total,)
    return sums


@gluon.jit
def _multiply(
    work: _Work,
    block: _Block,
    modules: gl.tuple,
    rank: gl.tensor,  # the largest of the modules'
    counters_ptr: gl.tensor,
    S: gl.constexpr,
) -> Any:
    """Returns y + B A x for each module. With counters, y may be unfinished and is left out."""
    HALF: gl.constexpr = _USUAL_RANKS // 2
    if rank <= _RANK_GROUP:
        sums = _multiply_ranks(work, block, modules, counters_ptr, S, _RANK_GROUP)
    elif rank <= HALF:
        sums = _multiply_ranks(work, block, modules, counters_ptr, S, HALF)
    else:
        # The registers hold only one module's B at this size.
        sums = ()
        for i in gl.static_range(len(modules)):
            total = _multiply_ranks(work, block, (modules[i],), counters_ptr, S, _USUAL_RANKS)[0]
            for first in tl.range(_USUAL_RANKS, modules[i].rank, HALF, disable_licm=True):
                shrunk_ptrs, is_stored = _find_shrunk(work, block.tile, modules[i], first, S, HALF)
                b = _load_b(work, modules[i], block.outputs, first, S, HALF)
                total += _times(gl.load(shrunk_ptrs, is_stored, 0.0), b)
            sums += (total,)
    return sums


@gluon.jit
def _apply_gains(
    work: _Work,
    block: _Block,
    module: _Module,
    total: gl.tensor,
    bias_ptr: gl.tensor,
    S: gl.constexpr,
) -> gl.tensor:
    """Applies a module's gains and offsets to y + B A x, if it has them."""
    if module.gain >= 0:
        outputs, columns, table_ptr = block.outputs, block.columns, module.page_table_ptr
        inside, unbiased = columns < outputs.width, total
        if bias_ptr is not None:
            start = outputs.part_start + (module.part - outputs.part) * outputs.width
            unbiased -= gl.load(bias_ptr + start + columns, inside, 0.0)
        at = vector_offsets(table_ptr, module.gain + 1, True, outputs.width, S.page_elements)
        total += gl.load(work.pages_ptr + at + columns, inside, 0.0)
        at = vector_offsets(table_ptr, module.gain, True, outputs.width, S.page_elements)
        total += unbiased * gl.load(work.pages_ptr + at + columns, inside, 0.0)
    return total


@gluon.jit
def _expand(
    work: _Work,
    y_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    tile: _Tile,
    outputs: _Outputs,
    counters_ptr: gl.tensor,  # only in the fused kernel, which has no activation
    S: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    Y: gl.constexpr = _rows_layout(S.tokens)
    rows, is_live = _load_rows(work, tile, S, gl.SliceLayout(1, Y))
    module = _load_module(work, tile, outputs.part, S)
    if is_gated(KIND):
        up = _load_module(work, tile, outputs.part + 1, S)
        modules: gl.tuple = (module, up)
        rank = gl.maximum(module.rank, up.rank)
    else:
        modules, rank = (module,), module.rank
    if (rank > 0) | (module.gain >= 0) | is_gated(KIND):
        columns = outputs.first + gl.arange(0, _OUTPUTS, gl.SliceLayout(0, Y))[None, :]
        row_column = rows.to(gl.int64)[:, None]
        y_ptrs = y_ptr + row_column * outputs.y_stride + outputs.part_start + columns
        block = _Block(tile, outputs, columns, y_ptrs, is_live[:, None] & (columns < outputs.width))
        sums = _multiply(work, block, modules, rank, counters_ptr, S)
        if counters_ptr is not None:
            # One thread counts this program, so that the others need not wait for the answer.
            threads = gl.arange(0, 32 * _WARPS, gl.BlockedLayout([1], [32], [_WARPS], [0]))
            own_ptrs, is_counting = counters_ptr + outputs.part + threads, threads < 1
            counts = gl.atomic_add(own_ptrs, gl.full_like(threads, 1), is_counting, sem="relaxed")
            gdc_wait()
        results: gl.tuple = ()
        for i in gl.static_range(len(modules)):
            total = sums[i]
            if counters_ptr is not None:
                total += _load_y(block, modules[i])
            results += (_apply_gains(work, block, modules[i], total, bias_ptr, S),)
        if is_gated(KIND):
            out = apply_activation(results[0], results[1], KIND, 1.0, 0.0)
            gl.store(out_ptr + row_column * outputs.width + columns, out, block.mask)
        else:
            gl.store(y_ptrs, results[0], block.mask)
        if counters_ptr is not None:
            # The last program to be counted clears the counter for the next launch.
            last = _count_shrinks(module, S) + gl.cdiv(outputs.width, _OUTPUTS) - 1
            gl.store(own_ptrs, 0, (threads == 0) & (counts == last))


@gluon.jit
def _await_in_first_program() -> None:
    """The next kernel waits for this one alone, even if none of its programs found work."""
    if gl.program_id(0) + gl.program_id(1) + gl.program_id(2) == 0:
        gdc_wait()


@gluon.jit(do_not_specialize=["first_module", "num_parts"])
def _shrink_kernel(
    x_ptr: gl.tensor,
    shrunk_ptr: gl.tensor,
    tables: gl.tuple,
    first_module: int,
    num_parts: int,
    rank_stride: int,
    table_stride: int,
    SIZES: gl.constexpr,
    IS_X_READY: gl.constexpr,
) -> None:
    S: gl.constexpr = _sizes(SIZES)
    work = _Work(shrunk_ptr, first_module, num_parts, rank_stride, table_stride, *tables)
    gdc_launch_dependents()
    part, split = gl.program_id(0) // S.splits, gl.program_id(0) % S.splits
    # The first tile is loaded beside the count, and not after it. Invariants stay in the loop,
    # since few programs go round twice and all would pay with registers.
    tile = _load_tile(work, gl.program_id(1), True)
    num_tiles = load_index(work.num_tiles_ptr, True, 0)
    for number in tl.range(gl.program_id(1), num_tiles, gl.num_programs(1), disable_licm=True):
        module = _load_module(work, tile, part, S)
        _shrink(work, x_ptr, tile, module, gl.program_id(2) * _RANK_GROUP, split, S, IS_X_READY)
        later = number + gl.num_programs(1)
        tile = _load_tile(work, later, later < num_tiles)
    _await_in_first_program()


@gluon.jit(do_not_specialize=["first_module", "num_parts"])
def _expand_kernel(
    y_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,  # of the activation, if there is one
    widths: gl.tuple,
    shrunk_ptr: gl.tensor,
    tables: gl.tuple,
    first_module: int,
    num_parts: int,
    rank_stride: int,
    table_stride: int,
    SIZES: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    S: gl.constexpr = _sizes(SIZES)
    work = _Work(shrunk_ptr, first_module, num_parts, rank_stride, table_stride, *tables)
    gdc_launch_dependents()
    tile = _load_tile(work, gl.program_id(1), True)
    num_tiles = load_index(work.num_tiles_ptr, True, 0)
    outputs = _Outputs(*find_outputs(widths, gl.program_id(0), _OUTPUTS))
    for number in tl.range(gl.program_id(1), num_tiles, gl.num_programs(1), disable_licm=True):
        _expand(work, y_ptr, bias_ptr, out_ptr, tile, outputs, None, S, KIND)
        later = number + gl.num_programs(1)
        tile = _load_tile(work, later, later < num_tiles)
    _await_in_first_program()


@gluon.jit(do_not_specialize=["first_module", "num_parts"])
def _fused_kernel(
    x_ptr: gl.tensor,
    y_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    widths: gl.tuple,
    counters_ptr: gl.tensor,  # [tiles, parts], which are 0 between launches
    shrunk_ptr: gl.tensor,
    tables: gl.tuple,
    first_module: int,
    num_parts: int,
    rank_stride: int,
    table_stride: int,
    SIZES: gl.constexpr,
) -> None:
    """Shrinks and expands in one launch. Expand programs wait on a count of finished shrinks.

    The shrink's programs come first. Programs start in order, so none waits for a later one.
    """
    S: gl.constexpr = _sizes(SIZES)
    work = _Work(shrunk_ptr, first_module, num_parts, rank_stride, table_stride, *tables)
    gdc_launch_dependents()
    tile = _load_tile(work, gl.program_id(0), True)
    num_tiles = load_index(work.num_tiles_ptr, True, 0)
    counters_ptr += gl.program_id(0) * num_parts
    program, num_sums = gl.program_id(1), num_parts * S.splits
    num_shrinks = num_sums * (_USUAL_RANKS // _RANK_GROUP)
    if gl.program_id(0) < num_tiles:
        if program < num_shrinks:
            part, first_rank = program % num_sums // S.splits, program // num_sums * _RANK_GROUP
            module = _load_module(work, tile, part, S)
            if first_rank < module.rank:
                _shrink(work, x_ptr, tile, module, first_rank, program % S.splits, S, True)
                sync_warps()
                gl.atomic_add(counters_ptr + part, 1, sem="release")
        else:
            outputs = _Outputs(*find_outputs(widths, program - num_shrinks, _OUTPUTS))
            _expand(work, y_ptr, bias_ptr, None, tile, outputs, counters_ptr, S, "")
    _await_in_first_program()


def serves(batch: LoraBatch, layer: LoraLayer, x: Tensor) -> bool:
    is_aligned = all(width % UNIT.value == 0 for width in (layer.num_inputs, *layer.widths))
    has_kind = x.dtype in (torch.float16, torch.bfloat16) and not isinstance(batch, RoutedLoraBatch)
    return is_hopper(x.device) and has_kind and is_aligned and len(x) <= _TUNINGS[-1].max_tokens


@cache
def _counters(device: torch.device, num_parts: int) -> Tensor:
    """Returns the fused kernel's counters. Warm-up makes them, so that no graph owns them."""
    return torch.zeros(MAX_MATVEC_TOKENS, num_parts, dtype=torch.int32, device=device)


def add_lora(
    batch: LoraBatch,
    layer: LoraLayer,
    x: Tensor,
    y: Tensor,
    is_x_ready: bool,
    kind: str,
    out: Tensor | None,
) -> None:
    """With a `kind` of gated activation, this writes that to `out` and leaves y as it is."""
    pool, num_rows, num_parts = batch.pool, len(y), len(layer.widths)
    tuning = next(it for it in _TUNINGS if num_rows <= it.max_tokens)
    rank_stride = -(-layer.max_rank // _RANK_GROUP.value) * _RANK_GROUP.value
    shrunk = y.new_empty(num_rows, num_parts, tuning.num_splits, rank_stride, dtype=torch.float32)
    tables = (
        pool.pages,
        pool.page_tables,
        pool.directory,
        batch.num_tiles,
        batch.tiles,
        batch.members,
    )
    work = (shrunk, tables, layer.first_module, num_parts, rank_stride, pool.page_tables.stride(0))
    tile_tokens = lora_tile_shape(num_rows).tokens
    sizes = (pool.directory.shape[1], pool.pages.stride(0), tile_tokens, tuning.num_splits)
    shrink_sizes = (*sizes, layer.num_inputs, tuning.warp_inputs, tuning.rounds_ahead)
    widths = padded_widths(layer)
    options = {"num_warps": _WARPS.value, **early_launch(y.device)}

    num_tiles = min(count_tile_programs(batch, num_rows), len(batch.tiles))
    num_sums, rank_programs = num_parts * tuning.num_splits, _USUAL_RANKS.value // _RANK_GROUP.value
    num_expands = sum(-(-width // _OUTPUTS.value) for width in layer.widths[: 1 if kind else None])
    registers = _GATED_REGISTERS if kind else _EXPAND_REGISTERS
    if is_x_ready and not kind and num_rows <= MAX_MATVEC_TOKENS:
        _fused_kernel[num_tiles, num_sums * rank_programs + num_expands](
            x,
            y,
            layer.bias,
            widths,
            _counters(y.device, num_parts),
            *work,
            shrink_sizes,
            maxnreg=registers,
            **options,
        )
        return
    _shrink_kernel[num_sums, num_tiles, rank_programs](
        x, *work, shrink_sizes, is_x_ready, maxnreg=tuning.registers, **options
    )
    _expand_kernel[num_expands, num_tiles](
        y, layer.bias, out, widths, *work, (*sizes, 0, 0, 0), kind, maxnreg=registers, **options
    )
