"""The gateway process."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiohttp import web

from octavo.gateway.backend.link import Link
from octavo.gateway.routes import Routes
from octavo.openai_http import allow_more_files
from octavo_api.auth import tls
from octavo_api.auth.authenticator import Gate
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

# Long enough for open requests to send their errors.
_SHUTDOWN_SECONDS = 1.0
# Longer than most balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 630
_BACKLOG = 4096

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    settings, host = select(GatewaySettings, values), select(HostSettings, values).host
    # Its messages quote malformed requests, and so prompts.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    allow_more_files()
    gate = Gate(values)
    gate.check_http_host(host)
    gate.warn_if_exposed(host)
    link = Link(values["server"], settings, Credentials.of_service(values))
    routes = Routes(link, settings, select(RequestLogSettings, values).log_requests)
    runner = web.AppRunner(
        routes.application(gate),
        handler_cancellation=True,
        shutdown_timeout=_SHUTDOWN_SECONDS,
        keepalive_timeout=_IDLE_SECONDS,
        access_log=None,
        auto_decompress=False,
    )
    await runner.setup()
    url = await _listen(runner, host, settings, tls.http_server(gate.settings))
    logger.info("listening on %s", url)

    drain_on_sigterm(partial(routes.drain, select(HostSettings, values).drain_seconds))

    async def report_ready() -> None:
        await link.was_connected.wait()
        announce_ready(url)

    try:
        await asyncio.gather(link.run(), gate.follow_keys(), report_ready())
    finally:
        await runner.cleanup()


async def _listen(
    runner: web.AppRunner, host: str, settings: GatewaySettings, context: ssl.SSLContext | None
) -> str:
    port = DEFAULT_HTTP_PORT if settings.http_port is None else settings.http_port
    try:
        if host.startswith("unix:"):
            await web.UnixSite(runner, host.removeprefix("unix:"), backlog=_BACKLOG).start()
            return host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host.strip("[]"), port), family=family, dualstack_ipv6=family == socket.AF_INET6
        )
    except OSError as error:
        raise ListenError(
            f"cannot listen on {join_address(host, port)}: {error.strerror}. "
            "Choose another with --http-port or --host."
        ) from None
    await web.SockSite(runner, listener, backlog=_BACKLOG, ssl_context=context).start()
    scheme = "https" if context else "http"
    return f"{scheme}://{join_address(host, listener.getsockname()[1])}"
