"""Mamba's selective scan, with its softplus, skip and gate. `recurrence.py` has the layout."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.recurrence import (
    LOG2_E,
    ScanTiles,
    launch_scan,
    run_scan,
    scan_tile,
    softplus,
)
from octavo_kernels.recurrent.tensors import RecurrentBatch, ScanWeights

# The tiles suit this state size. A larger state gets smaller ones, to stay in the registers.
_STATE_SIZE = 16
_TILES = ScanTiles(tokens=8, long_channels=32, single_channels=256)


@triton.jit
def _scan_row(
    token_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    states_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    B_C_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    row: tl.tuple,
    block: tl.tensor,
    WIDTH: tl.constexpr,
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
    a = tl.load(a_ptr + cells, is_cell, 0.0) * LOG2_E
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
        dt = tl.where(is_token, softplus(dt), 0.0)
        decays = tl.exp2(dt[:, None, :] * a[None, :, :])
        drives = (dt * x)[:, None, :] * b[:, :, None]
        history, state = scan_tile(state, decays, drives, places[:, :, None])
        y = tl.sum(history * c[:, :, None], 1) + d * x
        tl.store(out_ptr + offsets, y * gate * tl.sigmoid(gate), mask)
    tl.store(states_ptr + slot * SLOT_STRIDE + cells, state, is_cell)


@triton.jit(do_not_specialize=["num_lanes"])
def _selective_scan_kernel(
    rows_ptr: tl.tensor,
    num_long_rows_ptr: tl.tensor,
    num_lanes: int,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    LONG_CHANNELS: tl.constexpr,
    SINGLE_CHANNELS: tl.constexpr,
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    time_steps_ptr: tl.tensor,
    b_c_ptr: tl.tensor,
    out_ptr: tl.tensor,
    a_ptr: tl.tensor,
    d_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    B_C_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    token_ptrs = (x_ptr, gate_ptr, time_steps_ptr, b_c_ptr, out_ptr)
    weight_ptrs = (a_ptr, d_ptr, bias_ptr)
    run_scan(
        _scan_row,
        (
            token_ptrs,
            weight_ptrs,
            states_ptr,
            GATE_STRIDE,
            B_C_STRIDE,
            SLOT_STRIDE,
            SIZE,
            SIZE_BLOCK,
        ),
        rows_ptr,
        num_long_rows_ptr,
        num_lanes,
        WIDTH,
        TOKENS,
        LONG_CHANNELS,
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
    tiles = _TILES._replace(
        tokens=max(_TILES.tokens // excess, 2),
        single_channels=max(_TILES.single_channels // excess, 1),
    )
    tensors = (x, gate, time_steps, b_c, out, weights.a, weights.d, weights.time_step_bias, states)
    strides = (gate.stride(0), b_c.stride(0), states.stride(0))
    launch_scan(_selective_scan_kernel, batch, tiles, width, *tensors, *strides, size, size_block)
    return out
