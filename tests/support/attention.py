"""Paged batches for attention tests and timings."""

import numpy as np
import torch

from octavo_kernels.attention_tiles import TilePlanner
from octavo_kernels.tensors import PADDING, AttentionBatch, AttentionTiles


def paged_batch(rows, heads, cache, window=0, first_block=0, slack=0):
    """Gives each (queries, context) row scattered blocks from `first_block` up.

    The tiles are planned for contexts `slack` tokens longer, as they are from an upper bound.
    """
    _, _, kv_heads, tokens_per_block, head_dim = cache.shape
    query_lens, context_lens = np.array(rows, np.int32).T
    counts = (-(-context_lens // tokens_per_block)).tolist()
    blocks = first_block + torch.randperm(len(cache) - first_block)[: sum(counts)]
    slots = torch.randperm(len(rows))
    table = torch.zeros(len(rows), 1 << max(max(counts) - 1, 63).bit_length(), dtype=torch.int32)
    for slot, own in zip(slots, blocks.split(counts), strict=True):
        table[slot, : len(own)] = own
    planner = TilePlanner(heads, kv_heads, head_dim, cache.dtype, cache.device)
    tiles = planner.plan(query_lens, context_lens + slack)

    def on_device(values):
        return torch.as_tensor(values, dtype=torch.int32, device=cache.device).contiguous()

    def padded(entries):
        return on_device(np.concatenate((entries, np.full((1 if len(entries) else 0, 4), PADDING))))

    return AttentionBatch(
        on_device(slots),
        on_device([0, *query_lens.cumsum()]),
        on_device(context_lens),
        on_device(table),
        AttentionTiles(padded(tiles.prefill), padded(tiles.decode), padded(tiles.merges)),
        window,
    )
