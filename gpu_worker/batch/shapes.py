"""The fixed shapes that steps are padded to, so that they can replay as CUDA graphs."""

from collections.abc import Iterable
from operator import ge
from typing import NamedTuple

from gpu_worker.batch.attention_backend import AttentionBackend, Capacity
from gpu_worker.batch.limits import LEAST_GRAPH_TOKENS, Limits

# Unused room for prefills costs time. So a graph is only sure to hold this many of them, or one
# for each so many tokens if that is more.
_MAX_GRAPH_PREFILLS = 12
_TOKENS_PER_PREFILL = 128
_TOKENS_PER_ENCODER_INPUT = 16
_LARGE_STEP_GRAIN = 512


class StepShape(NamedTuple):
    """Gives the sizes that a step's kernels are launched with. It is also a CUDA graph's key."""

    tokens: int
    rows: int
    attention: Capacity
    has_adapters: bool = False
    has_trees: bool = False  # whether drafts may branch
    has_edits: bool = False  # whether it applies the model states' graph edits, as images need

    def holds(self, other: "StepShape") -> bool:
        """Say whether a step of the other shape can be padded to this one."""
        return (
            self.tokens >= other.tokens
            and self.rows >= other.rows
            and self.has_adapters >= other.has_adapters
            and self.has_trees >= other.has_trees
            and self.has_edits >= other.has_edits
            and all(map(ge, self.attention, other.attention))
        )


def largest_shape(limits: Limits, attention: AttentionBackend) -> StepShape:
    """Return a shape that holds every step that the limits allow."""
    tokens, rows = limits.max_batch_tokens, limits.max_step_picks
    capacity = attention.capacity(tokens, rows, rows, limits.min_shared_tokens > 0)
    return StepShape(tokens, rows, capacity, limits.adapters is not None, has_edits=True)


def graph_shapes(limits: Limits, attention: AttentionBackend) -> list[StepShape]:
    """List the shapes to capture, in order of preference: decode-only, then mixed, smallest first.

    Only the mixed shapes allow cascade attention and images, so plain decoding pays for neither.
    Every shape comes again with the LoRA kernels, so that a step with no adapter pays nothing.
    """
    max_rows = min(limits.max_step_picks, LEAST_GRAPH_TOKENS)
    decode_sizes = (1, 2, 4, 8, *range(16, 256, 16), *range(256, max_rows, 64))
    mixed_sizes = (16, 32, *range(64, 1024, 64), *range(1024, LEAST_GRAPH_TOKENS, 128))
    shapes = [
        StepShape(rows, rows, attention.decode_capacity(rows))
        for rows in _up_to(decode_sizes, max_rows)
    ]
    for tokens in _with_large_sizes(mixed_sizes, limits):
        num_prefills = max(_MAX_GRAPH_PREFILLS, tokens // _TOKENS_PER_PREFILL)
        shapes.append(_mixed_shape(limits, attention, tokens, min(tokens, max_rows), num_prefills))
    return _with_adapters(shapes, limits)


def encoder_graph_shapes(
    limits: Limits, attention: AttentionBackend, input_tokens: int | None
) -> list[StepShape]:
    """List the shapes of an encoder's passes. Some have inputs of a fixed `input_tokens`."""
    if input_tokens:
        most = min(limits.max_graph_tokens, limits.max_batch_tokens) // input_tokens
        sizes = [(n * input_tokens, n) for n in range(1, min(most, limits.max_batch_size) + 1)]
    else:
        sizes = [
            (tokens, min(tokens // _TOKENS_PER_ENCODER_INPUT + 1, limits.max_batch_size))
            for tokens in _with_large_sizes((64, 128, 256, 512, 1024, 1536), limits)
        ]
    shapes = [_mixed_shape(limits, attention, tokens, rows, rows) for tokens, rows in sizes]
    return _with_adapters(shapes, limits)


def first_fit(shapes: Iterable[StepShape], needed: StepShape) -> StepShape | None:
    """Return the first of the shapes that a step can be padded to, if there is one."""
    return next((it for it in shapes if it.tokens >= needed.tokens and it.holds(needed)), None)


def _mixed_shape(
    limits: Limits, attention: AttentionBackend, tokens: int, rows: int, num_prefills: int
) -> StepShape:
    wanted = attention.capacity(tokens, rows, num_prefills, limits.min_shared_tokens > 0)
    largest = largest_shape(limits, attention).attention
    return StepShape(tokens, rows, tuple(map(min, wanted, largest)), has_edits=True)


def _with_large_sizes(sizes: tuple[int, ...], limits: Limits) -> list[int]:
    most = min(limits.max_batch_tokens, limits.max_graph_tokens)
    return _up_to((*sizes, *range(LEAST_GRAPH_TOKENS, most, _LARGE_STEP_GRAIN)), most)


def _with_adapters(shapes: list[StepShape], limits: Limits) -> list[StepShape]:
    return shapes + [shape._replace(has_adapters=True) for shape in shapes if limits.adapters]


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [*(size for size in sizes if size < limit), limit]
