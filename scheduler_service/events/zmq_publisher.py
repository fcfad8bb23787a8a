"""Publishes KV events over ZeroMQ in vLLM's format, which llm-d's and Dynamo's routers read."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

import msgpack
import zmq

from octavo_api.runtime.process import StartupError
from octavo_api.settings.kv import KvCacheSettings
from scheduler_service.events.feed import EventFeed
from scheduler_service.events.prefix_tree import Event, PrefixTree

_POLL_SECONDS = 0.1
_MAX_QUEUED_MESSAGES = 100_000
_MAX_MESSAGE_EVENTS = 256
_SUBSCRIBE = b"\x01"


async def publish(feed: EventFeed, settings: KvCacheSettings) -> NoReturn:
    """Publishes until cancelled. A reader that is too slow loses messages, and delays nothing."""
    if not settings.kv_event_tokens:
        raise StartupError(
            "--kv-events-endpoint needs --kv-event-tokens, because its readers hash the token ids"
        )
    tree, numbers = PrefixTree(feed.adapter_names), itertools.count()
    topic = (settings.kv_events_topic or "").encode()
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket, feed.subscribe() as batches:
        _open(socket, settings.kv_events_endpoint or "")

        async def send(events: Iterable[Event]) -> None:
            events = iter(events)
            while some := list(itertools.islice(events, _MAX_MESSAGE_EVENTS)):
                # The last value is the data-parallel rank.
                payload = msgpack.packb([time.time(), some, 0])
                socket.send_multipart([topic, next(numbers).to_bytes(8, "big"), payload])
                await asyncio.sleep(0)

        while True:
            has_new_reader = False
            while socket.poll(0):
                has_new_reader |= socket.recv().startswith(_SUBSCRIBE)
            if has_new_reader:
                await send(tree.replay())
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    batch = await batches.get()
                await send(tree.apply(batch))


def _open(socket: "zmq.Socket[bytes]", endpoint: str) -> None:
    socket.linger, socket.sndhwm = 0, _MAX_QUEUED_MESSAGES
    # The socket then reports every new reader, and not only the first of each topic.
    socket.setsockopt(zmq.XPUB_VERBOSE, 1)
    try:
        if "*" in endpoint or endpoint.startswith("ipc://"):
            socket.bind(endpoint)
        else:
            socket.connect(endpoint)
    except zmq.ZMQError as error:
        raise StartupError(f"cannot use --kv-events-endpoint {endpoint}: {error}") from None
