"""The RG-LRU's scan, with its gates' activations. `recurrence.py` explains its programs."""

import math

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.recurrence import ScanTiles, launch_scan, run_scan, scan_tile
from octavo_kernels.recurrent.tensors import LruWeights, RecurrentBatch

_TILES = ScanTiles(tokens=64, long_channels=16, single_channels=512)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _scan_row(
    token_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    states_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    row: tl.tuple,
    block: tl.tensor,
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
    rows_ptr: tl.tensor,
    num_long_rows_ptr: tl.tensor,
    num_lanes: int,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    LONG_CHANNELS: tl.constexpr,
    SINGLE_CHANNELS: tl.constexpr,
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    states_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
) -> None:
    token_ptrs, weight_ptrs = (x_ptr, gate_ptr, logits_ptr, out_ptr), (biases_ptr, log_decay_ptr)
    run_scan(
        _scan_row,
        (token_ptrs, weight_ptrs, states_ptr, GATE_STRIDE, SLOT_STRIDE),
        rows_ptr,
        num_long_rows_ptr,
        num_lanes,
        WIDTH,
        TOKENS,
        LONG_CHANNELS,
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
    out = x.new_empty(x.shape)
    tensors = (x, gate, logits, out, weights.biases, weights.log_decay, states)
    launch_scan(
        _rg_lru_kernel, batch, _TILES, x.shape[1], *tensors, gate.stride(0), states.stride(0)
    )
    return out
