"""Service discovery: workers and schedulers advertise in Redis, as docs/fleet.md describes."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from google.protobuf.message import DecodeError
from redis.asyncio import Redis
from redis.exceptions import RedisError

from octavo_api.discovery.redis_layout import RedisUrl, adverts_key
from octavo_api.rpc.transport import join_address
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import SettingsError
from octavo_api.v1.fleet_pb2 import Advert

BEAT_SECONDS = 0.5
LIFE_SECONDS = 3.0
_TIMEOUT_SECONDS = 3.0
_KEY_SECONDS = 15


def open_redis(text: str) -> tuple[RedisUrl, Redis]:
    """Makes a Redis client without connecting. Raises StartupError if the URL is malformed."""
    try:
        url = RedisUrl(text)
        # On Python 3.11, redis-py's own timeout can swallow a cancellation.
        redis = Redis.from_url(url.text, socket_timeout=None)
        # This checks the URL's options.
        redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (SettingsError, RedisError, TypeError, ValueError):
        raise StartupError(str(RedisUrl.malformed())) from None
    return url, redis


def advertised_address(given: str | None, listening: str) -> str:
    """Returns the address at which other machines can reach a service that listens on this one."""
    host, _, port = listening.rpartition(":")
    if given:
        has_port = given.rpartition(":")[2].isdigit() and (given.count(":") == 1 or "]:" in given)
        return given if has_port or host == "unix" else join_address(given, int(port))
    if host not in ("0.0.0.0", "[::]"):
        return listening
    try:
        return join_address(socket.gethostbyname(socket.gethostname()), int(port))
    except OSError:
        raise StartupError("this machine's name has no address; give --advertise-address") from None


def is_reachable(address: str, host: str) -> bool:
    """Says whether an address that `host` advertised leads to the same service from here."""
    name = address.rpartition(":")[0].strip("[]")
    is_local = name in ("unix", "localhost")
    with suppress(ValueError):
        is_local = ipaddress.ip_address(name).is_loopback
    return not is_local or host == socket.gethostname()


class AdvertStore:
    """Writes and reads adverts, each of which expires unless its service keeps posting it."""

    def __init__(self, url: str, prefix: str, logger: logging.Logger) -> None:
        self._logger = logger
        self._url, self._redis = open_redis(url)
        self._prefix = prefix
        self._is_away = False

    @asynccontextmanager
    async def visit(self) -> AsyncIterator[None]:
        """Abandons the block if Redis fails or does not answer, and logs each outage once."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                yield
        except (RedisError, OSError) as error:
            if not self._is_away:
                self._logger.warning(
                    "cannot advertise in %s: %s", self._url, self._url.describe(error)
                )
            self._is_away = True
        else:
            if self._is_away:
                self._logger.info("advertising in %s", self._url)
            self._is_away = False

    async def post(self, role: str, advert: Advert) -> float:
        """Writes or renews an advert, and returns the time on Redis's clock."""
        seconds, microseconds = await self._redis.time()
        now, key = seconds + microseconds / 1e6, adverts_key(self._prefix, role)
        advert.host, advert.expires_at = socket.gethostname(), now + LIFE_SECONDS
        async with self._redis.pipeline(transaction=True) as commands:
            commands.hset(
                key, mapping={f"{advert.host}/{advert.address}": advert.SerializeToString()}
            )
            commands.expire(key, _KEY_SECONDS)
            await commands.execute()
        return now

    async def read(self, role: str, now: float) -> list[Advert]:
        """Returns the live adverts that can be reached from here, and deletes the expired ones."""
        key, redis = adverts_key(self._prefix, role), self._redis
        entries: Any = await redis.hgetall(key)
        adverts = {}
        for field, data in entries.items():
            with suppress(DecodeError):
                if (advert := Advert.FromString(data)).expires_at > now:
                    adverts[field] = advert
        if expired := entries.keys() - adverts.keys():
            await redis.hdel(key, *expired)
        return [advert for advert in adverts.values() if is_reachable(advert.address, advert.host)]

    async def close(self) -> None:
        await self._redis.aclose()
