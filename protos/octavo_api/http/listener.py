"""Listens for HTTP. Headers get a deadline, which aiohttp does not have."""

import asyncio
import logging
import socket
import ssl
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from octavo_api.rpc.transport import ListenError, join_address

# This is longer than most load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 630
# This is long enough for open requests to send their errors.
_SHUTDOWN_SECONDS = 1.0
_BACKLOG = 4096


class HttpListener:
    def __init__(self, app: web.Application, header_seconds: float) -> None:
        # aiohttp's log messages quote malformed requests, which may hold prompts and keys.
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
        app.middlewares.insert(0, _pause_header_deadline)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS
        )
        self._header_seconds = header_seconds
        self._server: asyncio.Server | None = None

    async def start(self, host: str, port: int, context: ssl.SSLContext | None, flag: str) -> str:
        """Returns the URL. An error tells the user to change the port with `flag`."""
        await self._runner.setup()
        assert self._runner.server
        connect = partial(_Connection, self._runner.server, self._header_seconds)
        loop = asyncio.get_running_loop()
        try:
            if host.startswith("unix:"):
                path = host.removeprefix("unix:")
                self._server = await loop.create_unix_server(connect, path, backlog=_BACKLOG)
                return host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            bound = socket.create_server(
                (host.strip("[]"), port), family=family, dualstack_ipv6=family == socket.AF_INET6
            )
        except OSError as error:
            raise ListenError(
                f"cannot listen on {join_address(host, port)}: {error.strerror}. "
                f"Choose another with {flag} or --host."
            ) from None
        self._server = await loop.create_server(connect, sock=bound, backlog=_BACKLOG, ssl=context)
        return f"{'https' if context else 'http'}://{join_address(host, bound.getsockname()[1])}"

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await self._runner.cleanup()


class _Connection(web.RequestHandler):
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
async def _pause_header_deadline(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.protocol
    assert isinstance(connection, _Connection)
    connection.set_handling(True)
    try:
        return await handler(request)
    finally:
        connection.set_handling(False)
