"""Bounds on the requests in progress, and reading their bodies within them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json

from octavo.gateway.errors import ApiError
from octavo.gateway.http.forms import parse_form
from octavo_api.settings.core import GatewaySettings

# The bodies of all open requests may total this, or one largest body if that is more.
_MAX_OPEN_BYTES = 256 << 20
# The parser's own limit.
MAX_DEPTH = 200
# Checking an object costs far more than its bytes do.
MAX_CONTAINERS = 1 << 15


class Admission:
    def __init__(self, settings: GatewaySettings) -> None:
        self.num_open = 0
        self.is_draining = False
        self._num_open_bytes = 0
        self._settings = settings

    def require_open(self) -> None:
        if self.is_draining:
            raise ApiError(503, "the gateway is shutting down")

    @asynccontextmanager
    async def admit(self, request: web.Request, is_form: bool) -> AsyncIterator[Any]:
        """Yields the body's values. The request holds its place until the block ends."""
        self.require_open()
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "Content-Encoding: the body must not be compressed")
        self._check_size(request.content_length or 0)
        if self.num_open >= (limit := self._settings.max_http_requests):
            raise ApiError.overloaded(f"the server is full: max_http_requests is {limit}")
        self.num_open += 1
        data, num_bytes = bytearray(), 0
        try:
            while chunk := await self._read(request):
                data += chunk
                num_bytes += len(chunk)
                self._num_open_bytes += len(chunk)
                self._check_size(num_bytes)
                self._check_total(num_bytes)
            content_type = request.headers.get("Content-Type", "")
            values = parse_form(content_type, data) if is_form else _parse(data)
            del data
            yield values
        finally:
            self.num_open -= 1
            self._num_open_bytes -= num_bytes

    @contextmanager
    def holding(self, request: web.Request, num_bytes: int) -> Iterator[None]:
        """Counts what an admitted request has made of its body, if that can be far larger."""
        self._num_open_bytes += num_bytes
        try:
            if num_bytes:
                self._check_total(request.content.total_bytes + num_bytes)
            yield
        finally:
            self._num_open_bytes -= num_bytes

    def _check_total(self, num_own_bytes: int) -> None:
        if self._num_open_bytes > max(_MAX_OPEN_BYTES, num_own_bytes):
            message = f"the server is full: open requests total {_MAX_OPEN_BYTES} bytes"
            raise ApiError.overloaded(message)

    async def _read(self, request: web.Request) -> bytes:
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


def _num_containers(data: bytes | bytearray) -> int:
    return data.count(b"{") + data.count(b"[")


def _without_strings(data: bytearray) -> bytes:
    return b"".join(bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])


def _parse(data: bytearray) -> Any:
    is_suspect = _num_containers(data) > MAX_CONTAINERS
    if is_suspect and _num_containers(_without_strings(data)) > MAX_CONTAINERS:
        raise ApiError(400, f"the body has more than {MAX_CONTAINERS} objects and arrays")
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ApiError(400, f"the body is nested more than {MAX_DEPTH} levels deep") from None
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
