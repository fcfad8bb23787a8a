"""MLA, in which every head reads one cached row as its key, and that row's latent as its value."""

from collections.abc import Iterator

import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import AttentionBatch

# Queries are taken this many at a time, to bound the memory of scores and selected rows.
_QUERIES_AT_ONCE = 32


def query_runs(batch: AttentionBatch, tokens_per_block: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of one row's tokens, each with the cache places of its context."""
    starts, context_lens = batch.query_starts.tolist(), batch.context_lens.tolist()
    first_keys = None if batch.first_keys is None else batch.first_keys.tolist()
    for row, slot in enumerate(batch.slots.tolist()):
        end = starts[row + 1]
        for first in range(starts[row], end, _QUERIES_AT_ONCE):
            stop = min(first + _QUERIES_AT_ONCE, end)
            span = (first_keys[slot] if first_keys else 0, context_lens[row] - (end - stop))
            keys = torch.arange(*span, device=batch.slots.device)
            blocks = batch.block_ids[slot, keys // tokens_per_block]
            yield slice(first, stop), blocks * tokens_per_block + keys % tokens_per_block


def is_ahead(num_queries: int, places: Tensor) -> Tensor:
    """Returns [queries, keys], which is true where the key comes after the query."""
    keys = torch.arange(len(places), device=places.device)
    return keys > keys[-num_queries:, None]


def attend_latents(
    absorbed: Tensor,  # [tokens, heads, latent], contiguous
    rotary: Tensor,  # [tokens, heads, rotary], contiguous
    cache: Tensor,  # [blocks, tokens per block, latent + rotary], a part of the rows
    batch: AttentionBatch,  # with no window, cascade spans or trees, nor first keys if selected
    scale: float,
    selected: Tensor | None,  # [tokens, most keys] places, from `select_keys`
) -> Tensor:
    """Returns each head's weighted mean of latents, shaped like `absorbed`. Padding gets junk."""
    out, size = torch.zeros_like(absorbed), cache.shape[1]
    queries = torch.cat((absorbed, rotary), dim=2).float() * scale
    for tokens, places in query_runs(batch, size):
        is_hidden = is_ahead(tokens.stop - tokens.start, places)
        if selected is not None and len(places) > selected.shape[1]:
            # A query that sees too few keys has them all first in its selection, and junk after
            # them.
            is_hidden = is_hidden[:, : selected.shape[1]]
            places = torch.where(is_hidden, places[0], selected[tokens])
        rows = cache[places // size, places % size].float()
        scores = (queries[tokens] @ rows.mT).masked_fill_(is_hidden[:, None], -torch.inf)
        out[tokens] = scores.softmax(dim=2) @ rows[..., : absorbed.shape[2]]
    return out
