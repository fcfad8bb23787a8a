"""Pages of the adapter cache that hold KV blocks until an adapter needs them."""

from collections.abc import Iterable

from octavo_api.v1 import worker_pb2
from scheduler_service.kv.group import CacheGroup


class LentPages:
    """The cache's first pages and the pool's last blocks are the same bytes on the device.

    A page is reclaimed by withdrawing every block that overlaps it. A block returns to the pool
    once every page that overlaps it is lent again.
    """

    def __init__(self, group: CacheGroup, layout: worker_pb2.LentPages) -> None:
        self.num_pages = layout.num_pages  # The pages from this one up are never lent.
        self.pages = set(range(layout.num_pages))
        # A reclaimed page may be written only after this transfer, which may still read its blocks.
        self.last_transfer = 0
        self._group = group
        self._first_block = layout.first_block
        self._num_blocks = group.device.num_blocks - layout.first_block
        self._page_bytes, self._block_bytes = layout.page_bytes, layout.block_bytes
        # These are counted from the first lent block.
        self._blocks = set(range(self._num_blocks))

    def reclaim(self, count: int) -> list[int]:
        """Returns up to `count` pages whose blocks are not in use, and evicts those blocks.

        The last pages go first, because the pool fills its last blocks last.
        """
        is_free, first = self._group.device.is_free, self._first_block
        busy = {block for block in self._blocks if not is_free(first + block)}
        pages: list[int] = []
        withdrawn: set[int] = set()
        for page in sorted(self.pages, reverse=True):
            if len(pages) == count:
                break
            if busy.isdisjoint(blocks := self._blocks_under(page)):
                pages.append(page)
                withdrawn.update(blocks)
        self.pages.difference_update(pages)
        if withdrawn := withdrawn & self._blocks:
            self._blocks -= withdrawn
            last = self._group.withdraw([first + block for block in sorted(withdrawn)])
            self.last_transfer = max(self.last_transfer, last)
        return pages

    def lend_again(self, free_pages: Iterable[int]) -> list[int]:
        """Lends those of the pages that lie over the pool, and returns them."""
        pages = [page for page in free_pages if page < self.num_pages]
        self.pages.update(pages)
        restored = [
            block
            for block in sorted({block for page in pages for block in self._blocks_under(page)})
            if block < self._num_blocks and self.pages.issuperset(self._pages_over(block))
        ]
        self._blocks.update(restored)
        self._group.device.restore([self._first_block + block for block in restored])
        return pages

    def _blocks_under(self, page: int) -> range:
        return _overlapping(page, self._page_bytes, self._block_bytes)

    def _pages_over(self, block: int) -> range:
        return _overlapping(block, self._block_bytes, self._page_bytes)


def _overlapping(number: int, size: int, other_size: int) -> range:
    """Returns the pieces of `other_size` bytes that overlap one numbered piece of `size` bytes."""
    return range(number * size // other_size, -(-(number + 1) * size // other_size))
