"""The experts' matmuls for a few tokens, which are bound by reading the weights.

Nothing is sorted. A program computes a few outputs of one row of the result, and a thread takes
*runs* of 16 bytes from each of their weight rows. For a weighted sum, the rows of a token's k
experts are taken end to end as one long row, so that no sum crosses programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gemm.quantized_matvec import add_groups, load_run, sum_runs
from octavo_kernels.gemm.quantized_weight import FP8_BLOCK
from octavo_kernels.moe.activation import activation_constants, apply_activation, is_gated
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.operand import Operand
from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.overlap import (
    await_inputs,
    await_inputs_alone,
    early_launch,
    prefetch_sectors,
)

_FP8_BLOCK = tl.constexpr(FP8_BLOCK)
_RUN_BYTES = 16


class _Tile(NamedTuple):
    outputs: int
    warps: int
    depth: int  # how many runs of each output a thread has in flight
    repeats: int = 1  # how many tiles a program takes, one after another
    lead: int = 0
    stages: int = 1
    regs: int | None = None


@triton.jit
def _weight_rows(
    tile: int,
    places: tl.tensor,
    OUTPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Returns the rows of an expert's matrix at these places of a tile."""
    if is_gated(KIND) and KIND != "clamped_swiglu":
        HALF: tl.constexpr = TILE_OUTPUTS // 2
        rows = tile * HALF + places % HALF + places // HALF * (OUTPUTS // 2)
    else:
        rows = tile * TILE_OUTPUTS + places
    return rows


