"""Serves the scheduler's metrics over HTTP, with the TLS settings and keys of its gRPC port."""

from collections.abc import Callable

from aiohttp import web

from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator, CallerRefusedError, require
from octavo_api.auth.key_files import Right
from octavo_api.errors import OctavoError
from octavo_api.http.hosts import HostPolicy
from octavo_api.http.listener import HttpListener
from octavo_api.rpc.transport import ListenError

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEADER_SECONDS = 60.0


async def serve_metrics(
    text: Callable[[], str], host: str, port: int, authenticator: Authenticator, hosts: HostPolicy
) -> str:
    if host.startswith("unix:"):
        raise ListenError("--metrics-port needs a --host that is not a Unix socket")
    if not (authenticator.is_open or authenticator.takes_tokens):
        raise ListenError(
            "--metrics-port checks no certificates, so with --tls-client-ca it needs --api-keys "
            "or --service-secret-file"
        )

    async def answer(request: web.Request) -> web.Response:
        if authenticator.is_open and not hosts.allows(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="Host: this name is served only with --allowed-host")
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

    app = web.Application()
    app.router.add_get("/metrics", answer)
    listener, context = HttpListener(app, _HEADER_SECONDS), tls.http_server(authenticator.settings)
    return await listener.start(host, port, context, "--metrics-port") + "/metrics"
