"""The RG-LRU's scan, with its gates' activations. `recurrence.py` explains its programs."""

import math

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.recurrence import load_row, plan_scan, scan_tile
from octavo_kernels.recurrent.tensors import LruWeights, RecurrentBatch
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_TILE_TOKENS = 64
_LONG_CHANNELS = 16
_SINGLE_CHANNELS = 512
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _scan_row(
    token_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    states_ptr: tl.tensor,
    row: tl.tuple,
    block: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    x_ptr, gate_ptr, logits_ptr, out_ptr = token_ptrs
    biases_ptr, log_decay_ptr = weight_ptrs
    slot, start, count, num_earlier = row
    channels = block * CHANNELS + tl.arange(0, CHANNELS)
    pairs = (2 * block * CHANNELS + tl.arange(0, 2 * CHANNELS))[None, :]
    inside, is_pair = channels < WIDTH, pairs < 2 * WIDTH
    state = tl.load(states_ptr + slot * SLOT_STRIDE + channels, inside, 0.0)
    state = tl.where(num_earlier > 0, state, 0.0)
    biases = tl.load(biases_ptr + pairs, is_pair, 0.0)
    log_decay = tl.load(log_decay_ptr + channels, inside, 0.0)[None, :]
    places = tl.arange(0, TOKENS)[:, None]
    for first in tl.range(0, count if TOKENS > 1 else 1, TOKENS, num_stages=3):
        tokens, is_token = start + first + places, first + places < count
        offsets, mask = tokens * WIDTH + channels[None, :], is_token & inside[None, :]
        x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
        gate_ptrs = gate_ptr + tokens * GATE_STRIDE + channels[None, :]
        gate = tl.load(gate_ptrs, mask, 0.0).to(tl.float32)
        logits = tl.load(logits_ptr + tokens * (2 * WIDTH) + pairs, is_token & is_pair, 0.0)
        i, r = tl.sigmoid(logits.to(tl.float32) + biases).reshape(TOKENS, CHANNELS, 2).split()
        decays = tl.where(num_earlier + first + places > 0, tl.exp(r * log_decay), 0.0)
        decays = tl.where(is_token, decays, 1.0)
        # The hardware's exponential of a tiny negative number is not promised to stay below 1.
        drives = tl.sqrt(tl.maximum(1 - decays * decays, 0.0)) * i * x
        history, state = scan_tile(state, decays, drives, places)
        gelu = gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)
        tl.store(out_ptr + offsets, history * gelu, mask)
    tl.store(states_ptr + slot * SLOT_STRIDE + channels, state, inside)


@triton.jit(do_not_specialize=["num_lanes"])
def _rg_lru_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    states_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    num_long_rows_ptr: tl.tensor,
    num_lanes: int,
    GATE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    LONG_CHANNELS: tl.constexpr,
    SINGLE_CHANNELS: tl.constexpr,
) -> None:
    LONG_BLOCKS: tl.constexpr = (WIDTH + LONG_CHANNELS - 1) // LONG_CHANNELS
    SINGLE_BLOCKS: tl.constexpr = (WIDTH + SINGLE_CHANNELS - 1) // SINGLE_CHANNELS
    token_ptrs = (x_ptr, gate_ptr, logits_ptr, out_ptr)
    weight_ptrs = (biases_ptr, log_decay_ptr)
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
                SLOT_STRIDE,
                WIDTH,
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
                SLOT_STRIDE,
                WIDTH,
                1,
                SINGLE_CHANNELS,
            )


def rg_lru(
    x: Tensor,
    gate: Tensor,
    logits: Tensor,
    weights: LruWeights,
    states: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    width, out = x.shape[1], x.new_empty(x.shape)
    num_lanes, num_programs = plan_scan(batch, width, _LONG_CHANNELS, _SINGLE_CHANNELS)
    _rg_lru_kernel[(num_programs,)](
        x,
        gate,
        logits,
        out,
        weights.biases,
        weights.log_decay,
        states,
        batch.rows,
        batch.num_long_rows,
        num_lanes,
        gate.stride(0),
        states.stride(0),
        width,
        _TILE_TOKENS,
        _LONG_CHANNELS,
        _SINGLE_CHANNELS,
        **early_launch(x.device),
    )
    return out
