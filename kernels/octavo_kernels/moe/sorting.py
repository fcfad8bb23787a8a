"""Sorts a step's pairs by expert, and cuts each expert's pairs into tiles.

It is a counting sort. A program sorts one chunk of pairs, and places them by all chunks' counts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.moe.tiles import SortedRouting, count_tile_pairs, token_class
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_SMALL_CHUNK, _LARGE_CHUNK = 256, 1024
# With more small chunks than this, adding up their counts would take longer than sorting.
_MAX_SMALL_CHUNKS = 16
_NUM_WARPS = 4
# The counts of this many chunks are added up at a time.
_SUMMED_CHUNKS = tl.constexpr(16)


@triton.jit
def _load_chunk(
    ids_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    pairs: tl.tensor,
    num_pairs: int,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BINS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each pair's expert, or -1 if it has none, and each expert's number of pairs."""
    ids = tl.load(ids_ptr + pairs, pairs < num_pairs, -1)
    is_routed = (ids >= 0) & (ids < EXPERTS)
    if owners_ptr is not None:
        is_routed &= tl.load(owners_ptr + pairs // K, pairs < num_pairs, -1) >= 0
    experts = tl.where(is_routed, ids, -1).to(tl.int32)
    return experts, tl.histogram(tl.maximum(experts, 0), BINS, is_routed)


@triton.jit(do_not_specialize=["num_pairs"])
def _count_kernel(
    ids_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_pairs: int,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    await_inputs()
    _, counts = _load_chunk(ids_ptr, owners_ptr, pairs, num_pairs, EXPERTS, K, BINS)
    tl.store(counts_ptr + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _add_counts(
    counts_ptr: tl.tensor, own: int, num_chunks: int, BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each expert's number of pairs in all chunks, and in those before chunk `own`."""
    totals = tl.zeros((_SUMMED_CHUNKS, BINS), tl.int32)
    earlier = tl.zeros_like(totals)
    for first in range(0, num_chunks, _SUMMED_CHUNKS):
        chunks = first + tl.arange(0, _SUMMED_CHUNKS)[:, None]
        counts = tl.load(counts_ptr + chunks * BINS + tl.arange(0, BINS), chunks < num_chunks, 0)
        totals += counts
        earlier += tl.where(chunks < own, counts, 0)
    return tl.sum(totals, 0), tl.sum(earlier, 0)


@triton.jit
def _write_tiles(
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    totals: tl.tensor,
    max_tiles: int,
    TILE_PAIRS: tl.constexpr,
) -> None:
    """Every program of the grid's second column takes part."""
    lanes = tl.arange(0, totals.shape[0])
    num_tiles = tl.cdiv(totals, TILE_PAIRS)
    starts, first_tiles = tl.cumsum(totals, 0) - totals, tl.cumsum(num_tiles, 0) - num_tiles
    for turn in range(tl.program_id(0), tl.max(num_tiles), tl.num_programs(0)):
        tile_ptrs, num_left = tiles_ptr + (first_tiles + turn) * 4, totals - turn * TILE_PAIRS
        tl.store(tile_ptrs, lanes, num_left > 0)
        tl.store(tile_ptrs + 1, starts + turn * TILE_PAIRS, num_left > 0)
        tl.store(tile_ptrs + 2, tl.minimum(num_left, TILE_PAIRS), num_left > 0)
    if tl.program_id(0) == 0:
        num_used = tl.sum(num_tiles)
        tl.store(counters_ptr + lanes, tl.where(lanes == 0, num_used, 0), lanes < 2)
        for first in range(num_used, max_tiles, totals.shape[0]):
            tl.store(tiles_ptr + (first + lanes) * 4 + 2, 0, first + lanes < max_tiles)


@triton.jit(do_not_specialize=["num_pairs", "max_tiles"])
def _sort_kernel(
    ids_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    counts_ptr: tl.tensor,  # None if there is only one chunk
    experts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    num_pairs: int,
    max_tiles: int,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> None:
    chunk, lanes = tl.program_id(0), tl.arange(0, CHUNK)
    pairs = chunk * CHUNK + lanes
    await_inputs()
    experts, counts = _load_chunk(ids_ptr, owners_ptr, pairs, num_pairs, EXPERTS, K, BINS)
    totals = counts
    if counts_ptr is not None:
        totals, earlier = _add_counts(counts_ptr, chunk, tl.num_programs(0), BINS)
    if tl.program_id(1) == 1:
        _write_tiles(tiles_ptr, counters_ptr, totals, max_tiles, TILE_PAIRS)
    else:
        tl.store(experts_ptr + pairs, experts, pairs < num_pairs)
        keys = tl.sort(tl.where(experts < 0, BINS, experts) * CHUNK + lanes)
        places = lanes
        if counts_ptr is not None:
            # This is how far each expert's pairs move from their places in the sorted chunk.
            shifts = tl.cumsum(totals - counts, 0) - (totals - counts) + earlier
            places += tl.gather(shifts, tl.minimum(keys // CHUNK, BINS - 1), 0)
        tl.store(members_ptr + places, chunk * CHUNK + keys % CHUNK, keys < BINS * CHUNK)


def group_by_expert(
    expert_ids: Tensor, owners: Tensor | None, num_experts: int, dtype: torch.dtype
) -> SortedRouting:
    ids, (num_tokens, k), num_pairs = expert_ids.contiguous(), expert_ids.shape, expert_ids.numel()
    tile_pairs = count_tile_pairs(ids, num_experts, dtype)
    max_tiles = min(num_pairs, num_pairs // tile_pairs + num_experts)
    experts, members, tiles, counters = (
        ids.new_empty(shape, dtype=torch.int32)
        for shape in (ids.shape, (num_pairs,), (max_tiles, 4), (2,))
    )
    most_pairs = token_class(num_tokens) * k
    chunk = _SMALL_CHUNK if most_pairs <= _MAX_SMALL_CHUNKS * _SMALL_CHUNK else _LARGE_CHUNK
    num_chunks, bins = -(-num_pairs // chunk), max(triton.next_power_of_2(num_experts), 32)
    sizes = num_experts, k, bins, chunk
    options = {"num_warps": _NUM_WARPS, **early_launch(ids.device)}
    counts = None
    if most_pairs > chunk:
        counts = members.new_empty(num_chunks, bins)
        _count_kernel[(num_chunks,)](ids, owners, counts, num_pairs, *sizes, **options)
    _sort_kernel[num_chunks, 2](
        ids, owners, counts, experts, members, tiles, counters, num_pairs, max_tiles, *sizes,
        tile_pairs, **options,
    )  # fmt: skip
    return SortedRouting(num_experts, experts, members, tiles, counters, tile_pairs)
