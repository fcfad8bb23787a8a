"""Paged attention with grouped queries: one kernel for prefill tiles and decode splits.

A program takes one KV head and one tile, which packs that head's query heads over a run of
tokens, and walks the context with an online softmax. Grids depend only on the capacity of
the tile lists, so a CUDA graph can replay any step that fits them. A second kernel packs the
queries of rows that share keys.

A draft is a decode. A tile takes a pack of one sequence's rows, which read the known tokens
together and then the drafts' own keys. Their mask is causal in a chain, and in a tree it shows
each row its ancestors.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.attention import hopper_prefill
from octavo_kernels.attention.kv_layout import as_floats, block_tokens
from octavo_kernels.attention.merge import ENTRY_WORDS, NO_SCORE, merge_partials
from octavo_kernels.attention.tiles import (
    SHARED_PROGRAMS_PER_SM,
    decode_shape_for_codes,
    max_decode_partials,
    pack_shape,
    tile_shapes,
)
from octavo_kernels.attention.walk import LN_2, load_queries, sink_weight, walk_keys
from octavo_kernels.runtime.hardware import count_sms, tile_width
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs, early_launch
from octavo_kernels.runtime.tensors import (
    LARGEST_CODES,
    MAX_NODES,
    Attend,
    AttentionBatch,
    ScoreBias,
)

_NODES = tl.constexpr(MAX_NODES)
# The drafts' keys are few, and their values pass through registers, so they take the least tile.
DRAFT_TILE_KEYS = tl.constexpr(16)


@triton.jit
def _attention_kernel(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    partial_out_ptr: tl.tensor,  # float32 [partials, heads, head dim], for decode only
    partial_lse_ptr: tl.tensor,  # float32 [partials, heads], in base 2
    tiles_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    first_keys_ptr: tl.tensor,
    nodes_ptr: tl.tensor,  # these three for decode only, if there may be trees
    depths_ptr: tl.tensor,
    backs_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sink_logits_ptr: tl.tensor,
    scale: float,  # includes log2(e)
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    LARGEST_CODE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    IS_BIAS_RELATIVE: tl.constexpr,
    IS_PACK: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    PART_QUERIES: tl.constexpr,  # a tile that has more queries is shared among several programs
    TILE_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PARTS: tl.constexpr = (TILE_QUERIES + PART_QUERIES - 1) // PART_QUERIES
    part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    entry_ptr = tiles_ptr + part // PARTS * ENTRY_WORDS
    row = tl.load(entry_ptr)
    if row < 0:
        await_in_first_program()
        return
    await_inputs()
    first_query, num_skipped = 0, part % PARTS * PART_QUERIES
    if partial_out_ptr is None:
        if tl.load(entry_ptr + 2) > 0:
            return  # This kernel does not split prefills: the first split takes all the keys.
        first_query = tl.load(entry_ptr + 1) + num_skipped
    query_start = tl.load(query_starts_ptr + row)
    query_len = tl.load(query_starts_ptr + row + 1) - query_start
    first_position = tl.load(context_lens_ptr + row) - query_len + first_query
    num_queries = tl.minimum(query_len - first_query, PART_QUERIES)
    if PARTS > 1:
        num_queries = tl.minimum(num_queries, TILE_QUERIES - num_skipped)
        if num_queries <= 0:
            return
    if IS_PACK:
        num_queries = tl.load(entry_ptr + 5)
    if backs_ptr is not None:
        first_position -= tl.load(depths_ptr + row)

    lanes, dims = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DIM)[None, :]
    is_live = lanes // GROUP < num_queries
    inside = is_live[:, None] & (dims < HEAD_DIM)
    tokens = (query_start + first_query + lanes // GROUP).to(tl.int64)
    heads = kv_head * GROUP + lanes % GROUP
    q_offsets = tokens * QUERY_STRIDE + heads * HEAD_DIM
    q = load_queries(queries_ptr + q_offsets[:, None] + dims, inside, cache_ptr)
    positions = first_position + lanes // GROUP

    bias_ptrs = bias_ptr
    if bias_ptr is not None:
        live_queries = tl.minimum(lanes // GROUP, num_queries - 1)
        if IS_BIAS_RELATIVE:
            bias_ptrs += heads * BIAS_STRIDE + BIAS_STRIDE // 2 - first_position - live_queries
        else:
            bias_ptrs += (query_start + first_query + live_queries).to(tl.int64) * BIAS_STRIDE

    start, end, gap = 0, first_position + num_queries, 0
    if not IS_CAUSAL:
        # Every query then stands at the last key, or past it.
        end = tl.load(context_lens_ptr + row)
        first_position = end - 1
        positions = first_position + lanes // GROUP
    if backs_ptr is not None:
        rows = row + tl.minimum(lanes // GROUP, num_queries - 1)
        positions = first_position + tl.load(depths_ptr + rows)
        end = first_position + 1 + tl.max(tl.load(nodes_ptr + rows))
    if SINKS > 0:
        gap = tl.maximum(first_position - WINDOW + 1 - SINKS, 0)
        positions -= gap
        end -= gap
    elif WINDOW > 0:
        start = tl.maximum(first_position - WINDOW + 1, 0)
    if partial_out_ptr is not None:
        if WINDOW == 0:
            start = tl.load(entry_ptr + 1)
        if first_keys_ptr is not None:
            start = tl.maximum(start, tl.load(first_keys_ptr + tl.load(slots_ptr + row)))
        split, num_splits = tl.load(entry_ptr + 2), tl.load(entry_ptr + 3)
        first_partial = tl.load(entry_ptr + 4)
        split_keys = tl.cdiv(end - start, num_splits * TILE_KEYS) * TILE_KEYS
        start += split * split_keys
        end = tl.minimum(end, start + split_keys)

    acc = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    peak = tl.full((TILE_ROWS,), NO_SCORE, tl.float32)
    head_ptr, own_peaks_ptr = cache_ptr + kv_head * HEAD_STRIDE, peaks_ptr
    if peaks_ptr is not None:
        own_peaks_ptr += (kv_head * HEAD_STRIDE + TOKENS_PER_BLOCK * HEAD_DIM) // 4
    table_ptr = block_ids_ptr + tl.load(slots_ptr + row).to(tl.int64) * TABLE_STRIDE
    if WINDOW == 0 and partial_out_ptr is None:
        start = (first_position + 1) // TILE_KEYS * TILE_KEYS
        acc, total, peak = walk_keys(
            acc, total, peak, q, positions, head_ptr, own_peaks_ptr, table_ptr, 0, start, gap, None,
            bias_ptrs, scale, False, False, WINDOW, SINKS, SOFT_CAP, BLOCK_STRIDE,
            KV_HEADS * HEAD_STRIDE, TOKENS_PER_BLOCK, HEAD_DIM, TILE_DIM, TILE_KEYS,
        )  # fmt: skip
    trunk_end = end
    if IS_PACK:
        trunk_end = tl.maximum(tl.minimum(end, first_position + 1 - gap), start)
    acc, total, peak = walk_keys(
        acc, total, peak, q, positions, head_ptr, own_peaks_ptr, table_ptr, start, trunk_end, gap,
        None, bias_ptrs, scale, True, False, WINDOW, SINKS, SOFT_CAP, BLOCK_STRIDE,
        KV_HEADS * HEAD_STRIDE, TOKENS_PER_BLOCK, HEAD_DIM, TILE_DIM, TILE_KEYS,
    )  # fmt: skip
    if IS_PACK:
        back_ptrs = backs_ptr
        if backs_ptr is not None:
            back_ptrs += rows * _NODES + gap - first_position
        acc, total, peak = walk_keys(
            acc, total, peak, q, positions, head_ptr, own_peaks_ptr, table_ptr, trunk_end, end, gap,
            back_ptrs, None, scale, True, True, WINDOW, SINKS, SOFT_CAP, BLOCK_STRIDE,
            KV_HEADS * HEAD_STRIDE, TOKENS_PER_BLOCK, HEAD_DIM, TILE_DIM, DRAFT_TILE_KEYS,
        )  # fmt: skip

    # A split with no keys keeps NO_SCORE, and so weighs nothing in the merge.
    total = tl.where(total == 0, 1.0, total)
    out = acc / (total * LARGEST_CODE)[:, None]
    lse = peak + tl.log2(total)
    if partial_out_ptr is not None:
        if first_partial >= 0:
            partials = (first_partial + split) * HEADS + heads
            if IS_PACK:
                partials += lanes // GROUP * tl.load(entry_ptr + 6) * HEADS
            tl.store(partial_out_ptr + partials[:, None] * HEAD_DIM + dims, out, mask=inside)
            tl.store(partial_lse_ptr + partials, lse, mask=is_live)
            return
    if sink_logits_ptr is not None:
        out *= (total / (total + sink_weight(sink_logits_ptr + heads, peak)))[:, None]
    outputs = tokens * HEADS + heads
    tl.store(out_ptr + outputs[:, None] * HEAD_DIM + dims, out, mask=inside)
    if lse_ptr is not None:
        tl.store(lse_ptr + outputs, lse * LN_2, mask=is_live)


@triton.jit
def _shared_kernel(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    partial_out_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    num_tiles_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    scale: float,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    LARGEST_CODE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    PARTS: tl.constexpr,  # a tile that has more members than fit in TILE_ROWS is taken in parts
    TILE_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    lanes, dims = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DIM)[None, :]
    await_inputs()
    # One wave of programs takes tiles in turn, so a step with none costs little.
    num_parts = tl.load(num_tiles_ptr) * PARTS
    for work in range(tl.program_id(0), num_parts * KV_HEADS, tl.num_programs(0)):
        part, kv_head = work // KV_HEADS, work % KV_HEADS
        entry_ptr = tiles_ptr + part // PARTS * ENTRY_WORDS
        num_skipped = part % PARTS * (TILE_ROWS // GROUP)
        num_members = tl.minimum(tl.load(entry_ptr + 1) - num_skipped, TILE_ROWS // GROUP)
        # A part that has no members reads the tile's first, and no keys.
        first_ptr = members_ptr + 2 * (
            tl.load(entry_ptr) + tl.where(num_members > 0, num_skipped, 0)
        )
        start = tl.load(entry_ptr + 2)
        end = tl.where(num_members > 0, tl.load(entry_ptr + 3), start)
        is_live = lanes // GROUP < num_members
        inside = is_live[:, None] & (dims < HEAD_DIM)
        member_ptrs = first_ptr + 2 * tl.where(is_live, lanes // GROUP, 0)
        tokens = tl.load(query_starts_ptr + tl.load(member_ptrs)).to(tl.int64)
        heads = kv_head * GROUP + lanes % GROUP
        q_offsets = tokens * QUERY_STRIDE + heads * HEAD_DIM
        q = load_queries(queries_ptr + q_offsets[:, None] + dims, inside, cache_ptr)

        acc = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)
        total = tl.zeros((TILE_ROWS,), tl.float32)
        peak = tl.full((TILE_ROWS,), NO_SCORE, tl.float32)
        positions = tl.zeros((TILE_ROWS,), tl.int32) + end
        head_ptr, own_peaks_ptr = cache_ptr + kv_head * HEAD_STRIDE, peaks_ptr
        if peaks_ptr is not None:
            own_peaks_ptr += (kv_head * HEAD_STRIDE + TOKENS_PER_BLOCK * HEAD_DIM) // 4
        slot = tl.load(slots_ptr + tl.load(first_ptr)).to(tl.int64)
        edge = end - (end - start) % TILE_KEYS
        for IS_EDGE in tl.static_range(2):
            acc, total, peak = walk_keys(
                acc, total, peak, q, positions, head_ptr, own_peaks_ptr,
                block_ids_ptr + slot * TABLE_STRIDE, edge if IS_EDGE else start,
                end if IS_EDGE else edge, 0, None, None, scale, IS_EDGE, False, 0, 0, SOFT_CAP,
                BLOCK_STRIDE, KV_HEADS * HEAD_STRIDE, TOKENS_PER_BLOCK, HEAD_DIM, TILE_DIM,
                TILE_KEYS,
            )  # fmt: skip
        partials = (tl.load(member_ptrs + 1) + tl.load(entry_ptr + 4)) * HEADS + heads
        out_ptrs = partial_out_ptr + partials[:, None] * HEAD_DIM + dims
        tl.store(out_ptrs, acc / (total * LARGEST_CODE)[:, None], mask=inside)
        tl.store(partial_lse_ptr + partials, peak + tl.log2(total), mask=is_live)


def _attend(
    batch: AttentionBatch,
    queries: Tensor,
    cache: Tensor,
    scale: float,
    lse: Tensor | None = None,
    soft_cap: float = 0.0,
    bias: ScoreBias | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    _, num_heads, head_dim = queries.shape
    num_kv_heads = cache.shape[2]
    floats, largest = as_floats(cache), LARGEST_CODES.get(cache.dtype, 1.0)
    tile_dim = tile_width(head_dim)
    tiles, layer = batch.tiles, (num_heads // num_kv_heads, head_dim, queries.dtype, cache.device)
    prefill, decode = tile_shapes(*layer)
    if tiles.rows_per_pack:
        decode = pack_shape(*layer, has_codes=floats is not None)
        assert tiles.rows_per_pack * layer[0] <= decode.query_rows
    elif floats is not None:
        decode = decode_shape_for_codes(decode, len(batch.slots))
    out = queries.new_empty(queries.shape)
    branches: tuple[Tensor | None, ...] = (None,) * 3
    num_partials = max_decode_partials(tiles, len(batch.slots), cache.device)
    if batch.branches and batch.branches.backs is not None:
        branches = (batch.branches.nodes, batch.branches.depths, batch.branches.backs)
    num_partials += tiles.shared.max_partials if tiles.shared else 0
    partial_lse = queries.new_empty(num_partials, num_heads, dtype=torch.float32)
    partial_out = partial_lse.new_empty(*partial_lse.shape, head_dim)
    strides = (queries.stride(0), batch.block_ids.stride(0), cache.stride(0), cache.stride(2))
    sizes = (largest, num_heads, num_kv_heads, head_dim, block_tokens(cache))
    # Under a window each row reads its own keys, whatever the plan says is shared.
    has_shared = tiles.shared and not batch.window_tokens
    fits_hopper = not (soft_cap or bias) and hopper_prefill.supports(batch, queries, cache)
    if has_shared and fits_hopper:
        hopper_prefill.attend_shared(batch, queries, cache, scale, partial_out, partial_lse)
    elif has_shared and tiles.shared:
        _shared_kernel[(count_sms(cache.device) * SHARED_PROGRAMS_PER_SM,)](
            queries,
            cache,
            floats,
            partial_out,
            partial_lse,
            tiles.shared.num_tiles,
            tiles.shared.tiles,
            tiles.shared.members,
            batch.slots,
            batch.query_starts,
            batch.block_ids,
            scale / math.log(2) / largest,
            *strides,
            *sizes,
            soft_cap,
            -(-tiles.queries_per_tile // (prefill.query_rows // (num_heads // num_kv_heads))),
            tile_dim,
            prefill.query_rows,
            prefill.keys,
            num_warps=prefill.num_warps,
            num_stages=prefill.num_stages,
            **early_launch(cache.device),
        )
    for entries, shape, partials, trees in (
        (tiles.prefill, prefill, (None, None), (None,) * 3),
        (tiles.decode, decode, (partial_out, partial_lse), branches),
    ):
        if not len(entries):
            continue
        part_queries = min(shape.query_rows // (num_heads // num_kv_heads), tiles.queries_per_tile)
        tile_queries = part_queries
        if entries is tiles.prefill:
            if fits_hopper:
                hopper_prefill.attend_prefill(batch, queries, cache, scale, out, lse, sink_logits)
                continue
            tile_queries = tiles.queries_per_tile
        _attention_kernel[(len(entries) * -(-tile_queries // part_queries) * num_kv_heads,)](
            queries,
            cache,
            floats,
            out,
            lse,
            *partials,
            entries,
            batch.slots,
            batch.query_starts,
            batch.context_lens,
            batch.block_ids,
            batch.first_keys,
            *trees,
            bias.values if bias else None,
            sink_logits,
            scale / math.log(2) / largest,
            *strides,
            *sizes,
            soft_cap,
            batch.window_tokens,
            batch.sink_tokens,
            batch.is_causal,
            bias.values.stride(0) if bias else 0,
            bool(bias and bias.is_relative),
            entries is tiles.decode and tiles.rows_per_pack > 0,
            tile_queries,
            part_queries,
            tile_dim,
            shape.query_rows,
            shape.keys,
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
            **early_launch(cache.device),
        )
    merge_partials(batch, partial_out, partial_lse, out, lse, sink_logits)
    return out


def bind_attention(batch: AttentionBatch) -> Attend:
    return partial(_attend, batch)
