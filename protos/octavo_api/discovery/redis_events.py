"""Follows the KV events that schedulers publish to Redis."""

import time
from collections.abc import Collection
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError
from redis import Redis, RedisError

from octavo_api.discovery.kv_index import KvEventError, KvIndex
from octavo_api.discovery.redis_layout import BATCH_FIELD, RedisUrl, directory_key, stream_key
from octavo_api.errors import OctavoError
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import KvEventBatch
from octavo_api.wire.limits import KV_EVENT_FORMAT_VERSION

_WAIT_SECONDS = 0.25
_TIMEOUT_SECONDS = 5.0
_MAX_ENTRIES = 64


class RedisEvents:
    """Keeps `index` up to date while `poll` is called. Workers are named SCHEDULER/ADDRESS."""

    def __init__(self, url: str, prefix: str = KvCacheSettings.redis_prefix) -> None:
        self.index = KvIndex()
        self._url = RedisUrl(url)
        self._prefix = prefix
        self._last_ids: dict[str, bytes] = {}
        try:
            self._redis = Redis.from_url(
                self._url.text,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
            )
            # This checks the URL's options, and does no I/O.
            self._redis.connection_pool.make_connection()
        except (RedisError, TypeError, ValueError):
            raise RedisUrl.malformed() from None

    def poll(self, only: Collection[str] | None = None) -> list[KvEventBatch]:
        """Waits briefly for batches, of all workers or `only` some, and returns those it applied.

        After a gap, a worker's batches are passed over until the snapshot that repairs it. If Redis
        fails this raises OctavoError, and may be called again.
        """
        try:
            listed: Any = self._redis.zrange(directory_key(self._prefix), 0, -1)
            names = [name.decode() for name in listed]
            names = [name for name in names if only is None or name in only]
            entries = self._read(names)
        except (RedisError, OSError) as error:
            message = f"cannot read from {self._url}: {self._url.describe(error)}"
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, message) from None
        batches = self._drop(self._last_ids.keys() - names)
        for name, entry_id, data in entries:
            self._last_ids[name] = entry_id
            try:
                batch = KvEventBatch.FromString(data)
                batch.worker = name
                self.index.apply(batch)
                batches.append(batch)
            except (DecodeError, KvEventError):
                self.index.forget(name)
        return batches

    def close(self) -> None:
        self._redis.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, names: list[str]) -> list[tuple[str, bytes, bytes]]:
        """Returns the new stream entries, each as a worker's name, an entry id and a batch."""
        if not names:
            time.sleep(_WAIT_SECONDS)
            return []
        by_key = {stream_key(self._prefix, name).encode(): name for name in names}
        after: Any = {key: self._last_ids.get(name, b"0") for key, name in by_key.items()}
        reply: Any = self._redis.xread(after, _MAX_ENTRIES, block=int(_WAIT_SECONDS * 1000))
        if isinstance(reply, dict):  # Redis replies in this form with ?protocol=3.
            reply = [(key, entries) for key, (entries,) in reply.items()]
        return [
            (by_key[key], entry_id, fields.get(BATCH_FIELD, b""))
            for key, entries in reply
            for entry_id, fields in entries
        ]

    def _drop(self, names: set[str]) -> list[KvEventBatch]:
        """Forgets workers, and returns the closing batches that a dead scheduler never wrote."""
        batches = []
        for name in names:
            if cache := self.index.workers.get(name):
                batches.append(
                    KvEventBatch(
                        format_version=KV_EVENT_FORMAT_VERSION,
                        worker=name,
                        epoch=cache.epoch,
                        is_closed=True,
                    )
                )
            self.index.forget(name)
            del self._last_ids[name]
        return batches
