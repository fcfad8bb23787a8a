"""The decode kernel of linear attention for published shapes in bfloat16, written in Gluon.

A decode is bound by reading S. Triton would hold S in registers, which leaves room for too few
programs to keep memory busy. Here it is copied to shared memory, and that copy starts while the
input projection is still running. S and the log are multiplied separately, and are joined only when
the log is full. S goes through the matrix units, and each warp takes some of the log's rows.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from octavo_kernels.recurrent.linear_heads import (
    L2_NORM_EPS,
    LOG,
    decay_updates,
    folded_cells,
    layer_sizes,
    load_folded,
    load_log_decays,
    load_log_keys,
    load_log_updates,
    store_folded,
)
from octavo_kernels.recurrent.linear_tensors import LinearShape
from octavo_kernels.recurrent.linear_tokens import (
    Row,
    activate,
    append_to_log,
    find_row,
    load_head,
    load_token,
)
from octavo_kernels.runtime.hardware import card_of
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs
from octavo_kernels.runtime.pipeline import async_load

# S is multiplied and folded this many rows at a time.
_TILE_KEYS = gl.constexpr(32)
# With this many registers for a thread, four programs share an SM and keep its memory busy.
MAX_REGISTERS = 128
# One value for each thread.
_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# The log's keys. Eight threads share each one, so that its scores take few shuffles.
_KEYS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(it, _MMA.value, 2)) for it in range(2))
_SHARED_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SHARED_MATRIX = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_SHARED_OPERAND = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.constexpr_function
def _tile_layout(value_dim: int, num_rows: int) -> gl.BlockedLayout:
    """Returns the layout in which a thread has four columns of that many consecutive rows."""
    return gl.BlockedLayout([num_rows, 4], [128 // value_dim, value_dim // 4], [4, 1], [1, 0])


@gluon.constexpr_function
def _whole_layout(num_rows: int, value_dim: int) -> gl.DistributedLinearLayout:
    """Returns the layout in which a thread has the same four columns as in a tile, of every row."""
    rows = [[1 << bit, 0] for bit in range(num_rows.bit_length() - 1)]
    lanes = [[0, (4 << bit) % value_dim] for bit in range(5)]
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], *rows], lanes, [[0, 0], [0, 0]], [], [num_rows, value_dim]
    )


@gluon.jit
def _cells(row: Row, NUM_ROWS: gl.constexpr, SIZES: gl.constexpr) -> gl.tuple:
    """Returns the cells of S's first rows, such that a thread has 16 consecutive bytes."""
    LANES: gl.constexpr = SIZES.value_dim // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    key_dims = gl.arange(0, NUM_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    value_dims = gl.arange(0, SIZES.value_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    return folded_cells(row.state, key_dims, value_dims, SIZES)


@gluon.jit
def _fold_log(s: gl.shared_memory_descriptor, row: Row, log: gl.tuple, SIZES: gl.constexpr) -> None:
    """Adds the log to S, both in shared memory and in the sequence's slot."""
    keys, updates, sums, newest = log
    decayed = gl.convert_layout(decay_updates(updates, sums, newest), _RIGHT)
    shared_keys = gl.allocate_shared_memory(keys.dtype, keys.shape, _SHARED_MATRIX, keys)
    cells, mask = _cells(row, _TILE_KEYS, SIZES)
    has_folded = row.num_earlier > row.num_logged
    ahead = load_folded((cells, mask), has_folded, SIZES)
    for first in gl.static_range(0, SIZES.key_dim, _TILE_KEYS):
        tile, next_cells = ahead, cells + _TILE_KEYS * SIZES.value_dim
        if first + _TILE_KEYS < SIZES.key_dim:
            ahead = load_folded((next_cells, mask), has_folded, SIZES)
        own = shared_keys.slice(first, _TILE_KEYS, 1).permute([1, 0]).load(_LEFT)
        added = mma_v2(own, decayed, gl.zeros(tile.shape, gl.float32, _MMA))
        # `convert_layout` would use less shared memory, but eight times as many barriers.
        moved = gl.allocate_shared_memory(gl.float32, tile.shape, _SHARED_OPERAND, added)
        tile = tile * gl.exp(newest) + moved.load(tile.type.layout)
        s.slice(first, _TILE_KEYS).store(store_folded((cells, mask), tile, SIZES))
        cells = next_cells


