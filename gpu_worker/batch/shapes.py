"""The fixed shapes that small steps are padded to, so that they can replay as CUDA graphs."""

from typing import NamedTuple

from gpu_worker.batch.limits import Limits
from octavo_api.wire.limits import MAX_SHARED_SPANS_PER_ROW
from octavo_kernels.attention.tiles import TilePlanner

# A larger step runs long enough to hide its own launches.
_MAX_GRAPH_TOKENS = 2048
# Idle prefill tiles are not free, so a graph has room for this many part-filled ones only.
_SPARE_PREFILL_TILES = 12


class StepShape(NamedTuple):
    """Capacities: of tokens, of rows, and of each list of attention tiles."""

    tokens: int
    rows: int
    prefill: int
    decode: int
    merges: int
    shared: int  # partial results of shared spans
    has_adapters: bool = False
    has_trees: bool = False  # drafts that may not lie in chains

    def holds(self, other: "StepShape") -> bool:
        return all(map(int.__ge__, self, other))


def largest_shape(limits: Limits, tiles: TilePlanner) -> StepShape:
    """Holds every admissible step."""
    rows = limits.max_step_picks
    shape = _shape(limits.max_batch_tokens, rows, rows, limits, tiles)
    return shape._replace(has_adapters=limits.adapters is not None)


def graph_shapes(limits: Limits, tiles: TilePlanner) -> list[StepShape]:
    """In order of preference: the decode-only shapes, then the mixed, smallest first.

    Only the mixed hold shared spans, so that plain decoding launches nothing for them.
    Each comes again with the adapter kernels, so that a step with no adapter pays nothing.
    """
    max_rows = limits.max_step_picks
    max_tokens = min(limits.max_batch_tokens, _MAX_GRAPH_TOKENS)
    decode_sizes = (1, 2, 4, 8, *range(16, 256, 16), *range(256, max_tokens, 64))
    mixed_sizes = (16, 32, *range(64, 1024, 64), *range(1024, max_tokens, 128))
    shapes = [
        *(decode_shape(n, tiles) for n in _up_to(decode_sizes, min(max_rows, max_tokens))),
        *(
            _shape(n, min(n, max_rows), _SPARE_PREFILL_TILES, limits, tiles)
            for n in _up_to(mixed_sizes, max_tokens)
        ),
    ]
    largest = largest_shape(limits, tiles)
    shapes = [shape._replace(prefill=min(shape.prefill, largest.prefill)) for shape in shapes]
    if limits.adapters:
        shapes += [shape._replace(has_adapters=True) for shape in shapes]
    return shapes


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [*(size for size in sizes if size < limit), limit]


def decode_shape(rows: int, tiles: TilePlanner) -> StepShape:
    return StepShape(rows, rows, 0, rows + tiles.max_splits, min(rows, tiles.max_splits), 0)


def _shape(
    tokens: int, rows: int, spare_tiles: int, limits: Limits, tiles: TilePlanner
) -> StepShape:
    prefill = tokens // tiles.queries_per_tile + spare_tiles
    shape = decode_shape(rows, tiles)._replace(tokens=tokens, prefill=prefill, merges=rows)
    if not limits.min_shared_tokens:
        return shape
    # A row may also share a span with the rest of its tree.
    shared = tiles.max_shared_partials((MAX_SHARED_SPANS_PER_ROW + 1) * rows)
    return shape._replace(shared=shared)
