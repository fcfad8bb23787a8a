"""Keeps a server's latest KV cache events until they are taken."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator

import grpc

from octavo.executor.errors import ExecutorError
from octavo.executor.kv_events import EventData, KVCacheCreatedData, KVCacheEvent, event_data
from octavo_api.errors import OctavoError
from octavo_api.v1.kv_pb2 import KvEventBatch

_START_SECONDS = 10.0


class KVCacheEventManager:
    """Numbers events from 0. When it is full it drops the oldest, which leaves a gap in the ids."""

    def __init__(self, batches: Iterable[KvEventBatch], max_entries: int, max_seq_len: int) -> None:
        self.max_kv_event_entries = max_entries
        self._max_seq_len = max_seq_len
        self._events: deque[KVCacheEvent] = deque(maxlen=max_entries)
        self._ids = itertools.count()
        self._windows: dict[str, list[int]] = {}  # by worker and group
        self._changed = threading.Condition()
        self._failure: OctavoError | None = None
        self._has_started = threading.Event()
        threading.Thread(target=self._read, args=(batches,), name="octavo-kv", daemon=True).start()
        # The first request's blocks then come as events of their own, and not in the snapshot.
        self._has_started.wait(_START_SECONDS)

    def get_latest_events(self, timeout_ms: float | None = None) -> list[KVCacheEvent]:
        """Waits for an event and takes them all. Raises once no more can come."""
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
                yield index, KVCacheCreatedData([group.num_blocks, group.num_host_blocks])
        for event in batch.events:
            for data in event_data(event):
                yield event.group, data
        if batch.is_closed:
            for index in range(len(self._windows.get(batch.worker, ()))):
                yield index, KVCacheCreatedData([0, 0])
