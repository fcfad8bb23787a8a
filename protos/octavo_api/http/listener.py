"""Listens for HTTP. Headers get a deadline, which aiohttp does not have."""

import asyncio
import logging
import socket
import ssl
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from octavo_api.rpc.transport import ListenError, join_address

# This is longer than most load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 630
# This is long enough for open requests to send their errors.
_SHUTDOWN_SECONDS = 1.0
_BACKLOG = 4096


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Returns a listening socket. An error tells the user to change the port with `flag`."""
    try:
        if host.startswith("unix:"):
            return _bind_path(Path(host.removeprefix("unix:")))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host.strip("[]"), port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=family == socket.AF_INET6,
        )
    except OSError as error:
        raise ListenError(
            f"cannot listen on {join_address(host, port)}: {error.strerror}. "
            f"Choose another with {flag} or --host."
        ) from None


def _bind_path(path: Path) -> socket.socket:
    if path.is_socket():
        path.unlink()
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(str(path))
    bound.listen(_BACKLOG)
    return bound


def url_of(bound: socket.socket, host: str, context: ssl.SSLContext | None) -> str:
    if bound.family == socket.AF_UNIX:
        return host
    return f"{'https' if context else 'http'}://{join_address(host, bound.getsockname()[1])}"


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
        await self.accept(bound := bind(host, port, flag), context)
        return url_of(bound, host, context)

    async def accept(self, bound: socket.socket, context: ssl.SSLContext | None) -> None:
        """Serves the connections of a listening socket, which other processes may accept too."""
        await self._runner.setup()
        assert self._runner.server
        connect = partial(_Connection, self._runner.server, self._header_seconds)
        loop = asyncio.get_running_loop()
        if bound.family == socket.AF_UNIX:
            self._server = await loop.create_unix_server(connect, sock=bound, backlog=_BACKLOG)
        else:
            self._server = await loop.create_server(
                connect, sock=bound, backlog=_BACKLOG, ssl=context
            )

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