@gluon.jit
def _read_state(
    s: gl.shared_memory_descriptor, q: gl.tensor, k: gl.tensor, SIZES: gl.constexpr
) -> gl.tensor:
    """Returns a tile whose first row is q times S, and whose second is k times S."""
    is_first = (gl.arange(0, LOG, gl.SliceLayout(1, _KEYS)) == 0)[:, None]
    both = gl.where(is_first, q[None, :], k[None, :]).to(s.dtype)
    shared = gl.allocate_shared_memory(s.dtype, both.shape, _SHARED_OPERAND, both)
    reads = gl.zeros([LOG, SIZES.value_dim], gl.float32, _MMA)
    for first in gl.static_range(0, SIZES.key_dim, _TILE_KEYS):
        own = shared.slice(first, _TILE_KEYS, 1).load(_LEFT)
        reads = mma_v2(own, s.slice(first, _TILE_KEYS).load(_RIGHT), reads)
    return reads


@gluon.jit
def _sum_in_threads(tile: gl.tensor) -> gl.tensor:
    """Sums each thread's own rows of a tile, which leaves it one."""
    VALUES: gl.constexpr = tile.shape[1]
    ROWS: gl.constexpr = tile.type.layout.size_per_thread[0]
    sums = gl.sum(tile.reshape(LOG // ROWS, ROWS, VALUES), 1)
    return gl.convert_layout(sums, _tile_layout(VALUES, 1), assert_trivial=True)


@gluon.jit
def _read_log(keys: gl.tensor, updates: gl.tensor, decays: gl.tensor, x: gl.tensor) -> gl.tensor:
    """Returns each thread's part of x times the log's outer products."""
    scores = gl.convert_layout(gl.sum(keys * x[None, :], 1), decays.type.layout)
    return _sum_in_threads(updates * (decays * scores)[:, None])


@gluon.jit
def _sum_parts(parts: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Sums the threads' parts. Every warp gets the whole sum, so the norm needs no barrier."""
    WHOLE: gl.constexpr = _whole_layout(parts.shape[0], parts.shape[1])
    return gl.convert_layout(gl.sum(parts.load(WHOLE), 0), LAYOUT, assert_trivial=True)


@gluon.jit(do_not_specialize=["follows_prefills"])
def replay_decode_kernel(
    inputs: gl.tuple,
    out_ptr: gl.tensor,
    weights: gl.tuple,
    pools: gl.tuple,
    strides: gl.tuple,
    batch: gl.tuple,
    limit: gl.tuple,
    norm_eps: float,
    follows_prefills: int,
    STRIDE: gl.constexpr,
    HEAD_SIZES: gl.constexpr,
    TAPS: gl.constexpr,
    RING: gl.constexpr,
) -> None:
    SIZES: gl.constexpr = layer_sizes(HEAD_SIZES)
    KEYS: gl.constexpr = SIZES.key_dim
    VALUES: gl.constexpr = SIZES.value_dim
    # The log's updates are one tile. Each thread's sums over its rows are a *part*.
    PARTS: gl.constexpr = 512 // VALUES
    TILE: gl.constexpr = _tile_layout(VALUES, LOG // PARTS)
    ROWS: gl.constexpr = gl.SliceLayout(1, TILE)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, TILE)
    KEY_COLUMNS: gl.constexpr = gl.SliceLayout(0, _KEYS)
    row = find_row(batch, pools, strides, SIZES)
    if row.count == 0:
        await_in_first_program()
        return
    # Drafts may continue from the state that this layer's prefill kernels are writing.
    if follows_prefills != 0:
        await_inputs()

    key_dims, value_dims = gl.arange(0, KEYS, _VECTOR), gl.arange(0, VALUES, _VECTOR)
    entries, columns = gl.arange(0, LOG, ROWS), gl.arange(0, VALUES, COLUMNS)
    key_entries = gl.arange(0, LOG, gl.SliceLayout(1, _KEYS))
    head, windows = load_head(weights, row, key_dims, value_dims, SIZES, TAPS, RING)
    num_logged = row.num_logged
    span = (row.num_earlier - num_logged, num_logged)
    keys = load_log_keys(row.state, span, key_entries, gl.arange(0, KEYS, KEY_COLUMNS), SIZES)
    updates = load_log_updates(row.state, span, entries, columns, SIZES)
    sums, newest = load_log_decays(row.state, span, entries)
    s = gl.allocate_shared_memory(updates.dtype, [KEYS, VALUES], _SHARED_OPERAND)
    async_load(s, _cells(row, KEYS, SIZES)[0], span[0] > 0)
    async_copy.commit_group()
    await_inputs()
    token = load_token(inputs, row.start * STRIDE, row, head, SIZES)
    if num_logged + row.count > LOG:
        async_copy.wait_group(0)
        _fold_log(s, row, (keys, updates, sums, newest), SIZES)
        updates, sums = gl.zeros_like(updates), gl.zeros_like(sums)
        num_logged, newest = 0, 0.0

    vectors = gl.allocate_shared_memory(gl.float32, [4, KEYS], _SHARED_VECTOR)
    shared_q, shared_k = vectors.index(0), vectors.index(1)
    shared_v, shared_term = vectors.index(2).slice(0, VALUES), vectors.index(3).slice(0, VALUES)
    parts = gl.allocate_shared_memory(gl.float32, [2, PARTS, VALUES], _SHARED_MATRIX)
    for index in range(row.count):
        position, has_next = row.num_earlier + index, index + 1 < row.count
        qkv, log_decay, rate, term, windows = activate(
            token, windows, position, row, head, limit, SIZES, RING
        )
        if has_next:
            token = load_token(inputs, (row.start + index + 1) * STRIDE, row, head, SIZES)
        shared_q.store(qkv[0])
        shared_k.store(qkv[1])
        shared_v.store(qkv[2])
        shared_term.store(term)
        newest += log_decay
        s_decay, decays = gl.exp(newest), gl.exp(newest - sums)

        # Queries and keys are multiplied at their own lengths, and the products are scaled later.
        q, k = shared_q.load(KEY_COLUMNS), shared_k.load(KEY_COLUMNS)
        qk, k_scale, q_part = gl.sum(q * k, 0), 1.0, _read_log(keys, updates, decays, q)
        if SIZES.is_delta:
            q_scale = gl.rsqrt(gl.sum(q * q, 0) + L2_NORM_EPS) * SIZES.query_scale
            k_scale = gl.rsqrt(gl.sum(k * k, 0) + L2_NORM_EPS)
            k_part = _read_log(keys, updates, decays, k)
        async_copy.wait_group(0)
        reads = gl.convert_layout(_read_state(s, q, k, SIZES), TILE) * s_decay
        parts.index(0).store(q_part + _sum_in_threads(gl.where(entries[:, None] == 0, reads, 0.0)))
        if SIZES.is_delta:
            parts.index(1).store(
                k_part + _sum_in_threads(gl.where(entries[:, None] == 1, reads, 0.0))
            )

        out, update = _sum_parts(parts.index(0), COLUMNS), shared_v.load(COLUMNS)
        if SIZES.is_delta:
            update -= k_scale * _sum_parts(parts.index(1), COLUMNS)
        update *= rate
        out += qk * k_scale * update
        if SIZES.is_delta:
            out *= q_scale
            out *= gl.rsqrt(gl.sum(out * out, 0) / VALUES + norm_eps) * shared_term.load(COLUMNS)
        else:
            out += shared_term.load(COLUMNS)
        gl.store(out_ptr + ((row.start + index) * SIZES.heads + row.head) * VALUES + columns, out)
        append_to_log(row, position, (qkv[1] * k_scale, update, newest), key_dims, columns, SIZES)
        # The next draft reads this token from the copy of the log that is in registers.
        if has_next:
            key = (shared_k.load(KEY_COLUMNS) * k_scale).to(keys.dtype)
            keys = gl.where((key_entries == num_logged + index)[:, None], key[None, :], keys)
            is_new = entries == num_logged + index
            updates = gl.where(is_new[:, None], update.to(updates.dtype)[None, :], updates)
            sums = gl.where(is_new, newest, sums)


def supports(shape: LinearShape, out: Tensor) -> bool:
    is_usual = shape.key_dim == 128 and shape.value_dim in (64, 128)
    return is_usual and out.dtype == torch.bfloat16 and card_of(out.device).capability >= 80
