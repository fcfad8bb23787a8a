"""Sorts layers into cache groups, and divides memory among them. Only arithmetic."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import cycle

from gpu_worker.models.base import ModelSpec
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_kernels.attention.kv_layout import quantized_rows

# Beyond its window and its sinks, what a sequence needs to move on.
_SPARE_BLOCKS = 3


@dataclass(frozen=True)
class GroupPlan:
    layers: tuple[int, ...]
    window_tokens: int  # 0 is full attention
    sink_tokens: int
    num_kv_heads: int
    tokens_per_block: int
    block_bytes: int  # with what a drafter keeps beside the block
    num_blocks: int = 1
    kv_dtype: str = "auto"
    kv_factor: int = 2
    draft_model_bytes: int = 0  # the part of `block_bytes` that is a draft model's KV

    @property
    def num_seen_blocks(self) -> int:
        """Of a windowed group: those that its window and its sinks fill."""
        return sum(-(-n // self.tokens_per_block) for n in (self.window_tokens, self.sink_tokens))

    @property
    def holds_any_context(self) -> bool:
        return self.window_tokens > 0 and self.num_blocks >= self.num_seen_blocks + _SPARE_BLOCKS


Groups = tuple[GroupPlan, ...]


@dataclass(frozen=True)
class DraftKv:
    """What a drafter adds to each block."""

    # Of a layer after the model's last, with that one's window, whose KV lies in the same pools.
    layer_kv_heads: int = 0
    # For each token of the first group, in a pool of the drafter's own.
    num_values: int = 0


def group_layers(
    settings: WorkerSettings,
    spec: ModelSpec,
    max_model_len: int,
    value_bytes: int,
    draft_kv: DraftKv = DraftKv(),
) -> Groups:
    """One for each window and count of KV heads, the full ones first. Each has one block.

    A model in which no layer attends gets an empty group, whose blocks only count its tokens.
    """
    if not spec.layer_windows:
        return (GroupPlan((), 0, 0, 1, settings.tokens_per_block, block_bytes=1),)
    windows = _narrowed(spec.layer_windows, settings.max_attention_window, max_model_len)
    if settings.sink_tokens and not any(windows):
        raise StartupError(
            f"--sink-tokens {settings.sink_tokens} needs a window, and no layer has one. "
            f"Set --max-attention-window below the context limit of {max_model_len}."
        )
    members = defaultdict(list)
    for layer, kind in enumerate(zip(windows, spec.layer_kv_heads, strict=True)):
        members[kind].append(layer)
    if draft_kv.layer_kv_heads:
        members[windows[-1], draft_kv.layer_kv_heads].append(len(windows))
    beside_bytes = draft_kv.num_values * settings.tokens_per_block * value_bytes
    head_bytes = spec.kv_factor * settings.tokens_per_block * spec.head_dim * value_bytes
    if settings.kv_dtype != "auto":
        if spec.head_dim % 4:
            raise StartupError("--kv-dtype needs a head size that is a multiple of 4")
        head_bytes = 2 * quantized_rows(settings.tokens_per_block, spec.head_dim) * spec.head_dim
    return tuple(
        GroupPlan(
            layers=tuple(layers),
            window_tokens=window,
            sink_tokens=settings.sink_tokens if window else 0,
            num_kv_heads=num_kv_heads,
            tokens_per_block=settings.tokens_per_block,
            block_bytes=len(layers) * num_kv_heads * head_bytes + beside_bytes * (index == 0),
            kv_dtype=settings.kv_dtype,
            kv_factor=spec.kv_factor,
            draft_model_bytes=beside_bytes * (index == 0),
        )
        for index, ((window, num_kv_heads), layers) in enumerate(sorted(members.items()))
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
    groups: Groups, num_bytes: int, max_blocks: int, max_batch_size: int, max_batch_tokens: int
) -> Groups:
    """Pools get equal counts, but for windowed ones, which leave to full ones what they can."""
    has_full = not all(group.window_tokens for group in groups)

    def most_blocks(group: GroupPlan) -> int:
        if not (has_full and group.window_tokens):
            return max_blocks
        # A block is held until the step that last read it ends, and two steps are in flight.
        in_flight = max(-(-2 * max_batch_tokens // group.tokens_per_block), _SPARE_BLOCKS)
        return max_batch_size * (group.num_seen_blocks + 1) + in_flight

    def filled_to(level: int) -> Groups:
        return tuple(replace(it, num_blocks=min(level, most_blocks(it))) for it in groups)

    levels = range(1, max_blocks + 1)
    return filled_to(bisect_right(levels, num_bytes, key=lambda n: pool_bytes(filled_to(n))))


def pool_bytes(groups: Groups) -> int:
    return sum(group.num_blocks * group.block_bytes for group in groups)


def longest_context(groups: Groups) -> int | None:
    """In tokens; None if the pools set no bound."""
    bounding = (group for group in groups if not group.holds_any_context)
    return min((group.num_blocks * group.tokens_per_block for group in bounding), default=None)
