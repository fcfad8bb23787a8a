"""`octavo events`, which prints KV cache events from a scheduler or from Redis."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from octavo.cli.flags import JsonFlag, ServerFlag
from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.io.proto_json import to_json_value
from octavo.io.terminal import echo
from octavo_api.settings.core import SettingsError
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1 import kv_pb2 as pb

_RedisFlag = Annotated[
    str | None,
    typer.Option(envvar="OCTAVO_REDIS", metavar="URL", help="Read all schedulers from Redis."),
]
_PrefixFlag = Annotated[
    str, typer.Option(envvar="OCTAVO_REDIS_PREFIX", help="What the Redis keys start with.")
]


def events(
    context: typer.Context,
    server: ServerFlag = None,
    redis: _RedisFlag = None,
    redis_prefix: _PrefixFlag = KvCacheSettings.redis_prefix,
    as_json: JsonFlag = False,
) -> None:
    """Print a snapshot of each worker's KV cache, and then its changes, until interrupted."""
    has_server, has_redis, has_prefix = (
        getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
        for name in ("server", "redis", "redis_prefix")
    )
    if has_server and has_redis:
        raise SettingsError("give --server or --redis, not both")
    if redis and (has_redis or not server):
        batches = _from_redis(redis, redis_prefix)
    elif has_prefix:
        raise SettingsError("--redis-prefix has no effect without --redis")
    else:
        batches = _from_server(server or DEFAULT_SERVER)
    for batch in batches:
        for line in (
            [json.dumps(to_json_value(batch, includes_unset=False))] if as_json else _lines(batch)
        ):
            echo(line)


def _from_server(address: str) -> Iterator[pb.KvEventBatch]:
    with Client(address) as client:
        yield from client.kv_events()


def _from_redis(url: str, prefix: str) -> Iterator[pb.KvEventBatch]:
    from octavo.redis_events import RedisEvents  # redis-py would slow every command's start.

    with RedisEvents(url, prefix) as reader:
        while True:
            yield from reader.poll()


def _lines(batch: pb.KvEventBatch) -> Iterator[str]:
    if batch.HasField("created"):
        pools = ", ".join(
            f"{group.num_blocks}+{group.num_host_blocks or group.max_grown_host_blocks}"
            for group in batch.created.groups
        )
        yield f"{batch.worker} created: epoch {batch.epoch}, device+host blocks {pools}"
    for event in batch.events:
        changed: list[pb.KvBlock | pb.KvUpdate] = [*event.stored.blocks, *event.updated.updates]
        if hashes := [*event.removed.hashes, *(each.hash for each in changed)]:
            label = f"#{event.event_id}" if event.event_id else "snapshot"
            more = f" and {len(hashes) - 1} more" if len(hashes) > 1 else ""
            yield (
                f"{batch.worker} {label} {event.WhichOneof('change')}: group {event.group}, "
                f"window {event.window_tokens or 'none'}, block {hashes[0].hex()}{more}"
            )
    if batch.is_closed:
        yield f"{batch.worker} closed"
