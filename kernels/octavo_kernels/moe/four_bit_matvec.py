"""Does as `matvec` for 4-bit weights, on the tensor cores of Ampere and later cards.

Multiplying 4-bit codes on the ordinary cores takes longer than reading them. Here each thread loads
a run of codes straight into its place in a matmul's left operand, and only has to unpack it.

A program's rows are cut into *units* of four runs, and a warp takes two units of eight rows at a
time. They are the two halves of the left operand's 16 rows. Each of the right operand's eight
columns has the inputs of one of those runs, and zeros elsewhere. So each thread gets its own run's
sum, and scales that instead of the run's 32 weights.
"""

from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from octavo_kernels.elementwise.activation import (
    activation_constants,
    apply_activation,
    is_gated,
    operand_row,
)
from octavo_kernels.gemm.dequantizing_matmul import centre_int4
from octavo_kernels.gemm.fp4 import decode_scales, multiply_in_pairs, spread_fp4
from octavo_kernels.gemm.quantized_matvec import load_run_groups
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, RUN_INPUTS
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.matvec import await_routing, first_rows_of
from octavo_kernels.moe.operand import Operand
from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.hardware import card_of
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_RUN = gl.constexpr(RUN_INPUTS)
_UNIT = gl.constexpr(BLOCK_INPUTS)
# In bfloat16, `spread_fp4` gives numbers so small that their products would underflow unless the
# inputs were multiplied by this.
_BFLOAT16_GAIN = gl.constexpr(2.0**64)


class _Tile(NamedTuple):
    outputs: int
    warps: int
    depth: int  # how many turns' weights are in flight
    max_registers: int | None = None


# A weighted sum has long rows and few programs. With this limit an SM holds three of them, so that
# they all run at once.
_TILE, _SUMMING_TILE = _Tile(16, 4, 2), _Tile(8, 8, 2, max_registers=80)
# Each pair of a weighted sum has a warp, and this many of those fit in an SM's registers.
_MAX_SUMMED = 16


@gluon.jit
def _axis(SIZE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """Returns 0 to SIZE along one axis of [warps, rows, runs of a unit, words of a run]."""
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 8], [1, 8, 4, 1], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0]
    )
    numbers = gl.arange(0, SIZE, _slice_to(AXIS, LAYOUT))
    for axis in gl.static_range(4):
        if axis != AXIS:
            numbers = gl.expand_dims(numbers, axis)
    return numbers


@gluon.constexpr_function
def _slice_to(kept: int, layout: Any) -> Any:
    for axis in (3, 2, 1, 0):
        layout = layout if axis == kept else gl.SliceLayout(axis, layout)
    return layout


