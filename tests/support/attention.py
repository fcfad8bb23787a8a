"""Paged batches for attention tests and timings."""

import numpy as np
import torch

from octavo_kernels.attention.tiles import CascadeSpan, TilePlanner
from octavo_kernels.runtime.tensors import (
    PADDING,
    TILE_WORDS,
    AttentionBatch,
    AttentionTiles,
    SharedTiles,
)


def paged_batch(
    rows,
    heads,
    cache,
    window=0,
    first_block=0,
    slack=0,
    spans=(),
    sinks=0,
    other_layers=(),
    sequences=None,
    queries_per_tile=None,
):
    """Gives each (queries, context) row scattered blocks from `first_block` up.

    The tiles are planned for contexts `slack` tokens longer, as they are from an upper bound.
    The rows of each (start, end, rows) span get the same blocks for it.
    """
    _, _, kv_heads, tokens_per_block, head_dim = cache.shape
    query_lens, context_lens = np.array(rows, np.int32).T
    counts = (-(-context_lens // tokens_per_block)).tolist()
    blocks = first_block + torch.randperm(len(cache) - first_block)[: sum(counts)]
    slots = torch.randperm(len(rows))
    table = torch.zeros(len(rows), 1 << max(max(counts) - 1, 63).bit_length(), dtype=torch.int32)
    for slot, own in zip(slots, blocks.split(counts), strict=True):
        table[slot, : len(own)] = own
    spans = [CascadeSpan(start, end, np.array(members, np.int32)) for start, end, members in spans]
    for start, end, members in spans:
        columns = slice(start // tokens_per_block, end // tokens_per_block)
        table[slots[members], columns] = table[slots[members[0]], columns].clone()
    planner = TilePlanner(heads, [(kv_heads, head_dim), *other_layers], cache.dtype, cache.device)
    planner.queries_per_tile = queries_per_tile or planner.queries_per_tile
    tiles = planner.plan(query_lens, context_lens + slack, spans, sequences)

    def on_device(values):
        return torch.as_tensor(values, dtype=torch.int32, device=cache.device).contiguous()

    def padded(entries):
        padding = np.full((1 if len(entries) else 0, TILE_WORDS), PADDING)
        return on_device(np.concatenate((entries, padding)))

    shared = None
    if spans:
        lists = map(on_device, ([len(tiles.shared)], tiles.shared, tiles.members))
        shared = SharedTiles(*lists, int(tiles.shared[:, 1].sum()))

    lists = map(padded, (tiles.prefill, tiles.decode, tiles.merges))
    sizes = planner.queries_per_tile, planner.max_prefill_splits
    rows_per_pack = 0 if sequences is None else planner.rows_per_pack
    return AttentionBatch(
        on_device(slots),
        on_device([0, *query_lens.cumsum()]),
        on_device(context_lens),
        on_device(table),
        AttentionTiles(*lists, shared, *sizes, rows_per_pack=rows_per_pack),
        window,
        sinks,
    )
