"""Delivers the workers' KV events to subscribers, each of which starts from a snapshot."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from octavo_api.v1 import kv_pb2 as pb
from octavo_api.wire.limits import KV_EVENT_FORMAT_VERSION
from scheduler_service.kv.manager import KvManager

# A subscriber that falls further behind than this gets snapshots in place of what it missed.
_MAX_QUEUED_BYTES = 32 << 20
_BYTES_PER_BATCH = 512  # A queued batch takes this much memory besides its contents.


@dataclass(frozen=True)
class _Source:
    worker: str
    epoch: int
    kv: KvManager

    def label(self, batch: pb.KvEventBatch) -> pb.KvEventBatch:
        batch.format_version = KV_EVENT_FORMAT_VERSION
        batch.worker, batch.epoch = self.worker, self.epoch
        return batch

    def snapshot(self) -> Iterator[pb.KvEventBatch]:
        """Returns the cache's state as of this call, in parts that are encoded as they are read."""
        kv, next_event_id = self.kv, self.kv.events.next_event_id
        copies = [group.block_states() for group in kv.groups]
        states = ((index, state) for index, copy in enumerate(copies) for state in copy)
        created = pb.KvCreated(
            groups=[group.spec for group in kv.groups],
            tokens_per_block=kv.tokens_per_block,
            root_hash=kv.root_hash,
        )
        first, last = pb.KvEventBatch(created=created), pb.KvEventBatch(ends_snapshot=True)

        def parts() -> Iterator[pb.KvEventBatch]:
            for part, batch in enumerate(chain([first], kv.events.describe(states), [last])):
                batch.snapshot_part, batch.next_event_id = part, next_event_id
                yield self.label(batch)

        return parts()


class EventFeed:
    """Collects every leased worker's events, which are recorded only while someone subscribes."""

    def __init__(self) -> None:
        self.sources: dict[str, _Source] = {}
        self.subscriptions: set[Subscription] = set()

    def open(self, worker: str, epoch: int, kv: KvManager) -> None:
        self.sources[worker] = _Source(worker, epoch, kv)
        kv.events.is_on = bool(self.subscriptions)
        for subscription in self.subscriptions:
            subscription.resync(worker)

    def flush(self, worker: str) -> None:
        if (source := self.sources.get(worker)) and source.kv.events.is_on:
            for batch in source.kv.events.take():
                self._send(source.label(batch))

    def close(self, worker: str) -> None:
        self.flush(worker)
        source = self.sources.pop(worker)
        source.kv.events.is_on = False
        next_event_id = source.kv.events.next_event_id
        self._send(source.label(pb.KvEventBatch(is_closed=True, next_event_id=next_event_id)))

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
            source.kv.events.is_on = bool(self.subscriptions)

    def _send(self, batch: pb.KvEventBatch) -> None:
        for subscription in self.subscriptions:
            subscription.put(batch)


class Subscription:
    """One reader's queue. Its batches are shared with other readers, and must not be changed."""

    def __init__(self, feed: EventFeed) -> None:
        self._feed = feed
        self._stale = dict.fromkeys(feed.sources)  # These workers are owed a snapshot.
        self._snapshot: Iterator[pb.KvEventBatch] = iter(())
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
            if self._stale and not any(batch.is_closed for batch in self._batches):
                worker = next(iter(self._stale))
                self._feed.flush(worker)
                del self._stale[worker]
                if source := self._feed.sources.get(worker):
                    self._snapshot = source.snapshot()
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


def _is_other(batch: pb.KvEventBatch, worker: str | None) -> bool:
    return worker is not None and batch.worker != worker


def _size(batch: pb.KvEventBatch) -> int:
    return batch.ByteSize() + _BYTES_PER_BATCH
