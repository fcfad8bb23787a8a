"""Delivers the workers' KV events to subscribers, each of which starts from a snapshot."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

from octavo_api.v1 import kv_pb2 as pb
from octavo_api.wire.limits import KV_EVENT_FORMAT_VERSION
from scheduler_service.kv.events import BlockState, EventLog
from scheduler_service.kv.manager import KvManager

# A subscriber that falls further behind than this gets snapshots in place of what it missed.
_MAX_QUEUED_BYTES = 32 << 20
_BYTES_PER_BATCH = 512  # A queued batch takes this much memory besides its contents.
_MAX_ADAPTER_NAMES = 1 << 14


class Snapshot(NamedTuple):
    """A cache's state at one moment. It is encoded part by part, as a reader takes it."""

    created: pb.KvCreated
    log: EventLog
    next_event_id: int
    blocks: Iterable[tuple[int, BlockState]]  # each with its group

    @classmethod
    def of(cls, kv: KvManager) -> "Snapshot":
        copies = [group.block_states() for group in kv.groups]
        created = pb.KvCreated(
            groups=[group.spec for group in kv.groups],
            tokens_per_block=kv.tokens_per_block,
            root_hash=kv.root_hash,
        )
        blocks = ((index, state) for index, copy in enumerate(copies) for state in copy)
        return cls(created, kv.events, kv.events.next_event_id, blocks)

    def parts(self) -> Iterator[pb.KvEventBatch]:
        first, last = pb.KvEventBatch(created=self.created), pb.KvEventBatch(ends_snapshot=True)
        for part, batch in enumerate(chain([first], self.log.describe(self.blocks), [last])):
            batch.snapshot_part, batch.next_event_id = part, self.next_event_id
            yield batch


class EventSource(Protocol):
    """The cache of one worker under one lease, in this process or in an engine process."""

    address: str
    epoch: int

    @property
    def next_event_id(self) -> int: ...

    def set_recording(self, has_readers: bool) -> None: ...

    def take_events(self) -> list[pb.KvEventBatch]: ...

    def take_snapshot(self, on_taken: Callable[[Snapshot | None], None]) -> None:
        """Calls back after every earlier event and before any later one, or with None if closed."""


class EventSink(Protocol):
    """What an engine tells of its cache."""

    def open(self, worker: str, epoch: int, kv: KvManager) -> None: ...

    def flush(self, worker: str) -> None: ...

    def close(self, worker: str) -> None: ...


@dataclass
class _LocalSource:
    address: str
    epoch: int
    kv: KvManager

    @property
    def next_event_id(self) -> int:
        return self.kv.events.next_event_id

    def set_recording(self, has_readers: bool) -> None:
        self.kv.events.is_on = has_readers

    def take_events(self) -> list[pb.KvEventBatch]:
        return self.kv.events.take() if self.kv.events.is_on else []

    def take_snapshot(self, on_taken: Callable[[Snapshot | None], None]) -> None:
        on_taken(Snapshot.of(self.kv))


