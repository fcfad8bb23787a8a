"""One cache group: its window, and its pools on the device and the host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from octavo_api.v1 import kv_pb2
from scheduler_service.kv.block_pool import BlockPool, Retention
from scheduler_service.kv.events import BlockState, EventLog
from scheduler_service.kv.offers import Contents
from scheduler_service.kv.transfers import TransferLog

DEVICE, HOST = 0, 1


@dataclass(frozen=True)
class OffloadRules:
    min_priority: int
    # So many blocks are copied ahead of their eviction, so that no step waits for the copy.
    num_ahead: int
    # Every block goes to the host as it is written, and on to a connector.
    saves_all: bool


class Group:
    """A block may be in both pools. Readers of events see it once, at the faster level."""

    def __init__(
        self,
        index: int,
        spec: kv_pb2.CacheGroup,
        tokens_per_block: int,
        rules: OffloadRules,
        transfers: TransferLog,
        events: EventLog,
    ) -> None:
        self.spec = spec
        self.window = spec.window_tokens
        self.num_sink_blocks = -(-spec.sink_tokens // tokens_per_block)
        # What a sequence holds between steps, if it has a window.
        self.num_window_blocks = self.num_sink_blocks + -(-self.window // tokens_per_block) + 1
        self.device = BlockPool(spec.num_blocks, self)
        self.host = BlockPool(spec.num_host_blocks, self)
        self.num_offloaded = self.num_onboarded = 0
        self.unsaved: list[int] = []  # host blocks, owned until the connector is done with them
        self._index = index
        self._size = tokens_per_block
        self._rules = rules
        self._transfers = transfers
        self._events = events
        self._has_host = spec.num_host_blocks > 0
        self._last_transfers = [0] * spec.num_blocks * self._has_host

    def first_live(self, position: int) -> int:
        """The first block after the sinks that a query at this position, or later, can see."""
        first_key = max(position - self.window + 1, 0) if self.window else 0
        return max(first_key // self._size, self.num_sink_blocks)

    def needed(self, length: int) -> Iterator[int]:
        """The blocks of a prefix that a sequence needs, to go on from its end."""
        first = self.first_live(length * self._size)
        return chain(range(min(self.num_sink_blocks, length)), range(first, length))

    def has(self, block_hash: bytes) -> bool:
        return self.device.offers.find(block_hash) is not None or (
            self._has_host and self.host.offers.find(block_hash) is not None
        )

    def longest(self, hashes: Sequence[bytes], limit: int, has: Callable[[bytes], bool]) -> int:
        """The longest prefix, of at most `limit` blocks, whose needed blocks are all there."""
        num_leading = min(self.num_sink_blocks, limit) if self.window else limit
        for index in range(num_leading):
            if not has(hashes[index]):
                return index
        length, index = limit, limit - 1
        while self.window and index >= self.first_live(length * self._size):
            if not has(hashes[index]):
                length = index
            index -= 1
        return length

    def allocate(self, count: int) -> list[int]:
        blocks = self.device.allocate(count)
        self.await_transfers(blocks)
        return blocks

    def await_transfers(self, blocks: list[int]) -> None:
        """The next step may write these."""
        if self._has_host and blocks:
            latest = max(self._last_transfers[block] for block in blocks)
            self._transfers.awaited = max(self._transfers.awaited, latest)

    def publish(
        self, block: int, block_hash: bytes, contents: Contents, retention: Retention | None
    ) -> None:
        """Offers a written block. If an equal one is on offer, only its retention can change."""
        if (twin := self.device.offers.find(block_hash)) is not None:
            if retention:
                self.device.retain(twin, retention)
            return
        on_host = self.host.offers.find(block_hash) if self._has_host else None
        if retention is None:
            retention = Retention() if on_host is None else self.host.retention(on_host)
        self.device.offer(block, block_hash, contents, retention)
        if self._rules.saves_all and on_host is None:
            self._offload(block)

    def onboard(self, host_blocks: list[int]) -> list[int]:
        """Device blocks that a transfer will fill from those, which the caller owns."""
        blocks = self.device.allocate(len(host_blocks))
        for block, host_block in zip(blocks, host_blocks, strict=True):
            self._last_transfers[block] = self._transfers.add(self._index, False, block, host_block)
        self.num_onboarded += len(blocks)
        return blocks

    def stage(self, hashes: Sequence[bytes]) -> dict[bytes, int]:
        """Host blocks that have those contents, or will after the transfers so far.

        The caller owns them. What is not cached, or finds no room, is left out.
        """
        found = {block_hash: self.host.offers.find(block_hash) for block_hash in hashes}
        # Room for the rest must not come from these.
        self.host.share(block for block in found.values() if block is not None)
        staged = {}
        for block_hash, host_block in found.items():
            block = self.device.offers.find(block_hash)
            if host_block is not None:
                staged[block_hash] = host_block
            elif block is not None and self.host.num_free:
                staged[block_hash] = self._copy_to_host(block)
        return staged

    def cool(self) -> None:
        num_ahead = min(self._rules.num_ahead, self.device.num_blocks // 4) * self._has_host
        while self.device.num_ready < num_ahead and (block := self.device.order.cool()) is not None:
            self._offload(block)

    def reset(self) -> None:
        for pool in (self.host, self.device):
            for block, block_hash in enumerate(pool.offers.hashes):
                if block_hash:
                    pool.withdraw(block)

    def snapshot(self) -> Iterator[BlockState]:
        """The state as of this call. Only flat lists are copied now, so it takes a few ms."""
        copies = [
            (pool.offers.hashes[:], pool.offers.contents[:], pool.priorities[:])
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
            block_hash, other = pool.offers.hashes[block], self._other_state(pool, block)
            if other is None:
                self._events.removed(self._index, block_hash)
            elif pool is self.device:
                self._events.updated(self._index, block_hash, self._state(pool, block), other)

    def after_offer(self, pool: BlockPool, block: int) -> None:
        if self._events.is_on:
            block_hash, other = pool.offers.hashes[block], self._other_state(pool, block)
            state = self._state(pool, block)
            if other is None:
                self._events.stored(self._index, (block_hash, pool.offers.contents[block], *state))
            elif pool is self.device:
                self._events.updated(self._index, block_hash, other, state)

    def after_priority(self, pool: BlockPool, block: int, old_priority: int) -> None:
        if self._events.is_on and (pool is self.device or not self._other_state(pool, block)):
            state = self._state(pool, block)
            old = (state[0], old_priority)
            self._events.updated(self._index, pool.offers.hashes[block], old, state)

    def _state(self, pool: BlockPool, block: int) -> tuple[int, int]:
        return (DEVICE if pool is self.device else HOST), pool.priorities[block]

    def _other_state(self, pool: BlockPool, block: int) -> tuple[int, int] | None:
        other = self.host if pool is self.device else self.device
        twin = other.offers.find(pool.offers.hashes[block])
        return None if twin is None else self._state(other, twin)

    def _offload(self, block: int) -> None:
        device, host = self.device, self.host
        block_hash, contents = device.offers.hashes[block], device.offers.contents[block]
        retention = device.retention(block)
        if (host_block := host.offers.find(block_hash)) is not None:
            host.retain(host_block, retention)
            return
        is_full = len(contents[2]) == 4 * self._size
        if not (is_full and host.num_free and retention.priority >= self._rules.min_priority):
            return
        host_block = self._copy_to_host(block)
        # A slow connector may hold half of the host pool, and then blocks go unsaved.
        if self._rules.saves_all and 2 * host.num_free >= host.num_blocks - 1:
            self.unsaved.append(host_block)
        else:
            host.release([host_block], 0)

    def _copy_to_host(self, block: int) -> int:
        """Returns a host block, which the caller owns."""
        offers, (host_block,) = self.device.offers, self.host.allocate(1)
        retention = self.device.retention(block)
        self.host.offer(host_block, offers.hashes[block], offers.contents[block], retention)
        self._last_transfers[block] = self._transfers.add(self._index, True, block, host_block)
        self.num_offloaded += 1
        return host_block
