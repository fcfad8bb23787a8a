"""Sequences' blocks across all cache groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo_api.block_hash import adapter_hash, block_hashes, salt_hash
from scheduler_service.kv.block_pool import BlockPool


@dataclass(slots=True)
class SequenceBlocks:
    """One sequence's block tables. The hashes outlast a preemption; the rest does not."""

    salt: str = ""
    adapter_digest: str = ""
    marks: dict[int, bytes] = field(default_factory=dict)  # as `block_hashes` takes them
    hashes: list[bytes] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)  # by cache group
    num_blocks: int = 0  # in each table
    num_published: int = 0

    def without_tables(self) -> "SequenceBlocks":
        return SequenceBlocks(self.salt, self.adapter_digest, self.marks, self.hashes[:])

    @property
    def next_hash(self) -> bytes | None:
        """Of the block that it will publish next, if all of that block's tokens are known."""
        return self.hashes[self.num_published] if self.num_published < len(self.hashes) else None


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """Holds only until the pools next change."""

    tables: list[list[int]]
    num_tokens: int
    next_hash: bytes | None  # of the first block that it could have used and did not find


class KvManager:
    def __init__(self, root_hash: bytes, tokens_per_block: int, group_sizes: list[int]) -> None:
        self.tokens_per_block = tokens_per_block
        self.pools = [BlockPool(size) for size in group_sizes]
        # Totals of blocks, for sequences as they start.
        self.num_reused = self.num_missed = 0
        self._root_hash = root_hash

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    @property
    def num_free(self) -> int:
        return min(pool.num_free for pool in self.pools)

    @property
    def num_free_soon(self) -> int:
        """What will be free once the steps in flight have finished."""
        return min(pool.num_free + pool.num_draining for pool in self.pools)

    def match(
        self, blocks: SequenceBlocks, token_ids: Sequence[int], max_tokens: int | None = None
    ) -> PrefixMatch:
        """The prefix that every group has. It leaves the last token, whose logits are needed."""
        limit = (len(token_ids) - 1) // self.tokens_per_block
        self._extend_hashes(blocks, token_ids, limit)
        if max_tokens is not None:
            limit = min(limit, max_tokens // self.tokens_per_block)
        tables = [pool.match(blocks.hashes) for pool in self.pools]
        length = min(limit, *map(len, tables))
        return PrefixMatch(
            [table[:length] for table in tables],
            length * self.tokens_per_block,
            blocks.hashes[length] if length < limit else None,
        )

    def can_start(
        self,
        match: PrefixMatch,
        num_tokens: int,
        num_spare_blocks: int,
        *,
        counts_draining: bool = False,
    ) -> bool:
        needed = self.blocks_for(num_tokens - match.num_tokens) + num_spare_blocks
        return all(
            needed + pool.num_free_among(hits)
            <= pool.num_free + counts_draining * pool.num_draining
            for pool, hits in zip(self.pools, match.tables, strict=True)
        )

    def start(self, blocks: SequenceBlocks, match: PrefixMatch, num_tokens: int) -> int:
        """Returns how many blocks of each group were not in the match."""
        for pool, hits in zip(self.pools, match.tables, strict=True):
            pool.share(hits)
        blocks.tables = match.tables
        blocks.num_blocks = blocks.num_published = len(match.tables[0])
        num_missed = self.blocks_for(num_tokens) - blocks.num_blocks
        self.num_reused += blocks.num_blocks * len(self.pools)
        self.num_missed += num_missed * len(self.pools)
        self.grow(blocks, num_missed)
        return num_missed

    def share(self, source: SequenceBlocks, twin: SequenceBlocks) -> None:
        """All its blocks, even the last, which `unshare` must copy before either writes it."""
        for pool, table in zip(self.pools, source.tables, strict=True):
            pool.share(table)
        twin.tables = [table[:] for table in source.tables]
        twin.num_blocks, twin.num_published = source.num_blocks, source.num_published

    def is_shared(self, blocks: SequenceBlocks, position: int) -> bool:
        index = position // self.tokens_per_block
        return index < blocks.num_blocks and self.pools[0].is_shared(blocks.tables[0][index])

    def unshare(self, blocks: SequenceBlocks, position: int, step: int) -> list[tuple[int, int]]:
        """For each group, the block that the step must copy, and the new one that replaces it."""
        index, pairs = position // self.tokens_per_block, []
        for pool, table in zip(self.pools, blocks.tables, strict=True):
            pairs.append((table[index], pool.allocate(1)[0]))
            pool.release([table[index]], step)
            table[index] = pairs[-1][1]
        return pairs

    def grow(self, blocks: SequenceBlocks, count: int) -> None:
        for pool, table in zip(self.pools, blocks.tables, strict=True):
            table += pool.allocate(count)
        blocks.num_blocks += count

    def publish(self, blocks: SequenceBlocks, token_ids: Sequence[int], num_written: int) -> None:
        """Offers for reuse the full blocks among the tokens whose KV the worker has written."""
        num_full = num_written // self.tokens_per_block
        if num_full <= blocks.num_published:
            return
        self._extend_hashes(blocks, token_ids, num_full)
        for pool, table in zip(self.pools, blocks.tables, strict=True):
            for index in range(blocks.num_published, num_full):
                pool.publish(table[index], blocks.hashes[index])
        blocks.num_published = num_full

    def release(self, blocks: SequenceBlocks, last_step: int) -> None:
        for pool, table in zip(self.pools, blocks.tables, strict=True):
            pool.release(table, last_step)
        blocks.tables, blocks.num_blocks, blocks.num_published = [], 0, 0

    def finish_step(self, step_number: int) -> None:
        for pool in self.pools:
            pool.finish_step(step_number)

    def _extend_hashes(self, blocks: SequenceBlocks, token_ids: Sequence[int], count: int) -> None:
        hashes, size = blocks.hashes, self.tokens_per_block
        if len(hashes) < count:
            parent = hashes[-1] if hashes else self._first_parent(blocks)
            first = len(hashes) * size
            hashes += block_hashes(
                parent, token_ids[first : count * size], size, blocks.marks, first
            )

    def _first_parent(self, blocks: SequenceBlocks) -> bytes:
        return salt_hash(adapter_hash(self._root_hash, blocks.adapter_digest), blocks.salt)
