"""The product of a quantised weight with one 16-bit token, laid out like `matvec`.

At four bits, converting each value to a float takes about as long as reading it. So a thread turns
its run of inputs into 16-bit integers instead, once for all its rows, and multiplies integers two
to an instruction. Scales and zeros come in once for each run, which is 16 bytes of a row.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.dequantize import load_group
from octavo_kernels.overlap import await_inputs, early_launch
from octavo_kernels.quantize_tokens import ROUNDER, round_to_low_bits
from octavo_kernels.quantized_weight import QuantizedWeight

_TILE_OUTPUTS = 8
_MAX_WARPS = 4
# The length of a run of inputs as integers. It leaves room for an inexact root.
_RUN_NORM = tl.constexpr(32760.0)


@triton.jit
def _load_eight(x_ptr: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """float32 [threads, 1, 8]."""
    inputs = starts[:, :, None] + tl.arange(0, 8)[None, None, :]
    return tl.load(x_ptr + inputs, inputs < INPUTS, 0.0).to(tl.float32)


@triton.jit
def _unbind_four(it: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = it.reshape(it.shape[0], it.shape[1], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _pair_up(low: tl.tensor, high: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """Rounds two [threads, 1, 8] into the halves of words: four even ones, and four odd."""
    pairs = (round_to_low_bits(low) & 0xFFFF) | (round_to_low_bits(high) << 16)
    even, odd = pairs.reshape(pairs.shape[0], 1, 4, 2).split()
    return _unbind_four(even), _unbind_four(odd)


@triton.jit
def _add_four(sums: tl.tensor, even: tl.tensor, odd: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Adds the products of the signed halves of `even` and `odd` with the bytes of `word`."""
    if cuda_capability_geq(7):
        sums = tl.inline_asm_elementwise(
            "{.reg .b32 t; dp2a.lo.s32.u32 t, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, t;}",
            "=r,r,r,r,r",
            [even, odd, word, sums],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        sums += (even << 16 >> 16) * (word & 255) + (even >> 16) * (word >> 8 & 255)
        sums += (odd << 16 >> 16) * (word >> 16 & 255) + (odd >> 16) * (word >> 24 & 255)
    return sums


@triton.jit
def _sum_nibbles(
    values: tl.tensor, x_ptr: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each run's product with its inputs, and their sum. `values`: int32 [threads, outputs, 4]."""
    x = [_load_eight(x_ptr, starts + first, INPUTS) for first in (0, 8, 16, 24)]
    # The norm bounds every input, and unlike their maximum it passes a NaN on.
    squares = tl.sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3], 2) + 1e-36
    gain = tl.rsqrt(squares)[:, :, None] * _RUN_NORM
    low_even, low_odd = _pair_up(x[0] * gain, x[2] * gain)
    high_even, high_odd = _pair_up(x[1] * gain, x[3] * gain)
    words = _unbind_four(values)
    low, high = tl.zeros_like(words[0]), tl.zeros_like(words[0])
    x_sums = tl.zeros(starts.shape, tl.int32)
    for i in tl.static_range(4):
        low = _add_four(low, low_even[i], low_odd[i], words[i] & 0x0F0F0F0F)
        high = _add_four(high, high_even[i], high_odd[i], words[i] & ~0x0F0F0F0F)
        x_sums = _add_four(x_sums, low_even[i], low_odd[i], 0x01010101)
        x_sums = _add_four(x_sums, high_even[i], high_odd[i], 0x01010101)
    unit = tl.sqrt(squares) * (1 / _RUN_NORM)
    return (low + (high >> 4)).to(tl.float32) * unit, x_sums.to(tl.float32) * unit


