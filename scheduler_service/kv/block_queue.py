"""The order in which blocks are evicted."""

from array import array
from collections.abc import Iterator


class BlockQueue:
    """A linked list in flat arrays. An OrderedDict would now and then stop to rebuild its table."""

    def __init__(self, num_blocks: int) -> None:
        # A ring, through one more place that stands for both ends.
        self._end = num_blocks
        self._next = array("i", [num_blocks]) * (num_blocks + 1)
        self._previous = self._next[:]
        self.length = 0

    def __iter__(self) -> Iterator[int]:
        block = self._end
        while (block := self._next[block]) != self._end:
            yield block

    def append(self, block: int) -> None:
        last = self._previous[self._end]
        self._previous[block], self._next[block] = last, self._end
        self._next[last] = self._previous[self._end] = block
        self.length += 1

    def remove(self, block: int) -> None:
        before, after = self._previous[block], self._next[block]
        self._next[before], self._previous[after] = after, before
        self.length -= 1

    def pop_first(self) -> int:
        if not self.length:
            raise IndexError("no block is left to evict")
        block = self._next[self._end]
        self.remove(block)
        return block
