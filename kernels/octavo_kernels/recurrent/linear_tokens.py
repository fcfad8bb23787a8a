"""What the two decode kernels of linear attention do alike: all but the products with the state.

A program takes one value head of one sequence, and goes through its token and its drafts in turn.
These functions take their indices from the caller, so they work in any of Gluon's layouts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo_kernels.recurrent.conv import load_taps, load_window, slide
from octavo_kernels.recurrent.linear_heads import KEY_LOG, LOG, HeadState, gates, head_state
from octavo_kernels.recurrent.recurrence import load_row, only_if, silu


class Row(NamedTuple):
    """A program's sequence and head."""

    head: tl.tensor
    start: tl.tensor
    count: tl.tensor
    num_earlier: tl.tensor
    num_logged: tl.tensor
    ring: tl.tensor  # points to the convolution's inputs
    state: HeadState


class Head(NamedTuple):
    """A head's weights. Each tuple has an item for the queries, the keys and the values."""

    channels: tl.tuple
    masks: tl.tuple
    taps: tl.tuple
    a: tl.tensor
    time_step_bias: tl.tensor
    extra: tl.tensor  # the delta rule's norm weights, or Mamba-2's D


@triton.jit
def find_row(batch: tl.tuple, pools: tl.tuple, strides: tl.tuple, SIZES: tl.constexpr) -> Row:
    head, row = tl.program_id(0), tl.program_id(1)
    slot, start, count, num_earlier = load_row(batch[0], row)
    ring, state = pools[0] + slot * strides[0], head_state(pools, strides, slot, head, SIZES)
    return Row(head, start, count, num_earlier, tl.load(batch[1] + row), ring, state)


@triton.jit
def load_head(
    weights: tl.tuple,
    row: Row,
    key_dims: tl.tensor,
    value_dims: tl.tensor,
    SIZES: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
) -> tuple[Head, tl.tuple]:
    """Returns the head's weights, and the convolution's three windows of earlier inputs."""
    keys = row.head // SIZES.group * SIZES.key_dim + key_dims
    values = row.head * SIZES.value_dim + value_dims
    channels = (SIZES.q_start + keys, SIZES.k_start + keys, SIZES.v_start + values)
    masks = (key_dims < SIZES.key_dim, key_dims < SIZES.key_dim, value_dims < SIZES.value_dim)
    WIDTH: tl.constexpr = SIZES.conv_width
    taps: tl.tuple = ()
    windows: tl.tuple = ()
    for i in tl.static_range(3):
        taps += (load_taps(weights[0], weights[1], channels[i], masks[i], WIDTH, TAPS),)
        ring_ptrs = row.ring + channels[i]
        windows += (load_window(ring_ptrs, masks[i], row.num_earlier, WIDTH, TAPS, RING),)
    if SIZES.is_delta:
        extra = tl.load(weights[4] + value_dims, masks[2], 0.0)
    else:
        extra = tl.load(weights[4] + row.head)
    a, bias = tl.load(weights[2] + row.head), tl.load(weights[3] + row.head)
    return Head(channels, masks, taps, a, bias, extra), windows


@triton.jit
def load_token(
    inputs: tl.tuple, offset: tl.tensor, row: Row, head: Head, SIZES: tl.constexpr
) -> tl.tuple:
    """Returns the head's part of the input projection, for the token at that offset."""
    token: tl.tuple = ()
    for i in tl.static_range(3):
        token += (tl.load(inputs[0] + offset + head.channels[i], head.masks[i], 0.0),)
    token += (tl.load(inputs[1] + offset + (head.channels[2] - SIZES.v_start), head.masks[2], 0.0),)
    token += (tl.load(inputs[2] + offset + row.head), tl.load(inputs[3] + offset + row.head))
    return token


@triton.jit
def activate(
    token: tl.tuple,
    windows: tl.tuple,
    position: tl.tensor,
    row: Row,
    head: Head,
    limit: tl.tuple,
    SIZES: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """Moves the convolution on by a token.

    Returns its query, key and value, its log decay and rate, the head's last term, and the new
    windows. That term is the factor of the delta rule's normalised output, or Mamba-2's D x.
    """
    outputs: tl.tuple = ()
    moved: tl.tuple = ()
    ring = row.ring + position % RING * SIZES.conv_width
    for i in tl.static_range(3):
        output, window = slide(head.taps[i], windows[i], token[i], True)
        outputs += (output,)
        moved += (window,)
        mask = head.masks[i] if i == 2 else only_if(head.masks[i], row.head % SIZES.group == 0)
        tl.store(ring + head.channels[i], token[i], mask)
    log_decay, rate = gates(token[4], token[5], head.a, head.time_step_bias, limit, SIZES.is_delta)
    term = head.extra * (silu(token[3].to(tl.float32)) if SIZES.is_delta else outputs[2])
    return outputs, log_decay, rate, term, moved


@triton.jit
def append_to_log(
    row: Row,
    position: tl.tensor,
    entry: tl.tuple,
    key_dims: tl.tensor,
    value_dims: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    key, update, log_decay = entry
    is_key = only_if(key_dims < SIZES.key_dim, row.head % SIZES.group == 0)
    tl.store(row.state.keys + position % KEY_LOG * SIZES.key_dim + key_dims, key, is_key)
    update_ptrs = row.state.updates + position % LOG * SIZES.value_dim + value_dims
    tl.store(update_ptrs, update, value_dims < SIZES.value_dim)
    tl.store(row.state.log_decays + position % LOG, log_decay)
