"""The cache of layers with sliding-window attention."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice, takewhile

from scheduler_service.kv.group import CacheGroup
from scheduler_service.kv.kinds.base import HasBlock, PagedCache
from scheduler_service.kv.match import PrefixMatch
from scheduler_service.kv.sequence_blocks import NO_BLOCK, SequenceBlocks


class WindowCache(PagedCache):
    """A sequence holds only its attention sinks and its window, so it allocates step by step.

    A long prompt passes many blocks through the pool, and a later request can use only the window
    at which it continues. So a pool that is smaller than full attention's favours the likely
    windows: those at the ends of a prompt, an output and a public prefix, and where a prompt forks.
    """

    follows_steps = True

    def __init__(self, group: CacheGroup, root_hash: bytes, history: CacheGroup | None) -> None:
        """`history` is a larger group, if any, whose hashes tell which prefixes have been seen."""
        super().__init__(group, root_hash)
        self._history = history
        self._likely: dict[SequenceBlocks, list[range]] = {}
        self._window = group.spec.window_tokens
        self._num_sink_blocks = -(-group.spec.sink_tokens // self._size)
        # A sequence holds at most this many blocks between steps.
        self._max_held = self._num_sink_blocks + -(-self._window // self._size) + 1

    def needed(self, length: int) -> Iterable[int]:
        first = self._first_visible(length * self._size)
        return chain(range(min(self._num_sink_blocks, length)), range(first, length))

    def longest(self, hashes: Sequence[bytes], limit: int, has: HasBlock) -> int:
        for index in range(min(self._num_sink_blocks, limit)):
            if not has(hashes[index]):
                return index
        length, index = limit, limit - 1
        while index >= self._first_visible(length * self._size):
            if not has(hashes[index]):
                length = index
            index -= 1
        return length

    def num_to_start(self, match: PrefixMatch, num_tokens: int) -> int:
        table, on_host = match.hits[self.index]
        num_hits = len(table) - table.count(NO_BLOCK) + len(on_host)
        least = max(-(-match.first_chunk_end // self._size) - len(table), 1)
        return min(-(-num_tokens // self._size) - len(table), max(self._max_held - num_hits, least))

    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, num_cached: int, num_tokens: int
    ) -> None:
        super().start(blocks, match, num_cached, num_tokens)
        if not self._history:
            return
        size, hit = self._size, num_cached // self._size
        fork = hit + len([*takewhile(self._history.has, islice(blocks.hashes, hit, None))])
        # A chat template may render a prompt's last tokens differently once they are history.
        ends = {
            hit,
            fork,
            blocks.num_public_blocks,
            num_tokens // size,
            (num_tokens - 1) // size - 1,
        }
        self._likely[blocks] = [range(self._first_visible(it * size), it) for it in ends]

    def num_up_front(self, count: int) -> int:
        return 0

    def num_to_finish(self, num_to_add: int, table: Sequence[int]) -> int:
        # A step in flight needs its block before the one that has left the window is released.
        num_held = len(table) - table.count(NO_BLOCK)
        return max(min(num_to_add, self._max_held + 1 - num_held), 0)

    def advance(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> None:
        """Releases the blocks that have left the window. They stay cached until evicted."""
        table = blocks.tables[self.index]
        start = end = min(self._first_visible(blocks.num_written), len(table))
        while start > self._num_sink_blocks and table[start - 1] != NO_BLOCK:
            start -= 1
        if start < end:
            for own in self._likely.get(blocks, ()):
                self.pool.order.favour(table[max(start, own.start) : max(min(end, own.stop), 0)], 1)
            self.pool.release(table[start:end][::-1], 0, is_chain=False)
            table[start:end] = [NO_BLOCK] * (end - start)

    def release(self, blocks: SequenceBlocks, last_step: int) -> None:
        if self._likely.pop(blocks, None):
            self.pool.order.favour(self.owned(blocks), 1)
        super().release(blocks, last_step)

    def frees_blocks(self, start: int, end: int) -> bool:
        return self._first_visible(end) > self._first_visible(start)

    def _first_visible(self, position: int) -> int:
        """Returns the first block after the sinks that a query at this position can see."""
        return max((position - self._window + 1) // self._size, self._num_sink_blocks)
