"""The fixed shapes that steps are padded to, so that they can replay as CUDA graphs."""

from operator import ge
from typing import NamedTuple

from gpu_worker.batch.attention_backend import AttentionBackend, Capacity
from gpu_worker.batch.limits import Limits

# A larger step runs long enough to hide the cost of launching its kernels one by one.
_MAX_GRAPH_TOKENS = 2048
# Unused room for prefills costs time, so a graph is only sure to hold this many of them.
_MAX_GRAPH_PREFILLS = 12


class StepShape(NamedTuple):
    """Gives the sizes that a step's kernels are launched with. It is also a CUDA graph's key."""

    tokens: int
    rows: int
    attention: Capacity
    has_adapters: bool = False
    has_trees: bool = False  # whether drafts may branch

    def holds(self, other: "StepShape") -> bool:
        """Say whether a step of the other shape can be padded to this one."""
        return (
            self.tokens >= other.tokens
            and self.rows >= other.rows
            and self.has_adapters >= other.has_adapters
            and self.has_trees >= other.has_trees
            and all(map(ge, self.attention, other.attention))
        )


def largest_shape(limits: Limits, attention: AttentionBackend) -> StepShape:
    """Return a shape that holds every step that the limits allow."""
    tokens, rows = limits.max_batch_tokens, limits.max_step_picks
    capacity = attention.capacity(tokens, rows, rows, limits.min_shared_tokens > 0)
    return StepShape(tokens, rows, capacity, has_adapters=limits.adapters is not None)


def graph_shapes(limits: Limits, attention: AttentionBackend) -> list[StepShape]:
    """List the shapes to capture, in order of preference: decode-only, then mixed, smallest first.

    Only the mixed shapes allow cascade attention, so that plain decoding launches nothing for it.
    Every shape comes again with the LoRA kernels, so that a step with no adapter pays nothing.
    """
    max_rows, largest = limits.max_step_picks, largest_shape(limits, attention)
    max_tokens = min(limits.max_batch_tokens, _MAX_GRAPH_TOKENS)
    decode_sizes = (1, 2, 4, 8, *range(16, 256, 16), *range(256, max_tokens, 64))
    mixed_sizes = (16, 32, *range(64, 1024, 64), *range(1024, max_tokens, 128))
    shapes = [
        StepShape(rows, rows, attention.decode_capacity(rows))
        for rows in _up_to(decode_sizes, min(max_rows, max_tokens))
    ]
    for tokens in _up_to(mixed_sizes, max_tokens):
        rows = min(tokens, max_rows)
        wanted = attention.capacity(tokens, rows, _MAX_GRAPH_PREFILLS, limits.min_shared_tokens > 0)
        shapes.append(StepShape(tokens, rows, tuple(map(min, wanted, largest.attention))))
    if limits.adapters:
        shapes += [shape._replace(has_adapters=True) for shape in shapes]
    return shapes


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [*(size for size in sizes if size < limit), limit]
