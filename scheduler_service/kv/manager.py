"""Sequences' blocks across all cache groups."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo_api.block_hash import short_block_hash
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1 import kv_pb2
from scheduler_service.kv.cross import CrossCache
from scheduler_service.kv.events import EventLog
from scheduler_service.kv.eviction import MAX_PRIORITY
from scheduler_service.kv.group import Group, OffloadRules
from scheduler_service.kv.partial import PartialMatch, find_partial
from scheduler_service.kv.pins import Pins
from scheduler_service.kv.sequence_blocks import NO_BLOCK, SequenceBlocks
from scheduler_service.kv.transfers import TransferLog

# By cache group: a block that a step must copy, and the block that gets the copy.
Copies = list[tuple[int, int]]

# Of a host pool. Blocks that nobody claims must leave room for those that are on their way.
_HOLD_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """Full blocks. It holds only until the pools next change."""

    tables: list[list[int]]  # NO_BLOCK where a block is not needed, or is on the host
    on_host: list[dict[int, int]]  # by group, from a place in the table to a host block
    num_tokens: int
    max_tokens: int  # that it was allowed
    next_hash: bytes | None  # of the first block that it could have used and did not find
    cross_hits: list[int] = field(default_factory=list)
    num_new_cross: int = 0  # blocks, if there are no hits


class Start(NamedTuple):
    num_tokens: int  # that need no computing, once the copies or the transfer are done
    copies: Copies
    transfer: int  # its number, or 0


class KvManager:
    def __init__(
        self,
        root_hash: bytes,
        tokens_per_block: int,
        specs: Sequence[kv_pb2.CacheGroup],
        settings: KvCacheSettings,
        *,
        max_step_tokens: int = 0,
        has_connector: bool = False,
        has_state: bool = False,
        cross_spec: kv_pb2.CacheGroup | None = None,
    ) -> None:
        # Recurrent state lies in slots, so blocks alone never make a prefix, and none is offered.
        self.has_state = has_state
        self.root_hash = root_hash
        self.tokens_per_block = size = tokens_per_block
        self.transfers = TransferLog()
        self.events = EventLog([s.window_tokens for s in specs], size, settings.kv_event_tokens)
        min_priority = (
            settings.kv_offload_min_priority if settings.block_reuse else MAX_PRIORITY + 1
        )
        rules = OffloadRules(min_priority, self.blocks_for(2 * max_step_tokens), has_connector)
        self.groups = [
            Group(index, spec, size, rules, self.transfers, self.events)
            for index, spec in enumerate(specs)
        ]
        self.pools = [group.device for group in self.groups]
        self.cross = CrossCache(root_hash, size, cross_spec) if cross_spec else None
        self.all_pools = [*self.pools, self.cross.pool] if self.cross else self.pools
        self.pins = Pins(self.pools, settings.kv_pin_share)
        # Prompts whose context phase is done, until another worker fetches them.
        self.holds = Pins([group.host for group in self.groups], _HOLD_SHARE)
        self.has_windows = any(group.window for group in self.groups)
        # Totals of blocks, for sequences as they start.
        self.num_reused = self.num_missed = 0
        self._settings = settings
        self._now = 0.0

    @property
    def num_allocations(self) -> tuple[int, int]:
        """Totals of blocks given out, and of those that held no cached prefix."""
        total = sum(pool.num_allocations for pool in self.pools)
        return total, total - sum(pool.num_evictions for pool in self.pools)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def match(
        self,
        blocks: SequenceBlocks,
        token_ids: Sequence[int],
        max_tokens: int | None = None,
        must_encode: bool = False,
    ) -> PrefixMatch:
        """The prefix that every group has. It leaves the last token, whose logits are needed."""
        size, most = self.tokens_per_block, 0 if self.has_state else len(token_ids) - 1
        blocks.extend_hashes(self.root_hash, token_ids, most // size, size)
        most = most if max_tokens is None else min(most, max_tokens)
        hashes, limit = blocks.hashes, most // size
        length = self.longest(hashes, limit, [group.has for group in self.groups])
        tables, on_host = [], []
        for group in self.groups:
            table, host_blocks = [NO_BLOCK] * length, {}
            for index in group.needed(length):
                if (block := group.device.offers.find(hashes[index])) is not None:
                    table[index] = block
                elif (block := group.host.offers.find(hashes[index])) is not None:
                    host_blocks[index] = block
            tables.append(table)
            on_host.append(host_blocks)
        next_hash = hashes[length] if length < limit else None
        cross_hits: list[int] = []
        num_new_cross = 0
        if self.cross:
            cross_hits = self.cross.find(blocks)
            if must_encode or not cross_hits:
                cross_hits, num_new_cross = [], len(blocks.cross_hashes)
                next_hash = None if must_encode else blocks.cross_hashes[0]
        return PrefixMatch(
            tables, on_host, length * size, most, next_hash, cross_hits, num_new_cross
        )

    def longest(
        self, hashes: Sequence[bytes], limit: int, has: Sequence[Callable[[bytes], bool]]
    ) -> int:
        """In blocks. Under a window, a shorter prefix needs other blocks, so it may take turns."""
        while True:
            length = limit
            for group, group_has in zip(self.groups, has, strict=True):
                length = group.longest(hashes, length, group_has)
            if length == limit or len(self.groups) == 1 or not self.has_windows:
                return length
            limit = length

    def can_start(
        self,
        match: PrefixMatch,
        num_tokens: int,
        spare: list[int],
        *,
        counts_draining: bool = False,
    ) -> bool:
        """`spare` is how many blocks of each group must be left."""
        for group, table, on_host, num_spare in zip(
            self.groups, match.tables, match.on_host, spare, strict=True
        ):
            hits = _live(table)
            num_new = self.blocks_for(num_tokens) - len(table)
            if group.window:
                num_new = min(num_new, max(group.num_window_blocks - len(hits) - len(on_host), 1))
            if not group.device.can_take(hits, num_new + len(on_host) + num_spare, counts_draining):
                return False
        return not self.cross or self.cross.pool.can_take(
            match.cross_hits, match.num_new_cross, counts_draining
        )

    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, token_ids: Sequence[int], step: int
    ) -> Start:
        """Groups with no window get blocks for all known tokens, and so never run short."""
        size, length = self.tokens_per_block, len(match.tables[0])
        blocks.tables, blocks.num_announced = match.tables, [0] * len(self.groups)
        blocks.num_published = min((min(own) for own in match.on_host if own), default=length)
        blocks.num_written = blocks.num_published * size
        for group, table, on_host in zip(self.groups, match.tables, match.on_host, strict=True):
            group.device.share(_live(table))
            group.host.share(on_host.values())
            for index, block in enumerate(table if blocks.retention_ranges else ()):
                if block != NO_BLOCK and (retention := blocks.retention(index, size)):
                    group.device.retain(block, retention)
        num_tokens, copies, transfer = match.num_tokens, [], 0
        if any(match.on_host):
            transfer = self._onboard(match)
        elif partial := self._partial(blocks, match, token_ids):
            num_tokens += partial.num_tokens
            copies = self._take_partial(blocks, partial, step)
        num_known = self.blocks_for(len(token_ids))
        self.num_reused += self.blocks_for(num_tokens) * len(self.groups)
        self.num_missed += (num_known - self.blocks_for(num_tokens)) * len(self.groups)
        for group, table in zip(self.groups, blocks.tables, strict=True):
            if not group.window:
                table += group.allocate(num_known - len(table))
        blocks.num_blocks = min(map(len, blocks.tables))
        if self.cross:
            self.cross.start(blocks, match.cross_hits, match.num_new_cross)
        return Start(num_tokens, copies, transfer)

    def has_room(
        self,
        blocks: SequenceBlocks,
        num_tokens: int,
        num_extra: int,
        *,
        counts_draining: bool = False,
    ) -> bool:
        """For so many tokens in all, and for some more blocks of each group."""
        length = self.blocks_for(num_tokens)
        return all(
            max(length - len(table), 0) + num_extra
            <= pool.num_free + counts_draining * pool.num_draining
            for pool, table in zip(self.pools, blocks.tables, strict=True)
        )

    def reach(self, blocks: SequenceBlocks, num_kept: int) -> int:
        """How many tokens it could have blocks for, with so many of each pool kept back."""
        return self.tokens_per_block * min(
            len(table) + max(pool.num_free - num_kept, 0)
            for pool, table in zip(self.pools, blocks.tables, strict=True)
        )

    def grow(self, blocks: SequenceBlocks, num_tokens: int) -> None:
        length = self.blocks_for(num_tokens)
        for group, table in zip(self.groups, blocks.tables, strict=True):
            if length > len(table):
                table += group.allocate(length - len(table))
        blocks.num_blocks = max(blocks.num_blocks, length)

    def share(self, source: SequenceBlocks, twin: SequenceBlocks) -> None:
        """All its blocks, even the last, which `unshare` must copy before either writes it."""
        for pool, table in zip(self.pools, source.tables, strict=True):
            pool.share(_live(table))
        twin.tables = [table[:] for table in source.tables]
        twin.num_announced, twin.num_blocks = [0] * len(self.groups), source.num_blocks
        twin.num_published, twin.num_written = source.num_published, source.num_written
        if self.cross:
            self.cross.share(source, twin)

    def is_shared(self, blocks: SequenceBlocks, position: int) -> bool:
        index = position // self.tokens_per_block
        return index < blocks.num_blocks and self.pools[0].is_shared(blocks.tables[0][index])

    def unshare(self, blocks: SequenceBlocks, position: int, step: int) -> Copies:
        index, copies = position // self.tokens_per_block, []
        for group, table in zip(self.groups, blocks.tables, strict=True):
            copies.append((table[index], group.allocate(1)[0]))
            group.device.release([table[index]], step)
            table[index] = copies[-1][1]
        return copies

    def publish(self, blocks: SequenceBlocks, token_ids: Sequence[int], num_written: int) -> None:
        """Offers the full blocks among the written tokens, and gives up those past their window."""
        size, root = self.tokens_per_block, self.root_hash
        blocks.num_written, num_full = num_written, num_written // size
        if blocks.is_cross_due and self.cross:
            self.cross.publish(blocks)
        if num_full > blocks.num_published and not self.has_state:
            blocks.extend_hashes(root, token_ids, num_full, size)
            for index in range(blocks.num_published, num_full):
                own_ids = token_ids[index * size : (index + 1) * size]
                self._publish_block(blocks, index, blocks.hashes[index], own_ids)
            blocks.num_published = num_full
        if self.has_windows:
            for group, table in zip(self.groups, blocks.tables, strict=True):
                index = end = min(group.first_live(num_written), len(table))
                while index > group.num_sink_blocks and table[index - 1] != NO_BLOCK:
                    index -= 1
                if index < end:
                    group.device.release(table[index:end][::-1], 0, is_chain=False)
                    table[index:end] = [NO_BLOCK] * (end - index)

    def pin(
        self, blocks: SequenceBlocks, token_ids: Sequence[int], seconds: float
    ) -> tuple[int, int]:
        """For a sequence that is about to end. Returns the pin's id and size, or zeros."""
        length = blocks.num_published if blocks.tables else len(blocks.hashes)
        last = [self._publish_short(blocks, token_ids)]
        found = [
            [
                block
                for block_hash in (*(blocks.hashes[index] for index in group.needed(length)), *last)
                if block_hash and (block := group.device.offers.find(block_hash)) is not None
            ]
            for group in self.groups
        ]
        pin_id = self.pins.add(blocks.salt, found, self._now + seconds)
        return pin_id, sum(map(len, found)) if pin_id else 0

    def release(self, blocks: SequenceBlocks, token_ids: Sequence[int], last_step: int) -> None:
        self._publish_short(blocks, token_ids)
        for pool, table in zip(self.pools, blocks.tables, strict=True):
            pool.release(_live(table), last_step)
        if self.cross:
            self.cross.pool.release(blocks.cross_table, last_step)
        blocks.clear()

    def finish_step(self, step_number: int) -> None:
        for pool in self.all_pools:
            pool.finish_step(step_number)

    def cool(self) -> None:
        """Starts copies to the host of the blocks that are next to be evicted."""
        self.transfers.seal()
        for group in self.groups:
            group.cool()

    def refresh(self, now: float) -> None:
        self._now = now
        for group in self.groups:
            group.device.refresh(now)
            group.host.refresh(now)
        self.pins.refresh(now)
        self.holds.refresh(now)

    def reset(self) -> None:
        for pins in (self.pins, self.holds):
            while pins:
                pins.end_oldest()
        for group in self.groups:
            group.reset()
        if self.cross:
            self.cross.group.reset()

    def check(self, sequences: Iterable[SequenceBlocks]) -> None:
        """Asserts the device pools' invariants, given every sequence that has a slot."""
        seated = list(sequences)
        tables = [blocks.tables for blocks in seated]
        if self.cross:
            self.cross.pool.check(block for blocks in seated for block in blocks.cross_table)
        for index, pool in enumerate(self.pools):
            pool.check([*self.pins.held(index), *(b for own in tables for b in _live(own[index]))])

    def _onboard(self, match: PrefixMatch) -> int:
        for group, table, on_host in zip(self.groups, match.tables, match.on_host, strict=True):
            host_blocks = list(on_host.values())
            for index, block in zip(on_host, group.onboard(host_blocks), strict=True):
                table[index] = block
            # Transfers run in order, so no later one can overwrite them first.
            group.host.release(host_blocks, 0)
        self.transfers.seal()
        return self.transfers.last_number

    def _partial(
        self, blocks: SequenceBlocks, match: PrefixMatch, token_ids: Sequence[int]
    ) -> PartialMatch | None:
        size, start, settings = self.tokens_per_block, match.num_tokens, self._settings
        key = blocks.sibling_key(self.root_hash, start // size, size)
        if not (key and settings.partial_reuse):
            return None
        wanted = token_ids[start : min(start + size - 1, match.max_tokens)]
        is_copied = settings.copy_on_partial_reuse
        partial = find_partial(self.pools, key, wanted, must_take_over=not is_copied)
        if partial and is_copied:
            # Until the copy has run, its source takes room too.
            num_new = self.blocks_for(len(token_ids) - start)
            for group, block in zip(self.groups, partial.blocks, strict=True):
                pool = group.device
                if (1 if group.window else num_new) + pool.is_free(block) > pool.num_free:
                    return None
        return partial

    def _take_partial(self, blocks: SequenceBlocks, partial: PartialMatch, step: int) -> Copies:
        for group, table, block in zip(self.groups, blocks.tables, partial.blocks, strict=True):
            group.device.share([block])
            table.append(block)
            if not self._settings.copy_on_partial_reuse:
                group.device.withdraw(block)
                group.await_transfers([block])
        if not self._settings.copy_on_partial_reuse:
            return []
        return self.unshare(blocks, blocks.num_written, step)

    def _publish_short(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> bytes:
        """Offers the last block if it is part full, and returns its hash. Or b""."""
        size, root, index = self.tokens_per_block, self.root_hash, blocks.num_published
        own_ids = token_ids[index * size : blocks.num_written]
        if self.has_state or not (own_ids and self._settings.partial_reuse):
            return b""
        # A twin may yet fill the block, or may have filled and offered it already.
        for pool, table in zip(self.pools, blocks.tables, strict=True):
            if pool.is_shared(table[index]) or pool.offers.hashes[table[index]]:
                return b""
        if not (key := blocks.sibling_key(root, index, size)):
            return b""
        block_hash = short_block_hash(key, own_ids)
        self._publish_block(blocks, index, block_hash, own_ids)
        return block_hash

    def _publish_block(
        self, blocks: SequenceBlocks, index: int, block_hash: bytes, token_ids: Sequence[int]
    ) -> None:
        size = self.tokens_per_block
        contents = blocks.contents(self.root_hash, index, token_ids, size)
        retention = blocks.retention(index, size) if blocks.retention_ranges else None
        for group, table in zip(self.groups, blocks.tables, strict=True):
            if table[index] != NO_BLOCK:
                group.publish(table[index], block_hash, contents, retention)


def _live(table: list[int]) -> list[int]:
    return [block for block in table if block != NO_BLOCK] if NO_BLOCK in table else table
