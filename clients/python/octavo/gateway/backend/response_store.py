"""Keeps the responses of OpenAI's Responses API, in the gateway's memory or in Redis.

A response is found only under its own tenant. It is dropped when it is too old, and a tenant's
oldest responses are dropped to make room for its newest.
"""

import asyncio
import hashlib
import logging
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from redis.exceptions import RedisError

from octavo.gateway.errors import ApiError
from octavo_api.discovery.adverts import open_redis
from octavo_api.discovery.redis_layout import responses_key
from octavo_api.settings.core import GatewaySettings, SettingsError
from octavo_api.settings.fleet import RedisSettings

# Each response counts for this much besides its contents, which also bounds their number.
_OVERHEAD_BYTES = 1 << 10
# The gateway's memory holds this many full shares. Then the tenants that hold most make room.
_MAX_SHARES = 16
_REDIS_SECONDS = 3

logger = logging.getLogger(__name__)


class StoredResponse(NamedTuple):
    # This is the response object, as JSON.
    body: bytes
    # This is a serialised Chat, with every message up to the end of the response. Responses do not
    # refer to one another, so dropping one never breaks a later one.
    history: bytes = b""
    # A background response is in progress until this time, which its gateway keeps moving on.
    # Any other response has 0.
    running_until: float = 0.0

    @property
    def num_bytes(self) -> int:
        return len(self.body) + len(self.history) + _OVERHEAD_BYTES


class ResponseStore(ABC):
    """Its methods raise a 503 if the store cannot be reached."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._max_bytes = settings.stored_response_bytes
        self._max_seconds = settings.stored_response_seconds

    @abstractmethod
    async def get(self, tenant: str, response_id: str) -> StoredResponse | None: ...

    @abstractmethod
    async def put(
        self, tenant: str, response_id: str, response: StoredResponse, if_running: bool = False
    ) -> bool:
        """Returns whether the response was stored. One larger than a tenant's share is not.

        With `if_running`, it may only replace a response that is still in progress.
        """

    @abstractmethod
    async def renew(self, tenant: str, response_id: str, running_until: float) -> bool:
        """Returns whether the response is still in progress, and if so makes it the newest."""

    @abstractmethod
    async def delete(self, tenant: str, response_id: str) -> bool:
        """Returns whether there was such a response."""


def open_response_store(settings: GatewaySettings, redis: RedisSettings) -> ResponseStore:
    if settings.response_store == "memory":
        return MemoryStore(settings)
    if not redis.redis:
        raise SettingsError("--response-store redis needs --redis")
    return RedisStore(settings, redis.redis, redis.redis_prefix)


class MemoryStore(ResponseStore):
    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings)
        self._timers: dict[tuple[str, str], asyncio.TimerHandle] = {}
        # Each tenant's responses are ordered from the oldest to the newest.
        self._by_tenant: dict[str, OrderedDict[str, StoredResponse]] = {}
        self._tenant_bytes = Counter[str]()
        # Tenants are grouped by the bit length of their bytes, to find a large one at once.
        self._size_groups = defaultdict[int, OrderedDict[str, None]](OrderedDict)
        self._total_bytes = 0

    async def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        return (
            self._by_tenant[tenant][response_id] if (tenant, response_id) in self._timers else None
        )

    async def put(
        self, tenant: str, response_id: str, response: StoredResponse, if_running: bool = False
    ) -> bool:
        size, old = response.num_bytes, await self.get(tenant, response_id)
        if size > self._max_bytes or (if_running and not (old and old.running_until)):
            return False
        self._drop(tenant, response_id)
        while self._tenant_bytes[tenant] + size > self._max_bytes:
            self._drop_oldest(tenant)
        while self._total_bytes + size > _MAX_SHARES * self._max_bytes:
            largest = max(bits for bits, group in self._size_groups.items() if group)
            self._drop_oldest(next(iter(self._size_groups[largest])))
        self._timers[tenant, response_id] = asyncio.get_running_loop().call_later(
            self._max_seconds, self._drop, tenant, response_id
        )
        self._by_tenant.setdefault(tenant, OrderedDict())[response_id] = response
        self._count(tenant, size)
        return True

    async def renew(self, tenant: str, response_id: str, running_until: float) -> bool:
        if not (old := await self.get(tenant, response_id)):
            return False
        renewed = old._replace(running_until=running_until)
        return await self.put(tenant, response_id, renewed, if_running=True)

    async def delete(self, tenant: str, response_id: str) -> bool:
        return self._drop(tenant, response_id)

    def _drop_oldest(self, tenant: str) -> None:
        self._drop(tenant, next(iter(self._by_tenant[tenant])))

    def _drop(self, tenant: str, response_id: str) -> bool:
        if not (timer := self._timers.pop((tenant, response_id), None)):
            return False
        timer.cancel()
        self._count(tenant, -self._by_tenant[tenant].pop(response_id).num_bytes)
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
        return True

    def _count(self, tenant: str, num_bytes: int) -> None:
        before = self._tenant_bytes.pop(tenant, 0)
        self._size_groups[before.bit_length()].pop(tenant, None)
        if after := before + num_bytes:
            self._tenant_bytes[tenant] = after
            self._size_groups[after.bit_length()][tenant] = None
        self._total_bytes += num_bytes


# Each script takes a tenant's key prefix and a response's id. docs/responses.md lists the keys.
_FUNCTIONS = """
local prefix, id = KEYS[1], ARGV[1]
local order, sizes = prefix .. ':order', prefix .. ':sizes'
local function key(name) return prefix .. ':response:' .. name end
local function drop(name)
  local size = redis.call('HGET', sizes, name)
  if size then redis.call('HINCRBY', sizes, ':total', -tonumber(size)) end
  redis.call('HDEL', sizes, name)
  redis.call('ZREM', order, name)
  return redis.call('DEL', key(name))