@gluon.jit
def _locate(
    turn: gl.constexpr, halves: gl.tensor, INPUTS: gl.constexpr, ROW_WARPS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Returns each run's first input, and whether there is such a run. If not, it is the last's."""
    TURN_INPUTS: gl.constexpr = ROW_WARPS * 2 * _UNIT
    starts = (_axis(gl.num_warps(), 0) % ROW_WARPS * 2 + halves) * _UNIT + _axis(4, 2) * _RUN
    starts += turn * TURN_INPUTS
    if (turn + 1) * TURN_INPUTS <= INPUTS:
        return starts, True
    else:
        return gl.minimum(starts, INPUTS - _RUN) // _RUN * _RUN, starts < INPUTS


@gluon.jit
def _weight_rows(places: gl.tensor, OUTPUTS: gl.constexpr, KIND: gl.constexpr) -> gl.tensor:
    """Returns rows of an expert's matrix, in an order that has each gate before its up."""
    return operand_row(places // 2, places % 2, OUTPUTS // 2, KIND) if is_gated(KIND) else places


@gluon.jit
def _multiply(weights: gl.tuple, x: gl.tuple) -> gl.tensor:
    """Returns [warps, rows, runs, 1]: each run's sum over these parts of it."""
    WARPS: gl.constexpr = weights[0].shape[0]
    ROWS: gl.constexpr = weights[0].shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    sums = gl.zeros([WARPS, ROWS, 8], gl.float32, SUMS)
    for part in gl.static_range(len(weights)):
        left = weights[part].reshape([WARPS, ROWS, _RUN])
        right = x[part].reshape([WARPS, 8, _RUN]).permute(0, 2, 1)
        left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 8), assert_trivial=True)
        right = gl.convert_layout(right, gl.DotOperandLayout(1, SUMS, 8), assert_trivial=True)
        sums = mma_v2(left, right, sums)
    # A thread has its run's even column, which is for the first unit, and its odd one.
    even, odd = gl.split(sums.reshape([WARPS, ROWS, 4, 2]))
    LAYOUT: gl.constexpr = gl.SliceLayout(3, weights[0].type.layout)
    even, odd = gl.convert_layout(even, LAYOUT), gl.convert_layout(odd, LAYOUT)
    return gl.where(_axis(ROWS, 1) // 8 % 2 == 0, even[:, :, :, None], odd[:, :, :, None])


@gluon.jit
def _sum_runs(
    codes: gl.tensor, groups: gl.tuple, x: gl.tuple, SCALE_TYPE: gl.constexpr
) -> gl.tensor:
    """Returns each run's scaled sum. `groups` is what `load_run_groups` returns."""
    if len(groups) == 2:
        weights = [centre_int4(codes, groups[1], nibble) for nibble in (0, 1, 2, 3)]
        sums = _multiply(weights, x) * groups[0].to(gl.float32)
    else:
        weights = [spread_fp4(codes, x[0].dtype, nibble) for nibble in (0, 1, 2, 3)]
        if SCALE_TYPE.is_uint8():
            sums = _multiply(weights, x) * decode_scales(groups[0], 0, SCALE_TYPE)
        else:
            sums = _multiply(weights[:2], x[:2]) * decode_scales(groups[0], 0, SCALE_TYPE)
            sums += _multiply(weights[2:], x[2:]) * decode_scales(groups[0], 1, SCALE_TYPE)
    return sums


@gluon.jit
def _four_bit_matvec_kernel(
    x_ptr: gl.tensor,
    values_ptr: gl.tensor,
    groups_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    ids_ptr: gl.tensor,
    shares_ptr: gl.tensor,
    y_ptr: gl.tensor,
    EXPERTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    GROUP: gl.constexpr,
    PAIRS_PER_INPUT: gl.constexpr,
    SUMMED: gl.constexpr,  # the number of pairs that make one row of the result
    TILE_SUMMED: gl.constexpr,
    TILE_OUTPUTS: gl.constexpr,
    TURNS: gl.constexpr,
    DEPTH: gl.constexpr,
    KIND: gl.constexpr,
    SLOPE: gl.constexpr,
    LIMIT: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    # In this layout a thread has all the terms of two neighbouring outputs.
    FINAL: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [1, WARPS], [1, 0])
    first_pair, first_place = gl.program_id(1) * SUMMED, gl.program_id(0) * TILE_OUTPUTS
    # Each pair has its own warps. Any that are left over repeat the last pair, with no share.
    ROW_WARPS: gl.constexpr = WARPS // TILE_SUMMED
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    SCALE_TYPE: gl.constexpr = groups_ptr.dtype.element_ty
    GAIN: gl.constexpr = _BFLOAT16_GAIN if SCALE_TYPE.is_int() and DTYPE.is_bf16() else 1.0
    choices = _axis(WARPS, 0) // ROW_WARPS
    own_pairs = first_pair + gl.minimum(choices, SUMMED - 1)
    lanes, columns, words = _axis(2 * TILE_OUTPUTS, 1), _axis(8, 1), _axis(8, 3)
    x_ptrs = x_ptr + own_pairs // PAIRS_PER_INPUT * INPUTS + words
    await_routing(shares_ptr)
    rows = first_rows_of(ids_ptr, own_pairs, EXPERTS, OUTPUTS)
    rows += _weight_rows(first_place + lanes // 16 * 8 + lanes % 8, OUTPUTS, KIND)
    code_ptrs = values_ptr + rows.to(gl.int64) * (INPUTS // 4) + words

    total: gl.tensor = 0.0
    loaded: gl.tuple = ()
    for turn in gl.static_range(TURNS + DEPTH):
        if turn == DEPTH:
            factors = gl.load(scales_ptr + rows)
            if shares_ptr is not None:
                factors *= gl.load(shares_ptr + own_pairs, mask=choices < SUMMED, other=0.0)
            if bias_ptr is not None:
                terms = gl.arange(0, TILE_SUMMED, gl.SliceLayout(1, FINAL))[:, None]
                places = first_place + gl.arange(0, TILE_OUTPUTS, gl.SliceLayout(0, FINAL))
                pairs = first_pair + gl.minimum(terms, SUMMED - 1)
                bias_ptr += first_rows_of(ids_ptr, pairs, EXPERTS, OUTPUTS)
                biases = gl.load(bias_ptr + _weight_rows(places, OUTPUTS, KIND)[None, :])
                biases = biases.to(gl.float32)
                if shares_ptr is not None:
                    biases *= gl.load(shares_ptr + pairs, mask=terms < SUMMED, other=0.0)
                bias = gl.sum(biases, 0)
            await_inputs()
        if turn >= DEPTH:
            starts, is_live = _locate(turn - DEPTH, columns % 2, INPUTS, ROW_WARPS)
            is_own = is_live & (columns // 2 == _axis(4, 2))
            x = [gl.load(x_ptrs + starts + i, mask=is_own, other=0.0) for i in (0, 8, 16, 24)]
            if GAIN != 1:
                x = [multiply_in_pairs(own, gl.full_like(own, GAIN)) for own in x]
            codes, groups = loaded[turn - DEPTH]
            total += _sum_runs(codes, groups, x, SCALE_TYPE)
        if turn < TURNS:
            starts = _locate(turn, lanes // 8 % 2, INPUTS, ROW_WARPS)[0]
            codes = gl.load(code_ptrs + starts // _RUN * 8, eviction_policy="evict_first")
            groups = load_run_groups(groups_ptr, starts, rows, EXPERTS * OUTPUTS, GROUP, _RUN)
            loaded += ((codes, groups),)

    if SCALE_TYPE.is_int():
        total *= (2.0**126 if DTYPE.is_bf16() else 2.0**14) / GAIN
    by_half = gl.sum(total * factors, 2).reshape([WARPS, TILE_OUTPUTS // 8, 2, 8])
    y = gl.sum(gl.convert_layout(gl.sum(by_half, 2).reshape([WARPS, TILE_OUTPUTS]), FINAL), 0)
    if bias_ptr is not None:
        y += bias
    gate = y
    if is_gated(KIND):
        gate, y = gl.split(y.reshape([TILE_OUTPUTS // 2, 2]))
    first_column = (gl.program_id(1) * gl.num_programs(0) + gl.program_id(0)) * y.shape[0]
    y_ptrs = y_ptr + first_column + gl.arange(0, y.shape[0], y.type.layout)
    gl.store(y_ptrs, apply_activation(gate, y, KIND, SLOPE, LIMIT))


def supports(x: Tensor, weight: Operand, routing: Routing) -> bool:
    """Returns whether this kernel can stand in for `matvec`, where that one is supported."""
    has_warps = routing.experts.shape[1] <= _MAX_SUMMED
    return weight.packing == 4 and has_warps and card_of(x.device).capability >= 80


def four_bit_matvec(x: Tensor, weight: Operand, routing: Routing, epilogue: Epilogue) -> Tensor:
    num_pairs, num_inputs, shares = routing.experts.numel(), x.shape[1], epilogue.shares
    summed = 1 if shares is None else shares.shape[1]
    tile, tile_summed = _TILE if shares is None else _SUMMING_TILE, triton.next_power_of_2(summed)
    warps = max(tile.warps, tile_summed)
    turns = -(-num_inputs // (2 * BLOCK_INPUTS * warps // tile_summed))
    y = x.new_empty(num_pairs // summed, epilogue.width(weight.num_outputs))
    _four_bit_matvec_kernel[weight.num_outputs // tile.outputs, len(y)](
        x, weight.values, weight.groups, weight.scales, epilogue.bias, routing.experts, shares, y,
        routing.num_experts, weight.num_outputs, num_inputs, weight.group_inputs,
        num_pairs // len(x), summed, tile_summed, tile.outputs, turns,
        min(tile.depth, turns), **activation_constants(epilogue.activation), num_warps=warps,
        maxnreg=tile.max_registers, **early_launch(x.device),
    )  # fmt: skip
    return y
