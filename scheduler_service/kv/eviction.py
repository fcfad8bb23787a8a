"""The order in which a pool's unused blocks are evicted."""

from collections.abc import Iterator

MAX_PRIORITY = 100
DEFAULT_PRIORITY = 35
_OFFLOADED = MAX_PRIORITY + 1


class EvictionOrder:
    """Evicts the lowest priority first, and the least recently used (LRU) within a priority.

    Blocks that were offloaded eagerly, ahead of their eviction, wait in a queue of their own.
    Each queue is a circular linked list, stored in flat lists with the heads after the blocks.
    A dict of this size would stall a step whenever Python resized it.
    """

    def __init__(self, num_blocks: int) -> None:
        self.length = self.num_offloaded = 0
        self._num_blocks = num_blocks
        self._next = list(range(num_blocks + _OFFLOADED + 1))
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

    def add(self, block: int, priority: int) -> None:
        self._priorities[block] = priority
        self._used_priorities |= 1 << priority
        self._link(block, priority)

    def remove(self, block: int) -> None:
        before, after = self._previous[block], self._next[block]
        self._next[before], self._previous[after] = after, before
        self.length -= 1
        if self._is_offloaded[block]:
            self._is_offloaded[block] = False
            self.num_offloaded -= 1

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
            self.remove(block)
            self._link(block, _OFFLOADED)
            self._is_offloaded[block] = True
            self.num_offloaded += 1
        return block

    def _first_not_offloaded(self) -> int | None:
        while priorities := self._used_priorities:
            head = self._num_blocks + (priorities & -priorities).bit_length() - 1
            if self._next[head] != head:
                return self._next[head]
            self._used_priorities &= priorities - 1
        return None

    def _link(self, block: int, ring: int) -> None:
        head = self._num_blocks + ring
        last = self._previous[head]
        self._next[last], self._previous[block] = block, last
        self._next[block], self._previous[head] = head, block
        self.length += 1
