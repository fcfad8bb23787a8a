"""Holds every HTTP request to its API key."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Middleware

from octavo.gateway.errors import ApiError
from octavo.gateway.http.telemetry import VISIT
from octavo_api.auth.authenticator import Gate, acting_tenant
from octavo_api.auth.key_files import Caller, Right

_TENANT_HEADER = "X-Octavo-Tenant"
_OPEN_ROUTES = ("/health", "/health/live")
_CALLER = web.RequestKey("caller", Caller)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def key_check(gate: Gate) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request[VISIT].route
        if route in _OPEN_ROUTES:
            return await handler(request)
        async with gate.admit(request.headers.get("Authorization", ""), _right(route)) as caller:
            request[_CALLER] = caller
            return await handler(request)

    return check


def tenant_of(request: web.Request) -> str:
    named = request.headers.get(_TENANT_HEADER, "")
    if not named.isprintable():
        raise ApiError.invalid(_TENANT_HEADER, "must be printable UTF-8 text")
    caller = request.get(_CALLER)
    return acting_tenant(caller, named, _TENANT_HEADER) if caller else named


def _right(route: str) -> Right:
    # Any key may learn that a path is unknown.
    if route.startswith("/v1/") or route == "unknown":
        return Right.USE
    return Right.MONITOR if route == "/metrics" else Right.ADMIN
