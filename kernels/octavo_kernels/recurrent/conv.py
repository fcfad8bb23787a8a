"""A short causal convolution of each channel, over ragged rows with state.

The first programs each take a row: its opening tokens, which see its state, and then the new
state. So no two programs touch one state. The others take tiles of the remaining tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.recurrence import load_row
from octavo_kernels.recurrent.tensors import RecurrentBatch
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_TILE_TOKENS = 8
_TILE_CHANNELS = 256


@triton.jit
def _load_inputs(
    x_ptrs: tl.tensor,
    state_ptrs: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    num_earlier: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads inputs by their place in a row. Negative places are earlier tokens, from its state."""
    new = tl.load(x_ptrs + places * X_STRIDE, mask & (places >= 0), 0.0)
    is_old = mask & (places < 0) & (places >= -num_earlier)
    old = tl.load(state_ptrs + places * WIDTH, is_old, 0.0)
    return tl.where(places >= 0, new, old)


@triton.jit
def _load_channels(
    ptr: tl.tensor, channels: tl.tensor, like: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads a vector once for each token, so that it has their layout without a conversion."""
    channels = tl.broadcast_to(channels, like.shape)
    return tl.load(ptr + channels, channels < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _finish(
    total: tl.tensor,
    bias_ptr: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> tl.tensor:
    if bias_ptr is not None:
        total += _load_channels(bias_ptr, channels, total, WIDTH)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    return total


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def _causal_conv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    token_rows_ptr: tl.tensor,
    num_rows: int,
    num_tokens: int,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,  # the taps less one
    KEPT_BLOCK: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> None:
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    inside = channels < WIDTH
    await_inputs()
    if tl.program_id(0) < num_rows:
        slot, start, count, num_earlier = load_row(rows_ptr, tl.program_id(0))
        if count > 0:
            places = tl.arange(0, KEPT_BLOCK)[:, None]
            is_kept = inside & (places < KEPT)
            is_opening = is_kept & (places < count)
            x_ptrs = x_ptr + start * X_STRIDE + channels
            state_ptrs = states_ptr + slot * SLOT_STRIDE + KEPT * WIDTH + channels
            opening = tl.zeros((KEPT_BLOCK, TILE_CHANNELS), tl.float32)
            for tap in tl.static_range(KEPT + 1):
                back = places + tap - KEPT
                seen = _load_inputs(
                    x_ptrs, state_ptrs, back, is_opening, num_earlier, X_STRIDE, WIDTH
                )
                opening += seen * _load_channels(weight_ptr + tap * WIDTH, channels, seen, WIDTH)
            newest = (places + count - KEPT).to(tl.int64)
            kept = _load_inputs(x_ptrs, state_ptrs, newest, is_kept, num_earlier, X_STRIDE, WIDTH)
            opening = _finish(opening, bias_ptr, channels, WIDTH, HAS_SILU)
            tl.store(out_ptr + (start + places) * WIDTH + channels, opening, is_opening)
            # One thread overwrites what another has read.
            tl.debug_barrier()
            tl.store(state_ptrs + (places - KEPT) * WIDTH, kept, is_kept)
    else:
        first = (tl.program_id(0) - num_rows).to(tl.int64) * TILE_TOKENS
        tokens = first + tl.arange(0, TILE_TOKENS)[:, None]
        is_token = (tokens >= KEPT) & (tokens < num_tokens)
        rows = tl.load(token_rows_ptr + tokens, is_token, -1)
        is_later = (rows >= 0) & (rows == tl.load(token_rows_ptr + tokens - KEPT, is_token, -1))
        total = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
        for tap in tl.static_range(KEPT + 1):
            x = tl.load(x_ptr + (tokens + tap - KEPT) * X_STRIDE + channels, is_later & inside, 0.0)
            total += x * _load_channels(weight_ptr + tap * WIDTH, channels, x, WIDTH)
        total = _finish(total, bias_ptr, channels, WIDTH, HAS_SILU)
        tl.store(out_ptr + tokens * WIDTH + channels, total, is_later & inside)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: RecurrentBatch,
    has_silu: bool,
) -> Tensor:
    (num_tokens, width), num_rows, num_kept = x.shape, len(batch.rows), len(weight) - 1
    out = x.new_empty(num_tokens, width)
    grid = (num_rows + -(-num_tokens // _TILE_TOKENS), -(-width // _TILE_CHANNELS))
    _causal_conv_kernel[grid](
        x,
        weight,
        bias,
        states,
        out,
        batch.rows,
        batch.token_rows,
        num_rows,
        num_tokens,
        x.stride(0),
        states.stride(0),
        width,
        num_kept,
        1 << (num_kept - 1).bit_length(),
        _TILE_TOKENS,
        _TILE_CHANNELS,
        has_silu,
        **early_launch(x.device),
    )
    return out
