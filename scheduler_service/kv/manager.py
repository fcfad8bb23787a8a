"""The KV cache manager: prefix caching and block allocation across all of a model's caches."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import NamedTuple, TypeVar

from octavo_api.block_hash import short_block_hash
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1 import kv_pb2
from scheduler_service.kv.events import EventLog
from scheduler_service.kv.eviction import MAX_PRIORITY
from scheduler_service.kv.group import CacheGroup, OffloadRules
from scheduler_service.kv.hints import RetentionHints
from scheduler_service.kv.kinds import make_kinds
from scheduler_service.kv.kinds.base import CacheKind, HasBlock, PagedCache
from scheduler_service.kv.match import PrefixMatch
from scheduler_service.kv.partial import PartialMatch, find_partial
from scheduler_service.kv.pins import Pins
from scheduler_service.kv.sequence_blocks import SequenceBlocks, live_blocks
from scheduler_service.kv.transfers import TransferLog

# For each paged cache group, this has a block that a step must copy and the block that it fills.
Copies = list[tuple[int, int]]

# Prompts that wait for another worker to claim them may take this share of a host pool. The rest
# is left for the blocks that are being transferred.
_HOLD_SHARE = 0.5

_Kind = TypeVar("_Kind", bound=CacheKind)


class Start(NamedTuple):
    # This many tokens need no computing, once the copies or the transfer are done.
    num_tokens: int
    copies: Copies
    transfer: int  # its number, or 0


class KvManager:
    """Applies each operation on a sequence to every cache kind. The kinds hold the differences."""

    def __init__(
        self,
        root_hash: bytes,
        tokens_per_block: int,
        specs: Sequence[kv_pb2.CacheGroup],
        settings: KvCacheSettings,
        *,
        max_step_tokens: int = 0,
        has_connector: bool = False,
        unlisted_specs: Sequence[kv_pb2.CacheGroup] = (),
    ) -> None:
        """`unlisted_specs` are caches outside the prefix tree, which have no tiers or events."""
        self.root_hash = root_hash
        self.tokens_per_block = size = tokens_per_block
        self.transfers = TransferLog()
        self.events = EventLog([s.window_tokens for s in specs], size, settings.kv_event_tokens)
        silent = EventLog([], size, has_tokens=False)
        min_priority = (
            settings.kv_offload_min_priority if settings.block_reuse else MAX_PRIORITY + 1
        )
        rules = OffloadRules(min_priority, self.blocks_for(2 * max_step_tokens), has_connector)
        logged = [(it, self.events) for it in specs] + [(it, silent) for it in unlisted_specs]
        groups = [
            CacheGroup(
                index, spec, size, rules, self.transfers, events, settings.kv_seconds_per_turn
            )
            for index, (spec, events) in enumerate(logged)
        ]
        self.kinds = make_kinds(groups, root_hash)
        self.all_pools = [group.device for group in groups]
        # The listed kinds are the worker's cache groups, as events and transfers number them.
        self.listed, self.groups = self.kinds[: len(specs)], groups[: len(specs)]
        # The paged kinds are the first of those.
        self.paged = [kind for kind in self.kinds if isinstance(kind, PagedCache)]
        self.pools = [kind.pool for kind in self.paged]
        self.pins = Pins([group.device for group in self.groups], settings.kv_pin_share)
        # These keep prompts whose context phase is done until another worker fetches them.
        self.holds = Pins([group.host for group in self.groups], _HOLD_SHARE)
        self._hints = [
            RetentionHints(pool, settings.kv_pin_share, settings.kv_seconds_per_turn)
            for pool in self.all_pools
        ]
        self._following = [kind for kind in self.kinds if kind.follows_steps]
        # If this is false, `publish` has work to do only when a block has been filled.
        self.follows_tokens = bool(self._following)
        self._has_partial_reuse = settings.partial_reuse and all(
            kind.allows_partial_reuse for kind in self.kinds
        )
        self._copies_partial_blocks = settings.copy_on_partial_reuse
        self.now = 0.0

    @property
    def num_allocations(self) -> tuple[int, int]:
        """How many paged blocks have been allocated, and how many of those evicted nothing."""
        total = num_evictions = 0
        for pool in self.pools:
            total += pool.num_allocations
            num_evictions += pool.num_evictions
        return total, total - num_evictions

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def kind(self, wanted: type[_Kind]) -> _Kind | None:
        """Returns the model's cache of that class, if it has one."""
        return next((kind for kind in self.kinds if isinstance(kind, wanted)), None)

    def match(
        self,
        blocks: SequenceBlocks,
        token_ids: Sequence[int],
        max_tokens: int | None = None,
        must_encode: bool = False,
    ) -> PrefixMatch:
        """Finds the longest cached prefix. It omits the last token, whose logits are needed."""
        size, most = self.tokens_per_block, len(token_ids) - 1
        blocks.extend_hashes(self.root_hash, token_ids, most // size, size)
        most = most if max_tokens is None else min(most, max_tokens)
        length = self.longest(blocks.hashes, most // size)
        next_hash = blocks.hashes[length] if length < most // size else None
        match = PrefixMatch(length * size, most, blocks.num_encoder_tokens, must_encode, next_hash)
        match.hits = [kind.match(blocks, match) for kind in self.kinds]
        return match

    def longest(self, hashes: Sequence[bytes], limit: int, has: Sequence[HasBlock] = ()) -> int:
        """Returns the most blocks, up to `limit`, from which every cache group can continue.

        `has` tells what each group has. By default that is its blocks on the device and the host.
        """
        lookups = zip(self.listed, has or [group.has for group in self.groups], strict=True)
        # A shorter prefix may need other blocks of a group, so they are asked until all agree.
        num_agreed = 0
        for kind, kind_has in cycle(lookups):
            length = kind.longest(hashes, limit, kind_has)
            num_agreed, limit = (num_agreed + 1 if length == limit else 1), length
            if num_agreed == len(self.listed):
                break
        return limit

    def num_cached_tokens(self, hashes: Sequence[bytes]) -> int:
        return self.longest(hashes, len(hashes)) * self.tokens_per_block

    def can_start(
        self,
        match: PrefixMatch,
        num_tokens: int,
        spare: list[int],
        *,
        counts_draining: bool = False,
    ) -> bool:
        """Whether a sequence fits, and leaves `spare` blocks free in each paged group."""
        for kind, hit in zip(self.kinds, match.hits, strict=True):
            num_new = kind.num_to_start(match, num_tokens) + len(hit.on_host)
            num_spare = spare[kind.index] if kind.index < len(spare) else 0
            if not kind.pool.can_take(live_blocks(hit.table), num_new + num_spare, counts_draining):
                return False
        return True

    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, token_ids: Sequence[int], step: int
    ) -> Start:
        """Gives a sequence its cached prefix, and the blocks that each kind allocates up front."""
        size = self.tokens_per_block
        blocks.tables, blocks.num_announced = [it.table for it in match.hits], [0] * len(self.paged)
        # Blocks from the host are published on the device once their transfer is complete.
        first_on_host = [min(hit.on_host) for hit in match.hits if hit.on_host]
        blocks.num_published = min(first_on_host, default=match.num_tokens // size)
        blocks.num_written = blocks.num_published * size
        for kind, hit in zip(self.kinds, match.hits, strict=True):
            kind.take_hit(blocks, hit)
        num_cached, copies, transfer = match.num_tokens, [], 0
        if first_on_host:
            self.transfers.seal()
            transfer = self.transfers.last_number
        elif partial := self._find_partial(blocks, match, token_ids):
            num_cached += partial.num_tokens
            copies = self._take_partial(blocks, partial, step)
        for kind in self.kinds:
            kind.start(blocks, match, num_cached, len(token_ids))
        blocks.num_blocks = min(map(len, blocks.tables[: len(self.paged)]))
        return Start(num_cached, copies, transfer)

    def has_room(
        self,
        blocks: SequenceBlocks,
        num_tokens: int,
        num_extra: int,
        *,
        counts_draining: bool = False,
    ) -> bool:
        """Whether a sequence can grow to `num_tokens` and leave `num_extra` blocks in each pool."""
        length = self.blocks_for(num_tokens)
        for pool, table in zip(self.pools, blocks.tables, strict=False):
            num_free = pool.num_free + pool.num_draining if counts_draining else pool.num_free
            if max(length - len(table), 0) + num_extra > num_free:
                return False
        return True

    def max_tokens(self, blocks: SequenceBlocks, num_kept: int) -> int:
        """Returns the length that a sequence could grow to, if each pool kept so many blocks."""
        return self.tokens_per_block * min(
            len(table) + max(pool.num_free - num_kept, 0)
            for pool, table in zip(self.pools, blocks.tables, strict=False)
        )

    def grow(self, blocks: SequenceBlocks, num_tokens: int) -> None:
        length = self.blocks_for(num_tokens)
        for kind, table in zip(self.paged, blocks.tables, strict=False):
            if length > len(table):
                table += kind.group.allocate(length - len(table))
        blocks.num_blocks = max(blocks.num_blocks, length)

    def frees_blocks(self, start: int, end: int) -> bool:
        """Whether a sequence gives up blocks as it advances from one position to the other."""
        return bool(self._following) and any(it.frees_blocks(start, end) for it in self._following)

    def fork(self, parent: SequenceBlocks, child: SequenceBlocks) -> None:
        """Shares all of the parent's blocks. The last needs `copy_on_write` before it changes."""
        child.tables = [kind.fork(parent, child) for kind in self.kinds]
        child.num_announced, child.num_blocks = [0] * len(self.paged), parent.num_blocks
        child.num_published, child.num_written = parent.num_published, parent.num_written

    def num_unshared(self, blocks: SequenceBlocks) -> list[int]:
        """Counts, for each paged group, the blocks that the sequence alone owns."""
        return [
            pool.num_unshared(live_blocks(table))
            for pool, table in zip(self.pools, blocks.tables, strict=False)
        ]

    def is_shared(self, blocks: SequenceBlocks, position: int) -> bool:
        index = position // self.tokens_per_block
        return index < blocks.num_blocks and self.pools[0].is_shared(blocks.tables[0][index])

    def copy_on_write(self, blocks: SequenceBlocks, position: int, step: int) -> Copies:
        """Replaces the shared blocks at a position with new ones, which the step must fill."""
        index, copies = position // self.tokens_per_block, []
        for kind, table in zip(self.paged, blocks.tables, strict=False):
            copies.append((table[index], kind.group.allocate(1)[0]))
            kind.pool.release([table[index]], step)
            table[index] = copies[-1][1]
        return copies

    def publish(self, blocks: SequenceBlocks, token_ids: Sequence[int], num_written: int) -> None:
        """Caches the full blocks among the tokens that the worker has reported as written."""
        size = self.tokens_per_block
        blocks.num_written, num_full = num_written, num_written // size
        if num_full > blocks.num_published:
            blocks.extend_hashes(self.root_hash, token_ids, num_full, size)
            for index in range(blocks.num_published, num_full):
                own_ids = token_ids[index * size : (index + 1) * size]
                self._publish_block(blocks, index, blocks.hashes[index], own_ids)
            blocks.num_published = num_full
        for kind in self._following:
            kind.advance(blocks, token_ids)

    def pin(
        self, blocks: SequenceBlocks, token_ids: Sequence[int], seconds: float
    ) -> tuple[int, int]:
        """Pins the blocks of a sequence that is about to end.

        Returns the pin's id and its number of blocks, or zeros if it does not fit.
        """
        short_hash = self._finish(blocks, token_ids)
        on_device = [group.has_on_device for group in self.groups]
        limit = blocks.num_published if blocks.tables else len(blocks.hashes)
        lengths = {
            self.longest(blocks.hashes, min(it, limit), on_device)
            for it in (limit, *blocks.snapshot_lengths)
        }
        found = []
        for kind in self.listed:
            indices = sorted({index for length in lengths for index in kind.needed(length)})
            hashes = filter(None, (*(blocks.hashes[index] for index in indices), short_hash))
            found.append(
                [block for it in hashes if (block := kind.pool.index.find(it)) is not None]
            )
        pin_id = self.pins.add(blocks.salt, found, self.now + seconds)
        return pin_id, sum(map(len, found)) if pin_id else 0

    def release(self, blocks: SequenceBlocks, token_ids: Sequence[int], last_step: int) -> None:
        """Gives up a sequence's blocks, which steps up to `last_step` may still touch."""
        self._finish(blocks, token_ids)
        for kind in self.kinds:
            if blocks.num_earlier_turns:
                kind.pool.order.favour(kind.owned(blocks), blocks.num_earlier_turns)
            if blocks.has_retention_hint:
                self._hints[kind.index].apply(blocks.salt, kind.owned(blocks), self.now)
            kind.release(blocks, last_step)
        blocks.clear()

    def finish_step(self, step_number: int) -> None:
        for pool in self.all_pools:
            pool.finish_step(step_number)

    def offload_eagerly(self) -> None:
        """Starts copying to the host the blocks that are next in line for eviction."""
        self.transfers.seal()
        for group in self.groups:
            group.offload_eagerly()

    def refresh(self, now: float) -> None:
        """Sets the clock, which ends the retentions, pins and holds that have run out."""
        self.now = now
        for group in self.groups:
            group.device.refresh(now)
            group.host.refresh(now)
        self.pins.refresh(now)
        self.holds.refresh(now)

    def reset(self) -> None:
        """Empties the prefix cache, and ends every pin and hold."""
        for pins in (self.pins, self.holds):
            while pins:
                pins.end_oldest()
        for kind in self.kinds:
            kind.group.reset()

    def check(self, sequences: Iterable[SequenceBlocks]) -> None:
        """Asserts the device pools' invariants, given every running sequence."""
        running = list(sequences)
        for kind in self.kinds:
            pinned = self.pins.held(kind.index) if kind in self.listed else []
            kind.pool.check([*pinned, *(block for it in running for block in kind.owned(it))])

    def _find_partial(
        self, blocks: SequenceBlocks, match: PrefixMatch, token_ids: Sequence[int]
    ) -> PartialMatch | None:
        size, start, is_copied = (
            self.tokens_per_block,
            match.num_tokens,
            self._copies_partial_blocks,
        )
        key = blocks.sibling_key(self.root_hash, start // size, size)
        if not (key and self._has_partial_reuse):
            return None
        wanted = token_ids[start : min(start + size - 1, match.max_tokens)]
        partial = find_partial(self.pools, key, wanted, must_take_over=not is_copied)
        if partial and is_copied:
            # Until the copy has run, its source takes room too.
            num_new = self.blocks_for(len(token_ids) - start)
            for kind, block in zip(self.paged, partial.blocks, strict=True):
                num_taken = max(kind.num_up_front(num_new), 1) + kind.pool.is_free(block)
                if num_taken > kind.pool.num_free:
                    return None
        return partial

    def _take_partial(self, blocks: SequenceBlocks, partial: PartialMatch, step: int) -> Copies:
        for kind, block in zip(self.paged, partial.blocks, strict=True):
            kind.pool.share([block])
            blocks.tables[kind.index].append(block)
            if not self._copies_partial_blocks:
                kind.pool.uncache(block)
                kind.group.await_transfers([block])
        if not self._copies_partial_blocks:
            return []
        return self.copy_on_write(blocks, blocks.num_written, step)

    def _finish(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> bytes:
        """Caches what a sequence has held back until its end.

        That includes its last block if it is part full, whose hash is returned, or else b"".
        """
        for kind in self.kinds:
            kind.finish(blocks, token_ids)
        size, index = self.tokens_per_block, blocks.num_published
        # A duplicate's cached equal may have been evicted since, which would break the prefix.
        for it in [it for it in blocks.duplicates if it < index]:
            self._publish_block(
                blocks, it, blocks.hashes[it], token_ids[it * size : (it + 1) * size]
            )
        own_ids = token_ids[index * size : blocks.num_written]
        if not (own_ids and self._has_partial_reuse):
            return b""
        # Another beam may yet fill the block, or may have filled and cached it already.
        for pool, table in zip(self.pools, blocks.tables, strict=False):
            if pool.is_shared(table[index]) or pool.index.hashes[table[index]]:
                return b""
        if not (key := blocks.sibling_key(self.root_hash, index, size)):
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
        for kind in self.listed:
            kind.publish(blocks, index, block_hash, contents, retention)
