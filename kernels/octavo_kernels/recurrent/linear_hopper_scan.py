"""The kernel that walks a prefill's chunks, for published shapes in 16 bits on Hopper, in Gluon.

It computes what `linear_prefill.py`'s does. The walk is serial, so its speed is that of one
program. Triton waits for each matmul as soon as it starts it. Here each runs while the next one's
operands are made, and the first chunks are on their way while S is still being read.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language import debug_barrier
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from octavo_kernels.recurrent.linear_heads import (
    CHUNK,
    CHUNK_DECAY,
    KEY_SCALE,
    LOG,
    NUM_SCALES,
    QUERY_SCALE,
    UPDATE_SCALE,
    HeadState,
    decay_updates,
    folded_cells,
    head_state,
    layer_sizes,
    load_folded,
    load_log_decays,
    load_log_keys,
    load_log_updates,
    store_folded,
)
from octavo_kernels.recurrent.linear_tensors import CHUNK_TOKENS, LinearShape
from octavo_kernels.recurrent.recurrence import load_row
from octavo_kernels.runtime.hardware import is_hopper
from octavo_kernels.runtime.overlap import await_inputs
from octavo_kernels.runtime.pipeline import reinterpret, tma_load

KEYS = gl.constexpr(128)
# A program's share of a head's values. It equals CHUNK, so all its narrow tiles have one shape.
VALUES = gl.constexpr(64)
_STAGES = gl.constexpr(3)
_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_TOKENS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_STORED = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))  # S, as it lies in memory
_VECTOR = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_SHARED_TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_SHARED_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class _Stages(NamedTuple):
    """The chunks in shared memory. A program's n-th is in stage n modulo their number."""

    wide: gl.shared_memory_descriptor  # each stage's queries and keys
    narrow: gl.shared_memory_descriptor  # each stage's values, scores and solver
    full: gl.shared_memory_descriptor  # a barrier for each stage


@gluon.jit
def _request(
    stages: _Stages, item: gl.tensor, tiles: gl.tuple, columns: gl.tuple, chunk: gl.tuple
) -> None:
    """Starts to load a chunk, unless it is past the row's end. The wide tiles come first."""
    start, count, done = chunk
    stage, is_chunk = item % _STAGES, done < count
    full, place = stages.full.index(stage), to_ragged_indices(start, count, done)
    mbarrier.expect(full, 2 * CHUNK * (2 * KEYS + (len(tiles) - 2) * VALUES), pred=is_chunk)
    wide = reinterpret(
        stages.wide, tiles[0].dtype, [2 * _STAGES, 1, 1, CHUNK, KEYS], tiles[0].layout
    )
    narrow = reinterpret(
        stages.narrow, tiles[0].dtype, [3 * _STAGES, 1, 1, CHUNK, VALUES], tiles[2].layout
    )
    for i in gl.static_range(len(tiles)):
        target = wide.index(2 * stage + i) if i < 2 else narrow.index(3 * stage + (i - 2))
        tma_load(tiles[i], [place[0], place[1], place[2], columns[i]], full, target, pred=is_chunk)


@gluon.jit
def _load_scales(ptr: gl.tensor, chunk: gl.tuple, STRIDE: gl.constexpr) -> gl.tuple:
    """Returns a chunk's scales, a kind at a time, and its whole decay."""
    start, count, done = chunk
    cells, ptr = (
        gl.arange(0, NUM_SCALES * CHUNK, _VECTOR),
        ptr + (start + done).to(gl.int64) * STRIDE,
    )
    places = cells % CHUNK
    scales = gl.load(ptr + places * STRIDE + cells // CHUNK, places < count - done, 0.0)
    return scales, gl.load(ptr + CHUNK_DECAY, done < count, 0.0)


@gluon.jit
def _scale(x: gl.tensor, scales: gl.shared_memory_descriptor, KIND: gl.constexpr) -> gl.tensor:
    return x * scales.slice(KIND * CHUNK, CHUNK).load(gl.SliceLayout(0, _TOKENS))[None, :]


@gluon.jit
def _operand(x: gl.tensor, DTYPE: gl.constexpr, RESULT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, RESULT, 2))


