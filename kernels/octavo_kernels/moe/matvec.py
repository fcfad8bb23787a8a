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

from octavo_kernels.elementwise.activation import activation_constants, apply_activation, is_gated
from octavo_kernels.gemm.quantized_matvec import load_run, load_run_groups, sum_runs
from octavo_kernels.gemm.quantized_weight import FP8_BLOCK
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.operand import Operand
from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.overlap import await_inputs, await_inputs_alone, early_launch

_FP8_BLOCK = tl.constexpr(FP8_BLOCK)
_RUN_BYTES = 16


class _Tile(NamedTuple):
    outputs: int
    warps: int
    depth: int  # how many runs of each output a thread has in flight


@triton.jit
def _weight_row(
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
def _stack(parts: tl.tuple) -> tl.tensor:
    """Concatenates tensors of [threads, n, m] along the middle axis. No value changes thread."""
    if len(parts) == 1:
        return parts[0]
    else:
        joined = tl.join(_stack(parts[: len(parts) // 2]), _stack(parts[len(parts) // 2 :]))
        return joined.permute(0, 3, 1, 2).reshape(
            joined.shape[0], 2 * joined.shape[1], joined.shape[2]
        )


@triton.jit
def first_rows_of(
    ids_ptr: tl.tensor, choices: tl.tensor, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Returns where these choices' experts start. A padding token's id may be anything."""
    return tl.minimum(tl.maximum(tl.load(ids_ptr + choices), 0), EXPERTS - 1) * OUTPUTS


@triton.jit
def await_routing(shares_ptr: tl.tensor) -> None:
    """Waits for the routing, unless this is a layer's second matmul, which finds it complete."""
    if shares_ptr is None:
        # That is because the next kernel starts only after this wait.
        await_inputs_alone()
        await_inputs()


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
    first_rows += _weight_row(tile, 0, OUTPUTS, TILE_OUTPUTS, KIND)
    values_ptr += (first_rows.to(tl.int64) * ROW_RUNS + runs) * RUN + tl.arange(0, RUN)
    # Triton would spread one load of many rows over several threads, so each row has its own.
    rows: tl.tuple = ()
    for place in tl.static_range(TILE_OUTPUTS):
        offset = _weight_row(0, place, OUTPUTS, TILE_OUTPUTS, KIND) * (ROW_RUNS * RUN)
        rows += (tl.load(values_ptr + offset, is_live, 0.0, eviction_policy="evict_first"),)
    loaded: tl.tuple = (_stack(rows),)

    # The scales of four rows are one load.
    BLOCKS: tl.constexpr = ROW_RUNS * RUN_INPUTS // _FP8_BLOCK
    starts = runs * RUN_INPUTS
    groups: tl.tuple = ()
    scales: tl.tuple = ()
    for place in tl.static_range(0, TILE_OUTPUTS, 4):
        first = first_rows + _weight_row(0, place, OUTPUTS, TILE_OUTPUTS, KIND)
        fours = first + tl.arange(0, 4)
        if groups_ptr is not None:
            groups += (load_run_groups(groups_ptr, starts, fours, ROWS, GROUP, RUN_INPUTS),)
        if block_scales_ptr is not None:
            blocks = first // _FP8_BLOCK * BLOCKS + starts // _FP8_BLOCK
            scales += (tl.load(block_scales_ptr + blocks).broadcast_to(fours.shape),)
        elif scales_ptr is not None:
            scales += (tl.load(scales_ptr + fours),)
    SHAPE: tl.constexpr = (runs.shape[0], TILE_OUTPUTS)
    if groups_ptr is not None:
        for part in tl.static_range(len(groups[0])):
            loaded += (_stack([own[part] for own in groups]).reshape(SHAPE),)
    return loaded, 1.0 if scales_ptr is None else _stack(scales).reshape(SHAPE)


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
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    STORED: tl.constexpr = values_ptr.dtype.element_ty
    ROW_RUNS: tl.constexpr = INPUTS // RUN_INPUTS
    TURNS: tl.constexpr = (SUMMED * ROW_RUNS + THREADS - 1) // THREADS
    if STORED.is_int():
        values_ptr = values_ptr.to(tl.pointer_type(tl.int32))
    tile, first_pair = tl.program_id(0), tl.program_id(1) * SUMMED
    x_ptr += first_pair // PAIRS_PER_INPUT * INPUTS
    await_routing(shares_ptr)

    threads = tl.arange(0, THREADS)[:, None]
    acc = tl.zeros((THREADS, TILE_OUTPUTS), tl.float32)
    loaded: tl.tuple = ()
    for turn in tl.static_range(TURNS + DEPTH):
        if turn == DEPTH:
            if bias_ptr is not None:
                choices = tl.arange(0, TILE_SUMMED)[:, None]
                terms = first_pair + tl.minimum(choices, SUMMED - 1)
                rows = _weight_row(tile, tl.arange(0, TILE_OUTPUTS), OUTPUTS, TILE_OUTPUTS, KIND)
                bias_ptr += first_rows_of(ids_ptr, terms, EXPERTS, OUTPUTS)
                biases = tl.load(bias_ptr + rows[None, :]).to(tl.float32)
                if shares_ptr is not None:
                    biases *= tl.load(shares_ptr + terms, choices < SUMMED, 0.0)
            await_inputs()
        if turn >= DEPTH:
            weights, factors = loaded[turn - DEPTH]
            starts = ((turn - DEPTH) * THREADS + threads) * RUN_INPUTS
            if scales_ptr is None:
                inputs = starts[:, :, None] + tl.arange(0, RUN_INPUTS)
                x = tl.load(x_ptr + inputs, inputs < SUMMED * INPUTS, 0.0)
                acc += tl.sum(weights[0].to(tl.float32) * x.to(tl.float32), 2) * factors
            else:
                x = load_run(x_ptr, starts, SUMMED * INPUTS, STORED.is_int16())
                acc += sum_runs(weights, x, groups_ptr, STORED) * factors
        if turn < TURNS:
            runs = turn * THREADS + threads[:, :, None]
            pairs = first_pair + tl.minimum(runs // ROW_RUNS, SUMMED - 1)
            weights, factors = _load_weights(
                values_ptr, groups_ptr, block_scales_ptr, scales_ptr, tile,
                first_rows_of(ids_ptr, pairs, EXPERTS, OUTPUTS), runs % ROW_RUNS,
                runs < SUMMED * ROW_RUNS, EXPERTS * OUTPUTS, OUTPUTS, ROW_RUNS, RUN_INPUTS, GROUP,
                TILE_OUTPUTS, KIND,
            )  # fmt: skip
            if shares_ptr is not None:
                factors *= tl.load(shares_ptr + pairs).reshape(THREADS, 1)
            loaded += ((weights, factors),)

    y = tl.sum(acc, 0)
    if bias_ptr is not None:
        y += tl.sum(biases, 0)
    gate = y
    if KIND == "clamped_swiglu":
        gate, y = y.reshape(TILE_OUTPUTS // 2, 2).split()
    elif is_gated(KIND):
        gate, y = y.reshape(2, TILE_OUTPUTS // 2).T.split()
    columns = (tl.program_id(1) * tl.num_programs(0) + tile) * y.shape[0] + tl.arange(0, y.shape[0])
    tl.store(y_ptr + columns, apply_activation(gate, y, KIND, SLOPE, LIMIT))


def _run_inputs(weight: Operand) -> int:
    return _RUN_BYTES // weight.values.itemsize * weight.packing


def supports(x: Tensor, weight: Operand) -> bool:
    """Returns whether the weight's rows are whole runs, and its outputs whole tiles."""
    can_read = weight.scales is None or (weight.dequantizes_by_block and x.dtype != torch.float32)
    return can_read and x.shape[1] % _run_inputs(weight) == 0 and weight.num_outputs % 16 == 0


def _choose_tile(num_runs: int, is_summed: bool) -> _Tile:
    warps = min(triton.next_power_of_2(-(-num_runs // 32)), 8)
    return _Tile(4, warps, 3) if is_summed else _Tile(8, warps, 2)


def expert_matvec(x: Tensor, weight: Operand, routing: Routing, epilogue: Epilogue) -> Tensor:
    num_pairs, num_inputs, shares = routing.experts.numel(), x.shape[1], epilogue.shares
    summed, run_inputs = 1 if shares is None else shares.shape[1], _run_inputs(weight)
    num_runs = summed * num_inputs // run_inputs
    tile = _choose_tile(num_runs, shares is not None)
    y = x.new_empty(num_pairs // summed, epilogue.width(weight.num_outputs))
    depth = min(tile.depth, -(-num_runs // (32 * tile.warps)))
    _expert_matvec_kernel[weight.num_outputs // tile.outputs, len(y)](
        x, weight.values, weight.groups, weight.block_scales, weight.scales, epilogue.bias,
        routing.experts, shares, y, routing.num_experts, weight.num_outputs, num_inputs, run_inputs,
        weight.group_inputs, num_pairs // len(x), summed, triton.next_power_of_2(summed),
        tile.outputs, 32 * tile.warps, depth, **activation_constants(epilogue.activation),
        num_warps=tile.warps, **early_launch(x.device),
    )  # fmt: skip
    return y
