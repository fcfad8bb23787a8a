"""Mamba's selective scan, with its softplus, skip and gate. `recurrence.py` has the layout."""

import math

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.recurrence import load_row, plan_scan, scan_tile
from octavo_kernels.recurrent.tensors import RecurrentBatch, ScanWeights
from octavo_kernels.runtime.overlap import await_inputs, early_launch

# The tiles suit this state size. A larger state gets smaller ones, to stay in the registers.
_STATE_SIZE = 16
_TILE_TOKENS = 8
_LONG_CHANNELS = 32
_SINGLE_CHANNELS = 256
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _scan_row(
    token_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    states_ptr: tl.tensor,
    row: tl.tuple,
    block: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    B_C_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    x_ptr, gate_ptr, time_steps_ptr, b_c_ptr, out_ptr = token_ptrs
    a_ptr, d_ptr, bias_ptr = weight_ptrs
    slot, start, count, num_earlier = row
    channels, entries = block * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, SIZE_BLOCK)
    inside, is_entry = (channels < WIDTH)[None, :], entries < SIZE
    cells, is_cell = entries[:, None] * WIDTH + channels[None, :], is_entry[:, None] & inside
    state = tl.load(states_ptr + slot * SLOT_STRIDE + cells, is_cell, 0.0)
    state = tl.where(num_earlier > 0, state, 0.0)
    a = tl.load(a_ptr + cells, is_cell, 0.0) * _LOG2_E
    d = tl.load(d_ptr + channels[None, :], inside, 0.0)
    bias = tl.load(bias_ptr + channels[None, :], inside, 0.0)
    places = tl.arange(0, TOKENS)[:, None]
    for first in tl.range(0, count if TOKENS > 1 else 1, TOKENS, num_stages=3):
        tokens, is_token = start + first + places, first + places < count
        offsets, mask = tokens * WIDTH + channels[None, :], is_token & inside
        b_ptrs = b_c_ptr + tokens * B_C_STRIDE + entries[None, :]
        b_mask = is_token & is_entry[None, :]
        x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
        dt = tl.load(time_steps_ptr + offsets, mask, 0.0).to(tl.float32) + bias
        gate_ptrs = gate_ptr + tokens * GATE_STRIDE + channels[None, :]
        gate = tl.load(gate_ptrs, mask, 0.0).to(tl.float32)
        b = tl.load(b_ptrs, b_mask, 0.0).to(tl.float32)
        c = tl.load(b_ptrs + SIZE, b_mask, 0.0).to(tl.float32)
        dt = tl.where(is_token, tl.where(dt > 20, dt, tl.log(1 + tl.exp(tl.minimum(dt, 20)))), 0.0)
        decays = tl.exp2(dt[:, None, :] * a[None, :, :])
        drives = (dt * x)[:, None, :] * b[:, :, None]
        history, state = scan_tile(state, decays, drives, places[:, :, None])
        y = tl.sum(history * c[:, :, None], 1) + d * x
        tl.store(out_ptr + offsets, y * gate * tl.sigmoid(gate), mask)
    tl.store(states_ptr + slot * SLOT_STRIDE + cells, state, is_cell)


@triton.jit(do_not_specialize=["num_lanes"])
def _selective_scan_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    time_steps_ptr: tl.tensor,
    b_c_ptr: tl.tensor,
    out_ptr: tl.tensor,
    a_ptr: tl.tensor,
    d_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    num_long_rows_ptr: tl.tensor,
    num_lanes: int,
    GATE_STRIDE: tl.constexpr,
    B_C_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    LONG_CHANNELS: tl.constexpr,
    SINGLE_CHANNELS: tl.constexpr,
) -> None:
    LONG_BLOCKS: tl.constexpr = (WIDTH + LONG_CHANNELS - 1) // LONG_CHANNELS
    SINGLE_BLOCKS: tl.constexpr = (WIDTH + SINGLE_CHANNELS - 1) // SINGLE_CHANNELS
    token_ptrs = (x_ptr, gate_ptr, time_steps_ptr, b_c_ptr, out_ptr)
    weight_ptrs = (a_ptr, d_ptr, bias_ptr)
    program = tl.program_id(0)
    await_inputs()
    if program < num_lanes * LONG_BLOCKS:
        for index in range(program // LONG_BLOCKS, tl.load(num_long_rows_ptr), num_lanes):
            _scan_row(
                token_ptrs,
                weight_ptrs,
                states_ptr,
                load_row(rows_ptr, index),
                program % LONG_BLOCKS,
                GATE_STRIDE,
                B_C_STRIDE,
                SLOT_STRIDE,
                WIDTH,
                SIZE,
                SIZE_BLOCK,
                TILE_TOKENS,
                LONG_CHANNELS,
            )
    else:
        later = program - num_lanes * LONG_BLOCKS
        row = load_row(rows_ptr, later // SINGLE_BLOCKS)
        if row[2] == 1:
            _scan_row(
                token_ptrs,
                weight_ptrs,
                states_ptr,
                row,
                later % SINGLE_BLOCKS,
                GATE_STRIDE,
                B_C_STRIDE,
                SLOT_STRIDE,
                WIDTH,
                SIZE,
                SIZE_BLOCK,
                1,
                SINGLE_CHANNELS,
            )


def selective_scan(
    x: Tensor,
    gate: Tensor,
    time_steps: Tensor,
    b_c: Tensor,
    weights: ScanWeights,
    states: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    (size, width), out = weights.a.shape, x.new_empty(x.shape)
    size_block = 1 << (size - 1).bit_length()
    excess = max(size_block // _STATE_SIZE, 1)
    single_channels = max(_SINGLE_CHANNELS // excess, 1)
    num_lanes, num_programs = plan_scan(batch, width, _LONG_CHANNELS, single_channels)
    _selective_scan_kernel[(num_programs,)](
        x,
        gate,
        time_steps,
        b_c,
        out,
        weights.a,
        weights.d,
        weights.time_step_bias,
        states,
        batch.rows,
        batch.num_long_rows,
        num_lanes,
        gate.stride(0),
        b_c.stride(0),
        states.stride(0),
        width,
        size,
        size_block,
        max(_TILE_TOKENS // excess, 2),
        _LONG_CHANNELS,
        single_channels,
        **early_launch(x.device),
    )
    return out
