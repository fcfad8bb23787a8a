"""Cascade attention: finds the prefixes that a step's decodes share, so that each is read once."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping

from octavo_api.wire.limits import MAX_CASCADE_SPANS_PER_ROW
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import CascadeSpan

_MIN_SPAN_TOKENS = 128
# Each row of a span writes and merges a partial result, which costs as much as this many keys.
_ROW_COST_TOKENS = 32
# This bounds the search, which could otherwise go down the tree once for each row.
_MAX_DEPTH = 8

# A row is its number, its hashes, and how many of those name written blocks.
_Row = tuple[int, list[bytes], int]


class CascadeFinder:
    """Rows are compared by hash: equal hashes mean equal KV, even in different blocks."""

    def __init__(self, tokens_per_block: int, min_saved_tokens: int) -> None:
        self._tokens_per_block = tokens_per_block
        self._min_blocks = -(-_MIN_SPAN_TOKENS // tokens_per_block)
        self._min_saved_tokens = min_saved_tokens

    def find(self, scheduled_tokens: Mapping[Sequence, int]) -> list[CascadeSpan]:
        """Returns the spans, outer ones first, or none if they would save the step too little."""
        rows = [
            (row, sequence.blocks.hashes, sequence.blocks.num_published)
            for row, (sequence, num_tokens) in enumerate(scheduled_tokens.items())
            if num_tokens == 1
        ]
        spans = [span for group in self._groups(rows, 0) for span in self._spans(group, 0, 0, 0)]
        return spans if sum(span.num_saved for span in spans) >= self._min_saved_tokens else []

    def _groups(self, rows: list[_Row], num_common: int) -> list[list[_Row]]:
        """Groups the rows that agree for at least a span's length past their common blocks."""
        index = num_common + self._min_blocks - 1
        by_hash = defaultdict(list)
        for row in rows:
            if row[2] > index:
                by_hash[row[1][index]].append(row)
        return [group for group in by_hash.values() if len(group) > 1]

    def _spans(
        self, group: list[_Row], start: int, num_spans: int, depth: int
    ) -> Iterator[CascadeSpan]:
        """Yields a group's spans. Its rows have `num_spans` so far, which cover `start` blocks."""
        hashes, size = group[0][1], self._tokens_per_block
        # Hashes are chained, so a row that agrees on the last block agrees on all.
        end = min(row[2] for row in group)
        for _, own, _ in group:
            if own[end - 1] != hashes[end - 1]:
                end = bisect_left(range(end), True, lo=start, key=lambda i: own[i] != hashes[i])
        children = self._groups(group, end) if depth < _MAX_DEPTH else []
        # Without a span here, each child's span would start earlier and cover these blocks.
        num_readers = len(group) - sum(len(child) - 1 for child in children)
        if (num_readers - 1) * (end - start) * size >= len(group) * _ROW_COST_TOKENS:
            yield CascadeSpan(start * size, end * size, [row[0] for row in group])
            start, num_spans = end, num_spans + 1
        if num_spans < MAX_CASCADE_SPANS_PER_ROW:
            for child in children:
                yield from self._spans(child, start, num_spans, depth + 1)
