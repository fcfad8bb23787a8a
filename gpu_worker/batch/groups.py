"""Sorts layers into cache groups, and works out how to divide memory among them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from gpu_worker.models.base import CacheSpec, ModelSpec
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import kv_pb2
from octavo_kernels.attention.kv_layout import quantized_rows

# To move on, a sequence needs this many blocks beyond those of its window and its sinks.
_SPARE_BLOCKS = 3
# Gemma's windowed layers have up to ten times the KV of its full ones for each token. To hold the
# model's whole context, the full pools may take up to this share of the memory from them.
_MAX_SHARE_FOR_CONTEXT = 1 / 3


@dataclass(frozen=True)
class GroupPlan:
    layers: tuple[int, ...]
    cache: CacheSpec  # which all those layers have
    sink_tokens: int
    tokens_per_block: int
    block_bytes: int  # with what a drafter keeps beside the block
    num_blocks: int = 1
    kv_dtype: str = "auto"
    kind: kv_pb2.CacheKind.ValueType = kv_pb2.CACHE_KIND_UNSPECIFIED
    draft_model_bytes: int = 0  # the part of `block_bytes` that is a draft model's KV

    @property
    def window_tokens(self) -> int:
        return self.cache.window_tokens

    @property
    def num_seen_blocks(self) -> int:
        """Count the blocks that a windowed group's window and sinks fill."""
        return sum(-(-n // self.tokens_per_block) for n in (self.window_tokens, self.sink_tokens))

    @property
    def holds_any_context(self) -> bool:
        return self.window_tokens > 0 and self.num_blocks >= self.num_seen_blocks + _SPARE_BLOCKS


Groups = tuple[GroupPlan, ...]


@dataclass(frozen=True)
class DraftKv:
    """Describes the KV that a drafter adds to each block."""

    # A drafter's layer may follow the model's last, with the same window, in the same pools.
    layer_kv_heads: int = 0
    # A draft model keeps this many values for each token of the first group, in its own pool.
    num_values: int = 0


def layers_by_cache(caches: Sequence[CacheSpec]) -> dict[CacheSpec, tuple[int, ...]]:
    """Groups the layers whose caches are equal, with full attention first."""
    members = defaultdict(list)
    for layer, cache in enumerate(caches):
        members[cache].append(layer)
    return {cache: tuple(members[cache]) for cache in sorted(members)}


def group_layers(
    settings: WorkerSettings,
    spec: ModelSpec,
    max_model_len: int,
    value_bytes: int,
    draft_kv: DraftKv = DraftKv(),
) -> Groups:
    """Plans a group of one block for each distinct cache that the layers declare.

    A model in which no layer attends gets an empty group, whose blocks only count its tokens.
    """
    size = settings.tokens_per_block
    if not spec.layer_caches:
        nothing = CacheSpec(0, 1, spec.head_dim)
        return (GroupPlan((), nothing, 0, size, block_bytes=1, kind=kv_pb2.CACHE_KIND_EMPTY),)
    trained = tuple(cache.window_tokens for cache in spec.layer_caches)
    windows = _narrowed(trained, settings.max_attention_window, max_model_len)
    if settings.sink_tokens and not any(windows):
        raise StartupError(
            f"--sink-tokens {settings.sink_tokens} needs a window, and no layer has one. "
            f"Set --max-attention-window below the context limit of {max_model_len}."
        )
    caches = [
        cache._replace(window_tokens=window)
        for cache, window in zip(spec.layer_caches, windows, strict=True)
    ]
    if draft_kv.layer_kv_heads:
        caches.append(caches[-1]._replace(num_kv_heads=draft_kv.layer_kv_heads))
    beside_bytes = draft_kv.num_values * size * value_bytes

    def layer_bytes(cache: CacheSpec) -> int:
        if settings.kv_dtype == "auto":
            return size * cache.values_per_token * value_bytes
        if cache.head_dim % 4:
            raise StartupError("--kv-dtype needs a head size that is a multiple of 4")
        return quantized_rows(size, cache.head_dim) * cache.values_per_token

    return tuple(
        GroupPlan(
            layers=layers,
            cache=cache,
            sink_tokens=settings.sink_tokens if cache.window_tokens else 0,
            tokens_per_block=size,
            block_bytes=len(layers) * layer_bytes(cache) + beside_bytes * (index == 0),
            kv_dtype=settings.kv_dtype,
            kind=kv_pb2.CACHE_KIND_LATENT
            if cache.kv_factor == 1
            else kv_pb2.CACHE_KIND_UNSPECIFIED,
            draft_model_bytes=beside_bytes * (index == 0),
        )
        for index, (cache, layers) in enumerate(layers_by_cache(caches).items())
    )


def _narrowed(windows: tuple[int, ...], setting: str | None, max_model_len: int) -> list[int]:
    asked = [int(size) for size in (setting or "0").split(",")]
    if len(asked) > len(windows):
        raise StartupError(
            f"--max-attention-window has {len(asked)} values, for {len(windows)} layers"
        )
    return [
        min(size, own or size) if 0 < size < max_model_len else own
        for own, size in zip(windows, cycle(asked))
    ]


def share_memory(
    groups: Groups,
    num_bytes: int,
    max_blocks: int,
    max_batch_size: int,
    max_batch_tokens: int,
    max_model_len: int,
) -> Groups:
    """Gives the pools equal counts, except that windowed ones leave what they can to full ones.

    Where equal counts would shorten the context, the full pools get more.
    """
    full = tuple(group for group in groups if not group.window_tokens)

    def count_blocks(group: GroupPlan, level: int, least_full: int) -> int:
        if not group.window_tokens:
            return max(level, least_full)
        # A block is held until the step that last read it ends, and two steps are in flight.
        in_flight = max(-(-2 * max_batch_tokens // group.tokens_per_block), _SPARE_BLOCKS)
        most = max_batch_size * (group.num_seen_blocks + 1) + in_flight
        return min(level, most) if full else level

    def fill(least_full: int) -> Groups:
        def filled_to(level: int) -> Groups:
            return tuple(replace(g, num_blocks=count_blocks(g, level, least_full)) for g in groups)

        levels = range(1, max_blocks + 1)
        return filled_to(bisect_right(levels, num_bytes, key=lambda n: pool_bytes(filled_to(n))))

    if not full:
        return fill(0)
    block_bytes = sum(group.block_bytes for group in full)
    num_affordable = int(num_bytes * _MAX_SHARE_FOR_CONTEXT) // block_bytes
    least_full = min(-(-max_model_len // full[0].tokens_per_block), num_affordable, max_blocks)
    # With very little memory, the windowed pools may be what limits the context.
    return max(fill(0), fill(least_full), key=lambda it: longest_context(it) or 0)


def pool_bytes(groups: Groups) -> int:
    return sum(group.num_blocks * group.block_bytes for group in groups)


def longest_context(groups: Groups) -> int | None:
    """Returns the most tokens that a sequence can have, or None if the pools set no bound."""
    bounding = (group for group in groups if not group.holds_any_context)
    return min((group.num_blocks * group.tokens_per_block for group in bounding), default=None)
