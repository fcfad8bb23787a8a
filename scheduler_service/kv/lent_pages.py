"""Pages of the adapter cache that hold KV blocks until an adapter needs them."""

from octavo_api.v1 import worker_pb2
from scheduler_service.kv.group import CacheGroup


class LentPages:
    """The cache's first pages and the pool's last blocks are the same bytes on the device.

    A page is reclaimed by withdrawing every block that overlaps it, and is never lent again.
    """

    def __init__(self, group: CacheGroup, layout: worker_pb2.LentPages) -> None:
        self.pages = set(range(layout.num_pages))
        # A reclaimed page may be written only after this transfer, which may still read its blocks.
        self.last_transfer = 0
        self._group = group
        self._first_block = layout.first_block
        self._page_bytes, self._block_bytes = layout.page_bytes, layout.block_bytes
        # These are counted from the first lent block.
        self._blocks = set(range(group.device.num_blocks - layout.first_block))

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

    def _blocks_under(self, page: int) -> range:
        start, end = page * self._page_bytes, (page + 1) * self._page_bytes
        return range(start // self._block_bytes, -(-end // self._block_bytes))
