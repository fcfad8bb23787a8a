"""Copies the event feed to Redis. Nothing waits for it, and no failure of Redis ends it."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from octavo_api.discovery.adverts import open_redis
from octavo_api.runtime.backoff import Backoff
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import KvEventBatch
from scheduler_service.events.feed import EventFeed, Subscription
from scheduler_service.events.redis_streams import RedisStreams

_WRITE_INTERVAL_SECONDS = 0.25
_WRITE_TIMEOUT_SECONDS = 5.0
_RETRY_SECONDS = (0.5, 2.0)
_MAX_WRITE_BYTES = 4 << 20
_MAX_MERGED_BYTES = 1 << 20

logger = logging.getLogger(__name__)


async def publish(feed: EventFeed, settings: KvCacheSettings, scheduler: str) -> NoReturn:
    """Publishes events until cancelled. Raises StartupError at once if the URL is malformed."""
    url, redis = open_redis(settings.redis or "")
    streams = RedisStreams(redis, scheduler, settings.redis_prefix, settings.redis_stream_bytes)
    reported: type[Exception] | None = None
    backoff = Backoff(*_RETRY_SECONDS)
    async with redis:
        while True:
            try:
                # Until Redis takes a write, no snapshot is made and no event recorded for it.
                await _write(streams, [])
                with feed.subscribe() as subscription:
                    await _forward(subscription, streams)
                    logger.info("publishing KV events to %s", url)
                    reported = None
                    while True:
                        await _forward(subscription, streams)
            except Exception as error:
                if type(error) is not reported:
                    logger.warning("cannot publish KV events to %s: %s", url, url.describe(error))
                    reported = type(error)
            streams.forget()
            await asyncio.sleep(backoff.next_pause())


async def _forward(subscription: Subscription, streams: RedisStreams) -> None:
    """Writes one interval's events. Even an empty write shows whether Redis has lost data."""
    batches: list[KvEventBatch] = []
    num_bytes = 0
    with suppress(TimeoutError):
        async with asyncio.timeout(_WRITE_INTERVAL_SECONDS):
            while num_bytes < _MAX_WRITE_BYTES:
                batches.append(await subscription.get())
                num_bytes += batches[-1].ByteSize()
            await asyncio.Future()  # This waits out the rest of the interval.
    for worker in await _write(streams, _coalesce(batches)):
        subscription.resync(worker)


def _coalesce(batches: list[KvEventBatch]) -> list[KvEventBatch]:
    """Merges each worker's consecutive batches of changes, of which there is one for each step."""
    joined: list[KvEventBatch] = []
    runs: dict[str, tuple[KvEventBatch, int]] = {}  # Each batch is kept with its size in bytes.
    for batch in batches:
        run, num_bytes = runs.pop(batch.worker, (None, 0))
        if batch.is_closed or batch.HasField("snapshot_part"):
            joined.append(batch)
            continue
        size = batch.ByteSize()
        if run is None or num_bytes + size > _MAX_MERGED_BYTES:
            run, num_bytes = KvEventBatch(), 0
            joined.append(run)
        run.MergeFrom(batch)
        runs[batch.worker] = run, num_bytes + size
    return joined


async def _write(streams: RedisStreams, batches: list[KvEventBatch]) -> list[str]:
    async with asyncio.timeout(_WRITE_TIMEOUT_SECONDS):
        return await streams.write(batches)
