"""Scores each token's context with the indexer's keys, and selects the best.

All of a large step's scores at a long context would take gigabytes, so its tokens take turns at
one buffer. Selecting needs no sort: it finds the lowest score to keep, two bits at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.mla.latent_attention import load_rows
from octavo_kernels.mla.latent_rows import paging, row_offsets
from octavo_kernels.runtime.hardware import count_sms, tile_width
from octavo_kernels.runtime.overlap import await_inputs, early_launch
from octavo_kernels.runtime.tensors import AttentionBatch

MAX_SCORE_BYTES = 256 << 20
_PROGRAMS_PER_SM = 8
_TILE_SCORES = 4096


@triton.jit
def _context(
    token: tl.tensor,
    token_rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
) -> tl.tensor:
    """Returns the token's slot and the number of keys that it sees, which is 0 for padding."""
    row = tl.load(token_rows_ptr + token)
    own = tl.maximum(row, 0)
    num_keys = tl.load(context_lens_ptr + own) - tl.load(query_starts_ptr + own + 1) + token + 1
    return tl.load(slots_ptr + own).to(tl.int64), tl.where(row < 0, 0, num_keys)


@triton.jit(do_not_specialize=["first_token"])
def _score_kernel(
    queries_ptr: tl.tensor,
    head_weights_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    token_rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    first_token: int,
    COUNT: tl.constexpr,
    SCORE_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0)
    await_inputs()
    slot, num_keys = _context(token, token_rows_ptr, slots_ptr, query_starts_ptr, context_lens_ptr)
    split_keys = tl.cdiv(num_keys, tl.num_programs(1) * TILE_KEYS) * TILE_KEYS
    start = tl.program_id(1) * split_keys
    end = tl.minimum(num_keys, start + split_keys)
    if (num_keys <= COUNT) | (start >= end):
        return
    heads = tl.arange(0, TILE_HEADS)
    numbers = token.to(tl.int64) * HEADS + tl.minimum(heads, HEADS - 1)
    queries = tl.trans(load_rows(queries_ptr + numbers * WIDTH, WIDTH, TILE_DIM))
    weights = tl.load(head_weights_ptr + numbers, mask=heads < HEADS, other=0.0).to(tl.float32)
    own_scores_ptr = scores_ptr + tl.program_id(0).to(tl.int64) * SCORE_STRIDE
    table_ptr, steps = block_ids_ptr + slot * TABLE_STRIDE, tl.arange(0, TILE_KEYS)
    blocks = tl.load(table_ptr + tl.minimum(start + steps, end - 1) // TOKENS_PER_BLOCK)
    for first in range(start, end, TILE_KEYS):
        places = blocks * TOKENS_PER_BLOCK + tl.minimum(first + steps, end - 1) % TOKENS_PER_BLOCK
        row_ptrs = cache_ptr + row_offsets(places, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK)
        keys = load_rows(row_ptrs, WIDTH, TILE_DIM)
        # The table is read an iteration ahead, or Triton would spend a pipeline stage on it.
        ahead = tl.minimum(first + TILE_KEYS + steps, end - 1)
        blocks = tl.load(table_ptr + ahead // TOKENS_PER_BLOCK)
        products = tl.dot(keys, queries, input_precision="ieee")
        scores = tl.sum(tl.maximum(products, 0.0) * weights[None, :], axis=1)
        tl.store(own_scores_ptr + first + steps, scores, mask=first + steps < end)


@triton.jit
def _load_ranks(scores_ptr: tl.tensor, keys: tl.tensor, num_keys: tl.tensor) -> tl.tensor:
    """Loads the scores as integers of the same order, even for NaN. Past the end they are 0."""
    bits = tl.load(scores_ptr + keys, mask=keys < num_keys, other=0.0).to(tl.uint32, bitcast=True)
    sign = tl.full((), 1 << 31, tl.uint32)
    ranks = tl.where(bits >= sign, sign - (bits - sign), sign + bits)
    return tl.where(keys < num_keys, ranks, tl.zeros_like(ranks))


@triton.jit
def _find_floor(
    scores_ptr: tl.tensor, num_keys: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Returns a rank above which all keys are kept, and how many of that rank to keep."""
    floor, step = tl.zeros((), tl.uint32), tl.full((), 1 << 30, tl.uint32)
    # These count the keys that reach the floor, and those that reach four steps above it.
    num_kept, num_above = num_keys, tl.zeros((), tl.int32)
    while (num_kept > COUNT) & (step > 0):
        low, middle, high = floor + step, floor + 2 * step, floor + 3 * step
        lows = tl.zeros((TILE,), tl.int32)
        middles, highs = tl.zeros_like(lows), tl.zeros_like(lows)
        for first in range(0, num_keys, TILE):
            ranks = _load_ranks(scores_ptr, first + tl.arange(0, TILE), num_keys)
            lows += (ranks >= low).to(tl.int32)
            middles += (ranks >= middle).to(tl.int32)
            highs += (ranks >= high).to(tl.int32)
        num_low, num_middle, num_high = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        if num_high >= COUNT:
            floor, num_kept = high, num_high
        elif num_middle >= COUNT:
            floor, num_kept, num_above = middle, num_middle, num_high
        elif num_low >= COUNT:
            floor, num_kept, num_above = low, num_low, num_middle
        else:
            num_above = num_low
        step = step >> 2
    return floor, COUNT - num_above


@triton.jit(do_not_specialize=["first_token"])
def _select_kernel(
    scores_ptr: tl.tensor,
    selected_ptr: tl.tensor,
    token_rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    first_token: int,
    COUNT: tl.constexpr,
    SCORE_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0)
    await_inputs()
    slot, num_keys = _context(token, token_rows_ptr, slots_ptr, query_starts_ptr, context_lens_ptr)
    own_scores_ptr = scores_ptr + tl.program_id(0).to(tl.int64) * SCORE_STRIDE
    table_ptr = block_ids_ptr + slot * TABLE_STRIDE
    out_ptr = selected_ptr + token.to(tl.int64) * COUNT
    floor, num_ties = _find_floor(own_scores_ptr, num_keys, COUNT, TILE)
    for first in range(0, num_keys, TILE):
        keys = first + tl.arange(0, TILE)
        is_kept, order = keys < num_keys, tl.arange(0, TILE)
        # A token that keeps all its keys has no scores.
        if num_keys > COUNT:
            ranks = _load_ranks(own_scores_ptr, keys, num_keys)
            ties = (ranks == floor).to(tl.int32)
            is_kept = (ranks > floor) | ((ranks == floor) & (tl.cumsum(ties, 0) <= num_ties))
            num_ties -= tl.sum(ties)
            order = tl.cumsum(is_kept.to(tl.int32), 0) - 1
        blocks = tl.load(table_ptr + keys // TOKENS_PER_BLOCK, mask=is_kept, other=0)
        tl.store(out_ptr + order, blocks * TOKENS_PER_BLOCK + keys % TOKENS_PER_BLOCK, mask=is_kept)
        out_ptr += tl.sum(is_kept.to(tl.int32))


def select_keys(
    queries: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    batch: AttentionBatch,
    token_rows: Tensor,
    count: int,
) -> Tensor:
    (num_tokens, *sizes), device = queries.shape, queries.device
    max_keys = batch.block_ids.shape[1] * cache.shape[1]
    turn_tokens = min(num_tokens, max(MAX_SCORE_BYTES // (4 * max_keys), 1))
    scores = queries.new_empty(turn_tokens, max_keys, dtype=torch.float32)
    selected = token_rows.new_empty(num_tokens, count)
    rows = (token_rows, batch.slots, batch.query_starts, batch.context_lens, batch.block_ids)
    strides = (count, max_keys, batch.block_ids.stride(0))
    tile_keys = 16 if queries.dtype == torch.float32 else 64
    for first in range(0, num_tokens, turn_tokens):
        size = min(turn_tokens, num_tokens - first)
        num_splits = -(-count_sms(device) * _PROGRAMS_PER_SM // size)
        _score_kernel[(size, num_splits)](
            queries, head_weights, cache, scores, *rows, first, *strides, *paging(cache), *sizes,
            *map(tile_width, sizes), tile_keys, **early_launch(device),
        )  # fmt: skip
        _select_kernel[(size,)](
            scores, selected, *rows, first, *strides, cache.shape[1], _TILE_SCORES, num_warps=16,
            **early_launch(device),
        )  # fmt: skip
    return selected