class EventFeed:
    """Collects every leased worker's events, which are recorded only while someone subscribes."""

    def __init__(self) -> None:
        self.sources: dict[str, EventSource] = {}
        self.subscriptions: set[Subscription] = set()
        # This maps a digest to the name that it was last requested by, for outside routers.
        self.adapter_names: dict[str, str] = {}

    def note_adapter(self, digest: str, name: str) -> None:
        self.adapter_names.pop(digest, None)
        self.adapter_names[digest] = name
        if len(self.adapter_names) > _MAX_ADAPTER_NAMES:
            del self.adapter_names[next(iter(self.adapter_names))]

    def open(self, worker: str, epoch: int, kv: KvManager) -> None:
        self.add(_LocalSource(worker, epoch, kv))

    def add(self, source: EventSource) -> None:
        self.sources[source.address] = source
        source.set_recording(bool(self.subscriptions))
        for subscription in self.subscriptions:
            subscription.resync(source.address)

    def flush(self, worker: str) -> None:
        if source := self.sources.get(worker):
            for batch in source.take_events():
                self.publish(source, batch)

    def close(self, worker: str) -> None:
        self.flush(worker)
        source = self.sources.pop(worker)
        source.set_recording(False)
        self.publish(source, pb.KvEventBatch(is_closed=True, next_event_id=source.next_event_id))

    def publish(self, source: EventSource, batch: pb.KvEventBatch) -> None:
        _label(source, batch)
        for subscription in self.subscriptions:
            subscription.put(batch)

    @contextmanager
    def subscribe(self) -> Iterator["Subscription"]:
        subscription = Subscription(self)
        self.subscriptions.add(subscription)
        self._switch()
        try:
            yield subscription
        finally:
            self.subscriptions.remove(subscription)
            self._switch()

    def _switch(self) -> None:
        for worker, source in self.sources.items():
            self.flush(worker)
            source.set_recording(bool(self.subscriptions))


class Subscription:
    """One reader's queue. Its batches are shared with other readers, and must not be changed."""

    def __init__(self, feed: EventFeed) -> None:
        self._feed = feed
        self._stale = dict.fromkeys(feed.sources)  # These workers are owed a snapshot.
        self._snapshot: Iterator[pb.KvEventBatch] = iter(())
        self._awaits_snapshot = False
        self._batches: deque[pb.KvEventBatch] = deque()
        self._num_bytes = 0
        self._changed = asyncio.Event()

    async def get(self) -> pb.KvEventBatch:
        # Yielding here keeps a large snapshot from delaying the workers' steps.
        await asyncio.sleep(0)
        while True:
            if batch := next(self._snapshot, None):
                return batch
            # The end of a worker's lease must be delivered before the snapshot of its next lease.
            needs_snapshot = self._stale and not self._awaits_snapshot
            if needs_snapshot and not any(batch.is_closed for batch in self._batches):
                worker = next(iter(self._stale))
                if source := self._feed.sources.get(worker):
                    self._feed.flush(worker)
                    self._awaits_snapshot = True
                    source.take_snapshot(partial(self._begin_snapshot, source))
                else:
                    del self._stale[worker]
            elif self._batches:
                self._num_bytes -= _size(self._batches[0])
                return self._batches.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()

    def resync(self, worker: str | None = None) -> None:
        """Drops what is queued for that worker, or for all, and starts again with a snapshot."""
        workers = [worker] if worker else list(self._feed.sources)
        self._stale |= dict.fromkeys(workers)
        # Only a worker's last closing batch matters.
        closes = {batch.worker: batch for batch in self._batches if batch.is_closed}
        self._batches = deque(
            [b for b in self._batches if closes.get(b.worker) is b or _is_other(b, worker)]
        )
        self._num_bytes = sum(map(_size, self._batches))
        self._changed.set()

    def put(self, batch: pb.KvEventBatch) -> None:
        if batch.worker in self._stale and not batch.is_closed:
            return
        self._batches.append(batch)
        self._num_bytes += _size(batch)
        if self._num_bytes > _MAX_QUEUED_BYTES:
            self.resync()
        self._changed.set()

    def _begin_snapshot(self, source: EventSource, snapshot: Snapshot | None) -> None:
        self._awaits_snapshot = False
        if snapshot:
            del self._stale[source.address]
            self._snapshot = (_label(source, batch) for batch in snapshot.parts())
        self._changed.set()


def _label(source: EventSource, batch: pb.KvEventBatch) -> pb.KvEventBatch:
    batch.format_version = KV_EVENT_FORMAT_VERSION
    batch.worker, batch.epoch = source.address, source.epoch
    return batch


def _is_other(batch: pb.KvEventBatch, worker: str | None) -> bool:
    return worker is not None and batch.worker != worker


def _size(batch: pb.KvEventBatch) -> int:
    return batch.ByteSize() + _BYTES_PER_BATCH
