"""Prefill attention over paged KV on Hopper: a persistent, warp-specialised Gluon kernel.

Each SM runs one program, which takes (tile, KV head) pairs in turn. Its warps have these roles:

- One warp copies keys and values into rings in shared memory, a KV block at a time, by TMA.
- The query loader copies the next tile's queries while the current tile is still computed.
- Each consumer is a warpgroup with 64 (query, head) rows of the tile. The consumers take turns at
  the tensor cores, so that one's softmax runs under another's matmuls.
- Over an FP8 cache, the queries are rounded to FP8 too, and two more warps widen the values to
  float16. Hopper multiplies FP8 only along the contiguous dimension, and its FP8 sums lose too much
  over a long context.

Keys are walked from the last to the first. A tile that is one split of a context gives a partial
result, which `merge_prefill_splits` then merges. The same kernel computes cascade tiles, whose
queries come from several decodes.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.attention.kv_layout import as_floats, block_tokens
from octavo_kernels.attention.merge import ENTRY_WORDS, NO_SCORE, merge_prefill_splits
from octavo_kernels.attention.tiles import CONSUMER_ROWS, hopper_keys, hopper_prefill_rows
from octavo_kernels.attention.walk import LN_2, sink_weight
from octavo_kernels.runtime.hardware import count_sms
from octavo_kernels.runtime.overlap import await_inputs, early_launch
from octavo_kernels.runtime.pipeline import (
    Ring,
    async_load,
    make_ring,
    reinterpret,
    release_together,
    sync_warps,
    tma_load,
    wait_until_empty,
    wait_until_full,
)
from octavo_kernels.runtime.tensors import LARGEST_CODES, AttentionBatch

_ROWS = gl.constexpr(CONSUMER_ROWS)
_STAGES = gl.constexpr(2)
_LARGEST_CODE = gl.constexpr(LARGEST_CODES[torch.float8_e4m3fn])
# A tile in shared memory is a row of swizzled panels, each this many bytes wide.
_PANEL_BYTES = 128
# Consumer i waits for its turn at this named barrier plus i. Triton's own have lower numbers.
_FIRST_TURN_BARRIER = gl.constexpr(12)


@dataclass(frozen=True)
class _Sizes:
    """The kernel's compile-time constants. Strides are in elements."""

    heads: gl.constexpr
    kv_heads: gl.constexpr
    head_dim: gl.constexpr
    block_tokens: gl.constexpr
    rotary_dim: gl.constexpr  # a further part of each query, whose keys all heads share
    query_stride: gl.constexpr
    query_head_stride: gl.constexpr
    table_stride: gl.constexpr
    block_stride: gl.constexpr
    head_stride: gl.constexpr
    window: gl.constexpr
    is_causal: gl.constexpr
    is_fp8: gl.constexpr
    is_cascade: gl.constexpr
    tile_queries: gl.constexpr
    tile_keys: gl.constexpr
    consumers: gl.constexpr
    group: gl.constexpr  # the query heads that share a KV head


@gluon.constexpr_function
def _sizes(*values: int) -> _Sizes:
    return _Sizes(*map(gl.constexpr, values))


class _Batch(NamedTuple):
    tiles_ptr: gl.tensor
    members_ptr: gl.tensor  # of cascade tiles
    slots_ptr: gl.tensor
    query_starts_ptr: gl.tensor
    context_lens_ptr: gl.tensor
    block_ids_ptr: gl.tensor
    num_tiles: gl.tensor


class _Outputs(NamedTuple):
    out_ptr: gl.tensor
    lse_ptr: gl.tensor
    partial_out_ptr: gl.tensor  # float32 [splits, tile queries, heads, head dim]
    partial_lse_ptr: gl.tensor  # float32 [splits, tile queries, heads], in base 2


class _Buffers(NamedTuple):
    q: Ring  # a ring with one stage for each consumer
    k: Ring
    v: Ring
    # These two lie beside the stages of q and k, if there is a rotary part.
    q_rotary: gl.shared_memory_descriptor
    k_rotary: gl.shared_memory_descriptor
    # The rest are used only over an FP8 cache.
    value_codes: Ring
    query_codes: gl.shared_memory_descriptor
    key_peaks: gl.shared_memory_descriptor
    value_peaks: gl.shared_memory_descriptor


class _Work(NamedTuple):
    row: gl.tensor  # negative once there is no more work
    kv_head: gl.tensor
    first_token: gl.tensor  # or a cascade tile's first member
    num_queries: gl.tensor
    position: gl.tensor  # of the first query, which is the last key that it sees
    start: gl.tensor  # of a cascade tile's keys
    end: gl.tensor  # of the keys that any query sees
    last_keys: gl.tensor  # where the last tile of keys starts, at the start of a block
    num_key_tiles: gl.tensor
    partial: gl.tensor  # negative unless the tile is a split


