"""A short causal convolution of each channel, over ragged rows with state.

The first programs take turns at the rows. Of each they compute the opening tokens, which see its
state, and then the new state. So no two programs touch one state. The others take tiles of the
remaining tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.recurrence import count_lanes, load_row, only_if, silu
from octavo_kernels.recurrent.tensors import RecurrentBatch
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_TILE_TOKENS = 12
_TILE_CHANNELS = 512
_WARP_CHANNELS = 128


@triton.jit
def load_taps(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """Returns some channels' taps, followed by their bias if they have one."""
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight_ptr + tap * WIDTH + channels, mask, 0.0),)
    if bias_ptr is not None:
        taps += (tl.load(bias_ptr + channels, mask, 0.0),)
    return taps


@triton.jit
def state_place(
    position: tl.tensor, end: tl.tensor, TAPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Returns where a state that keeps `KEPT` inputs has one of a sequence that ends at `end`.

    A state with room for more than the convolution sees is a ring, indexed by position.
    """
    return (position + KEPT) % KEPT if KEPT >= TAPS else position - end + KEPT


@triton.jit
def load_window(
    state_ptrs: tl.tensor,
    mask: tl.tensor,
    num_earlier: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tuple:
    """Returns the earlier inputs that a row's first token sees, oldest first."""
    window: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        position = num_earlier + (tap + 1 - TAPS)
        ptrs = state_ptrs + state_place(position, num_earlier, TAPS, KEPT) * WIDTH
        window += (tl.load(ptrs, only_if(mask, position >= 0), 0.0),)
    return window


@triton.jit
def slide(
    taps: tl.tuple, window: tl.tuple, x: tl.tensor, HAS_SILU: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """Returns the next token's output, and the window with that token in it."""
    window += (x,)
    total = taps[0].to(tl.float32) * window[0]
    for tap in tl.static_range(1, len(window)):
        total += taps[tap].to(tl.float32) * window[tap]
    if len(taps) > len(window):
        total += taps[len(window)]
    return silu(total) if HAS_SILU else total, window[1:]


@triton.jit(do_not_specialize=["num_lanes", "num_tokens"])
def _causal_conv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    num_long_rows_ptr: tl.tensor,
    token_rows_ptr: tl.tensor,
    num_lanes: int,
    num_tokens: int,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    HAS_SILU: tl.constexpr,
    ONLY_LONG_ROWS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + TILE_CHANNELS - 1) // TILE_CHANNELS
    SEEN: tl.constexpr = TAPS - 1
    lane = tl.program_id(0) // BLOCKS
    channels = tl.program_id(0) % BLOCKS * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    inside, x_ptrs, out_ptrs = channels < WIDTH, x_ptr + channels, out_ptr + channels
    taps = load_taps(weight_ptr, bias_ptr, channels, inside, WIDTH, TAPS)
    await_inputs()
    num_long_rows = tl.load(num_long_rows_ptr)
    if lane < num_lanes:
        for row in range(lane, num_long_rows if ONLY_LONG_ROWS else num_lanes, num_lanes):
            slot, start, count, num_earlier = load_row(rows_ptr, row)
            if count > 0:
                state_ptrs, end = states_ptr + slot * SLOT_STRIDE + channels, num_earlier + count
                window = load_window(state_ptrs, inside, num_earlier, WIDTH, TAPS, KEPT)
                # The new state is the row's last inputs, with older ones if the row is short.
                kept: tl.tuple = ()
                opening: tl.tuple = ()
                for i in tl.static_range(SEEN):
                    opening += (
                        tl.load(x_ptrs + (start + i) * X_STRIDE, only_if(inside, i < count), 0.0),
                    )
                    last = count + (i - SEEN)
                    x = tl.load(x_ptrs + (start + last) * X_STRIDE, only_if(inside, last >= 0), 0.0)
                    for older in tl.static_range(i + 1, SEEN):
                        x = tl.where(count + i == older, window[older], x)
                    kept += (x,)
                # With few channels, one thread overwrites what another has read.
                tl.debug_barrier()
                for i in tl.static_range(SEEN):
                    out, window = slide(taps, window, opening[i], HAS_SILU)
                    tl.store(out_ptrs + (start + i) * WIDTH, out, only_if(inside, i < count))
                    place = state_place(end + (i - SEEN), end, TAPS, KEPT)
                    tl.store(state_ptrs + place * WIDTH, kept[i], inside)
    elif num_long_rows > 0:
        first = (lane - num_lanes) * TILE_TOKENS - SEEN
        x_ptrs += first.to(tl.int64) * X_STRIDE
        out_ptrs += first.to(tl.int64) * WIDTH
        inputs: tl.tuple = ()
        owners: tl.tuple = ()
        for i in tl.static_range(SEEN + TILE_TOKENS):
            is_token = (first + i >= 0) & (first + i < num_tokens)
            owners += (tl.load(token_rows_ptr + first + i, is_token, -1),)
            inputs += (tl.load(x_ptrs + i * X_STRIDE, only_if(inside, is_token), 0.0),)
        seen = inputs[:SEEN]
        for i in tl.static_range(SEEN, SEEN + TILE_TOKENS):
            out, seen = slide(taps, seen, inputs[i], HAS_SILU)
            is_later = (owners[i] >= 0) & (owners[i] == owners[i - SEEN])
            tl.store(out_ptrs + i * WIDTH, out, only_if(inside, is_later))


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: RecurrentBatch,
    has_silu: bool,
) -> Tensor:
    return convolve(x, weight, bias, states, batch, has_silu, only_long_rows=False)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: RecurrentBatch,
    has_silu: bool,
    only_long_rows: bool,
) -> Tensor:
    """With `only_long_rows`, the batch's other rows are not read, and their outputs are junk."""
    (num_tokens, width), num_lanes = x.shape, len(batch.rows)
    out, num_blocks = x.new_empty(num_tokens, width), -(-width // _TILE_CHANNELS)
    if only_long_rows:
        num_lanes = count_lanes(num_lanes, num_blocks)
    _causal_conv_kernel[(num_blocks * (num_lanes + -(-num_tokens // _TILE_TOKENS)),)](
        x,
        weight,
        bias,
        states,
        out,
        batch.rows,
        batch.num_long_rows,
        batch.token_rows,
        num_lanes,
        num_tokens,
        x.stride(0),
        states.stride(0),
        width,
        len(weight),
        states.shape[1],
        _TILE_TOKENS,
        _TILE_CHANNELS,
        has_silu,
        only_long_rows,
        num_warps=_TILE_CHANNELS // _WARP_CHANNELS,
        **early_launch(x.device),
    )
    return out
