"""Finds each HTTP request's tenant, and checks its API key."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from octavo.gateway.errors import ApiError
from octavo.gateway.http.telemetry import RECORD
from octavo_api.auth.authenticator import Authenticator, acting_tenant
from octavo_api.auth.key_files import Caller, Right

_TENANT_HEADER = "X-Octavo-Tenant"
_MAX_TENANT_CHARS = 256
OPEN_ROUTES = ("/health", "/health/live")
_CALLER = web.RequestKey("caller", Caller)


def key_check(authenticator: Authenticator) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request[RECORD].route
        if route in OPEN_ROUTES:
            return await handler(request)
        async with authenticator.admit(
            _only_value(request, "Authorization"), _right(route)
        ) as caller:
            request[_CALLER] = caller
            return await handler(request)

    return check


def tenant_of(request: web.Request) -> str:
    """Returns the tenant that a request acts for, from its API key or its tenant header."""
    named = _only_value(request, _TENANT_HEADER)
    if not named.isprintable():
        raise ApiError.invalid(_TENANT_HEADER, "must be printable UTF-8 text")
    if len(named) > _MAX_TENANT_CHARS:
        raise ApiError.invalid(_TENANT_HEADER, f"may have {_MAX_TENANT_CHARS} characters")
    caller = request.get(_CALLER)
    return acting_tenant(caller, named, _TENANT_HEADER) if caller else named


def _only_value(request: web.Request, header: str) -> str:
    """Refuses a repeated header, so that a client's value cannot win over one that a proxy adds."""
    values = request.headers.getall(header, [""])
    if len(values) > 1:
        raise ApiError.invalid(header, "must be sent only once")
    return values[0]


def _right(route: str) -> Right:
    # Any key may learn that a path is unknown.
    if route.startswith("/v1/") or route == "unknown":
        return Right.USE
    return Right.MONITOR if route == "/metrics" else Right.ADMIN
