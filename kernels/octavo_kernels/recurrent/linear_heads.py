"""What the decode and prefill kernels of linear attention share: sizes, gates and the log."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from octavo_kernels.recurrent import linear_tensors
from octavo_kernels.recurrent.recurrence import only_if, sigmoid, softplus

CHUNK = tl.constexpr(linear_tensors.CHUNK_TOKENS)
LOG = tl.constexpr(linear_tensors.LOG_TOKENS)
KEY_LOG = tl.constexpr(linear_tensors.KEY_LOG_TOKENS)
L2_NORM_EPS = tl.constexpr(linear_tensors.L2_NORM_EPS)


@dataclass(frozen=True)
class Sizes:
    """A layer's compile-time constants."""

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
def layer_sizes(key_heads: int, heads: int, key_dim: int, value_dim: int, is_delta: bool) -> Sizes:
    keys, values = key_heads * key_dim, heads * value_dim
    dims = (
        key_dim,
        value_dim,
        *(max(16, 1 << (it - 1).bit_length()) for it in (key_dim, value_dim)),
    )
    starts = (0, keys, 2 * keys) if is_delta else (values + keys, values, 0)
    sizes = (heads, heads // key_heads, *dims, values, 2 * keys + values, *starts, key_dim**-0.5)
    return Sizes(*map(tl.constexpr, sizes))


class HeadState(NamedTuple):
    """Points to one value head's part of each tensor of one sequence's state."""

    folded: tl.tensor
    keys: tl.tensor
    updates: tl.tensor
    log_decays: tl.tensor


@triton.jit
def head_state(
    pools: tl.tuple, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> HeadState:
    return HeadState(
        pools[0] + slot * strides[0] + head * (SIZES.key_dim * SIZES.value_dim),
        pools[1] + slot * strides[1] + head // SIZES.group * (KEY_LOG * SIZES.key_dim),
        pools[2] + slot * strides[2] + head * (LOG * SIZES.value_dim),
        pools[3] + slot * strides[3] + head * LOG,
    )


@triton.jit
def load_log(
    state: HeadState,
    num_folded: tl.tensor,
    num_logged: tl.tensor,
    key_dims: tl.tensor,
    value_dims: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Returns the log's keys, updates and summed log decays, oldest first, and the newest sum."""
    entries = tl.arange(0, LOG)
    is_entry, positions = entries < num_logged, num_folded + entries
    key_ptrs = state.keys + (positions % KEY_LOG)[:, None] * SIZES.key_dim + key_dims[None, :]
    keys = tl.load(key_ptrs, is_entry[:, None] & (key_dims < SIZES.key_dim)[None, :], 0.0)
    update_ptrs = state.updates + (positions % LOG)[:, None] * SIZES.value_dim + value_dims[None, :]
    updates = tl.load(update_ptrs, is_entry[:, None] & (value_dims < SIZES.value_dim)[None, :], 0.0)
    sums = tl.load(state.log_decays + positions % LOG, is_entry, 0.0)
    newest = tl.load(state.log_decays + (num_folded + num_logged - 1) % LOG, num_logged > 0, 0.0)
    return keys, updates, sums, newest


@triton.jit
def load_folded(
    state: HeadState,
    num_folded: tl.tensor,
    key_dims: tl.tensor,
    value_dims: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Returns a tile of S, its pointers and their mask. The two indices broadcast to the tile."""
    ptrs = state.folded + key_dims * SIZES.value_dim + value_dims
    mask = (key_dims < SIZES.key_dim) & (value_dims < SIZES.value_dim)
    return tl.load(ptrs, only_if(mask, num_folded > 0), 0.0), ptrs, mask


@triton.jit
def decay_updates(updates: tl.tensor, sums: tl.tensor, newest: tl.tensor) -> tl.tensor:
    """Decays each of the log's updates from its own token to the newest."""
    return (updates * tl.exp(newest - sums)[:, None]).to(updates.dtype)


@triton.jit
def gates(
    time_steps: tl.tensor, betas: tl.tensor, a: tl.tensor, bias: tl.tensor, limit: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's log decay, and the factor of its update. Mamba-2 has no `betas`."""
    dt = softplus(time_steps.to(tl.float32) + bias)
    if betas is None:
        dt = tl.minimum(tl.maximum(dt, limit[0]), limit[1])
        rates = dt
    else:
        rates = sigmoid(betas.to(tl.float32))
    return a * dt, rates
