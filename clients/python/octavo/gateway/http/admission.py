"""Limits the number and the bytes of open requests, and reads bodies within those limits."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo.gateway.errors import ApiError
from octavo_api.runtime.quota import TenantQuota
from octavo_api.settings.core import GatewaySettings

MAX_OPEN_BYTES = 256 << 20


class Ticket:
    """The bytes that an admitted request counts against its tenant."""

    def __init__(self, tenant: str, open_bytes: TenantQuota) -> None:
        self._tenant = tenant
        self._open_bytes = open_bytes
        self._num_bytes = 0

    def hold(self, num_bytes: int) -> None:
        """Sets the request's size, or raises a 429. The only open request may exceed the limit."""
        quota, growth = self._open_bytes, num_bytes - self._num_bytes
        is_alone = quota.total == self._num_bytes
        if growth > 0 and not (is_alone or quota.has_room(self._tenant, growth)):
            problem = f"the tenant has its share of {quota.limit} bytes of open requests"
            raise ApiError.overloaded(f"the server is full: {problem}")
        quota.add(self._tenant, growth)
        self._num_bytes = num_bytes


class RequestLimiter:
    def __init__(self, settings: GatewaySettings) -> None:
        self.is_draining = False
        self._model_requests = TenantQuota(settings.max_http_requests)
        self._other_requests = TenantQuota(settings.max_http_requests)
        self._open_bytes = TenantQuota(MAX_OPEN_BYTES)
        self._settings = settings

    @property
    def num_open(self) -> int:
        return self._model_requests.total + self._other_requests.total

    def require_open(self) -> None:
        if self.is_draining:
            raise ApiError(503, "the gateway is shutting down")

    @contextmanager
    def admit(self, tenant: str, runs_model: bool = True) -> Iterator[Ticket]:
        """Counts a request as open until the block ends, or refuses it if there is no room."""
        self.require_open()
        requests = self._model_requests if runs_model else self._other_requests
        if not requests.has_room(tenant, 1):
            problem = f"max_http_requests is {requests.limit}, and the tenant has its share"
            raise ApiError.overloaded(f"the server is full: {problem}")
        requests.add(tenant, 1)
        ticket = Ticket(tenant, self._open_bytes)
        try:
            yield ticket
        finally:
            ticket.hold(0)
            requests.add(tenant, -1)

    async def confirm(self, tenant: str, runs_model: bool, resources: ExitStack) -> None:
        """Counts an admitted request against the limit of all the gateway's processes.

        With only one process, `admit` has done that.
        """

    async def read_body(self, request: web.Request, ticket: Ticket) -> bytes:
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "Content-Encoding: the body must not be compressed")
        self._check_size(request.content_length or 0)
        data = bytearray()
        while chunk := await self._read_chunk(request):
            data += chunk
            self._check_size(len(data))
            ticket.hold(len(data))
        return bytes(data)

    async def _read_chunk(self, request: web.Request) -> bytes:
        seconds = self._settings.http_stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await request.content.readany()
        except TimeoutError:
            raise ApiError(408, f"no more of the body came for {seconds:g} s") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise ApiError(400, "the body's chunks are malformed") from None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._settings.max_http_body_bytes):
            raise ApiError(413, f"the body exceeds max_http_body_bytes, which is {limit}")
