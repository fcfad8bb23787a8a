"""Finds each HTTP request's tenant, and checks its API key."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from octavo.gateway.errors import ApiError
from octavo_api.auth.authenticator import Authenticator, acting_tenant
from octavo_api.auth.key_files import Caller, Right

_TENANT_HEADER = "X-Octavo-Tenant"
_ANTHROPIC_KEY_HEADER = "X-Api-Key"
_MAX_TENANT_CHARS = 256
OPEN_ROUTES = ("/health", "/health/live")
_CALLER = web.RequestKey("caller", Caller)


@asynccontextmanager
async def authorized(
    request: web.Request, authenticator: Authenticator, right: Right
) -> AsyncIterator[None]:
    """Refuses a request whose key lacks the right, and interrupts it if the key is revoked."""
    authorization = _only_value(request, "Authorization")
    if not authorization and (key := _only_value(request, _ANTHROPIC_KEY_HEADER)):
        authorization = f"Bearer {key}"
    async with authenticator.admit(authorization, right) as caller:
        request[_CALLER] = caller
        yield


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
