"""The cache of layers that attend to the whole context."""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from scheduler_service.kv.kinds.base import HasBlock, PagedCache
from scheduler_service.kv.match import PrefixMatch


class FullCache(PagedCache):
    """A sequence needs every block of its prefix, and gets its whole prompt's as it starts.

    Latent attention (MLA) uses this class too, since only the bytes in its blocks differ.
    """

    def needed(self, length: int) -> Iterable[int]:
        return range(length)

    def longest(self, hashes: Sequence[bytes], limit: int, has: HasBlock) -> int:
        return len([*takewhile(has, islice(hashes, limit))])

    def num_to_start(self, match: PrefixMatch, num_tokens: int) -> int:
        return -(-(num_tokens - match.num_tokens) // self._size)

    def num_up_front(self, count: int) -> int:
        return count

    def num_to_finish(self, num_to_add: int, table: Sequence[int]) -> int:
        return num_to_add


class EmptyCache(FullCache):
    """The blocks of a model in which no layer attends, which hold no bytes.

    They count tokens and record which prefixes have been seen, and a hit needs none of them.
    """

    def needed(self, length: int) -> Iterable[int]:
        return ()

    def longest(self, hashes: Sequence[bytes], limit: int, has: HasBlock) -> int:
        return limit
