"""What the decode and prefill kernels of linear attention share: sizes, gates and the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent import linear_tensors
from octavo_kernels.recurrent.linear_tensors import LinearState
from octavo_kernels.recurrent.recurrence import only_if, sigmoid, softplus

CHUNK = tl.constexpr(linear_tensors.CHUNK_TOKENS)
LOG = tl.constexpr(linear_tensors.LOG_TOKENS)
KEY_LOG = tl.constexpr(linear_tensors.KEY_LOG_TOKENS)
# A prefill has these scales for each token and head, in this order: the factor of what the query
# reads from S, that of the update at the chunk's end, that of what the key reads from S, and the
# decay over the whole chunk.
QUERY_SCALE, UPDATE_SCALE, KEY_SCALE, CHUNK_DECAY, NUM_SCALES = map(tl.constexpr, range(5))
L2_NORM_EPS = tl.constexpr(linear_tensors.L2_NORM_EPS)


@dataclass(frozen=True)
class Sizes:
    """A layer's compile-time constants."""

    is_delta: tl.constexpr  # or else Mamba-2
    heads: tl.constexpr  # value heads
    group: tl.constexpr  # the value heads that share a key head
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    key_block: tl.constexpr
    value_block: tl.constexpr
    value_width: tl.constexpr
    conv_width: tl.constexpr
    # The first channel of the queries, keys and values in the convolution.
    q_start: tl.constexpr
    k_start: tl.constexpr
    v_start: tl.constexpr
    query_scale: tl.constexpr


@triton.constexpr_function
def layer_sizes(head_sizes: Sequence[int]) -> Sizes:
    key_heads, heads, key_dim, value_dim, is_delta = map(int, head_sizes)
    keys, values = key_heads * key_dim, heads * value_dim
    blocks = (max(16, 1 << (it - 1).bit_length()) for it in (key_dim, value_dim))
    starts = (0, keys, 2 * keys) if is_delta else (values + keys, values, 0)
    sizes = (heads, heads // key_heads, key_dim, value_dim, *blocks, values, 2 * keys + values)
    return Sizes(*map(tl.constexpr, (bool(is_delta), *sizes, *starts, key_dim**-0.5)))


def state_arguments(state: LinearState) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Returns the pools and their strides, as `head_state` takes them."""
    return tuple(state), tuple(pool.stride(0) for pool in state)


class HeadState(NamedTuple):
    """Points to one value head's part of S and of the log, in one sequence's slot."""

    folded: tl.tensor
    keys: tl.tensor
    updates: tl.tensor
    log_decays: tl.tensor


@triton.jit
def head_state(
    pools: tl.tuple, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> HeadState:
    return HeadState(
        pools[1] + slot * strides[1] + head * (SIZES.key_dim * SIZES.value_dim),
        pools[2] + slot * strides[2] + head // SIZES.group * (KEY_LOG * SIZES.key_dim),
        pools[3] + slot * strides[3] + head * (LOG * SIZES.value_dim),
        pools[4] + slot * strides[4] + head * LOG,
    )


@triton.jit
def _load_ring(
    ptr: tl.tensor,
    span: tl.tuple,
    entries: tl.tensor,
    dims: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Loads the log's entries, oldest first. `span` is its first position and its length."""
    ptrs = ptr + ((span[0] + entries) % SIZE)[:, None] * DIM + dims[None, :]
    return tl.load(ptrs, (entries < span[1])[:, None] & (dims < DIM)[None, :], 0.0)


@triton.jit
def load_log_keys(
    state: HeadState, span: tl.tuple, entries: tl.tensor, dims: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    return _load_ring(state.keys, span, entries, dims, KEY_LOG, SIZES.key_dim)


@triton.jit
def load_log_updates(
    state: HeadState, span: tl.tuple, entries: tl.tensor, dims: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    return _load_ring(state.updates, span, entries, dims, LOG, SIZES.value_dim)


@triton.jit
def load_log_decays(
    state: HeadState, span: tl.tuple, entries: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the summed log decay of each entry, and that of the newest."""
    first, length = span
    sums = tl.load(state.log_decays + (first + entries) % LOG, entries < length, 0.0)
    return sums, tl.load(state.log_decays + (first + length - 1) % LOG, length > 0, 0.0)


@triton.jit
def decay_updates(updates: tl.tensor, sums: tl.tensor, newest: tl.tensor) -> tl.tensor:
    """Decays each of the log's updates from its own token to the newest."""
    return (updates * tl.exp(newest - sums)[:, None]).to(updates.dtype)


@triton.jit
def folded_cells(
    state: HeadState, key_dims: tl.tensor, value_dims: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the pointers to a tile of S, or to its rounded half if it is split, and their mask.

    The indices broadcast to the tile.
    """
    first_ptr = state.folded
    if state.keys.dtype.element_ty == tl.bfloat16:
        first_ptr = first_ptr.to(state.keys.dtype)
    ptrs = first_ptr + (key_dims * SIZES.value_dim + value_dims)
    return ptrs, (key_dims < SIZES.key_dim) & (value_dims < SIZES.value_dim)


@triton.jit
def load_folded(cells: tl.tuple, is_there: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Returns a tile of S exactly, or zeros if nothing has been folded."""
    ptrs, mask = cells[0], only_if(cells[1], is_there)
    s = tl.load(ptrs, mask, 0.0)
    if s.dtype == tl.bfloat16:
        rest = tl.load(ptrs + SIZES.key_dim * SIZES.value_dim, mask, 0.0)
        bits = s.to(tl.int16, bitcast=True).to(tl.int32) << 16
        s = (bits + rest.to(tl.int16, bitcast=True)).to(tl.float32, bitcast=True)
    return s


@triton.jit
def store_folded(cells: tl.tuple, s: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Stores a tile of S, and returns it as a decode will read it."""
    ptrs, mask = cells
    if ptrs.dtype.element_ty == tl.bfloat16:
        bits = s.to(tl.int32, bitcast=True)
        rest = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
        tl.store(ptrs + SIZES.key_dim * SIZES.value_dim, rest, mask)
        s = ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(ptrs, s, mask)
    return s


@triton.jit
def load_state(
    state: HeadState,
    num_earlier: tl.tensor,
    num_logged: tl.tensor,
    key_dims: tl.tensor,
    value_dims: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns S with the log folded in, [values, keys], and the log's newest summed log decay."""
    span, entries = (num_earlier - num_logged, num_logged), tl.arange(0, LOG)
    cells = folded_cells(state, key_dims[None, :], value_dims[:, None], SIZES)
    s = load_folded(cells, span[0] > 0, SIZES)
    keys = load_log_keys(state, span, entries, key_dims, SIZES)
    updates = load_log_updates(state, span, entries, value_dims, SIZES)
    sums, newest = load_log_decays(state, span, entries)
    decayed = tl.trans(decay_updates(updates, sums, newest))
    return tl.dot(decayed, keys, s * tl.exp(newest), input_precision="ieee"), newest


@triton.jit
def gates(
    time_steps: tl.tensor,
    betas: tl.tensor,
    a: tl.tensor,
    bias: tl.tensor,
    limit: tl.tuple,
    IS_DELTA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's log decay, and its rate, which is the factor of its update."""
    dt = softplus(time_steps.to(tl.float32) + bias)
    if IS_DELTA:
        rates = sigmoid(betas.to(tl.float32))
    else:
        dt = tl.minimum(tl.maximum(dt, limit[0]), limit[1])
        rates = dt
    return a * dt, rates