@triton.jit
def _first_rows(
    ids_ptr: tl.tensor, choices: tl.tensor, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Returns where these choices' experts start. A padding token's id may be anything."""
    return tl.minimum(tl.maximum(tl.load(ids_ptr + choices), 0), EXPERTS - 1) * OUTPUTS


@triton.jit
def _run_ptrs(
    values_ptr: tl.tensor,
    tile: int,
    first_rows: tl.tensor,
    runs: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROW_RUNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Returns where the threads' runs start in each row of a tile, [threads, outputs, 1]."""
    RUN: tl.constexpr = 128 // values_ptr.dtype.element_ty.primitive_bitwidth
    rows = _weight_rows(0, tl.arange(0, TILE_OUTPUTS), OUTPUTS, TILE_OUTPUTS, KIND)
    first_rows += _weight_rows(tile, 0, OUTPUTS, TILE_OUTPUTS, KIND)
    values_ptr += (first_rows.to(tl.int64) * ROW_RUNS + runs) * RUN
    return values_ptr + rows.to(tl.int64)[None, :, None] * (ROW_RUNS * RUN)


@triton.jit
def _prefetch_tile(
    values_ptr: tl.tensor,
    tile: int,
    is_wanted: tl.tensor,
    sources: tl.tuple,
    OUTPUTS: tl.constexpr,
    ROW_RUNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    for turn in tl.static_range(len(sources)):
        first_rows, runs, is_live = sources[turn]
        ptrs = _run_ptrs(values_ptr, tile, first_rows, runs, OUTPUTS, ROW_RUNS, TILE_OUTPUTS, KIND)
        prefetch_sectors(ptrs, is_live & is_wanted & (tile < OUTPUTS // TILE_OUTPUTS))


@triton.jit
def _load_weights(
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tile: int,
    first_rows: tl.tensor,  # these three are [threads, 1, 1]
    runs: tl.tensor,
    is_live: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_RUNS: tl.constexpr,
    RUN_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Returns the runs as `sum_runs` takes them, and the scales of their rows or blocks."""
    RUN: tl.constexpr = 128 // values_ptr.dtype.element_ty.primitive_bitwidth
    run_ptrs = _run_ptrs(values_ptr, tile, first_rows, runs, OUTPUTS, ROW_RUNS, TILE_OUTPUTS, KIND)
    loaded = (tl.load(run_ptrs + tl.arange(0, RUN), is_live, 0.0, eviction_policy="evict_first"),)

    # Scales are taken four rows at a time, which is one load. Triton would spread a longer stretch
    # over several threads.
    places = tl.arange(0, TILE_OUTPUTS // 4)[:, None] * 4 + tl.arange(0, 4)[None, :]
    rows = first_rows + _weight_rows(tile, places, OUTPUTS, TILE_OUTPUTS, KIND)[None, :, :]
    starts = runs * RUN_INPUTS
    if groups_ptr is not None:
        loaded = add_groups(loaded[0], groups_ptr, starts, rows, ROWS, GROUP, RUN_INPUTS)
    scales = tl.full(rows.shape, 1, tl.float32)
    if block_scales_ptr is not None:
        blocks = rows // _FP8_BLOCK * (ROW_RUNS * RUN_INPUTS // _FP8_BLOCK) + starts // _FP8_BLOCK
        scales = tl.load(block_scales_ptr + blocks)
    elif scales_ptr is not None:
        scales = tl.load(scales_ptr + rows)
    return loaded, scales.reshape(runs.shape[0], TILE_OUTPUTS)


@triton.jit
def _load_inputs(
    x_ptr: tl.tensor, runs: tl.tensor, INPUTS: tl.constexpr, RUN_INPUTS: tl.constexpr
) -> tl.tuple:
    if RUN_INPUTS > 8:
        x = load_run(x_ptr, runs * RUN_INPUTS, INPUTS, RUN_INPUTS > 16)
    else:
        inputs = runs[:, :, None] * RUN_INPUTS + tl.arange(0, RUN_INPUTS)
        x = (tl.load(x_ptr + inputs, inputs < INPUTS, 0.0).to(tl.float32),)
    return x


@triton.jit
def _expert_matvec_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    y_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    SUMMED: tl.constexpr,  # the number of pairs that make one row of the result
    TILE_SUMMED: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    REPEATS: tl.constexpr,
    LEAD: tl.constexpr,
    STAGES: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    STORED: tl.constexpr = values_ptr.dtype.element_ty
    ROW_RUNS: tl.constexpr = INPUTS // RUN_INPUTS
    TURNS: tl.constexpr = (SUMMED * ROW_RUNS + THREADS - 1) // THREADS
    TILES: tl.constexpr = OUTPUTS // TILE_OUTPUTS
    if STORED.is_int():
        values_ptr = values_ptr.to(tl.pointer_type(tl.int32))
    first_pair, first_tile = tl.program_id(1) * SUMMED, tl.program_id(0) * REPEATS
    x_ptr += first_pair // PAIRS_PER_INPUT * INPUTS
    if shares_ptr is None:
        # The next kernel starts only after this wait, so it finds the routing complete.
        await_inputs_alone()
        await_inputs()

    # Triton spreads the first axis over the threads, so each has a run of every row.
    threads = tl.arange(0, THREADS)[:, None]
    sources, shares, ahead = (), (), ()
    for turn in tl.static_range(TURNS):
        runs = turn * THREADS + threads[:, :, None]
        pairs = first_pair + tl.minimum(runs // ROW_RUNS, SUMMED - 1)
        first_rows = _first_rows(ids_ptr, pairs, EXPERTS, OUTPUTS)
        sources += ((first_rows, runs % ROW_RUNS, runs < SUMMED * ROW_RUNS),)
        shares += (1.0 if shares_ptr is None else tl.load(shares_ptr + pairs).reshape(THREADS, 1),)
    for turn in tl.static_range(DEPTH):
        ahead += (
            _load_weights(
                values_ptr, groups_ptr, block_scales_ptr, scales_ptr, first_tile, sources[turn][0],
                sources[turn][1], sources[turn][2], EXPERTS * OUTPUTS, OUTPUTS, ROW_RUNS,
                RUN_INPUTS, GROUP, TILE_OUTPUTS, KIND,
            ),
        )  # fmt: skip
    for step in tl.static_range(LEAD):
        _prefetch_tile(
            values_ptr, first_tile + step, True, sources, OUTPUTS, ROW_RUNS, TILE_OUTPUTS, KIND
        )
    if bias_ptr is not None:
        choices = tl.arange(0, TILE_SUMMED)[:, None]
        bias_pairs = first_pair + tl.minimum(choices, SUMMED - 1)
        bias_ptr += _first_rows(ids_ptr, bias_pairs, EXPERTS, OUTPUTS)
        bias_shares = 1.0
        if shares_ptr is not None:
            bias_shares = tl.load(shares_ptr + bias_pairs, choices < SUMMED, 0.0)
    await_inputs()
    # With several tiles the inputs stay in registers, and are prepared for `sum_runs` only once.
    held = ()
    for turn in tl.static_range(TURNS if REPEATS > 1 else 0):
        held += (_load_inputs(x_ptr, turn * THREADS + threads, SUMMED * INPUTS, RUN_INPUTS),)

    for repeat in tl.range(REPEATS, num_stages=STAGES):
        # The last program may repeat a tile, and store the same values again.
        tile, queue = tl.minimum(first_tile + repeat, TILES - 1), ahead
        if STAGES == 1 and LEAD > 0 and LEAD < REPEATS:
            _prefetch_tile(
                values_ptr, tile + LEAD, repeat + LEAD < REPEATS, sources, OUTPUTS, ROW_RUNS,
                TILE_OUTPUTS, KIND,
            )  # fmt: skip
        if bias_ptr is not None:
            rows = _weight_rows(tile, tl.arange(0, TILE_OUTPUTS), OUTPUTS, TILE_OUTPUTS, KIND)
            biases = tl.load(bias_ptr + rows[None, :])
        acc = tl.zeros((THREADS, TILE_OUTPUTS), tl.float32)
        for turn in tl.static_range(TURNS):
            if REPEATS > 1:
                x = held[turn]
            else:
                x = _load_inputs(x_ptr, turn * THREADS + threads, SUMMED * INPUTS, RUN_INPUTS)
            if turn + DEPTH < TURNS:
                first_rows, runs, is_live = sources[turn + DEPTH]
                queue += (
                    _load_weights(
                        values_ptr, groups_ptr, block_scales_ptr, scales_ptr, tile, first_rows,
                        runs, is_live, EXPERTS * OUTPUTS, OUTPUTS, ROW_RUNS, RUN_INPUTS, GROUP,
                        TILE_OUTPUTS, KIND,
                    ),
                )  # fmt: skip
            loaded, scales = queue[turn]
            if scales_ptr is None:
                sums = tl.sum(loaded[0].to(tl.float32) * x[0], 2)
            else:
                sums = sum_runs(loaded, x, groups_ptr, STORED)
            acc += sums * (scales * shares[turn])

        y = tl.sum(acc, 0)
        if bias_ptr is not None:
            y += tl.sum(biases.to(tl.float32) * bias_shares, 0)
        gate = y
        if KIND == "clamped_swiglu":
            gate, y = y.reshape(TILE_OUTPUTS // 2, 2).split()
        elif is_gated(KIND):
            gate, y = y.reshape(2, TILE_OUTPUTS // 2).T.split()
        columns = (tl.program_id(1) * TILES + tile) * y.shape[0] + tl.arange(0, y.shape[0])
        tl.store(y_ptr + columns, apply_activation(gate, y, KIND, SLOPE, LIMIT))


def _run_inputs(weight: Operand) -> int:
    return _RUN_BYTES // weight.values.itemsize * weight.packing


def supports(x: Tensor, weight: Operand) -> bool:
    """Returns whether the weight's rows are whole runs, and its outputs whole tiles."""
    can_read = weight.scales is None or (weight.dequantizes_by_block and x.dtype != torch.float32)
    return can_read and x.shape[1] % _run_inputs(weight) == 0 and weight.num_outputs % 16 == 0


def _choose_tile(weight: Operand, num_runs: int, is_summed: bool) -> _Tile:
    warps = min(triton.next_power_of_2(-(-num_runs // 32)), 8)
    return _Tile(4, warps, 3) if is_summed else _Tile(8, warps, 2)


def expert_matvec(x: Tensor, weight: Operand, routing: Routing, epilogue: Epilogue) -> Tensor:
    num_pairs, num_inputs, shares = routing.experts.numel(), x.shape[1], epilogue.shares
    summed, run_inputs = 1 if shares is None else shares.shape[1], _run_inputs(weight)
    num_runs = summed * num_inputs // run_inputs
    tile = _choose_tile(weight, num_runs, shares is not None)
    y = x.new_empty(num_pairs // summed, epilogue.width(weight.num_outputs))
    depth = min(tile.depth, -(-num_runs // (32 * tile.warps)))
    _expert_matvec_kernel[-(-weight.num_outputs // (tile.outputs * tile.repeats)), len(y)](
        x, weight.values, weight.groups, weight.block_scales, weight.scales, epilogue.bias,
        routing.experts, shares, y, routing.num_experts, weight.num_outputs, num_inputs, run_inputs,
        weight.group_inputs, num_pairs // len(x), summed, triton.next_power_of_2(summed),
        tile.outputs, 32 * tile.warps, depth, tile.repeats, tile.lead, tile.stages,
        **activation_constants(epilogue.activation), num_warps=tile.warps, maxnreg=tile.regs,
        **early_launch(x.device),
    )  # fmt: skip
    return y
