"""The order in which a pool's unused blocks are evicted."""

from collections.abc import Iterator

MAX_PRIORITY = 100
DEFAULT_PRIORITY = 35
_COOLED = MAX_PRIORITY + 1


class EvictionOrder:
    """Lowest rank first, and within a rank the longest unused.

    Blocks can be *cooled* ahead of their turn, which is when they are copied to the host.
    Each rank is a ring of links in flat lists, whose head comes after the blocks: a dict this
    large would stall a step whenever Python rebuilt it.
    """

    def __init__(self, num_blocks: int) -> None:
        self.length = self.num_cooled = 0
        self._num_blocks = num_blocks
        self._next = list(range(num_blocks + _COOLED + 1))
        self._previous = self._next[:]
        self._ranks = bytearray(num_blocks)
        self._is_cooled = bytearray(num_blocks)
        self._used_ranks = 0  # a bit for each rank that may have blocks

    def __iter__(self) -> Iterator[int]:
        for head in range(self._num_blocks, len(self._next)):
            block = self._next[head]
            while block != head:
                yield block
                block = self._next[block]

    def add(self, block: int, rank: int) -> None:
        self._ranks[block] = rank
        self._used_ranks |= 1 << rank
        self._link(block, rank)

    def remove(self, block: int) -> None:
        before, after = self._previous[block], self._next[block]
        self._next[before], self._previous[after] = after, before
        self.length -= 1
        if self._is_cooled[block]:
            self._is_cooled[block] = False
            self.num_cooled -= 1

    def first(self) -> tuple[int, bool]:
        """The next to evict, and whether it was cooled."""
        warm = self._first_warm()
        if self.num_cooled:
            cooled = self._next[self._num_blocks + _COOLED]
            if warm is None or self._ranks[cooled] <= self._ranks[warm]:
                return cooled, True
        assert warm is not None
        return warm, False

    def cool(self) -> int | None:
        """The first block that was not cooled yet, if there is one."""
        if (block := self._first_warm()) is not None:
            self.remove(block)
            self._link(block, _COOLED)
            self._is_cooled[block] = True
            self.num_cooled += 1
        return block

    def _first_warm(self) -> int | None:
        while ranks := self._used_ranks:
            head = self._num_blocks + (ranks & -ranks).bit_length() - 1
            if self._next[head] != head:
                return self._next[head]
            self._used_ranks &= ranks - 1
        return None

    def _link(self, block: int, ring: int) -> None:
        head = self._num_blocks + ring
        last = self._previous[head]
        self._next[last], self._previous[block] = block, last
        self._next[block], self._previous[head] = head, block
        self.length += 1
