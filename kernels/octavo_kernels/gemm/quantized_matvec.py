"""The matmul of a quantised weight with one 16-bit token, laid out like `matvec`.

Converting each integer of a weight to a float takes about as long as reading it. So a thread turns
its run of inputs into 16-bit integers instead, once for all its rows, and multiplies integers two
to an instruction. Scales and zeros come in once for each run, which is 16 bytes of a row.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.gemm.dequantize import load_group
from octavo_kernels.gemm.fp4 import (
    FP4_BYTE_OFFSET,
    decode_scales,
    fp4_bytes,
    is_fp4,
    load_run_scales,
)
from octavo_kernels.gemm.quantize_tokens import round_to_low_bits
from octavo_kernels.gemm.quantized_weight import FP8_BLOCK, QuantizedWeight
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_FP8_BLOCK = tl.constexpr(FP8_BLOCK)
_TILE_OUTPUTS = 8
_MAX_WARPS = 4
# With this limit four programs fit on an SM. For long rows the compiler would take more.
_MAX_REGISTERS = 128
# A run of inputs is scaled to this Euclidean norm, a little below the limit of int16 because the
# square root is inexact.
_RUN_NORM = tl.constexpr(32760.0)


@triton.jit
def load_run(
    x_ptr: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr, IS_PACKED: tl.constexpr
) -> tl.tuple:
    """Loads a run's inputs as float32 tensors of [threads, 1, 8]."""
    first = starts[:, :, None] + tl.arange(0, 8)[None, None, :]
    if IS_PACKED:
        eights = [first, first + 8, first + 16, first + 24]
    else:
        eights = [first, first + 8]
    return [tl.load(x_ptr + inputs, inputs < INPUTS, 0.0).to(tl.float32) for inputs in eights]


