"""Serves the scheduler's metrics over HTTP, with the TLS settings and keys of its gRPC port."""

import logging
from collections.abc import Callable

from aiohttp import web

from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator, CallerRefusedError, require
from octavo_api.auth.key_files import Right
from octavo_api.errors import OctavoError
from octavo_api.rpc.transport import ListenError, join_address

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def serve_metrics(
    text: Callable[[], str], host: str, port: int, authenticator: Authenticator
) -> str:
    if not (authenticator.is_open or authenticator.takes_tokens):
        raise ListenError(
            "--metrics-port checks no certificates, so with --tls-client-ca it needs --api-keys "
            "or --service-secret-file"
        )

    async def answer(request: web.Request) -> web.Response:
        try:
            if not authenticator.is_open:
                caller = authenticator.identify(request.headers.get("Authorization", ""))
                require(caller, Right.MONITOR, "this call")
        except CallerRefusedError as error:
            raise web.HTTPUnauthorized(
                text=error.message, headers={"WWW-Authenticate": "Bearer"}
            ) from None
        except OctavoError as error:
            raise web.HTTPForbidden(text=error.message) from None
        return web.Response(body=text().encode(), headers={"Content-Type": _CONTENT_TYPE})

    # aiohttp's log messages quote malformed headers, which may hold keys.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    app = web.Application()
    app.router.add_get("/metrics", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    context = tls.http_server(authenticator.settings)
    try:
        await web.TCPSite(runner, host.strip("[]"), port, ssl_context=context).start()
    except (OSError, UnicodeError) as error:
        raise ListenError(f"cannot use --metrics-port {port} on {host}: {error}") from None
    scheme = "https" if context else "http"
    return f"{scheme}://{join_address(host, runner.addresses[0][1])}/metrics"