@gluon.jit
def _start_matmul(operand: gl.tensor, tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts to multiply the operand by each of the tile's tokens."""
    zeros = gl.zeros([VALUES, CHUNK], gl.float32, _TOKENS)
    return warpgroup_mma(operand, tile.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _fold_log(
    s: gl.tensor, state: HeadState, span: gl.tuple, first_value: gl.tensor, SIZES: gl.constexpr
) -> gl.tensor:
    entries = gl.arange(0, LOG, gl.SliceLayout(1, _ROWS))
    key_dims = gl.arange(0, KEYS, gl.SliceLayout(0, _ROWS))
    value_dims = first_value + gl.arange(0, VALUES, gl.SliceLayout(0, _ROWS))
    keys = load_log_keys(state, span, entries, key_dims, SIZES)
    updates = load_log_updates(state, span, entries, value_dims, SIZES)
    sums, newest = load_log_decays(state, span, entries)
    decayed = _operand(decay_updates(updates, sums, newest).permute(1, 0), keys.dtype, _STATE)
    shared_keys = gl.allocate_shared_memory(keys.dtype, keys.shape, _SHARED_TILE, keys)
    fence_async_shared()
    debug_barrier()
    return warpgroup_mma(decayed, shared_keys, s * gl.exp(newest))


@gluon.jit
def hopper_scan_kernel(
    key_tiles: gl.tensor,
    value_tiles: gl.tensor,
    solver_tiles: gl.tensor,
    score_tiles: gl.tensor,
    out_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    pools: gl.tuple,
    strides: gl.tuple,
    batch: gl.tuple,
    HEAD_SIZES: gl.constexpr,
) -> None:
    SIZES: gl.constexpr = layer_sizes(HEAD_SIZES)
    DTYPE: gl.constexpr = out_ptr.dtype.element_ty
    SCALES: gl.constexpr = SIZES.heads * NUM_SCALES
    head, first_value, num_rows = gl.program_id(1), gl.program_id(0) * VALUES, gl.load(batch[2])
    key_at, out_at = head // SIZES.group * KEYS, head * SIZES.value_dim + first_value
    columns: gl.tuple = (SIZES.q_start + key_at, SIZES.k_start + key_at, SIZES.v_start + out_at)
    columns += (head * CHUNK, head * CHUNK)
    tiles: gl.tuple = (key_tiles, key_tiles, value_tiles, score_tiles)
    if SIZES.is_delta:
        tiles += (solver_tiles,)
    stages = _Stages(
        gl.allocate_shared_memory(DTYPE, [2 * _STAGES, CHUNK, KEYS], _SHARED_TILE),
        gl.allocate_shared_memory(DTYPE, [3 * _STAGES, CHUNK, VALUES], _SHARED_TILE),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for i in gl.static_range(_STAGES):
        mbarrier.init(stages.full.index(i), 1)
    fence_async_shared()
    shared_scales = gl.allocate_shared_memory(gl.float32, [NUM_SCALES * CHUNK], _SHARED_VECTOR)
    shared_out = gl.allocate_shared_memory(DTYPE, [CHUNK, VALUES], _SHARED_TILE)
    key_dims = gl.arange(0, KEYS, gl.SliceLayout(0, _STORED))[None, :]
    value_dims = first_value + gl.arange(0, VALUES, gl.SliceLayout(1, _STORED))[:, None]
    places = gl.arange(0, CHUNK, gl.SliceLayout(1, _ROWS))[:, None]
    out_cells = places * SIZES.value_width + gl.arange(0, VALUES, gl.SliceLayout(0, _ROWS))[None, :]
    item = 0
    scales_ptr += head * NUM_SCALES
    await_inputs()
    for row in range(gl.program_id(2), num_rows, gl.num_programs(2)):
        slot, wide_start, count, num_earlier = load_row(batch[0], row)
        start, num_logged = wide_start.to(gl.int32), gl.load(batch[1] + row)
        debug_barrier()
        for i in gl.static_range(_STAGES - 1):
            _request(stages, item + i, tiles, columns, (start, count, i * CHUNK))
        scales, decay = _load_scales(scales_ptr, (start, count, 0), SCALES)
        state = head_state(pools, strides, slot, head, SIZES)
        span = (num_earlier - num_logged, num_logged)
        s = load_folded(folded_cells(state, key_dims, value_dims, SIZES), span[0] > 0, SIZES)
        s = gl.convert_layout(s, _STATE)
        if num_logged > 0:
            s = _fold_log(s, state, span, first_value, SIZES)

        for done in range(0, count, CHUNK):
            stage = item % _STAGES
            q, k = stages.wide.index(2 * stage), stages.wide.index(2 * stage + 1)
            rounded = _operand(s, DTYPE, _TOKENS)
            mbarrier.wait(stages.full.index(stage), item // _STAGES & 1)
            if SIZES.is_delta:
                predicted = _start_matmul(rounded, k)
            read = _start_matmul(rounded, q)
            # After this barrier, every warp has finished with the last chunk's stage.
            debug_barrier()
            ahead = (start, count, done + (_STAGES - 1) * CHUNK)
            _request(stages, item + _STAGES - 1, tiles, columns, ahead)
            shared_scales.store(scales)
            s *= decay
            scales, decay = _load_scales(scales_ptr, (start, count, done + CHUNK), SCALES)
            updates = stages.narrow.index(3 * stage).permute((1, 0)).load(_TOKENS).to(gl.float32)
            if SIZES.is_delta:
                known = _scale(warpgroup_mma_wait(1, (predicted,)), shared_scales, KEY_SCALE)
                errors = _operand(updates - known, DTYPE, _TOKENS)
                solved = _start_matmul(errors, stages.narrow.index(3 * stage + 2))
            # Waiting for an operand too keeps its registers from being reused too early.
            out, rounded = warpgroup_mma_wait(1 if SIZES.is_delta else 0, (read, rounded))
            out = _scale(out, shared_scales, QUERY_SCALE)
            if SIZES.is_delta:
                updates, errors = warpgroup_mma_wait(0, (solved, errors))
            scores, within = stages.narrow.index(3 * stage + 1), _operand(updates, DTYPE, _TOKENS)
            written = _operand(_scale(updates, shared_scales, UPDATE_SCALE), DTYPE, _STATE)
            next_out = warpgroup_mma(within, scores.permute((1, 0)), out, is_async=True)
            next_s = warpgroup_mma(written, k, s, is_async=True)
            out, within = warpgroup_mma_wait(1, (next_out, within))
            shared_out.permute((1, 0)).store(out.to(DTYPE))
            out_ptrs = out_ptr + (wide_start + done) * SIZES.value_width + out_at + out_cells
            gl.store(out_ptrs, shared_out.load(_ROWS), places < count - done)
            s, written = warpgroup_mma_wait(0, (next_s, written))
            item += 1
        cells = folded_cells(state, key_dims, value_dims, SIZES)
        store_folded(cells, gl.convert_layout(s, _STORED), SIZES)


def supports(shape: LinearShape, out: Tensor) -> bool:
    is_usual = shape.key_dim == KEYS.value and shape.value_dim % VALUES.value == 0
    return is_usual and out.itemsize == 2 and is_hopper(out.device)


def describe_sources(
    convolved: Tensor, solvers: Tensor | None, scores: Tensor
) -> tuple[object, ...]:
    """Returns the kernel's first four arguments."""
    narrow = (convolved, solvers, scores)
    tiles = (None if it is None else _describe(it, VALUES.value) for it in narrow)
    return _describe(convolved, KEYS.value), *tiles


def _describe(matrix: Tensor, num_columns: int) -> TensorDescriptor:
    """Describes a matrix for loads of chunks, which read zeros past the end of their row."""
    it = create_ragged_descriptor(matrix, [CHUNK_TOKENS, num_columns])
    layout = gl.NVMMASharedLayout(128, 16, rank=4)
    return TensorDescriptor(matrix, it.shape, it.strides, it.block_shape, layout)
