"""The order in which a pool's unused blocks are evicted."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import inf

MAX_PRIORITY = 100
DEFAULT_PRIORITY = 35
_OFFLOADED = MAX_PRIORITY + 1
# A block's level is the number of its conversation's earlier turns, up to this.
MAX_LEVEL = 3
# The default priority has a queue for each level.
_LEVEL_QUEUES = (DEFAULT_PRIORITY, *range(_OFFLOADED + 1, _OFFLOADED + 1 + MAX_LEVEL))


class EvictionOrder:
    """Evicts the lowest priority first, and the least recently used (LRU) within a priority.

    The more turns a conversation has had, the likelier it is to have another. So at the default
    priority, each level makes a block count as having been used `seconds_per_level` later.

    Blocks that were offloaded eagerly, ahead of their eviction, wait in a queue of their own.
    Each queue is a circular linked list, stored in flat lists with the heads after the blocks.
    A dict of this size would stall a step whenever Python resized it.
    """

    def __init__(self, num_blocks: int, seconds_per_level: float) -> None:
        self.length = self.num_offloaded = 0
        self.now = 0.0
        # Blocks that were added within this time outlast older ones of any level.
        self.hold_seconds = 0.0
        self.levels = bytearray(num_blocks)
        self._seconds_per_level = seconds_per_level
        self._times = array("d", [0.0]) * num_blocks  # at which each block was added
        self._has_levels = False
        self._num_blocks = num_blocks
        self._next = list(range(num_blocks + _LEVEL_QUEUES[-1] + 1))
        self._previous = self._next[:]
        self._priorities = bytearray(num_blocks)
        self._is_offloaded = bytearray(num_blocks)
        self._used_priorities = 0  # has a bit for each priority that may have blocks

    def __iter__(self) -> Iterator[int]:
        for head in range(self._num_blocks, len(self._next)):
            block = self._next[head]
            while block != head:
                yield block
                block = self._next[block]

    def favour(self, blocks: Iterable[int], num_earlier_turns: int) -> None:
        """Raises the level of blocks that are not in the order, until they are allocated again."""
        level, levels = min(num_earlier_turns, MAX_LEVEL), self.levels
        if not (level and self._seconds_per_level):
            return
        self._has_levels = True
        for block in blocks:
            if levels[block] < level:
                levels[block] = level

    def add(self, blocks: Iterable[int], priority: int) -> None:
        """Adds blocks of one priority. The first of them will be evicted first."""
        self._used_priorities |= 1 << priority
        priorities, times, now = self._priorities, self._times, self.now
        for level, run in groupby(blocks, self.levels.__getitem__):
            for block in (own := list(run)):
                priorities[block], times[block] = priority, now
            self._link(own, _LEVEL_QUEUES[level] if priority == DEFAULT_PRIORITY else priority)

    def remove(self, blocks: Sequence[int]) -> None:
        following, previous, is_offloaded = self._next, self._previous, self._is_offloaded
        for block in blocks:
            before, after = previous[block], following[block]
            following[before], previous[after] = after, before
            if is_offloaded[block]:
                is_offloaded[block] = False
                self.num_offloaded -= 1
        self.length -= len(blocks)

    def first(self) -> tuple[int, bool]:
        """Returns the next block to evict, and whether it was offloaded eagerly."""
        other = self._first_not_offloaded()
        if self.num_offloaded:
            offloaded = self._next[self._num_blocks + _OFFLOADED]
            if other is None or self._priorities[offloaded] <= self._priorities[other]:
                return offloaded, True
        assert other is not None
        return other, False

    def mark_next_offloaded(self) -> int | None:
        """Moves the next block that is not yet offloaded to the offloaded queue, and returns it."""
        if (block := self._first_not_offloaded()) is not None:
            self.remove([block])
            self._link([block], _OFFLOADED)
            self._is_offloaded[block] = True
            self.num_offloaded += 1
        return block

    def _first_not_offloaded(self) -> int | None:
        while priorities := self._used_priorities:
            priority = (priorities & -priorities).bit_length() - 1
            if priority == DEFAULT_PRIORITY and self._has_levels:
                block = self._first_of_any_level()
            else:
                block = self._next[self._num_blocks + priority]
            if block < self._num_blocks:
                return block
            self._used_priorities &= priorities - 1
        return None

    def _first_of_any_level(self) -> int:
        """Returns a queue's head, which is not a block, if all levels are empty."""
        first, first_key = self._num_blocks, (True, inf)
        for level, queue in enumerate(_LEVEL_QUEUES):
            if (block := self._next[self._num_blocks + queue]) < self._num_blocks:
                time = self._times[block]
                key = (self.now - time < self.hold_seconds, time + level * self._seconds_per_level)
                if key < first_key:
                    first, first_key = block, key
        return first

    def _link(self, blocks: Sequence[int], ring: int) -> None:
        head, following, previous = self._num_blocks + ring, self._next, self._previous
        last = previous[head]
        for block in blocks:
            following[last], previous[block] = block, last
            last = block
        following[last], previous[head] = head, last
        self.length += len(blocks)
