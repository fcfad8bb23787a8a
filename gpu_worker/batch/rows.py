"""Describes a step's rows on the host, and turns drafts into rows of their own."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.slot_options import OptionRow
from octavo_kernels.attention.tiles import CascadeSpan

Ints = NDArray[np.int32]

NO_ADAPTER = -1
# Cascade attention over a shorter span would cost more in partial results than it saves.
_MIN_TREE_SPAN_TOKENS = 64
# Up to this many of a sequence's rows are left to their packs, which read its KV once each.
_MAX_PACKED_ROWS = 16
# A tree's rows run side by side on the same blocks, so most of their reads hit the device's cache.
_CACHED_READS_PER_READ = 3


@dataclass(frozen=True)
class HostRows:
    slots: Ints
    query_lens: Ints
    context_lens: Ints  # upper bounds; the device has the true lengths
    adapter_slots: Ints  # NO_ADAPTER for the base model
    nodes: Ints  # 0 for a row of known tokens
    cascade_spans: list[CascadeSpan] = field(default_factory=list)
    with_options: list[OptionRow] = field(default_factory=list)
    # How many of each row's first tokens come before its adapter is activated. None means all 0.
    num_base_tokens: Ints | None = None

    @cached_property
    def prefills_with_options(self) -> list[OptionRow]:
        """List the rows with options that compute any of their prompt in this step."""
        return [row for row in self.with_options if row.start < row.options.num_prompt_tokens]

    @cached_property
    def scored(self) -> list[OptionRow]:
        """List the rows whose prompt tokens need logits in this step."""
        return [row for row in self.prefills_with_options if row.options.asked.scores_prompt]


@dataclass(frozen=True)
class SequenceRows:
    """Describes a step as the scheduler sent it, with one row for each sequence."""

    known: HostRows  # without the drafts
    epochs: Ints
    least_lens: Ints  # lower bounds on `known.context_lens`
    yields: NDArray[np.bool_]
    num_drafts: Ints | None  # scheduled; None if the step has none


def with_drafts(sequences: SequenceRows, num_drafts: Ints, min_shared_tokens: int) -> HostRows:
    """Follow each sequence's row with a row for each of its drafts."""
    known, counts = sequences.known, num_drafts + 1
    roots, owners = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
    nodes = (np.arange(len(owners)) - roots[owners]).astype(np.int32)
    query_lens = np.where(nodes > 0, 1, known.query_lens[owners]).astype(np.int32)
    first_tokens = (query_lens.cumsum() - query_lens).tolist()

    with_options = []
    for row in known.with_options:
        root = int(roots[row.row])
        with_options.append(row._replace(row=root, first_token=first_tokens[root]))
        with_options += (
            OptionRow(
                root + node,
                row.options,
                row.end + node,
                row.end + node,
                first_tokens[root + node],
                True,
                row.num_unsure + node,
                node,
            )
            for node in range(1, counts[row.row])
        )

    spans, ends = [], np.zeros(len(counts), np.int32)
    for start, end, rows in known.cascade_spans:
        ends[rows] = end
        spans.append(
            CascadeSpan(start, end, np.flatnonzero(np.isin(owners, rows)).astype(np.int32))
        )
    # A large tree's packs all read the known tokens, which cascade attention reads only once.
    is_single = known.query_lens == 1
    trees = [
        CascadeSpan(start, end, np.arange(first, root + count, dtype=np.int32))
        for start, end, first, root, count in zip(
            ends.tolist(),
            (sequences.least_lens - 1).tolist(),
            (roots + ~is_single).tolist(),
            roots.tolist(),
            counts.tolist(),
            strict=True,
        )
        if root + count - first > _MAX_PACKED_ROWS and end - start >= _MIN_TREE_SPAN_TOKENS
    ]
    num_saved = sum((len(rows) - 1) * (end - start) for start, end, rows in trees)
    if spans or 0 < min_shared_tokens <= num_saved // _CACHED_READS_PER_READ:
        spans += trees
    return HostRows(
        known.slots[owners],
        query_lens,
        known.context_lens[owners] + nodes,
        known.adapter_slots[owners],
        nodes,
        spans,
        with_options,
        None if known.num_base_tokens is None else known.num_base_tokens[owners] * (nodes == 0),
    )
