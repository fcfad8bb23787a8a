"""Attention in PyTorch: rows of like size are padded into a batch for the library's kernel."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.tensors import Attend, AttentionBatch

# Bounds the keys and values that one batch gathers, and so keeps them in the CPU's cache.
_MAX_BATCH_KEYS = 2048


@dataclass(frozen=True)
class _Bucket:
    query_tokens: Tensor  # [rows, queries]; padding repeats the row's last query
    vectors: Tensor  # [2 * rows * KV heads * keys] head-dim vectors, from the layer's first
    bias: Tensor | None  # [rows, 1, queries, keys]


class _BoundAttention:
    """Works out the gathers and masks on the first layer, and shares them with the rest."""

    def __init__(self, batch: AttentionBatch) -> None:
        self._batch = batch
        self._buckets: list[_Bucket] | None = None

    def __call__(
        self, queries: Tensor, cache: Tensor, scale: float, lse: Tensor | None = None
    ) -> Tensor:
        if self._buckets is None:
            self._buckets = [self._bucket(rows, cache) for rows in _like_rows(self._batch)]
        num_blocks, _, num_kv_heads, _, head_dim = cache.shape
        span = (num_blocks - 1) * cache.stride(0) + cache[0].numel()
        vectors = cache.as_strided((span // head_dim, head_dim), (head_dim, 1))
        out = queries.new_zeros(queries.shape)
        for bucket in self._buckets:
            num_rows, num_queries = bucket.query_tokens.shape
            gathered = vectors.index_select(0, bucket.vectors)
            keys, values = gathered.view(2, num_rows, num_kv_heads, -1, head_dim)
            q = queries[bucket.query_tokens].transpose(1, 2)
            # With one query a row, the heads that share keys stand in as its queries.
            packed = q.reshape(num_rows, num_kv_heads, -1, head_dim) if num_queries == 1 else q
            attended = F.scaled_dot_product_attention(
                packed, keys, values, bucket.bias, scale=scale, enable_gqa=True
            )
            out[bucket.query_tokens] = attended.reshape(q.shape).transpose(1, 2)
            if lse is not None:
                keys = keys.repeat_interleave(q.shape[1] // num_kv_heads, dim=1)
                scores = q.float() @ keys.float().mT * scale
                scores = scores if bucket.bias is None else scores + bucket.bias
                lse[bucket.query_tokens] = scores.logsumexp(dim=-1).transpose(1, 2)
        return out

    def _bucket(self, row_list: list[int], cache: Tensor) -> _Bucket:
        batch, device = self._batch, cache.device
        _, _, num_kv_heads, tokens_per_block, head_dim = cache.shape
        rows = torch.tensor(row_list, device=device)
        starts = batch.query_starts[rows, None].long()
        query_lens = batch.query_starts[rows + 1, None] - starts
        context_lens = batch.context_lens[rows, None].long()
        offsets = torch.arange(int(query_lens.max()), device=device).minimum(query_lens - 1)
        query_positions = context_lens - query_lens + offsets

        window = batch.window_tokens or int(context_lens.max())
        first_keys = (query_positions[:, :1] - window + 1).clamp(min=0)
        num_keys = int((context_lens - first_keys).max())
        key_positions = first_keys + torch.arange(num_keys, device=device)
        latest, keys = query_positions[:, None, :, None], key_positions[:, None, None, :]
        is_hidden = (keys > latest) | (keys <= latest - window)
        bias = None
        if is_hidden.any():
            bias = cache.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)

        # Padding reads the row's last key again: a masked NaN from a stale block would spread.
        key_positions = key_positions.minimum(context_lens - 1)
        blocks = batch.block_ids[batch.slots[rows, None], key_positions // tokens_per_block]
        places = blocks.long() * (cache.stride(0) // head_dim) + key_positions % tokens_per_block
        heads = torch.arange(2 * num_kv_heads, device=device).view(2, 1, -1, 1) * tokens_per_block
        return _Bucket(starts + offsets, (places[:, None] + heads).flatten(), bias)


def _like_rows(batch: AttentionBatch) -> list[list[int]]:
    """Groups rows whose query counts are within a factor of two, in order of context."""
    context_lens: list[int] = batch.context_lens.tolist()
    query_lens: list[int] = batch.query_starts.diff().tolist()
    by_size: defaultdict[int, list[list[int]]] = defaultdict(list)
    for row in sorted(range(len(query_lens)), key=context_lens.__getitem__):
        if query_lens[row]:
            groups = by_size[query_lens[row].bit_length()]
            if not groups or (len(groups[-1]) + 1) * context_lens[row] > _MAX_BATCH_KEYS:
                groups.append([])
            groups[-1].append(row)
    return [group for groups in by_size.values() for group in groups]


def bind_attention(batch: AttentionBatch) -> Attend:
    """The attention of one step, for every layer of a cache group."""
    return _BoundAttention(batch)
