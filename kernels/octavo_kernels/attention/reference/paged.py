"""Attention in PyTorch: rows of like size are padded into a batch for the library's kernel."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.attention.kv_layout import block_tokens
from octavo_kernels.runtime.tensors import (
    LARGEST_CODES,
    MAX_NODES,
    Attend,
    AttentionBatch,
    ScoreBias,
)

# This bounds the keys and values that one batch gathers, so that they stay in the CPU's cache.
_MAX_BATCH_KEYS = 2048


@dataclass(frozen=True)
class _Bucket:
    query_tokens: Tensor  # [rows, queries]; padding repeats the row's last query
    vectors: Tensor  # [2 * rows * KV heads * keys] head-dim vectors, from the layer's first
    bias: Tensor | None = None  # [rows, 1, queries, keys]
    positions: tuple[Tensor, Tensor] | None = None  # [rows, queries] and [rows, keys]


class _BoundAttention:
    """Works out the gathers and masks on the first layer, and shares them with the rest."""

    def __init__(self, batch: AttentionBatch) -> None:
        self._batch = batch
        self._buckets: list[_Bucket] | None = None
        # Each cascade span is treated as one row, whose queries are those of its members.
        self._shared: list[_Bucket] = []
        self._first_keys = torch.zeros_like(batch.context_lens)

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        scale: float,
        lse: Tensor | None = None,
        soft_cap: float = 0.0,
        bias: ScoreBias | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        if self._buckets is None:
            self._find_shared(cache)
            rows = _like_rows(self._batch, self._first_keys)
            self._buckets = [self._bucket(like, cache, queries.dtype) for like in rows]
        _, _, num_kv_heads, _, head_dim = cache.shape

        def attend(bucket: _Bucket, needs_lse: bool) -> tuple[Tensor, Tensor | None]:
            gathered = _gather(cache, bucket.vectors, queries.dtype)
            keys, values = gathered.view(2, len(bucket.query_tokens), num_kv_heads, -1, head_dim)
            q = queries[bucket.query_tokens]
            added = _with_bias(bucket, bias).to(q.dtype) if bias else bucket.bias
            if needs_lse or soft_cap:
                return _by_formula(q, keys, values, added, scale, soft_cap)
            return _by_library(q, keys, values, added, scale), None

        out = queries.new_zeros(queries.shape, dtype=torch.float32 if self._shared else None)
        sums = lse if lse is not None else queries.new_empty(queries.shape[:2], dtype=torch.float32)
        needs_sums = lse is not None or sink_logits is not None
        for bucket in self._buckets:
            is_merged = bool(self._shared) and bucket.query_tokens.shape[1] == 1
            attended, part_sums = attend(bucket, is_merged or needs_sums)
            out[bucket.query_tokens] = attended.to(out.dtype)
            if part_sums is not None:
                sums[bucket.query_tokens] = part_sums
        for bucket in self._shared:
            tokens = bucket.query_tokens
            attended, part_sums = attend(bucket, True)
            assert part_sums is not None
            out[tokens] = out[tokens].lerp(
                attended, (part_sums - sums[tokens]).sigmoid()[..., None]
            )
            sums[tokens] = sums[tokens].logaddexp(part_sums)
        if sink_logits is not None:
            out = out * (sums - sink_logits).sigmoid()[..., None]
        return out.to(queries.dtype)

    def _find_shared(self, cache: Tensor) -> None:
        batch, shared = self._batch, self._batch.tiles.shared
        if not shared or batch.window_tokens:
            return
        for first, count, start, end, *_ in shared.tiles[: int(shared.num_tiles)].tolist():
            rows = shared.members[first : first + count, 0]
            self._first_keys[rows] = self._first_keys[rows].clamp(min=end)
            positions = torch.arange(start, end, device=cache.device)[None]
            vectors = self._vectors(rows[:1], positions, cache)
            self._shared.append(_Bucket(batch.query_starts[rows][None].long(), vectors))

    def _bucket(self, row_list: list[int], cache: Tensor, dtype: torch.dtype) -> _Bucket:
        batch, device = self._batch, cache.device
        rows = torch.tensor(row_list, device=device)
        starts = batch.query_starts[rows, None].long()
        query_lens = batch.query_starts[rows + 1, None] - starts
        context_lens = batch.context_lens[rows, None].long()
        offsets = torch.arange(int(query_lens.max()), device=device).minimum(query_lens - 1)
        own_positions = context_lens - query_lens + offsets
        query_positions = own_positions if batch.is_causal else context_lens - 1

        window = batch.window_tokens or int(context_lens.max())
        first_keys = (query_positions[:, :1] - window + 1).maximum(self._first_keys[rows, None])
        # The sinks that lie before a row's window come first, and then the window.
        num_sinks = first_keys.clamp(max=batch.sink_tokens)
        columns = torch.arange(int((num_sinks + context_lens - first_keys).max()), device=device)
        key_positions = torch.where(columns < num_sinks, columns, columns - num_sinks + first_keys)
        latest, keys = query_positions[:, None, :, None], key_positions[:, None, None, :]
        is_hidden = (keys > latest) | ((keys <= latest - window) & (keys >= batch.sink_tokens))
        if batch.first_keys is not None:
            earliest = batch.first_keys[batch.slots[rows], None]
            is_hidden |= keys < earliest[:, :, None, None]
            key_positions = key_positions.maximum(earliest)
        bias = None
        if is_hidden.any():
            bias = cache.new_zeros(is_hidden.shape, dtype=dtype).masked_fill_(is_hidden, -torch.inf)

        # Padding reads the row's last key again: a masked NaN from a stale block would spread.
        places = key_positions.minimum(context_lens - 1)
        if batch.branches and (ancestors := batch.branches.ancestors) is not None:
            depths, backs = batch.branches.depths[rows, None], context_lens - 1 - places
            nodes = ancestors[rows].gather(1, backs.clamp(max=MAX_NODES - 1))
            places = torch.where(backs < depths, context_lens - 1 - depths + nodes, places)
        return _Bucket(
            starts + offsets, self._vectors(rows, places, cache), bias, (own_positions, places)
        )

    def _vectors(self, rows: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        batch, (_, _, num_kv_heads, num_rows, head_dim) = self._batch, cache.shape
        size = block_tokens(cache)
        blocks = batch.block_ids[batch.slots[rows, None], positions // size]
        places = blocks.long() * (cache.stride(0) // head_dim) + positions % size
        heads = torch.arange(2 * num_kv_heads, device=cache.device).view(2, 1, -1, 1) * num_rows
        return (places[:, None] + heads).flatten()


def _with_bias(bucket: _Bucket, bias: ScoreBias) -> Tensor:
    assert bucket.positions
    queries, keys = bucket.positions[0][:, :, None], bucket.positions[1][:, None]
    if bias.is_relative:
        added = bias.values[:, bias.values.shape[1] // 2 + keys - queries].transpose(0, 1)
    else:
        added = bias.values[bucket.query_tokens[:, :, None], keys][:, None]
    return added if bucket.bias is None else added + bucket.bias


def _gather(cache: Tensor, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    num_blocks, _, _, num_rows, head_dim = cache.shape
    span = (num_blocks - 1) * cache.stride(0) + cache[0].numel()
    vectors = cache.as_strided((span // head_dim, head_dim), (head_dim, 1))
    if not (largest := LARGEST_CODES.get(cache.dtype)):
        return vectors.index_select(0, numbers)
    rows = numbers % num_rows
    places = (numbers - rows + block_tokens(cache)) * (head_dim // 4) + rows
    scales = vectors.view(torch.float32).flatten().index_select(0, places) / largest
    codes = vectors.view(torch.int8).index_select(0, numbers).view(cache.dtype)
    return (codes.float() * scales[:, None]).to(dtype)


def _by_library(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """Queries and the result are [rows, queries, heads, head dim]."""
    q = queries.transpose(1, 2)
    # With one query a row, the heads that share keys stand in as its queries.
    packed = q.reshape(*keys.shape[:2], -1, q.shape[3]) if q.shape[2] == 1 else q
    if bias is not None and bias.shape[1] > 1 and q.shape[2] == 1:
        bias = bias.reshape(*packed.shape[:3], -1)
    out = F.scaled_dot_product_attention(packed, keys, values, bias, scale=scale, enable_gqa=True)
    return out.reshape(q.shape).transpose(1, 2)


def _by_formula(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    scale: float,
    soft_cap: float,
) -> tuple[Tensor, Tensor]:
    """Computes attention in float32, since SDPA has no soft cap and returns no log-sum-exp."""
    q = queries.transpose(1, 2).float()
    packed = q.reshape(*keys.shape[:2], -1, q.shape[3]) @ keys.float().mT * scale
    if soft_cap:
        packed.div_(soft_cap).tanh_().mul_(soft_cap)
    scores = packed.view(*q.shape[:3], -1)
    if bias is not None:
        scores += bias
    out = packed.softmax(dim=-1) @ values.float()
    return out.view(q.shape).transpose(1, 2), scores.logsumexp(dim=-1).transpose(1, 2)


def _like_rows(batch: AttentionBatch, first_keys: Tensor) -> list[list[int]]:
    """Groups rows whose query counts are within a factor of two, in order of context."""
    context_lens: list[int] = (batch.context_lens - first_keys).tolist()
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
