"""Writes an answer: whole, or as server-sent events."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from pydantic_core import to_json

from octavo.gateway.backend.exchange import Exchange, Piece
from octavo.gateway.errors import ApiError
from octavo.gateway.protocols.operation import Operation
from octavo_api.settings.core import GatewaySettings

# A write is timed, so it is short enough that a slow reader is not taken for a stalled one.
_WRITE_BYTES = 64 << 10
# With no more than this unsent, a write cannot wait, and a timer would be a sixth of its cost.
_UNTIMED_BYTES = 8 << 10
# More values than this are encoded on a thread, so that other streams go on.
_QUICK_VALUES = 10_000
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class StalledError(ConnectionError):
    """The client stopped reading, and its connection was dropped."""


class Reply:
    """Raises ConnectionError if the client has gone."""

    def __init__(
        self,
        request: web.Request,
        operation: Operation,
        exchange: Exchange,
        settings: GatewaySettings,
    ) -> None:
        self.response = web.StreamResponse()
        # One that came after the headers, and so was sent as an event.
        self.late_error: ApiError | None = None
        self._request = request
        self._operation = operation
        self._exchange = exchange
        self._settings = settings
        self._is_quiet = self._is_keep_alive_due = False

    async def send_whole(self) -> None:
        """Of an exchange that has ended."""
        data = await self._encode(self._whole)
        self.response.headers["Content-Type"] = self._operation.content_type
        self.response.content_length = len(data)
        await self.response.prepare(self._request)
        await self._write(data)

    async def send_events(self) -> None:
        """No header goes out until every check has passed, so a refusal has its status code."""
        exchange, operation = self._exchange, self._operation
        await exchange.wait_until_accepted()
        self.response.headers.update(_STREAM_HEADERS)
        await self.response.prepare(self._request)
        ticker = asyncio.create_task(self._tick())
        try:
            while True:
                exchange.changed.clear()
                is_last = exchange.has_ended or exchange.error
                if data := await self._encode(self._events):
                    await self._write(data)
                elif self._is_keep_alive_due:
                    await self._write(b": keep-alive\n\n")
                if is_last:
                    break
                await exchange.changed.wait()
        finally:
            ticker.cancel()
        ending = b""
        if exchange.error:
            self.late_error = ApiError.from_grpc(exchange.error, operation.params)
            ending = _event(self.late_error.body)
        elif last := operation.last_event(exchange):
            ending = _event(last)
        await self._write(ending + b"data: [DONE]\n\n")

    async def _encode(self, encode: Callable[[list[Piece]], bytes]) -> bytes:
        num_values, pieces = self._exchange.num_unsent_values, self._exchange.take()
        if pieces and num_values + self._exchange.num_embedded_values > _QUICK_VALUES:
            return await asyncio.to_thread(encode, pieces)
        return encode(pieces)

    def _whole(self, pieces: list[Piece]) -> bytes:
        return self._operation.whole(sorted(pieces, key=lambda it: it.index), self._exchange)

    def _events(self, pieces: list[Piece]) -> bytes:
        return b"".join(map(_event, self._operation.events(pieces, self._exchange)))

    async def _tick(self) -> None:
        """One timer for the stream costs less than one for each token."""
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


def _event(value: object) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"