@triton.jit
def _sum_bytes(
    values: tl.tensor, x_ptr: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each run's product with its inputs, and their sum. `values`: [threads, outputs, 16]."""
    if values.dtype == tl.int8:
        # Rounding in reverse, since the unit that converts integers is too slow.
        bits = values.to(tl.int32) + tl.cast(ROUNDER, tl.int32, bitcast=True)
        values = bits.to(tl.float32, bitcast=True) - ROUNDER
    halves = values.to(tl.float32).reshape(values.shape[0], values.shape[1], 2, 8)
    low, high = halves.permute(0, 1, 3, 2).split()
    x_low, x_high = _load_eight(x_ptr, starts, INPUTS), _load_eight(x_ptr, starts + 8, INPUTS)
    return tl.sum(low * x_low, 2) + tl.sum(high * x_high, 2), tl.sum(x_low + x_high, 2)


@triton.jit
def _load_tile(
    value_ptrs: tl.tensor,
    groups_ptr: tl.tensor,
    outputs: tl.tensor,
    runs: tl.tensor,
    num_outputs: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN_INPUTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The runs' values, and their scales and zeros if they have any."""
    starts = runs * RUN_INPUTS
    value_ptrs += runs[:, :, None] * value_ptrs.shape[2]
    values = tl.load(value_ptrs, starts[:, :, None] < INPUTS, 0.0, eviction_policy="evict_first")
    if groups_ptr is None:
        return (values,)
    else:
        group = tl.minimum(starts, INPUTS - 1) // GROUP
        scales, zeros = load_group(groups_ptr + 2 * group * num_outputs, outputs[None, :])
        return values, scales, zeros


@triton.jit(do_not_specialize=["num_outputs"])
def _quantized_matvec_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_outputs: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_RUNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    IS_PACKED: tl.constexpr = values_ptr.dtype.element_ty == tl.int16
    RUN: tl.constexpr = 4 if IS_PACKED else 16
    RUN_INPUTS: tl.constexpr = 32 if IS_PACKED else 16
    first_output = tl.program_id(0) * TILE_OUTPUTS
    if IS_PACKED:
        values_ptr = values_ptr.to(tl.pointer_type(tl.int32))
    if groups_ptr is not None:
        groups_ptr += 2 * first_output
    # Told that outputs are neighbours, Triton would deal them out to different threads.
    outputs = tl.max_contiguous(tl.arange(0, TILE_OUTPUTS), 1)
    values_ptr += first_output.to(tl.int64) * (ROW_RUNS * RUN)
    value_ptrs = values_ptr + outputs[None, :, None] * (ROW_RUNS * RUN) + tl.arange(0, RUN)
    runs = tl.arange(0, THREADS)[:, None]
    ahead = _load_tile(
        value_ptrs, groups_ptr, outputs, runs, num_outputs, INPUTS, GROUP, RUN_INPUTS
    )
    row_scales = tl.load(scales_ptr + first_output + outputs)
    await_inputs()
    acc = tl.zeros((THREADS, TILE_OUTPUTS), tl.float32)
    for first in tl.static_range(0, ROW_RUNS, THREADS):
        tile, starts = ahead, runs * RUN_INPUTS
        runs += THREADS
        if first + THREADS < ROW_RUNS:
            ahead = _load_tile(
                value_ptrs, groups_ptr, outputs, runs, num_outputs, INPUTS, GROUP, RUN_INPUTS
            )
        if IS_PACKED:
            sums, x_sums = _sum_nibbles(tile[0], x_ptr, starts, INPUTS)
        else:
            sums, x_sums = _sum_bytes(tile[0], x_ptr, starts, INPUTS)
        if groups_ptr is not None:
            sums = (sums - tile[2].to(tl.float32) * x_sums) * tile[1].to(tl.float32)
        acc += sums
    y = tl.sum(acc, 0) * row_scales
    if bias_ptr is not None:
        y += tl.load(bias_ptr + first_output + outputs).to(tl.float32)
    tl.store(out_ptr + first_output + outputs, y)


def quantized_matvec(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor) -> None:
    """Groups must hold whole runs."""
    num_outputs, row_runs = len(weight.values), weight.row_units
    tile_outputs = math.gcd(num_outputs, _TILE_OUTPUTS)
    warps = min(1 << ((row_runs - 1) // 32).bit_length(), _MAX_WARPS)
    _quantized_matvec_kernel[(num_outputs // tile_outputs,)](
        x,
        weight.values,
        weight.groups,
        weight.scales,
        bias,
        out,
        num_outputs,
        weight.num_inputs,
        weight.group_inputs,
        row_runs,
        tile_outputs,
        32 * warps,
        num_warps=warps,
        **early_launch(x.device),
    )
