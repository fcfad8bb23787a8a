"""One cache group's pools on the device and the host, and KV offloading between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo_api.v1 import kv_pb2
from scheduler_service.kv.block_pool import DEFAULT_RETENTION, BlockPool, Retention
from scheduler_service.kv.events import BlockState, EventLog
from scheduler_service.kv.prefix_index import Contents
from scheduler_service.kv.transfers import TransferLog

DEVICE, HOST = 0, 1
# Pinning memory is slower than evicting, so a growing host pool stays this many times further
# ahead of the evictions than eager offloading does.
_GROWTH_LEAD = 4
# A step takes only a few state snapshots, each as large as thousands of tokens' KV.
_MAX_SNAPSHOTS_AHEAD = 16


@dataclass(frozen=True)
class OffloadRules:
    min_priority: int
    # This many blocks are offloaded ahead of their eviction, so that no step waits for the copy.
    num_ahead: int
    # If set, every block goes to the host as soon as it is cached, and on to a connector.
    saves_all: bool


class CacheGroup:
    """A block may be in both pools. Readers of events see it once, at the faster level."""

    def __init__(
        self,
        index: int,
        spec: kv_pb2.CacheGroup,
        tokens_per_block: int,
        rules: OffloadRules,
        transfers: TransferLog,
        events: EventLog,
        seconds_per_turn: float,
    ) -> None:
        self.index = index
        self.spec = spec
        self.tokens_per_block = tokens_per_block
        self.device = BlockPool(spec.num_blocks, self, seconds_per_turn)
        self.host = BlockPool(
            spec.num_host_blocks or spec.max_grown_host_blocks,
            self,
            seconds_per_turn,
            starts_empty=not spec.num_host_blocks,
        )
        self.num_offloaded = self.num_onboarded = 0
        # These host blocks stay owned until the connector has saved them.
        self.unsaved: list[int] = []
        self._rules = rules
        self._transfers = transfers
        self._events = events
        self._has_host = self.host.max_blocks > 0
        self._num_ahead = min(rules.num_ahead, spec.num_blocks // 4)
        if spec.kind == kv_pb2.CACHE_KIND_STATE:
            self._num_ahead = min(self._num_ahead, _MAX_SNAPSHOTS_AHEAD)
        self._last_transfers = [0] * spec.num_blocks * self._has_host

    def has(self, block_hash: bytes) -> bool:
        return self.device.index.find(block_hash) is not None or (
            self._has_host and self.host.index.find(block_hash) is not None
        )

    def has_on_device(self, block_hash: bytes) -> bool:
        return self.device.index.find(block_hash) is not None

    def allocate(self, count: int) -> list[int]:
        blocks = self.device.allocate(count)
        self.await_transfers(blocks)
        return blocks

    def withdraw(self, blocks: list[int]) -> int:
        """Withdraws free device blocks, and returns the last transfer that touches them."""
        self.device.withdraw(blocks)
        self._transfers.seal()
        return max(self._last_transfers[block] for block in blocks) if self._has_host else 0

    def await_transfers(self, blocks: list[int]) -> None:
        """Makes the next step, which may write these blocks, wait for their transfers."""
        if self._has_host and blocks:
            latest = max(self._last_transfers[block] for block in blocks)
            self._transfers.awaited = max(self._transfers.awaited, latest)

    def cache(
        self, block: int, block_hash: bytes, contents: Contents, retention: Retention | None
    ) -> int:
        """Caches a written block unless an equal one is cached, and returns the cached block."""
        if (equal := self.device.index.find(block_hash)) is not None:
            if retention:
                self.device.retain(equal, retention)
            return equal
        on_host = self.host.index.find(block_hash) if self._has_host else None
        if retention is None:
            retention = DEFAULT_RETENTION if on_host is None else self.host.retention(on_host)
        self.device.cache(block, block_hash, contents, retention)
        if self._rules.saves_all and on_host is None:
            self._offload(block)
        return block

    def onboard(self, host_blocks: list[int]) -> list[int]:
        """Allocates device blocks, and queues a transfer that fills them from the host blocks."""
        blocks = self.device.allocate(len(host_blocks))
        for block, host_block in zip(blocks, host_blocks, strict=True):
            self._last_transfers[block] = self._transfers.add(self.index, False, block, host_block)
        self.num_onboarded += len(blocks)
        return blocks

    def stage(self, hashes: Sequence[bytes]) -> dict[bytes, int]:
        """Returns host blocks that hold those hashes once the queued transfers are complete.

        The caller owns the blocks. A hash that is not cached, or finds no room, is left out.
        """
        found = {block_hash: self.host.index.find(block_hash) for block_hash in hashes}
        # Owning these first keeps them from being evicted to make room for the rest.
        self.host.share(block for block in found.values() if block is not None)
        staged = {}
        for block_hash, host_block in found.items():
            block = self.device.index.find(block_hash)
            if host_block is not None:
                staged[block_hash] = host_block
            elif block is not None and self.host.num_free:
                staged[block_hash] = self._copy_to_host(block)
        return staged

    def offload_eagerly(self) -> None:
        """Copies to the host the blocks that are next in line for eviction."""
        while self.host.num_blocks and self.device.num_ready < self._num_ahead:
            if (block := self.device.order.mark_next_offloaded()) is None:
                return
            self._offload(block)

    def wanted_host_blocks(self) -> int:
        """Returns the size that the host pool needs for the evictions that may soon come."""
        host, lead = self.host, _GROWTH_LEAD * self._num_ahead
        num_lacking = lead - self.device.num_empty - host.num_empty
        return min(host.num_blocks + max(num_lacking, 0), host.max_blocks)

    def reset(self) -> None:
        for pool in (self.host, self.device):
            for block, block_hash in enumerate(pool.index.hashes):
                if block_hash:
                    pool.uncache(block)

    def block_states(self) -> Iterator[BlockState]:
        """Lists the blocks cached as of this call, which only copies flat lists and is quick."""
        copies = [
            (pool.index.hashes[:], pool.index.contents[:], pool.priorities[:])
            for pool in (self.device, self.host)
        ]

        def states() -> Iterator[BlockState]:
            seen = {b""}
            for level, columns in enumerate(copies):
                for block_hash, contents, priority in zip(*columns, strict=True):
                    if block_hash not in seen:
                        if self._has_host:
                            seen.add(block_hash)
                        yield block_hash, contents, level, priority

        return states()

    def before_eviction(self, pool: BlockPool, block: int) -> None:
        if pool is self.device and self._has_host:
            self._offload(block)

    def before_drop(self, pool: BlockPool, block: int) -> None:
        if self._events.is_on:
            block_hash, other = pool.index.hashes[block], self._other_state(pool, block)
            if other is None:
                self._events.removed(self.index, block_hash)
            elif pool is self.device:
                self._events.updated(self.index, block_hash, self._state(pool, block), other)

    def after_caching(self, pool: BlockPool, block: int) -> None:
        if self._events.is_on:
            block_hash, other = pool.index.hashes[block], self._other_state(pool, block)
            state = self._state(pool, block)
            if other is None:
                self._events.stored(self.index, (block_hash, pool.index.contents[block], *state))
            elif pool is self.device:
                self._events.updated(self.index, block_hash, other, state)

    def after_priority(self, pool: BlockPool, block: int, old_priority: int) -> None:
        if self._events.is_on and (pool is self.device or not self._other_state(pool, block)):
            state = self._state(pool, block)
            old = (state[0], old_priority)
            self._events.updated(self.index, pool.index.hashes[block], old, state)

    def _state(self, pool: BlockPool, block: int) -> tuple[int, int]:
        return (DEVICE if pool is self.device else HOST), pool.priorities[block]

    def _other_state(self, pool: BlockPool, block: int) -> tuple[int, int] | None:
        other = self.host if pool is self.device else self.device
        equal = other.index.find(pool.index.hashes[block])
        return None if equal is None else self._state(other, equal)

    def _offload(self, block: int) -> None:
        device, host = self.device, self.host
        block_hash, contents = device.index.hashes[block], device.index.contents[block]
        retention = device.retention(block)
        if (host_block := host.index.find(block_hash)) is not None:
            # Otherwise a conversation's start would be evicted before its later turns' blocks.
            host.order.favour([host_block], device.order.levels[block])
            host.retain(host_block, retention)
            return
        is_full = len(contents[2]) == 4 * self.tokens_per_block
        if not (is_full and host.num_free and retention.priority >= self._rules.min_priority):
            return
        host_block = self._copy_to_host(block)
        # A slow connector may hold half of the host pool, and then blocks go unsaved.
        if self._rules.saves_all and 2 * host.num_free >= host.num_blocks - 1:
            self.unsaved.append(host_block)
        else:
            host.release([host_block], 0)

    def _copy_to_host(self, block: int) -> int:
        """Queues the block's transfer to a new host block, which the caller then owns."""
        index, (host_block,) = self.device.index, self.host.allocate(1)
        retention = self.device.retention(block)
        self.host.cache(host_block, index.hashes[block], index.contents[block], retention)
        self._last_transfers[block] = self._transfers.add(self.index, True, block, host_block)
        self.host.order.favour([host_block], self.device.order.levels[block])
        self.num_offloaded += 1
        return host_block
