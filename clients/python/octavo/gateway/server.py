"""The gateway process."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiohttp import web

from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.http.connections import HttpConnection
from octavo.gateway.http.origins import OriginPolicy
from octavo.gateway.routes import Routes
from octavo.openai_api.session import allow_more_files
from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator
from octavo_api.rpc.channels import Credentials
from octavo_api.rpc.transport import ListenError, join_address
from octavo_api.runtime.process import announce_ready, drain_on_sigterm
from octavo_api.settings.core import (
    DEFAULT_HTTP_PORT,
    GatewaySettings,
    HostSettings,
    RequestLogSettings,
    select,
)

# This is long enough for open requests to send their errors.
_SHUTDOWN_SECONDS = 1.0
_BACKLOG = 4096

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    settings, host = select(GatewaySettings, values), select(HostSettings, values).host
    # aiohttp's log messages quote malformed requests, which may hold prompts.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    allow_more_files()
    authenticator = Authenticator(values)
    authenticator.check_http_host(host)
    authenticator.warn_if_exposed(host)
    scheduler = SchedulerClient(values["server"], settings, Credentials.of_service(values))
    routes = Routes(scheduler, settings, select(RequestLogSettings, values).log_requests)
    app = routes.application(authenticator, OriginPolicy(settings, host, authenticator.has_keys))
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    listener, url = await _listen(runner, host, settings, tls.http_server(authenticator.settings))
    logger.info("listening on %s", url)

    drain_on_sigterm(partial(routes.drain, select(HostSettings, values).drain_seconds))

    async def report_ready() -> None:
        await scheduler.was_connected.wait()
        announce_ready(url)

    try:
        await asyncio.gather(scheduler.run(), authenticator.follow_keys(), report_ready())
    finally:
        listener.close()
        await runner.cleanup()


async def _listen(
    runner: web.AppRunner, host: str, settings: GatewaySettings, context: ssl.SSLContext | None
) -> tuple[asyncio.Server, str]:
    """Returns the listener and its URL."""
    assert runner.server
    connect = partial(HttpConnection, runner.server, settings.http_stall_seconds)
    loop = asyncio.get_running_loop()
    port = DEFAULT_HTTP_PORT if settings.http_port is None else settings.http_port
    try:
        if host.startswith("unix:"):
            path = host.removeprefix("unix:")
            return await loop.create_unix_server(connect, path, backlog=_BACKLOG), host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server(
            (host.strip("[]"), port), family=family, dualstack_ipv6=family == socket.AF_INET6
        )
    except OSError as error:
        raise ListenError(
            f"cannot listen on {join_address(host, port)}: {error.strerror}. "
            "Choose another with --http-port or --host."
        ) from None
    listener = await loop.create_server(connect, sock=bound, backlog=_BACKLOG, ssl=context)
    scheme = "https" if context else "http"
    return listener, f"{scheme}://{join_address(host, bound.getsockname()[1])}"
