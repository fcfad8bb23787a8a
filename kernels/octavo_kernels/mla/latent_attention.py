"""Multi-head latent attention (MLA) over paged rows, or over those that an indexer selected.

It takes the tiles of plain attention with one KV head. A latent is so wide that a program cannot
hold all of a tile's heads, so a tile's (query, head) lanes are cut into parts. A tile of rows is
read once, and serves as keys and as values. A decode tile may take a pack of one sequence's drafts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.attention.merge import ENTRY_WORDS, NO_SCORE, merge_partials
from octavo_kernels.attention.paged import DRAFT_TILE_KEYS
from octavo_kernels.attention.tiles import TileShape, max_decode_partials
from octavo_kernels.mla.latent_rows import paging, row_offsets
from octavo_kernels.runtime.hardware import is_hopper, tile_width
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs, early_launch
from octavo_kernels.runtime.tensors import AttentionBatch


@triton.jit
def load_rows(row_ptrs: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, TILE)[None, :]
    if TILE == WIDTH:
        rows = tl.load(row_ptrs[:, None] + dims)
    else:
        rows = tl.load(row_ptrs[:, None] + dims, mask=dims < WIDTH, other=0.0)
    return rows


@triton.jit
def _walk_rows(
    acc: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    absorbed: tl.tensor,
    rotary: tl.tensor,
    ends: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: float,
    ARE_DRAFTS: tl.constexpr,
    KEYS_PER_ENTRY: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tensor:
    """Folds keys [start, end) into the softmax. Each lane sees those before its own end."""
    steps = tl.arange(0, TILE_KEYS)
    entries = tl.load(table_ptr + tl.minimum(start + steps, end - 1) // KEYS_PER_ENTRY)
    for first in range(start, end, TILE_KEYS):
        # Lanes past the end read the last key again: stale blocks may hold NaN.
        places = entries * KEYS_PER_ENTRY + tl.minimum(first + steps, end - 1) % KEYS_PER_ENTRY
        row_ptrs = cache_ptr + row_offsets(places, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK)
        latents = load_rows(row_ptrs, LATENT, absorbed.shape[1])
        keys = load_rows(row_ptrs + LATENT, ROTARY, rotary.shape[1])
        # The table is read an iteration ahead, or Triton would spend a pipeline stage on it.
        ahead = tl.minimum(first + TILE_KEYS + steps, end - 1)
        entries = tl.load(table_ptr + ahead // KEYS_PER_ENTRY)

        scores = tl.dot(rotary, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(absorbed, tl.trans(latents), scores, input_precision="ieee")
        if ARE_DRAFTS:
            # A weight of 0 would not hide a later draft's overflow. The scores already have it.
            latents = tl.where(tl.abs(latents) < float("inf"), latents, 0.0).to(latents.dtype)
        is_seen = (first + steps)[None, :] < tl.minimum(ends, end)[:, None]
        scores = tl.where(is_seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        acc *= decay[:, None]
        acc = tl.dot(weights.to(latents.dtype), latents, acc, input_precision="ieee")
        peak = new_peak
    return acc, total, peak


@triton.jit
def _latent_attention_kernel(
    absorbed_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    selected_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_out_ptr: tl.tensor,  # float32 [partials, heads, latent], for decode only
    partial_lse_ptr: tl.tensor,  # float32 [partials, heads], in base 2
    tiles_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    first_keys_ptr: tl.tensor,
    scale: float,  # includes log2(e)
    TABLE_STRIDE: tl.constexpr,  # of the selected places, if there are any
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    QUERY_LANES: tl.constexpr,
    PARTS: tl.constexpr,
    PART_LANES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    entry_ptr = tiles_ptr + tl.program_id(0) // PARTS * ENTRY_WORDS
    row = tl.load(entry_ptr)
    if row < 0:
        await_in_first_program()
        return
    await_inputs()
    first_token, row_end = tl.load(query_starts_ptr + row), tl.load(query_starts_ptr + row + 1)
    if partial_out_ptr is None:
        first_token += tl.load(entry_ptr + 1)
    last_token = tl.minimum(first_token + TILE_QUERIES, row_end) - 1
    IS_PACK: tl.constexpr = partial_out_ptr is not None and TILE_QUERIES > 1
    if IS_PACK:
        last_token = first_token + tl.load(entry_ptr + 5) - 1
        if tl.program_id(0) % PARTS * PART_LANES >= (last_token + 1 - first_token) * QUERY_LANES:
            return
    lanes = tl.program_id(0) % PARTS * PART_LANES + tl.arange(0, PART_LANES)
    tokens, heads = first_token + lanes // QUERY_LANES, lanes % QUERY_LANES
    is_live = (tokens <= last_token) & (heads < HEADS)
    # Idle lanes repeat a live one, and store nothing.
    tokens, heads = tl.minimum(tokens, last_token), tl.minimum(heads, HEADS - 1)
    outputs = tokens.to(tl.int64) * HEADS + heads
    absorbed = load_rows(absorbed_ptr + outputs * LATENT, LATENT, TILE_LATENT)
    rotary = load_rows(rotary_ptr + outputs * ROTARY, ROTARY, TILE_ROTARY)

    # A table's entry is a block of the context, or one selected place.
    KEYS_PER_ENTRY: tl.constexpr = TOKENS_PER_BLOCK if selected_ptr is None else 1
    ends = tl.load(context_lens_ptr + row) - row_end + tokens + 1
    if selected_ptr is None:
        table_ptr = block_ids_ptr + tl.load(slots_ptr + row).to(tl.int64) * TABLE_STRIDE
    else:
        table_ptr = selected_ptr + tl.max(tokens).to(tl.int64) * TABLE_STRIDE
        ends = tl.minimum(ends, TABLE_STRIDE)
    start, end = 0, tl.max(ends)
    if partial_out_ptr is not None:
        if first_keys_ptr is not None:
            start = tl.load(first_keys_ptr + tl.load(slots_ptr + row))
        split, num_splits = tl.load(entry_ptr + 2), tl.load(entry_ptr + 3)
        split_keys = tl.cdiv(end - start, num_splits * TILE_KEYS) * TILE_KEYS
        start += split * split_keys
        end = tl.minimum(end, start + split_keys)

    acc = tl.zeros((PART_LANES, TILE_LATENT), tl.float32)
    total = tl.zeros((PART_LANES,), tl.float32)
    peak = tl.full((PART_LANES,), NO_SCORE, tl.float32)
    trunk_end = end
    if IS_PACK:
        trunk_end = tl.maximum(tl.minimum(end, tl.min(ends)), start)
    acc, total, peak = _walk_rows(
        acc, total, peak, absorbed, rotary, ends, cache_ptr, table_ptr, start, trunk_end, scale,
        False, KEYS_PER_ENTRY, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK, LATENT, ROTARY,
        TILE_KEYS,
    )  # fmt: skip
    if IS_PACK:
        acc, total, peak = _walk_rows(
            acc, total, peak, absorbed, rotary, ends, cache_ptr, table_ptr, trunk_end, end, scale,
            True, KEYS_PER_ENTRY, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK, LATENT, ROTARY,
            DRAFT_TILE_KEYS,
        )  # fmt: skip

    # A split with no keys keeps NO_SCORE, and so weighs nothing in the merge.
    total = tl.where(total == 0, 1.0, total)
    out, dims = acc / total[:, None], tl.arange(0, TILE_LATENT)[None, :]
    inside = is_live[:, None] & (dims < LATENT)
    if partial_out_ptr is not None:
        first_partial = tl.load(entry_ptr + 4)
        if first_partial >= 0:
            partials = (first_partial + split).to(tl.int64) * HEADS + heads
            if IS_PACK:
                partials += (tokens - first_token) * tl.load(entry_ptr + 6) * HEADS
            tl.store(partial_out_ptr + partials[:, None] * LATENT + dims, out, mask=inside)
            tl.store(partial_lse_ptr + partials, peak + tl.log2(total), mask=is_live)
            return
    tl.store(out_ptr + outputs[:, None] * LATENT + dims, out, mask=inside)


def _part_shape(num_lanes: int, dtype: torch.dtype, device: torch.device) -> TileShape:
    """The shapes suit a latent of 512, whose sums take 128 registers at 8 lanes for each warp."""
    if dtype == torch.float32 or not is_hopper(device):
        return TileShape(16, 16, 4, 2)
    if num_lanes >= 64:
        return TileShape(64, 64, 8, 2)
    return TileShape(min(tile_width(num_lanes), 32), 32, 4, 3)


def attend_latents(
    absorbed: Tensor,
    rotary: Tensor,
    cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    selected: Tensor | None,
) -> Tensor:
    (_, num_heads, latent_size), tiles = absorbed.shape, batch.tiles
    sizes, out = (latent_size, rotary.shape[2]), torch.empty_like(absorbed)
    num_partials = max_decode_partials(tiles, len(batch.slots), out.device)
    partial_lse = out.new_empty(num_partials, num_heads, dtype=torch.float32)
    partial_out = partial_lse.new_empty(*partial_lse.shape, latent_size)
    for entries, num_queries, partials in (
        (tiles.prefill, tiles.queries_per_tile, (None, None)),
        (tiles.decode, max(tiles.rows_per_pack, 1), (partial_out, partial_lse)),
    ):
        if not len(entries):
            continue
        # Queries with their own selections share no keys, so then each part holds only one query.
        num_lanes = num_heads * (num_queries if selected is None else 1)
        shape = _part_shape(num_lanes, out.dtype, out.device)
        query_lanes = num_heads + (0 if selected is None else -num_heads % shape.query_rows)
        num_parts = -(-num_queries * query_lanes // shape.query_rows)
        _latent_attention_kernel[(len(entries) * num_parts,)](
            absorbed, rotary, cache, selected, out, *partials, entries, batch.slots,
            batch.query_starts, batch.context_lens, batch.block_ids, batch.first_keys,
            scale / math.log(2),
            (batch.block_ids if selected is None else selected).stride(0), *paging(cache),
            num_heads, *sizes, *map(tile_width, sizes), num_queries, query_lanes, num_parts,
            shape.query_rows, shape.keys, num_warps=shape.num_warps, num_stages=shape.num_stages,
            **early_launch(out.device),
        )  # fmt: skip
    merge_partials(batch, partial_out, partial_lse, out, None)
    return out
