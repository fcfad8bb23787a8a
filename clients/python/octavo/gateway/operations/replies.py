"""Writes an answer: whole, or as server-sent events."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aiohttp import web

from octavo.gateway.backend.exchange import MAX_UNSENT_VALUES, ChoiceDelta, Exchange
from octavo.gateway.errors import ApiError
from octavo.gateway.http.origins import VERSION_HEADER
from octavo.gateway.operations.operation import Operation
from octavo_api.runtime.fair_budget import FairBudget
from octavo_api.settings.core import GatewaySettings

# Each write has a deadline, so it is kept short enough for a slow reader to meet it.
_WRITE_BYTES = 64 << 10
# With at most this much unsent a write cannot block, so it skips the timer, which would be a sixth
# of its cost.
_UNTIMED_BYTES = 8 << 10
# More values than this are encoded on a thread, so that other streams go on.
_QUICK_VALUES = 10_000
_ENCODER = ThreadPoolExecutor(1, "encode")
_ENCODER_QUEUE = FairBudget(1, tenant_share=1)
# A value is far larger as JSON, so large answers wait to be encoded while this many are unread.
_UNREAD_VALUES = FairBudget(8 * MAX_UNSENT_VALUES, tenant_share=2 * MAX_UNSENT_VALUES)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class StalledError(ConnectionError):
    """The client stopped reading, and its connection was dropped."""


class Reply:
    """Sends one HTTP request's answer. Its methods raise ConnectionError if the client has gone."""

    def __init__(
        self,
        request: web.Request,
        operation: Operation,
        exchange: Exchange,
        settings: GatewaySettings,
    ) -> None:
        self.response = web.StreamResponse()
        # This is an error that came after the headers, and so was sent as an event.
        self.late_error: ApiError | None = None
        self._request = request
        self._operation = operation
        self._exchange = exchange
        self._settings = settings
        self._is_quiet = self._is_keep_alive_due = False

    async def send_whole(self) -> None:
        """Sends the answer of an exchange that has ended."""
        self.response.headers["Content-Type"] = self._operation.content_type
        await self._send_deltas(self._whole)

    async def send_events(self) -> None:
        """Streams the answer.

        The headers wait until the scheduler has accepted every request, so that a refusal still
        gets its own status code.
        """
        exchange, operation = self._exchange, self._operation
        await exchange.wait_until_accepted()
        self.response.headers.update(_STREAM_HEADERS)
        await self._send_headers()
        ticker = asyncio.create_task(self._tick())
        try:
            while True:
                exchange.changed.clear()
                is_last = exchange.has_ended or exchange.error
                await self._send_deltas(self._events)
                if self._is_keep_alive_due:
                    await self._write(b": keep-alive\n\n")
                if is_last:
                    break
                await exchange.changed.wait()
        finally:
            ticker.cancel()
        if exchange.error:
            self.late_error = ApiError.from_grpc(exchange.error, operation.params)
            await self._write(operation.error_events(self.late_error))
        else:
            await self._write(await operation.last_events(exchange))

    async def _send_deltas(self, encode: Callable[[list[ChoiceDelta]], bytes]) -> None:
        num_values = self._exchange.num_unsent_values + self._exchange.num_embedded_values
        deltas, tenant = self._exchange.take(), self._operation.tenant
        if not deltas or num_values <= _QUICK_VALUES:
            return await self._send(encode(deltas))
        release = await _UNREAD_VALUES.reserve(tenant, num_values)
        try:
            await self._send(await _ENCODER_QUEUE.run(tenant, 1, _ENCODER, partial(encode, deltas)))
        finally:
            release()

    async def _send(self, data: bytes) -> None:
        if not self.response.prepared:
            self.response.content_length = len(data)
            await self._send_headers()
        if data:
            await self._write(data)

    async def _send_headers(self) -> None:
        self.response.headers[VERSION_HEADER] = self._exchange.version
        await self.response.prepare(self._request)

    def _whole(self, deltas: list[ChoiceDelta]) -> bytes:
        return self._operation.whole(sorted(deltas, key=lambda it: it.index), self._exchange)

    def _events(self, deltas: list[ChoiceDelta]) -> bytes:
        return b"".join(self._operation.events(deltas, self._exchange))

    async def _tick(self) -> None:
        """Asks for a keep-alive when nothing was written.

        One timer costs less than one per token.
        """
        while True:
            self._is_quiet = True
            await asyncio.sleep(self._settings.http_keep_alive_seconds / 2)
            if self._is_quiet:
                self._is_keep_alive_due = True
                self._exchange.changed.set()

    async def _write(self, data: bytes) -> None:
        self._is_quiet = self._is_keep_alive_due = False
        transport = self._request.transport
        if transport and transport.get_write_buffer_size() + len(data) <= _UNTIMED_BYTES:
            return await self.response.write(data)
        try:
            for start in range(0, len(data), _WRITE_BYTES):
                async with asyncio.timeout(self._settings.http_stall_seconds):
                    await self.response.write(data[start : start + _WRITE_BYTES])
        except TimeoutError:
            if transport:
                transport.abort()
            raise StalledError from None
