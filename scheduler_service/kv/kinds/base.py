"""The interface between the KV cache manager and each kind of cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from scheduler_service.kv.block_pool import Retention
from scheduler_service.kv.group import CacheGroup
from scheduler_service.kv.match import Hit, PrefixMatch
from scheduler_service.kv.prefix_index import Contents
from scheduler_service.kv.sequence_blocks import NO_BLOCK, SequenceBlocks, live_blocks

# Tells whether a block hash is available, in whichever tiers the caller cares about.
HasBlock = Callable[[bytes], bool]


class CacheKind(ABC):
    """Matches, allocates, publishes and releases the blocks of one cache group.

    A sequence's table for this kind is `blocks.tables[self.index]`. A `length` counts blocks.
    """

    # Whether a sequence can continue from the middle of a block.
    allows_partial_reuse: ClassVar[bool] = True
    # Whether `advance` does anything. The manager saves that call for each row otherwise.
    follows_steps: ClassVar[bool] = False

    def __init__(self, group: CacheGroup, root_hash: bytes) -> None:
        self.group = group
        self.pool = group.device
        self.index = group.index
        # These count the blocks that sequences found, and did not find, as they started.
        self.num_reused = self.num_missed = 0
        self._root_hash = root_hash
        self._size = group.tokens_per_block

    @abstractmethod
    def needed(self, length: int) -> Iterable[int]:
        """Returns the indices of the blocks that a sequence needs to continue from a prefix."""

    @abstractmethod
    def longest(self, hashes: Sequence[bytes], limit: int, has: HasBlock) -> int:
        """Returns the greatest length, up to `limit`, whose needed blocks are all available."""

    def match(self, blocks: SequenceBlocks, match: PrefixMatch) -> Hit:
        """Looks up the blocks of the prefix that all kinds have agreed on."""
        length = match.num_tokens // self._size
        table, on_host = [NO_BLOCK] * length, {}
        for index in self.needed(length):
            if (block := self.pool.index.find(blocks.hashes[index])) is not None:
                table[index] = block
            elif (block := self.group.host.index.find(blocks.hashes[index])) is not None:
                on_host[index] = block
        return Hit(table, on_host)

    @abstractmethod
    def num_to_start(self, match: PrefixMatch, num_tokens: int) -> int:
        """Returns how many blocks must be free, beyond its hits, for a sequence to start."""

    def take_hit(self, blocks: SequenceBlocks, hit: Hit) -> None:
        """Takes the cached blocks for a sequence, and onboards those that are on the host."""
        self.pool.share(live_blocks(hit.table))
        for index, block in enumerate(hit.table if blocks.retention_ranges else ()):
            if block != NO_BLOCK and (retention := blocks.retention(index, self._size)):
                self.pool.retain(block, retention)
        if host_blocks := list(hit.on_host.values()):
            self.group.host.share(host_blocks)
            for index, block in zip(hit.on_host, self.group.onboard(host_blocks), strict=True):
                hit.table[index] = block
            # Transfers run in order, so no later one can overwrite these before they are read.
            self.group.host.release(host_blocks, 0)

    @abstractmethod
    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, num_cached: int, num_tokens: int
    ) -> None:
        """Allocates for a sequence that has taken its hit. The counts are of tokens."""

    def fork(self, parent: SequenceBlocks, child: SequenceBlocks) -> list[int]:
        """Returns the table of a beam that continues from its parent's position."""
        self.pool.share(live_blocks(parent.tables[self.index]))
        return parent.tables[self.index][:]

    def publish(
        self,
        blocks: SequenceBlocks,
        index: int,
        block_hash: bytes,
        contents: Contents,
        retention: Retention | None,
    ) -> None:
        """Caches the block at that index, whose tokens the worker has reported as written."""
        table = blocks.tables[self.index]
        if index >= len(table) or (block := table[index]) == NO_BLOCK:
            return
        if self.group.cache(block, block_hash, contents, retention) != block:
            blocks.duplicates.add(index)

    def advance(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> None:
        """Follows a step's result, which has moved `blocks.num_written` on."""
        return

    def frees_blocks(self, start: int, end: int) -> bool:
        """Whether a sequence gives up blocks as it advances from one position to the other."""
        return False

    def finish(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> None:
        """Caches whatever was held back until the sequence ends or is preempted."""
        return

    def release(self, blocks: SequenceBlocks, last_step: int) -> None:
        """Gives up the sequence's blocks, which steps up to `last_step` may still touch."""
        self.pool.release(live_blocks(blocks.tables[self.index]), last_step)

    def owned(self, blocks: SequenceBlocks) -> list[int]:
        """Lists the device blocks that the sequence holds, for the check of invariants."""
        return live_blocks(blocks.tables[self.index])


class PagedCache(CacheKind):
    """A cache that has a block for every run of tokens, and a block table on the worker."""

    @abstractmethod
    def num_up_front(self, count: int) -> int:
        """Returns how many of the `count` blocks of a prompt are allocated as it starts."""

    @abstractmethod
    def num_to_finish(self, num_to_add: int, table: Sequence[int]) -> int:
        """Returns the most free blocks that are needed at once to add so many to a table."""

    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, num_cached: int, num_tokens: int
    ) -> None:
        table = blocks.tables[self.index]
        num_reused, num_known = -(-num_cached // self._size), -(-num_tokens // self._size)
        self.num_reused += num_reused
        self.num_missed += num_known - num_reused
        table += self.group.allocate(self.num_up_front(num_known - len(table)))

    def release(self, blocks: SequenceBlocks, last_step: int) -> None:
        # The sequence's later blocks are useless without the cached equals of its duplicates.
        # Releasing those in the duplicates' place makes them as recently used as the rest.
        table = blocks.tables[self.index]
        for index in blocks.duplicates:
            if index < blocks.num_published and table[index] != NO_BLOCK:
                equal = self.pool.index.find(blocks.hashes[index])
                if equal is not None:
                    self.pool.share([equal])
                    self.pool.release([table[index]], last_step)
                    table[index] = equal
        super().release(blocks, last_step)
