"""KV cache events and block hashes, in TensorRT-LLM's classes. A hash is a 128-bit integer."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import grpc

from octavo.executor.errors import ExecutorError
from octavo_api.block_hash import HASH_BYTES, short_block_hash
from octavo_api.errors import OctavoError
from octavo_api.v1 import kv_pb2 as pb
from octavo_api.v1.kv_pb2 import KvEventBatch

_START_SECONDS = 10.0


@dataclass(slots=True)
class UniqueToken:
    token_id: int


@dataclass(slots=True)
class KVCacheCreatedData:
    """The cache group is now empty. If it has no blocks at all, its worker is gone."""

    num_blocks_per_cache_level: list[int]


@dataclass(slots=True)
class KVCacheStoredBlockData:
    block_hash: int
    # This is empty unless the server has the setting kv_event_tokens.
    tokens: list[UniqueToken]
    adapter_digest: str
    cache_level: int
    priority: int


@dataclass(slots=True)
class KVCacheStoredData:
    """Newly cached blocks, each of which is the parent of the next."""

    parent_hash: int | None
    blocks: list[KVCacheStoredBlockData]


@dataclass(slots=True)
class KVCacheRemovedData:
    block_hashes: list[int]


@dataclass(slots=True)
class KVCacheEventDiff:
    old_value: int
    new_value: int


@dataclass(slots=True)
class KVCacheUpdatedData:
    block_hash: int
    cache_level: KVCacheEventDiff | None
    priority: KVCacheEventDiff | None


EventData = KVCacheCreatedData | KVCacheStoredData | KVCacheRemovedData | KVCacheUpdatedData


@dataclass(slots=True)
class KVCacheEvent:
    event_id: int
    data: EventData
    window_size: int
    worker: str
    group: int


@dataclass(slots=True)
class BlockKey:
    tokens: Sequence[int]

    @property
    def unique_tokens(self) -> list[UniqueToken]:
        return [UniqueToken(token_id) for token_id in self.tokens]


class BlockKeyHasher:
    @staticmethod
    def hash(block_key: BlockKey, parent_hash: int = 0) -> int:
        """Returns a block's hash. The parent of a first block is `Executor.get_root_hash()`."""
        if not 0 < parent_hash < 1 << 8 * HASH_BYTES:
            problem = "must be a block's hash, or Executor.get_root_hash() for a first block"
            raise ExecutorError.invalid("parent_hash", problem)
        return int.from_bytes(short_block_hash(parent_hash.to_bytes(HASH_BYTES), block_key.tokens))


def event_data(event: pb.KvEvent) -> Iterator[EventData]:
    """Splits one of the server's events, which may hold several chains of blocks or updates."""
    yield from _chains(event.stored.blocks)
    if event.removed.hashes:
        yield KVCacheRemovedData([int.from_bytes(each) for each in event.removed.hashes])
    for update in event.updated.updates:
        yield KVCacheUpdatedData(
            int.from_bytes(update.hash),
            _diff(update.old_cache_level, update.cache_level),
            _diff(update.old_priority, update.priority),
        )


def _chains(blocks: Sequence[pb.KvBlock]) -> list[KVCacheStoredData]:
    chains: list[KVCacheStoredData] = []
    for block in blocks:
        parent = int.from_bytes(block.parent_hash) if block.parent_hash else None
        if not chains or parent != chains[-1].blocks[-1].block_hash:
            chains.append(KVCacheStoredData(parent, []))
        chains[-1].blocks.append(
            KVCacheStoredBlockData(
                int.from_bytes(block.hash),
                [UniqueToken(token_id) for token_id in block.token_ids],
                block.adapter_digest,
                block.cache_level,
                block.priority,
            )
        )
    return chains


def _diff(old: int, new: int) -> KVCacheEventDiff | None:
    return None if old == new else KVCacheEventDiff(old, new)


class KVCacheEventManager:
    """Keeps a server's latest KV cache events until they are taken.

    Events are numbered from 0. A full buffer drops the oldest, which leaves a gap in the ids.
    """

    def __init__(self, batches: Iterable[KvEventBatch], max_entries: int, max_seq_len: int) -> None:
        self.max_kv_event_entries = max_entries
        self._max_seq_len = max_seq_len
        self._events: deque[KVCacheEvent] = deque(maxlen=max_entries)
        self._ids = itertools.count()
        # This holds each worker's attention window for each cache group.
        self._windows: dict[str, list[int]] = {}
        self._changed = threading.Condition()
        self._failure: OctavoError | None = None
        self._has_started = threading.Event()
        threading.Thread(target=self._read, args=(batches,), name="octavo-kv", daemon=True).start()
        # Wait for the snapshot, so that the first request's blocks arrive as events of their own.
        self._has_started.wait(_START_SECONDS)

    def get_latest_events(self, timeout_ms: float | None = None) -> list[KVCacheEvent]:
        """Waits for an event, and returns all that are buffered. Raises once no more can come."""
        seconds = timeout_ms and min(timeout_ms / 1000, threading.TIMEOUT_MAX / 2)
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._failure, seconds)
            if self._failure and not self._events:
                raise ExecutorError(self._failure.code, self._failure.message)
            events = list(self._events)
            self._events.clear()
            return events

    def _read(self, batches: Iterable[KvEventBatch]) -> None:
        failure = OctavoError(grpc.StatusCode.UNAVAILABLE, "the KV events have ended")
        try:
            for batch in batches:
                events = [
                    KVCacheEvent(
                        next(self._ids),
                        data,
                        self._windows[batch.worker][group],
                        batch.worker,
                        group,
                    )
                    for group, data in self._changes(batch)
                ]
                with self._changed:
                    self._events.extend(events)
                    self._changed.notify_all()
                if batch.ends_snapshot:
                    self._has_started.set()
        except OctavoError as error:
            failure = OctavoError(error.code, f"the KV events have ended: {error}")
        finally:
            self._has_started.set()
            with self._changed:
                self._failure = failure
                self._changed.notify_all()

    def _changes(self, batch: KvEventBatch) -> Iterator[tuple[int, EventData]]:
        if groups := batch.created.groups:
            self._windows[batch.worker] = [g.window_tokens or self._max_seq_len for g in groups]
            for index, group in enumerate(groups):
                num_host_blocks = group.num_host_blocks or group.max_grown_host_blocks
                yield index, KVCacheCreatedData([group.num_blocks, num_host_blocks])
        for event in batch.events:
            for data in event_data(event):
                yield event.group, data
        if batch.is_closed:
            for index in range(len(self._windows.get(batch.worker, ()))):
                yield index, KVCacheCreatedData([0, 0])