@gluon.jit
def _find_work(batch: _Batch, turn: gl.tensor, S: gl.constexpr) -> Any:
    """Tiles come longest first, and are dealt back and forth so that programs finish together."""
    own, count = gl.program_id(0), gl.num_programs(0)
    number = turn * count + gl.where(turn % 2 == 0, own, count - 1 - own)
    if S.is_cascade:
        work = _cascade_work(batch, number // S.kv_heads, number % S.kv_heads, S)
    else:
        work = _prefill_work(batch, number // S.kv_heads, number % S.kv_heads, S)
    return work


@gluon.jit
def _cascade_work(batch: _Batch, tile: gl.tensor, kv_head: gl.tensor, S: gl.constexpr) -> _Work:
    """The tile's queries are its members', and all of them stand at its last key."""
    entry_ptr, is_due = batch.tiles_ptr + tile * ENTRY_WORDS, tile < batch.num_tiles
    member = gl.load(entry_ptr, mask=is_due, other=0)
    num_members = gl.load(entry_ptr + 1, mask=is_due, other=0)
    start = gl.load(entry_ptr + 2, mask=is_due, other=0)
    end = gl.load(entry_ptr + 3, mask=is_due, other=0)
    split = gl.load(entry_ptr + 4, mask=is_due, other=0)
    row = gl.load(batch.members_ptr + 2 * member, mask=is_due, other=-1)
    first = start // S.block_tokens * S.block_tokens
    count = gl.cdiv(end - first, S.tile_keys)
    last_keys = first + (count - 1) * S.tile_keys
    return _Work(row, kv_head, member, num_members, end - 1, start, end, last_keys, count, split)


@gluon.jit
def _prefill_work(batch: _Batch, tile: gl.tensor, kv_head: gl.tensor, S: gl.constexpr) -> _Work:
    entry_ptr = batch.tiles_ptr + tile * ENTRY_WORDS
    row = gl.load(entry_ptr, mask=tile < batch.num_tiles, other=-1)
    first_query = gl.load(entry_ptr + 1, mask=tile < batch.num_tiles, other=0)
    live_row = gl.maximum(row, 0)
    first_token = gl.load(batch.query_starts_ptr + live_row) + first_query
    num_left = gl.load(batch.query_starts_ptr + live_row + 1) - first_token
    num_queries = gl.minimum(num_left, S.tile_queries)
    end = gl.load(batch.context_lens_ptr + live_row)
    position, start = end - 1, 0
    if S.is_causal:
        position = end - num_left
        end = position + num_queries
    if S.window > 0:
        start = gl.maximum(position - S.window + 1, 0) // S.block_tokens * S.block_tokens
    count = gl.maximum(gl.cdiv(end - start, S.tile_keys), 1)
    num_splits = gl.load(entry_ptr + 3, mask=row >= 0, other=0)
    partial = -1
    if num_splits > 1:
        split = gl.load(entry_ptr + 2)
        partial = gl.load(entry_ptr + 4) + split
        num_skipped = count * split // num_splits
        count = count * (split + 1) // num_splits - num_skipped
        start += num_skipped * S.tile_keys
        if count == 0:
            # A window can leave a split with no keys. It then reads a tile that no query sees.
            count, position = 1, -_ROWS * S.consumers
    last_keys = start + (count - 1) * S.tile_keys
    return _Work(
        row, kv_head, first_token, num_queries, position, 0, end, last_keys, count, partial
    )


@gluon.jit
def _load_queries(
    batch: _Batch, queries_ptr: gl.tensor, rotary_ptr: gl.tensor, buffers: _Buffers, S: gl.constexpr
) -> None:
    ring = buffers.q
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0])
    dims = gl.arange(0, S.head_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    turn = 0
    work = _find_work(batch, turn, S)
    while work.row >= 0:
        first_ptr = queries_ptr
        if not S.is_cascade:
            first_ptr += work.first_token.to(gl.int64) * S.query_stride
        for consumer in range(S.consumers):
            stage = wait_until_empty(ring, turn * S.consumers + consumer)
            for first in gl.static_range(0, _ROWS, 16):
                rows = consumer * _ROWS + first + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
                # Idle rows repeat the last query, and store nothing.
                tokens = gl.minimum(rows // S.group, work.num_queries - 1)
                if S.is_cascade:
                    members = gl.load(batch.members_ptr + 2 * (work.first_token + tokens))
                    tokens = gl.load(batch.query_starts_ptr + members).to(gl.int64)
                heads = work.kv_head * S.group + rows % S.group
                offsets = tokens * S.query_stride + heads * S.query_head_stride
                target = ring.stages.index(stage).slice(first, 16)
                async_load(target, first_ptr + offsets[:, None] + dims)
                if S.rotary_dim > 0:
                    vectors = (work.first_token + tokens).to(gl.int64) * S.heads + heads
                    turning = gl.arange(0, S.rotary_dim, gl.SliceLayout(0, LAYOUT))[None, :]
                    async_load(
                        buffers.q_rotary.index(stage).slice(first, 16),
                        rotary_ptr + vectors[:, None] * S.rotary_dim + turning,
                    )
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
        turn += 1
        work = _find_work(batch, turn, S)


@gluon.jit
def _read_table(table_ptr: gl.tensor, first: gl.tensor, end: gl.tensor, S: gl.constexpr) -> Any:
    """Returns the ids of a key tile's blocks. Those past the end repeat the last block."""
    blocks: gl.tuple = ()
    for offset in gl.static_range(0, S.tile_keys, S.block_tokens):
        position = gl.maximum(gl.minimum(first + offset, end - 1), 0).to(gl.uint32)
        blocks += (gl.load(table_ptr + position // S.block_tokens),)
    return blocks


@gluon.jit
def _load_key_tile(
    cache: tma.tensor_descriptor,
    floats_ptr: gl.tensor,
    table_ptr: gl.tensor,
    ring: Ring,
    peaks: gl.shared_memory_descriptor,
    rotary: gl.shared_memory_descriptor,  # None for values
    item: gl.tensor,
    blocks: gl.tuple,
    head: gl.tensor,  # counts the key heads, and then the value heads
    first: gl.tensor,
    end: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Starts the copies of one tile of keys, or of values."""
    WIDTH: gl.constexpr = cache.block_shape[2]
    PANELS: gl.constexpr = S.head_dim // WIDTH
    BLOCKS: gl.constexpr = S.tile_keys // S.block_tokens
    pieces = reinterpret(
        ring.stages,
        cache.dtype,
        [ring.stages.shape[0] * PANELS * BLOCKS, 1, S.block_tokens, WIDTH],
        cache.layout,
    )
    if S.is_fp8:
        keys = gl.arange(0, S.tile_keys, gl.BlockedLayout([4], [32], [1], [0]))
        entries = gl.minimum(
            first + keys // S.block_tokens * S.block_tokens, gl.maximum(end - 1, 0)
        )
        offsets = gl.load(table_ptr + entries // S.block_tokens).to(gl.int64) * (
            S.block_stride // 4
        )
        offsets += head * (S.head_stride // 4) + S.block_tokens * S.head_dim // 4
    stage = wait_until_empty(ring, item)
    full = ring.full.index(stage)
    ROTARY: gl.constexpr = 0 if rotary is None else S.rotary_dim
    mbarrier.expect(full, S.tile_keys * (S.head_dim + ROTARY) * (1 if S.is_fp8 else 2))
    for i in gl.static_range(BLOCKS):
        # A weight of 0 would not hide a stale NaN past the end. So the last block is read from
        # before its first row, where TMA supplies zeros, and its tokens land in its last rows.
        first_row = gl.minimum(end - first - (i + 1) * S.block_tokens, 0)
        if S.is_fp8:
            first_row = 0
        for panel in gl.static_range(PANELS):
            place = [blocks[i] * (S.block_stride // S.head_stride) + head, first_row, panel * WIDTH]
            tma_load(cache, place, full, pieces.index((stage * PANELS + panel) * BLOCKS + i))
        if ROTARY > 0:
            place = [blocks[i] * (S.block_stride // S.head_stride) + 2 * S.kv_heads, first_row, 0]
            SHAPE: gl.constexpr = [_STAGES, 1, S.block_tokens, ROTARY]
            gl.static_assert(BLOCKS == 1)
            target = reinterpret(rotary, cache.dtype, SHAPE, cache.layout).index(stage)
            tma_load(cache, place, full, target)
    if S.is_fp8:
        peak_ptrs = floats_ptr + offsets + keys % S.block_tokens
        peak_ptrs = gl.max_contiguous(gl.multiple_of(peak_ptrs, 16), 4)
        async_load(peaks.index(stage), peak_ptrs)
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _load_kv(
    batch: _Batch,
    cache: tma.tensor_descriptor,
    floats_ptr: gl.tensor,
    buffers: _Buffers,
    S: gl.constexpr,
) -> None:
    turn, item = 0, 0
    work = _find_work(batch, turn, S)
    while work.row >= 0:
        slot = gl.load(batch.slots_ptr + work.row).to(gl.int64)
        table_ptr = batch.block_ids_ptr + slot * S.table_stride
        first = work.last_keys
        blocks = _read_table(table_ptr, first, work.end, S)
        _load_key_tile(
            cache, floats_ptr, table_ptr, buffers.k, buffers.key_peaks, buffers.k_rotary, item,
            blocks, work.kv_head, first, work.end, S,
        )  # fmt: skip
        for num_left in range(work.num_key_tiles - 1, -1, -1):
            # Keys run one tile ahead of values, which is the order in which stages are released.
            next_blocks = blocks
            if num_left > 0:
                next_blocks = _read_table(table_ptr, first - S.tile_keys, work.end, S)
                _load_key_tile(
                    cache, floats_ptr, table_ptr, buffers.k, buffers.key_peaks, buffers.k_rotary,
                    item + 1, next_blocks, work.kv_head, first - S.tile_keys, work.end, S,
                )  # fmt: skip
            _load_key_tile(
                cache, floats_ptr, table_ptr, buffers.value_codes, buffers.value_peaks, None, item,
                blocks, S.kv_heads + work.kv_head, first, work.end, S,
            )  # fmt: skip
            blocks = next_blocks
            first -= S.tile_keys
            item += 1
        turn += 1
        work = _find_work(batch, turn, S)


@gluon.jit
def _widen_values(batch: _Batch, buffers: _Buffers, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([4, 8], [2, 16], [2, 1], [1, 0])
    KEYS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    STEP: gl.constexpr = 32
    turn, item = 0, 0
    work = _find_work(batch, turn, S)
    while work.row >= 0:
        for tile in range(work.num_key_tiles):
            num_keys = work.end - work.last_keys + tile * S.tile_keys
            codes = wait_until_full(buffers.value_codes, item)
            peaks = buffers.value_peaks.index(item % _STAGES)
            stage = wait_until_empty(buffers.v, item)
            if num_keys < S.tile_keys:
                # What lies past the end is stale, and may be NaN.
                for first in gl.static_range(0, S.tile_keys, STEP):
                    is_live = first + gl.arange(0, STEP, KEYS) < num_keys
                    wide = _widened(codes, peaks, first, STEP, LAYOUT)
                    wide = gl.where(is_live[:, None], wide, 0.0)
                    buffers.v.stages.index(stage).slice(first, STEP).store(wide)
            else:
                for first in gl.static_range(0, S.tile_keys, STEP):
                    wide = _widened(codes, peaks, first, STEP, LAYOUT)
                    buffers.v.stages.index(stage).slice(first, STEP).store(wide)
            fence_async_shared()
            sync_warps()
            mbarrier.arrive(buffers.v.full.index(stage))
            release_together(buffers.value_codes, item)
            item += 1
        turn += 1
        work = _find_work(batch, turn, S)


@gluon.jit
def _widened(
    codes: gl.shared_memory_descriptor,
    peaks: gl.shared_memory_descriptor,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    gains = peaks.slice(FIRST, COUNT).load(gl.SliceLayout(1, LAYOUT)) * (1 / _LARGEST_CODE)
    return codes.slice(FIRST, COUNT).load(LAYOUT).to(gl.float16) * gains.to(gl.float16)[:, None]


@gluon.constexpr_function
def _accumulator_layout(columns: int, depth: int = 16) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.jit
def _turn_barrier(INSTRUCTION: gl.constexpr, CONSUMER: gl.constexpr, S: gl.constexpr) -> None:
    """One consumer arrives at the barrier, and the next one waits at it: 256 threads in all.

    FP8 scores keep the tensor cores so briefly that taking turns would only add waits.
    """
    number = gl.to_tensor(_FIRST_TURN_BARRIER + CONSUMER)
    ASM: gl.constexpr = INSTRUCTION + " $1, 256;"
    if not S.is_fp8:
        gl.inline_asm_elementwise(ASM, "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _quantize_queries(
    queries: gl.shared_memory_descriptor, codes: gl.shared_memory_descriptor, SCORES: gl.constexpr
) -> gl.tensor:
    """Writes the queries as FP8 codes, and returns the factor that scales each row back."""
    wide = queries.load(gl.DotOperandLayout(0, SCORES, 4)).to(gl.float32)
    peaks = gl.maximum(gl.max(gl.abs(wide), 1), 1e-20)
    codes.store((wide * (_LARGEST_CODE / peaks)[:, None]).to(gl.float8e4nv))
    fence_async_shared()
    return gl.convert_layout(peaks * (1 / _LARGEST_CODE), gl.SliceLayout(1, SCORES))


@gluon.jit
def _start_scores(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    buffers: _Buffers,
    item: gl.tensor,
    CONSUMER: gl.constexpr,
    SCORES: gl.constexpr,
    S: gl.constexpr,
) -> Any:
    scores = gl.zeros([_ROWS, S.tile_keys], gl.float32, SCORES)
    scores = warpgroup_mma(queries, keys.permute((1, 0)), scores, use_acc=False, is_async=True)
    if S.rotary_dim > 0:
        rotary = buffers.k_rotary.index(item % _STAGES).permute((1, 0))
        scores = warpgroup_mma(buffers.q_rotary.index(CONSUMER), rotary, scores, is_async=True)
    return scores


@gluon.jit
def _finish_scores(
    pending: gl.tensor,
    buffers: _Buffers,
    item: gl.tensor,
    LATER_MATMULS: gl.constexpr,
    SCORES: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    """Waits for a tile's scores, and releases its keys."""
    if S.is_fp8:
        peaks = buffers.key_peaks.index(item % _STAGES).load(gl.SliceLayout(0, SCORES))
        # This never blocks. Without it ptxas would load each peak only as it is needed.
        wait_until_full(buffers.k, item)
    scores = warpgroup_mma_wait(LATER_MATMULS, (pending,))
    release_together(buffers.k, item)
    if S.is_fp8:
        scores *= peaks[None, :]
    return scores


@gluon.jit
def _keys_before(limits: gl.tensor, first_keys: gl.tensor) -> gl.tensor:
    """Returns a word whose bit i says whether `first_keys + 8 i` is below the limit."""
    return (1 << gl.minimum(gl.maximum((limits - first_keys + 7) >> 3, 0), 16)) - 1


@gluon.jit
def _hide_unseen(
    scores: gl.tensor, positions: gl.tensor, first: gl.tensor, work: _Work, S: gl.constexpr
) -> gl.tensor:
    """Masks a tile's scores. A thread holds every eighth key, and keeps their mask in one word.

    Comparing each key's position instead would keep dozens of registers in use for the whole loop.
    """
    eights = scores.reshape([_ROWS, S.tile_keys // 8, 8])
    WORDS: gl.constexpr = gl.SliceLayout(1, eights.type.layout)
    keys = first + gl.arange(0, 8, gl.SliceLayout(0, WORDS))[None, :]
    stops = gl.convert_layout(positions, gl.SliceLayout(1, WORDS))[:, None] + 1
    starts = stops - S.window if S.window > 0 else gl.zeros_like(stops) + work.start
    seen = _keys_before(stops, keys) & ~_keys_before(starts, keys)
    if not S.is_fp8:
        # The last block's tokens lie in its last rows.
        last_block = work.end // S.block_tokens * S.block_tokens
        moved = keys - (last_block + S.block_tokens - work.end)
        seen &= _keys_before(last_block, keys)
        seen |= _keys_before(stops, moved) & ~_keys_before(gl.maximum(starts, last_block), moved)
    BITS: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, eights.type.layout))
    bits = (1 << gl.arange(0, S.tile_keys // 8, BITS))[None, :, None]
    eights = gl.where(seen[:, None, :] & bits != 0, eights, float("-inf"))
    return gl.convert_layout(eights.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def _softmax_step(
    scores: gl.tensor,
    peak: gl.tensor,
    totals: gl.tensor,  # [rows, 8], so that threads add up their parts only at the end
    scales: gl.tensor,
    positions: gl.tensor,
    first: gl.tensor,
    work: _Work,
    S: gl.constexpr,
) -> Any:
    """Returns a tile's weights, the running sums and their decay."""
    is_edge = first + S.tile_keys > work.position + 1
    if S.window > 0:
        is_edge |= first < work.end - S.window
    if S.is_cascade:
        is_edge |= first < work.start
    if is_edge:
        scores = _hide_unseen(scores, positions, first, work, S)
    # Reducing in stages gives each thread several short chains of instructions, not one long one.
    best = gl.max(gl.max(gl.max(scores.reshape([_ROWS, S.tile_keys // 32, 4, 8]), 1), 1), 1)
    new_peak = gl.maximum(peak, gl.convert_layout(best, peak.type.layout) * scales)
    weights = gl.exp2(scores * scales[:, None] - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    sums = gl.sum(gl.sum(weights.reshape([_ROWS, S.tile_keys // 16, 2, 8]), 1), 1)
    totals = _scale_rows(totals, decay) + gl.convert_layout(sums, totals.type.layout)
    return weights, new_peak, totals, decay


@gluon.jit
def _scale_rows(matrix: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return matrix * gl.convert_layout(factors, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.jit
def _pack_pairs(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds pairs of weights into 32-bit words. A loop would carry 16-bit values unpacked."""
    KIND: gl.constexpr = "bf16x2" if gl.bfloat16 == DTYPE else "f16x2"
    ASM: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $2, $1;"
    even, odd = gl.split(weights.reshape([_ROWS, weights.shape[1] // 2, 2]))
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _start_sums(pairs: gl.tensor, sums: gl.tensor, ring: Ring, item: gl.tensor) -> Any:
    """Starts adding a tile's weighted values. The weights must stay alive until that ends."""
    weights = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    weights = weights.reshape([_ROWS, 2 * pairs.shape[1]]).to(ring.stages.dtype, bitcast=True)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2))
    return warpgroup_mma(weights, wait_until_full(ring, item), sums, is_async=True), weights


@gluon.jit
def _consume(
    batch: _Batch,
    outputs: _Outputs,
    sink_logits_ptr: gl.tensor,
    scale: gl.tensor,
    buffers: _Buffers,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = _accumulator_layout(S.tile_keys, 32 if S.is_fp8 else 16)
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    VALUE_TYPE: gl.constexpr = buffers.v.stages.dtype
    if S.consumers - 1 == CONSUMER:
        _turn_barrier("bar.arrive", 0, S)
    turn, item = 0, 0
    work = _find_work(batch, turn, S)
    while work.row >= 0:
        rows = CONSUMER * _ROWS + gl.arange(0, _ROWS, ROWS)
        positions = gl.minimum(work.position + rows // S.group, work.end - 1)
        peak = gl.full([_ROWS], NO_SCORE, gl.float32, ROWS)
        totals = gl.zeros([_ROWS, 8], gl.float32, _accumulator_layout(8))
        sums = gl.zeros([_ROWS, S.head_dim], gl.float32, _accumulator_layout(S.head_dim))
        scales = gl.full([_ROWS], 1, gl.float32, ROWS) * scale
        own_queries = turn * S.consumers + CONSUMER
        wait_until_full(buffers.q, own_queries)
        queries = buffers.q.stages.index(CONSUMER)
        if S.is_fp8:
            scales *= _quantize_queries(queries, buffers.query_codes.index(CONSUMER), SCORES)
            queries = buffers.query_codes.index(CONSUMER)
            release_together(buffers.q, own_queries)

        first = work.last_keys
        pending = _start_scores(
            queries, wait_until_full(buffers.k, item), buffers, item, CONSUMER, SCORES, S
        )
        weights, peak, totals, decay = _softmax_step(
            _finish_scores(pending, buffers, item, 0, SCORES, S), peak, totals, scales, positions,
            first, work, S,
        )  # fmt: skip
        pairs = _pack_pairs(weights, VALUE_TYPE)
        # Each round scores one tile, and sums the values of the tile that was scored before it.
        for _ in range(1, work.num_key_tiles):
            first -= S.tile_keys
            keys = wait_until_full(buffers.k, item + 1)
            _turn_barrier("bar.sync", CONSUMER, S)
            next_scores = _start_scores(queries, keys, buffers, item + 1, CONSUMER, SCORES, S)
            next_sums, operand = _start_sums(pairs, _scale_rows(sums, decay), buffers.v, item)
            _turn_barrier("bar.arrive", (CONSUMER + 1) % S.consumers, S)
            weights, peak, totals, decay = _softmax_step(
                _finish_scores(next_scores, buffers, item + 1, 1, SCORES, S), peak, totals, scales,
                positions, first, work, S,
            )  # fmt: skip
            # This never blocks. It keeps ptxas from moving the next wait above the softmax.
            wait_until_full(buffers.v, item)
            sums, operand = warpgroup_mma_wait(0, (next_sums, operand))
            release_together(buffers.v, item)
            pairs = _pack_pairs(weights, VALUE_TYPE)
            item += 1
        if not S.is_fp8:
            release_together(buffers.q, own_queries)
        last_sums, last = _start_sums(pairs, _scale_rows(sums, decay), buffers.v, item)
        turn += 1
        next_work = _find_work(batch, turn, S)
        sums, last = warpgroup_mma_wait(0, (last_sums, last))
        release_together(buffers.v, item)
        item += 1

        total = gl.convert_layout(gl.sum(totals, 1), ROWS)
        # A row that has no keys gives zeros.
        total = gl.where(total == 0, 1.0, total)
        if S.is_cascade or work.partial >= 0:
            _store_partial(batch, outputs, sums, total, peak, rows, work, S)
        else:
            _store_result(outputs, sink_logits_ptr, sums, total, peak, work, CONSUMER, S)
        work = next_work
    if CONSUMER == 0:
        _turn_barrier("bar.sync", 0, S)


@gluon.jit
def _store_partial(
    batch: _Batch,
    outputs: _Outputs,
    sums: gl.tensor,
    total: gl.tensor,
    peak: gl.tensor,
    rows: gl.tensor,
    work: _Work,
    S: gl.constexpr,
) -> None:
    first = work.partial * S.tile_queries
    if S.is_cascade:
        # Each member has its partials in a place of its own.
        members = gl.minimum(rows // S.group, work.num_queries - 1)
        own = gl.load(batch.members_ptr + 2 * (work.first_token + members) + 1)
        first = own + work.partial - members
    places, is_live = _output_rows(first, rows, work, S)
    gl.store(outputs.partial_lse_ptr + places, peak + gl.log2(total), mask=is_live)
    ROWS: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    places, is_live = gl.convert_layout(places, ROWS), gl.convert_layout(is_live, ROWS)
    dims = gl.arange(0, S.head_dim, gl.SliceLayout(0, sums.type.layout))[None, :]
    ptrs = outputs.partial_out_ptr + places[:, None] * S.head_dim + dims
    gl.store(ptrs, _scale_rows(sums, 1 / total), mask=is_live[:, None])


@gluon.jit
def _store_result(
    outputs: _Outputs,
    sink_logits_ptr: gl.tensor,
    sums: gl.tensor,
    total: gl.tensor,
    peak: gl.tensor,
    work: _Work,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
) -> None:
    rows = CONSUMER * _ROWS + gl.arange(0, _ROWS, total.type.layout)
    if outputs.lse_ptr is not None:
        places, is_live = _output_rows(work.first_token, rows, work, S)
        gl.store(outputs.lse_ptr + places, (peak + gl.log2(total)) * LN_2, mask=is_live)
    if sink_logits_ptr is not None:
        total += sink_weight(sink_logits_ptr + work.kv_head * S.group + rows % S.group, peak)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    out = _scale_rows(sums, 1 / total).to(outputs.out_ptr.dtype.element_ty)
    out_rows = CONSUMER * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, STORED))
    out_places, is_stored = _output_rows(work.first_token, out_rows, work, S)
    dims = gl.arange(0, S.head_dim, gl.SliceLayout(0, STORED))[None, :]
    ptrs = outputs.out_ptr + out_places[:, None] * S.head_dim + dims
    gl.store(ptrs, gl.convert_layout(out, STORED), mask=is_stored[:, None])


@gluon.jit
def _output_rows(first_token: gl.tensor, rows: gl.tensor, work: _Work, S: gl.constexpr) -> Any:
    """Returns each row's index among all tokens' heads, and whether it holds a query."""
    offsets = rows // S.group * S.heads + work.kv_head * S.group + rows % S.group
    return first_token.to(gl.int64) * S.heads + offsets, rows // S.group < work.num_queries


@gluon.jit
def _allocate(DTYPE: gl.constexpr, S: gl.constexpr) -> _Buffers:
    WIDE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    KV_SHAPE: gl.constexpr = [_STAGES, S.tile_keys, S.head_dim]
    # Values are released late, after a softmax, so they get a further stage where there is room.
    V_STAGES: gl.constexpr = _STAGES + (1 if S.head_dim + S.rotary_dim <= 128 else 0)
    V_SHAPE: gl.constexpr = [V_STAGES, S.tile_keys, S.head_dim]
    stages = gl.allocate_shared_memory(DTYPE, [S.consumers, _ROWS, S.head_dim], WIDE)
    queries = make_ring(stages, 32, 1)
    # A buffer that this variant does not use is just another name for the queries' stages.
    q_rotary, k_rotary = stages, stages
    if S.rotary_dim > 0:
        q_rotary = gl.allocate_shared_memory(DTYPE, [S.consumers, _ROWS, S.rotary_dim], WIDE)
        k_rotary = gl.allocate_shared_memory(DTYPE, [_STAGES, S.tile_keys, S.rotary_dim], WIDE)
    if S.is_fp8:
        CODES: gl.constexpr = gl.NVMMASharedLayout(128, 8)
        FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        buffers = _Buffers(
            queries,
            make_ring(gl.allocate_shared_memory(gl.float8e4nv, KV_SHAPE, CODES), 33, S.consumers),
            make_ring(gl.allocate_shared_memory(gl.float16, V_SHAPE, WIDE), 1, S.consumers),
            q_rotary,
            k_rotary,
            make_ring(gl.allocate_shared_memory(gl.float8e4nv, KV_SHAPE, CODES), 33, 1),
            gl.allocate_shared_memory(gl.float8e4nv, [S.consumers, _ROWS, S.head_dim], CODES),
            gl.allocate_shared_memory(gl.float32, [_STAGES, S.tile_keys], FLAT),
            gl.allocate_shared_memory(gl.float32, [_STAGES, S.tile_keys], FLAT),
        )
    else:
        keys = make_ring(gl.allocate_shared_memory(DTYPE, KV_SHAPE, WIDE), 1, S.consumers)
        values = make_ring(gl.allocate_shared_memory(DTYPE, V_SHAPE, WIDE), 1, S.consumers)
        buffers = _Buffers(
            queries, keys, values, q_rotary, k_rotary, values, stages, stages, stages
        )
    return buffers


@gluon.jit(do_not_specialize=["num_tiles"])
def _prefill_kernel(
    queries_ptr: gl.tensor,
    rotary_ptr: gl.tensor,
    cache: tma.tensor_descriptor,  # a descriptor of [blocks' heads, tokens per block, head dim]
    floats_ptr: gl.tensor,  # the cache again, if it is quantised
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    partial_out_ptr: gl.tensor,
    partial_lse_ptr: gl.tensor,
    sink_logits_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    members_ptr: gl.tensor,
    slots_ptr: gl.tensor,
    query_starts_ptr: gl.tensor,
    context_lens_ptr: gl.tensor,
    block_ids_ptr: gl.tensor,
    num_tiles: gl.tensor,  # for cascade tiles, a pointer to their number
    scale: gl.tensor,  # includes log2(e)
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    ROTARY_DIM: gl.constexpr,
    QUERY_STRIDE: gl.constexpr,
    QUERY_HEAD_STRIDE: gl.constexpr,
    TABLE_STRIDE: gl.constexpr,
    BLOCK_STRIDE: gl.constexpr,
    HEAD_STRIDE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    WINDOW: gl.constexpr,
    IS_CAUSAL: gl.constexpr,
    TILE_QUERIES: gl.constexpr,
    TILE_KEYS: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    S: gl.constexpr = _sizes(
        HEADS, KV_HEADS, HEAD_DIM, cache.block_shape[1], ROTARY_DIM, QUERY_STRIDE,
        QUERY_HEAD_STRIDE, TABLE_STRIDE, BLOCK_STRIDE, HEAD_STRIDE, WINDOW, IS_CAUSAL,
        floats_ptr is not None, members_ptr is not None, TILE_QUERIES, TILE_KEYS, CONSUMERS,
        HEADS // KV_HEADS,
    )  # fmt: skip
    if S.is_cascade:
        num_tiles = gl.load(num_tiles)
    batch = _Batch(
        tiles_ptr,
        members_ptr if S.is_cascade else tiles_ptr,
        slots_ptr,
        query_starts_ptr,
        context_lens_ptr,
        block_ids_ptr,
        num_tiles,
    )
    outputs = _Outputs(out_ptr, lse_ptr, partial_out_ptr, partial_lse_ptr)
    buffers = _allocate(queries_ptr.dtype.element_ty, S)
    await_inputs()
    # The first role runs on the launch's own four warps, with the registers that the others leave.
    if S.is_fp8:
        gl.warp_specialize(
            [
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 0, S)),
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 1, S)),
                (_widen_values, (batch, buffers, S)),
                (_load_queries, (batch, queries_ptr, rotary_ptr, buffers, S)),
                (_load_kv, (batch, cache, floats_ptr, buffers, S)),
            ],
            [4, 2, 1, 1],
            [216, 72, 72, 72],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 0, S)),
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 1, S)),
                (_load_queries, (batch, queries_ptr, rotary_ptr, buffers, S)),
                (_load_kv, (batch, cache, floats_ptr, buffers, S)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 0, S)),
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 1, S)),
                (_consume, (batch, outputs, sink_logits_ptr, scale, buffers, 2, S)),
                (_load_queries, (batch, queries_ptr, rotary_ptr, buffers, S)),
                (_load_kv, (batch, cache, floats_ptr, buffers, S)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )


def supports(batch: AttentionBatch, queries: Tensor, cache: Tensor) -> bool:
    """Whether this kernel can take the prefill and cascade tiles, given no soft cap or bias."""
    _, num_heads, head_dim = queries.shape
    num_rows = hopper_prefill_rows(head_dim, queries.dtype, cache.device)
    is_fp8 = cache.dtype == torch.float8_e4m3fn and head_dim == _PANEL_BYTES
    return (
        batch.tiles.queries_per_tile * (num_heads // cache.shape[2]) <= num_rows
        and (cache.dtype == queries.dtype or is_fp8)
        # TMA writes whole groups of 8 swizzled rows, and a block must fit in a tile of keys.
        and 8 <= block_tokens(cache) <= 64
        and not batch.sink_tokens
    )


def attend_prefill(
    batch: AttentionBatch,
    queries: Tensor,
    cache: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor | None,
    sink_logits: Tensor | None = None,
    rotary: Tensor | None = None,
) -> None:
    """Writes the rows of `out` and `lse` that belong to the batch's prefill tiles.

    `rotary` is a further part of each query, for MLA. Its keys follow a block's last value head.
    """
    tiles, (_, num_heads, head_dim) = batch.tiles, queries.shape
    shape = (min(len(tiles.prefill), tiles.max_prefill_splits), tiles.queries_per_tile, num_heads)
    partial_lse = out.new_empty(shape, dtype=torch.float32)
    partial_out = partial_lse.new_empty(*shape, head_dim)
    outputs = (out, lse, partial_out, partial_lse, sink_logits)
    _launch(batch, queries, rotary, cache, scale, outputs, tiles.prefill, len(tiles.prefill), None)
    merge_prefill_splits(batch, partial_out, partial_lse, out, lse, sink_logits)


def attend_shared(
    batch: AttentionBatch,
    queries: Tensor,
    cache: Tensor,
    scale: float,
    partial_out: Tensor,
    partial_lse: Tensor,
) -> None:
    """Writes the partial results of the batch's cascade tiles."""
    shared, outputs = batch.tiles.shared, (None, None, partial_out, partial_lse, None)
    assert shared
    _launch(
        batch, queries, None, cache, scale, outputs, shared.tiles, shared.num_tiles, shared.members
    )


def _launch(
    batch: AttentionBatch,
    queries: Tensor,
    rotary: Tensor | None,
    cache: Tensor,
    scale: float,
    outputs: tuple[Tensor | None, ...],
    entries: Tensor,
    num_entries: Tensor | int,
    members: Tensor | None,
) -> None:
    (_, num_heads, head_dim), tiles, device = queries.shape, batch.tiles, cache.device
    num_blocks, _, num_kv_heads, _, _ = cache.shape
    block_stride, head_stride, size = cache.stride(0), cache.stride(2), block_tokens(cache)
    num_block_heads = 2 * num_kv_heads + (rotary is not None)
    descriptor = TensorDescriptor(
        cache,
        [(num_blocks - 1) * (block_stride // head_stride) + num_block_heads, size, head_dim],
        [head_stride, head_dim, 1],
        [1, size, _PANEL_BYTES // cache.itemsize],
        gl.NVMMASharedLayout(_PANEL_BYTES, 8 * cache.itemsize, rank=3),
    )
    num_consumers = hopper_prefill_rows(head_dim, queries.dtype, device) // CONSUMER_ROWS
    _prefill_kernel[(min(len(entries) * num_kv_heads, count_sms(device)),)](
        queries, rotary, descriptor, as_floats(cache), *outputs, entries, members, batch.slots,
        batch.query_starts, batch.context_lens, batch.block_ids, num_entries,
        scale / math.log(2) / LARGEST_CODES.get(cache.dtype, 1.0), num_heads, num_kv_heads,
        0 if rotary is None else rotary.shape[2], *queries.stride()[:2], batch.block_ids.stride(0),
        block_stride, head_stride, head_dim, batch.window_tokens, batch.is_causal,
        tiles.queries_per_tile, hopper_keys(head_dim), num_consumers,
        # An SM has 512 registers for each thread of a warpgroup, and the loaders make one more.
        maxnreg=512 // (num_consumers + 1) // 8 * 8, num_warps=4, **early_launch(device),
    )  # fmt: skip
