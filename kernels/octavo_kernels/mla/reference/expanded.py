"""MLA with each head's keys and values written out, which is cheaper for many queries."""

import torch
from torch import Tensor

from octavo_kernels.mla.reference.latent_attention import is_ahead, query_runs
from octavo_kernels.runtime.tensors import PADDING, AttentionBatch


def attend_expanded(
    plain: Tensor,  # [tokens, heads, head dim], a view of queries that end in their rotary part
    rotary: Tensor,  # [tokens, heads, rotary], contiguous
    cache: Tensor,  # [blocks, tokens per block, latent + rotary]
    key_weight: Tensor,  # [heads, latent, head dim]
    value_weight: Tensor,  # [heads, head dim, latent]
    batch: AttentionBatch,
    scale: float,
    out: Tensor,  # [tokens, heads, head dim], contiguous
) -> None:
    """Writes the outputs of the rows in `batch.tiles.expanded`, and leaves the others."""
    assert batch.tiles.expanded
    size, latent_size = cache.shape[1], key_weight.shape[1]
    is_expanded = batch.tiles.expanded.first_runs[: len(batch.slots)] != PADDING
    by_token = is_expanded.repeat_interleave(batch.query_starts.diff())
    for tokens, places in query_runs(batch, size):
        if not by_token[tokens.start]:
            continue
        rows = cache[places // size, places % size].float()
        latents, rotary_keys = rows[:, :latent_size], rows[:, latent_size:]
        scores = plain[tokens].float().transpose(0, 1) @ (latents @ key_weight.float()).mT
        scores += rotary[tokens].float().transpose(0, 1) @ rotary_keys.T
        scores.masked_fill_(is_ahead(scores.shape[1], places), -torch.inf)
        weights = (scores * scale).softmax(dim=2)
        out[tokens] = (weights @ (latents @ value_weight.float().mT)).transpose(0, 1)
