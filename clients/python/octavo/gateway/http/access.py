"""Finds each HTTP request's tenant, and checks its API key."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from octavo.gateway.errors import ApiError
from octavo_api.auth.authenticator import Authenticator, acting_tenant
from octavo_api.auth.key_files import Caller, Right

_TENANT_HEADER = "X-Octavo-Tenant"
_ANTHROPIC_KEY_HEADER = "X-Api-Key"
_MAX_NAME_CHARS = 256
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


def key_holder(request: web.Request) -> Caller | None:
    """Returns the caller whose API key the request has, or None if the gateway has no keys."""
    return request.get(_CALLER)


def tenant_of(request: web.Request) -> str:
    """Returns the tenant that a request acts for, from its API key or its tenant header."""
    named, caller = named_tenant(request), key_holder(request)
    return acting_tenant(caller, named, _TENANT_HEADER) if caller else named


def named_tenant(request: web.Request) -> str:
    return text_header(request, _TENANT_HEADER)


def text_header(request: web.Request, header: str) -> str:
    """Returns a header that holds a short name, or "" if the request lacks it."""
    value = _only_value(request, header)
    if not value.isprintable():
        raise ApiError.invalid(header, "must be printable UTF-8 text")
    if len(value) > _MAX_NAME_CHARS:
        raise ApiError.invalid(header, f"may have {_MAX_NAME_CHARS} characters")
    return value


def _only_value(request: web.Request, header: str) -> str:
    """Refuses a repeated header, so that a client's value cannot win over one that a proxy adds."""
    values = request.headers.getall(header, [""])
    if len(values) > 1:
        raise ApiError.invalid(header, "must be sent only once")
    return values[0]