end
local function is_running()
  return tonumber(redis.call('HGET', key(id), 'running_until') or 0) > 0
end
local function make_newest(max_ms)
  local now = redis.call('TIME')
  redis.call('ZADD', order, now[1] .. string.format('%06d', now[2]), id)
  for _, name in ipairs({key(id), order, sizes}) do redis.call('PEXPIRE', name, max_ms) end
end
"""
_DELETE = f"{_FUNCTIONS}return drop(id)"
_RENEW = f"""{_FUNCTIONS}
if not is_running() then return 0 end
redis.call('HSET', key(id), 'running_until', ARGV[3])
make_newest(ARGV[2])
return 1
"""
_PUT = f"""{_FUNCTIONS}
local size, max_bytes = tonumber(ARGV[2]), tonumber(ARGV[3])
if ARGV[5] == '1' and not is_running() then return 0 end
drop(id)
while tonumber(redis.call('HGET', sizes, ':total') or 0) + size > max_bytes do
  local oldest = redis.call('ZRANGE', order, 0, 0)[1]
  if oldest then drop(oldest) else redis.call('DEL', sizes) end
end
redis.call('HSET', key(id), 'body', ARGV[6], 'history', ARGV[7], 'running_until', ARGV[8])
redis.call('HSET', sizes, id, size)
redis.call('HINCRBY', sizes, ':total', size)
make_newest(ARGV[4])
return 1
"""


class RedisStore(ResponseStore):
    """Lets several gateways share their responses. A script makes each change atomically."""

    def __init__(self, settings: GatewaySettings, url: str, prefix: str) -> None:
        super().__init__(settings)
        self._url, self._redis = open_redis(url)
        self._prefix = prefix
        self._max_ms = round(1000 * self._max_seconds)
        scripts = map(self._redis.register_script, (_PUT, _RENEW, _DELETE))
        self._put, self._renew, self._delete = scripts
        self._is_away = False

    async def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        key = f"{self._key(tenant)}:response:{response_id}"
        async with self._visit():
            fields: Any = await self._redis.hmget(key, StoredResponse._fields)
        body, history, running_until = fields
        return StoredResponse(body, history, float(running_until)) if body else None

    async def put(
        self, tenant: str, response_id: str, response: StoredResponse, if_running: bool = False
    ) -> bool:
        if response.num_bytes > self._max_bytes:
            return False
        limits = response.num_bytes, self._max_bytes, self._max_ms
        async with self._visit():
            arguments: list[Any] = [response_id, *limits, int(if_running), *response]
            return bool(await self._put([self._key(tenant)], arguments))

    async def renew(self, tenant: str, response_id: str, running_until: float) -> bool:
        async with self._visit():
            arguments: list[Any] = [response_id, self._max_ms, running_until]
            return bool(await self._renew([self._key(tenant)], arguments))

    async def delete(self, tenant: str, response_id: str) -> bool:
        async with self._visit():
            return bool(await self._delete([self._key(tenant)], [response_id]))

    def _key(self, tenant: str) -> str:
        # The hash keeps one tenant's name from spelling the start of another's keys.
        return responses_key(self._prefix, hashlib.sha256(tenant.encode()).hexdigest())

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_REDIS_SECONDS):
                yield
        except (RedisError, OSError) as error:
            if not self._is_away:
                problem = self._url.describe(error)
                logger.warning("cannot keep responses in %s: %s", self._url, problem)
            self._is_away = True
            raise ApiError(503, "the store of responses does not answer") from None
        self._is_away = False
