"""Closes connections that do not finish a request's headers in time. aiohttp has no such limit."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

# This is longer than most load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 630


class HttpConnection(web.RequestHandler):
    """A connection with a deadline for each request's headers.

    The time starts when the connection opens, or at a later request's first byte.
    """

    def __init__(self, server: web.Server, header_seconds: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_IDLE_SECONDS,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
        )
        self._header_seconds = header_seconds
        self._header_timer: asyncio.TimerHandle | None = None
        self._is_handling = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        if data and not (self._is_handling or self._header_timer):
            self._start_timer()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def set_handling(self, is_handling: bool) -> None:
        self._is_handling = is_handling
        self._stop_timer()

    def _start_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._header_timer = loop.call_later(self._header_seconds, self.force_close)

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


@web.middleware
async def pause_header_deadline(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.protocol
    assert isinstance(connection, HttpConnection)
    connection.set_handling(True)
    try:
        return await handler(request)
    finally:
        connection.set_handling(False)
