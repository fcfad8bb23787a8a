"""Multi-head latent attention (MLA), and the indexer that makes it sparse.

The cache has one row for each token. A head's key and value are linear in the token's latent. So
those two matrices, which are stored as kv_b_proj, are absorbed: the first is applied to the query,
and the second to the result. That suits decodes. For long prefills the backend may instead expand
the latents into keys and values, with which attention costs a third as much.
"""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import ColumnParallel, Linear
from gpu_worker.loading.weights import Weights
from octavo_kernels.elementwise import add_rms_norm
from octavo_kernels.mla import (
    attend_expanded,
    attend_latents,
    per_head_matmul,
    rotate_heads,
    select_keys,
    write_index_key,
    write_latent,
)
from octavo_kernels.mla.tiles import EXPANDED_DIMS

# These norms do not follow rms_norm_eps.
_EPS = 1e-6


class IndexerShape(NamedTuple):
    num_heads: int
    head_dim: int
    num_selected: int  # the most keys that a query attends to


class LatentShape(NamedTuple):
    hidden_size: int
    num_heads: int
    query_rank: int | None  # None if queries come straight from the hidden state
    latent_size: int
    plain_dim: int  # a head's query and key have these values, and then the rotary ones
    rotary_dim: int
    value_dim: int
    has_bias: bool
    is_interleaved: bool
    scale: float
    indexer: IndexerShape | None

    @property
    def key_size(self) -> int:
        return self.latent_size + self.rotary_dim

    @property
    def is_expandable(self) -> bool:
        """Say whether long prefills can attend to expanded keys and values."""
        dims = (self.plain_dim, self.rotary_dim, self.value_dim)
        return dims == EXPANDED_DIMS and self.latent_size % 64 == 0 and not self.indexer

    @property
    def row_size(self) -> int:
        return self.key_size + (self.indexer.head_dim if self.indexer else 0)


class _Indexer:
    """Selects the keys to attend to. Every rank has the whole indexer, so that all select alike."""

    def __init__(self, weights: Weights, prefix: str, shape: LatentShape, layer: int) -> None:
        assert shape.indexer and shape.query_rank
        self._shape, self._layer = shape.indexer, layer
        num_heads, head_dim, _ = shape.indexer
        linear = partial(Linear.load, weights, prefix, has_bias=False)
        self._queries = linear(shape.query_rank, {"wq_b": num_heads * head_dim})
        self._keys = linear(shape.hidden_size, {"wk": head_dim})
        self._head_weights = linear(
            shape.hidden_size, {"weights_proj": num_heads}, is_sensitive=True
        )
        self._norm_weight = weights.read(f"{prefix}k_norm.weight", head_dim)
        self._norm_bias = weights.read(f"{prefix}k_norm.bias", head_dim)

    def linears(self) -> list[Linear]:
        return [self._queries, self._keys, self._head_weights]

    def __call__(self, x: Tensor, query_latent: Tensor, step: ForwardStep) -> Tensor:
        """Write the index keys and select. Scores omit constant factors, which change no choice."""
        adapt, positions = step.adapt_tokens, step.inputs.positions
        cache, cos_sin = step.caches[self._layer], step.cos_sins[self._layer]
        assert cos_sin is not None
        num_heads, head_dim, num_selected = self._shape
        rows, norm = cache.blocks[:, 0, 0, :, -head_dim:], (self._norm_weight, self._norm_bias)
        queries = self._queries(query_latent, adapt).view(len(x), num_heads, head_dim)
        queries = rotate_heads(queries, positions, cos_sin, False)
        keys = self._keys(x, adapt)
        write_index_key(keys, *norm, _EPS, positions, cos_sin, cache.slot_mapping, rows)
        head_weights, token_rows = self._head_weights(x, adapt), step.rows.token_rows
        return select_keys(queries, head_weights, rows, cache.batch, token_rows, num_selected)


