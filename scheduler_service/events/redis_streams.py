"""A scheduler's Redis streams. Each worker has one, with a snapshot and the events after it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from redis.asyncio import Redis
from redis.asyncio.client import Pipeline

from octavo_api.discovery.redis_layout import BATCH_FIELD, directory_key, stream_key
from octavo_api.v1.kv_pb2 import KvEventBatch

EXPIRY_SECONDS = 15


@dataclass(slots=True)
class _Stream:
    """Counts what has been written since the last snapshot began."""

    first_id: int
    num_entries: int = 0
    num_bytes: int = 0
    snapshot_bytes: int | None = None  # This is set once the snapshot is complete.


class RedisStreams:
    def __init__(self, redis: Redis, scheduler: str, prefix: str, max_bytes: int) -> None:
        self._redis = redis
        self._prefix = prefix
        self._max_bytes = max_bytes
        self._scheduler = scheduler
        # Redis's own entry ids follow its clock, which may go back when another server takes over.
        self._ids = itertools.count(1)
        self._streams: dict[str, _Stream] = {}

    def forget(self) -> None:
        """Forgets the streams after a failure. Any that gets no new snapshot then expires."""
        self._streams.clear()

    async def write(self, batches: Sequence[KvEventBatch]) -> list[str]:
        """Appends the batches, renews the keys, and returns the workers that need a snapshot."""
        now, _ = await self._redis.time()
        directory = directory_key(self._prefix)
        async with self._redis.pipeline(transaction=True) as commands:
            for batch in batches:
                self._append(commands, batch)
            for worker in self._streams:
                commands.expire(self._key(worker), EXPIRY_SECONDS)
                commands.zadd(directory, {self._name(worker): now + EXPIRY_SECONDS})
            commands.zremrangebyscore(directory, "-inf", now)
            commands.expire(directory, EXPIRY_SECONDS)
            for worker in self._streams:
                commands.xlen(self._key(worker))
            replies = await commands.execute()
        lengths = replies[len(replies) - len(self._streams) :]
        return [
            worker
            for (worker, stream), length in zip(self._streams.items(), lengths, strict=True)
            if self._needs_snapshot(stream, length)
        ]

    def _append(self, commands: Pipeline, batch: KvEventBatch) -> None:
        worker, entry_id, data = batch.worker, next(self._ids), batch.SerializeToString()
        key = self._key(worker)
        commands.xadd(key, {BATCH_FIELD: data}, id=entry_id)
        if batch.is_closed:
            self._streams.pop(worker, None)
            commands.zrem(directory_key(self._prefix), self._name(worker))
            commands.expire(key, EXPIRY_SECONDS)
            return
        if batch.HasField("created"):
            if worker not in self._streams or self._streams[worker].snapshot_bytes is None:
                # The older entries are out of date, and unfinished snapshots must not pile up.
                commands.xtrim(key, minid=entry_id, approximate=False)
            self._streams[worker] = _Stream(entry_id)
        stream = self._streams[worker]
        stream.num_entries += 1
        stream.num_bytes += len(data)
        if batch.ends_snapshot:
            stream.snapshot_bytes = stream.num_bytes
            commands.xtrim(key, minid=stream.first_id, approximate=False)

    def _needs_snapshot(self, stream: _Stream, length: int) -> bool:
        if stream.snapshot_bytes is None:
            return False
        # A snapshot that is itself over the limit would otherwise be taken again and again.
        is_full = stream.num_bytes > max(self._max_bytes, 2 * stream.snapshot_bytes)
        return is_full or length != stream.num_entries

    def _name(self, worker: str) -> str:
        return f"{self._scheduler}/{worker}"

    def _key(self, worker: str) -> str:
        return stream_key(self._prefix, self._name(worker))