@triton.jit
def _unbind_four(it: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = _split_alternate(it)
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _round_run(x: tl.tuple) -> tuple[tl.tuple, tl.tensor]:
    """Rounds a run's inputs to integers, and returns them with the value of one integer unit."""
    # The norm bounds every input, and unlike their maximum it passes a NaN on.
    squares = tl.full(x[0].shape, 1e-36, tl.float32)
    for i in tl.static_range(len(x)):
        squares += x[i] * x[i]
    total = tl.sum(squares, 2)
    gain = tl.rsqrt(total)[:, :, None] * _RUN_NORM
    return [round_to_low_bits(eight * gain) for eight in x], tl.sqrt(total) * (1 / _RUN_NORM)


@triton.jit
def _split_alternate(it: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    even, odd = it.reshape(it.shape[0], it.shape[1], it.shape[2] // 2, 2).split()
    return even, odd


@triton.jit
def _pair_up(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low & 0xFFFF) | (high << 16)


@triton.constexpr_function
def _dot_ptx(half: int) -> str:
    return f"dp2a.{'hi' if half else 'lo'}.s32.s32 $0, $1, $2, $3;"


@triton.jit
def _add_two(sums: tl.tensor, pair: tl.tensor, word: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Adds the products of a pair of int16 with the two int8 in one half of `word`."""
    if cuda_capability_geq(7):
        sums = tl.inline_asm_elementwise(
            _dot_ptx(HALF), "=r,r,r,r", [pair, word, sums], tl.int32, is_pure=True, pack=1
        )
    else:
        word >>= 16 * HALF
        sums += (pair << 16 >> 16) * (word << 24 >> 24) + (pair >> 16) * (word << 16 >> 24)
    return sums


@triton.jit
def _add_four(sums: tl.tensor, first: tl.tensor, second: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Adds the products of two pairs of int16 with the four int8 of `word`."""
    return _add_two(_add_two(sums, first, word, 0), second, word, 1)


@triton.jit
def _sum_int4(values: tl.tensor, x: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Returns each run's dot product with its inputs, and the sum of those inputs.

    `values` is int32 [threads, outputs, 4].
    """
    x, unit = _round_run(x)
    words = _unbind_four(values)
    sums, x_sums = tl.zeros_like(words[0]), tl.zeros(unit.shape, tl.int32)
    ones = tl.full(unit.shape, 0x01010101, tl.int32)
    for nibble in tl.static_range(2):
        # A word's bytes hold these nibbles of two even inputs, and then of the two odd ones.
        even, odd = _split_alternate(_pair_up(x[nibble], x[nibble + 2]))
        evens, odds = _unbind_four(even), _unbind_four(odd)
        for i in tl.static_range(4):
            sums = _add_four(sums, evens[i], odds[i], words[i] >> 4 * nibble & 0x0F0F0F0F)
            x_sums = _add_four(x_sums, evens[i], odds[i], ones)
    return sums.to(tl.float32) * unit, x_sums.to(tl.float32) * unit


@triton.jit
def _sum_fp4_half(
    evens: tl.tuple, odds: tl.tuple, pairs: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """Returns twice the dot product of half of a run with its inputs, which are paired int16."""
    even, odd = _split_alternate(pairs)
    even_pairs, odd_pairs = _unbind_four(even), _unbind_four(odd)
    # The bytes' offset is taken away once, for all the outputs.
    offsets = tl.full(even_pairs[0].shape, (256 - FP4_BYTE_OFFSET) * 0x0101, tl.int32)
    start = tl.zeros_like(offsets)
    for i in tl.static_range(4):
        start = _add_two(_add_two(start, even_pairs[i], offsets, 0), odd_pairs[i], offsets, 0)
    sums = start.broadcast_to(evens[0].shape)
    for i in tl.static_range(4):
        sums = _add_two(_add_two(sums, even_pairs[i], evens[i], HALF), odd_pairs[i], odds[i], HALF)
    return sums


@triton.jit
def _sum_fp4(
    values: tl.tensor, scale_bits: tl.tensor, x: tl.tuple, KIND: tl.constexpr
) -> tl.tensor:
    """Returns each run's scaled dot product with its inputs. `KIND` is the type of the scales."""
    x, unit = _round_run(x)
    words = _unbind_four(values)
    # The bytes that an int16 word becomes are for one input from each eight of the run.
    evens, odds = [fp4_bytes(word) for word in words], [fp4_bytes(word >> 16) for word in words]
    low = _sum_fp4_half(evens, odds, _pair_up(x[0], x[1]), 0)
    high = _sum_fp4_half(evens, odds, _pair_up(x[2], x[3]), 1)
    if KIND.is_uint8():
        y = (low + high).to(tl.float32) * decode_scales(scale_bits, 0, KIND)
    else:
        y = low.to(tl.float32) * decode_scales(scale_bits, 0, KIND)
        y += high.to(tl.float32) * decode_scales(scale_bits, 1, KIND)
    return y * (unit * 0.5)


@triton.jit
def _sum_int8(values: tl.tensor, x: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    x, unit = _round_run(x)
    words = _unbind_four(values)
    sums, x_sums = tl.zeros_like(words[0]), tl.zeros(unit.shape, tl.int32)
    ones = tl.full(unit.shape, 0x01010101, tl.int32)
    for half in tl.static_range(2):
        even, odd = _split_alternate(x[half])
        pairs = _unbind_four(_pair_up(even, odd))
        for i in tl.static_range(2):
            sums = _add_four(sums, pairs[2 * i], pairs[2 * i + 1], words[2 * half + i])
            x_sums = _add_four(x_sums, pairs[2 * i], pairs[2 * i + 1], ones)
    return sums.to(tl.float32) * unit, x_sums.to(tl.float32) * unit


@triton.jit
def _sum_fp8(values: tl.tensor, x: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Does as `_sum_int4` for FP8 `values`, which are [threads, outputs, 16]."""
    halves = values.to(tl.float32).reshape(values.shape[0], values.shape[1], 2, 8)
    low, high = halves.permute(0, 1, 3, 2).split()
    return tl.sum(low * x[0], 2) + tl.sum(high * x[1], 2), tl.sum(x[0] + x[1], 2)


@triton.jit
def _load_tile(
    value_ptrs: tl.tensor,
    groups_ptr: tl.tensor,
    runs: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN_INPUTS: tl.constexpr,
) -> tl.tuple:
    """Loads the runs' values, with FP4's scales or others' scales and zeros if they have any."""
    OUTPUTS: tl.constexpr = value_ptrs.shape[1]
    starts = runs[:, :, None] * RUN_INPUTS
    value_ptrs += runs[:, :, None] * value_ptrs.shape[2]
    values = tl.load(value_ptrs, starts < INPUTS, 0.0, eviction_policy="evict_first")
    if groups_ptr is None:
        return (values,)
    else:
        # The outputs are taken four at a time, which is one load. Triton would spread a longer
        # stretch over several threads.
        WIDTH: tl.constexpr = 4 if OUTPUTS >= 4 else 1
        outputs = tl.arange(0, OUTPUTS // WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        rows, num_rows = tl.program_id(0) * OUTPUTS + outputs[None], tl.num_programs(0) * OUTPUTS
        starts = tl.minimum(starts, INPUTS - 1)
        groups = load_run_groups(groups_ptr, starts, rows, num_rows, GROUP, RUN_INPUTS)
        tile: tl.tuple = (values,)
        for part in tl.static_range(len(groups)):
            tile += (groups[part].reshape(values.shape[:2]),)
        return tile


@triton.jit
def load_run_groups(
    groups_ptr: tl.tensor,
    starts: tl.tensor,  # each run's first input
    rows: tl.tensor,
    num_rows: int,
    GROUP: tl.constexpr,
    RUN_INPUTS: tl.constexpr,
) -> tl.tuple:
    """Returns the runs' scales for FP4, and for other formats their scales and zeros."""
    if is_fp4(groups_ptr.dtype):
        return (load_run_scales(groups_ptr, starts // RUN_INPUTS, rows, num_rows),)
    else:
        return load_group(groups_ptr, starts // GROUP * num_rows + rows)


@triton.jit
def sum_runs(tile: tl.tuple, x: tl.tuple, groups_ptr: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Multiplies what `_load_tile` and `load_run` return, and gives [threads, outputs]."""
    if len(tile) == 2:
        sums = _sum_fp4(tile[0], tile[1], x, groups_ptr.dtype.element_ty)
    else:
        if KIND.is_int16():
            sums, x_sums = _sum_int4(tile[0], x)
        elif KIND.is_int8():
            sums, x_sums = _sum_int8(tile[0], x)
        else:
            sums, x_sums = _sum_fp8(tile[0], x)
        if groups_ptr is not None:
            sums = (sums - tile[2].to(tl.float32) * x_sums) * tile[1].to(tl.float32)
    return sums


@triton.jit
def _quantized_matvec_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_RUNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    KIND: tl.constexpr = values_ptr.dtype.element_ty
    IS_PACKED: tl.constexpr = KIND.is_int16()
    RUN: tl.constexpr = 4 if KIND.is_int() else 16
    RUN_INPUTS: tl.constexpr = 32 if IS_PACKED else 16
    if KIND.is_int():
        values_ptr = values_ptr.to(tl.pointer_type(tl.int32))
    first_output = tl.program_id(0) * TILE_OUTPUTS
    outputs = tl.arange(0, TILE_OUTPUTS)
    values_ptr += first_output.to(tl.int64) * (ROW_RUNS * RUN)
    # Triton spreads the first axis over the threads, so each has a run of every row.
    value_ptrs = values_ptr + outputs[None, :, None] * (ROW_RUNS * RUN) + tl.arange(0, RUN)
    runs = tl.arange(0, THREADS)[:, None]
    ahead = _load_tile(value_ptrs, groups_ptr, runs, INPUTS, GROUP, RUN_INPUTS)
    row_scales = tl.load(scales_ptr + first_output + outputs)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + first_output + outputs)
    if block_scales_ptr is not None:
        block_scales_ptr += first_output // _FP8_BLOCK * (INPUTS // _FP8_BLOCK)
    await_inputs()
    acc = tl.zeros((THREADS, TILE_OUTPUTS), tl.float32)
    for first in tl.static_range(0, ROW_RUNS, THREADS):
        x = load_run(x_ptr, runs * RUN_INPUTS, INPUTS, IS_PACKED)
        if block_scales_ptr is not None:
            blocks = runs // (_FP8_BLOCK // RUN_INPUTS)
            block_scales = tl.load(block_scales_ptr + blocks, runs < ROW_RUNS, 0.0)
        tile = ahead
        runs += THREADS
        if first + THREADS < ROW_RUNS:
            ahead = _load_tile(value_ptrs, groups_ptr, runs, INPUTS, GROUP, RUN_INPUTS)
        sums = sum_runs(tile, x, groups_ptr, KIND)
        if block_scales_ptr is not None:
            sums *= block_scales
        acc += sums
    y = tl.sum(acc, 0) * row_scales
    if bias_ptr is not None:
        y += bias.to(tl.float32)
    tl.store(out_ptr + first_output + outputs, y)


def quantized_matvec(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor) -> None:
    """The weight's `dequantizes_by_block` must be true."""
    num_outputs, row_runs = len(weight.values), weight.row_units
    tile_outputs = math.gcd(num_outputs, _TILE_OUTPUTS)
    warps = min(1 << ((row_runs - 1) // 32).bit_length(), _MAX_WARPS)
    if weight.is_fp4 and row_runs > 32 * warps:
        # Over several turns FP4 needs more registers. If the second turn would leave half of the
        # threads idle, three turns of half as many are faster.
        tile_outputs = math.gcd(num_outputs, _TILE_OUTPUTS // 2)
        warps //= 2 if row_runs <= 48 * warps else 1
    _quantized_matvec_kernel[(num_outputs // tile_outputs,)](
        x,
        weight.values,
        weight.groups,
        weight.block_scales,
        weight.scales,
        bias,
        out,
        weight.num_inputs,
        weight.group_inputs,
        row_runs,
        tile_outputs,
        32 * warps,
        num_warps=warps,
        maxnreg=_MAX_REGISTERS if row_runs > 32 * warps else None,
        **early_launch(x.device),
    )