class LatentAttention:
    """Each rank has some of the heads, but the whole of each token's cached row."""

    def __init__(
        self, weights: Weights, prefix: str, shape: LatentShape, shard: Shard, layer: int
    ) -> None:
        """`layer` counts from the rank's first layer."""
        self._shape, self._layer = shape, layer
        linear, hidden = partial(Linear.load, weights, prefix), shape.hidden_size
        self._compress_query: tuple[Linear, Tensor] | None = None
        if rank := shape.query_rank:
            self._compress_query = (
                linear(hidden, {"q_a_proj": rank}, has_bias=shape.has_bias),
                weights.read(f"{prefix}q_a_layernorm.weight", rank),
            )
        head_dim = shape.plain_dim + shape.rotary_dim
        queries = {"q_b_proj" if rank else "q_proj": shape.num_heads * head_dim}
        self._queries = linear(
            rank or hidden, queries, ColumnParallel(shard, head_dim), has_bias=False
        )
        compressed = {"kv_a_proj_with_mqa": shape.key_size}
        self._compress = linear(hidden, compressed, has_bias=shape.has_bias)
        self._norm = weights.read(f"{prefix}kv_a_layernorm.weight", shape.latent_size)
        self._indexer = shape.indexer and _Indexer(weights, f"{prefix}indexer.", shape, layer)

        width = shape.plain_dim + shape.value_dim
        parts, split = {"kv_b_proj": shape.num_heads * width}, ColumnParallel(shard, width)
        expand = linear(shape.latent_size, parts, split, has_bias=False, is_sensitive=True)
        heads = expand.matrix().unflatten(0, (-1, width))
        self._absorb = heads[:, : shape.plain_dim].mT.contiguous()
        self._expand = heads[:, shape.plain_dim :].contiguous()

    def linears(self) -> list[Linear]:
        """Adapters cannot change kv_b_proj, which no token's latent goes through."""
        first = [self._compress_query[0]] if self._compress_query else []
        last = self._indexer.linears() if self._indexer else []
        return [*first, self._queries, self._compress, *last]

    def write_kv(self, x: Tensor, step: ForwardStep) -> None:
        """Write each token's latent and rotary key. The indexer writes its own keys."""
        cache, cos_sin = step.caches[self._layer], step.cos_sins[self._layer]
        assert cos_sin is not None
        rows = cache.blocks[:, 0, 0, :, : self._shape.key_size]
        rope = (step.inputs.positions, cos_sin, self._shape.is_interleaved)
        compressed = self._compress(x, step.adapt_tokens)
        write_latent(compressed, self._norm, _EPS, *rope, cache.slot_mapping, rows)

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        """Take the hidden states, and return [tokens, heads * value dim]."""
        shape, adapt = self._shape, step.adapt_tokens
        cache, cos_sin = step.caches[self._layer], step.cos_sins[self._layer]
        assert cos_sin is not None
        rows = cache.blocks[:, 0, 0, :, : shape.key_size]
        rope = (step.inputs.positions, cos_sin, shape.is_interleaved)
        source = x
        if self._compress_query:
            compress, norm = self._compress_query
            source, _ = add_rms_norm(compress(x, adapt), None, norm, _EPS)
        queries = self._queries(source, adapt).view(len(x), len(self._absorb), -1)
        rotary = rotate_heads(queries[..., shape.plain_dim :], *rope)
        self.write_kv(x, step)
        selected = self._indexer(x, source, step) if self._indexer else None
        plain = queries[..., : shape.plain_dim]
        absorbed = per_head_matmul(plain, self._absorb, x.dtype)
        latents = attend_latents(absorbed, rotary, rows, cache.batch, shape.scale, selected)
        out = per_head_matmul(latents, self._expand, x.dtype)
        if cache.batch.tiles.expanded:
            weights = (self._absorb, self._expand)
            attend_expanded(plain, rotary, rows, *weights, cache.batch, shape.scale, out)
        return out.flatten(1)
