"""Keeps foreign web pages away from a gateway that has no API keys, and lets allowed ones in.

A page can post to any address that its reader's browser reaches, and the Origin header shows that
it did. A page can also point its own name at the gateway (DNS rebinding) and then read the answers,
and the Host header shows that. Neither helps a page against API keys, which it does not have.
"""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from octavo.gateway.errors import ApiError
from octavo.gateway.http.access import OPEN_ROUTES
from octavo.gateway.http.rate_limits import HEADER_NAMES
from octavo.openai_api.fields import IGNORED_FIELDS_HEADER
from octavo_api.http.hosts import HostPolicy, is_plain, matches
from octavo_api.settings.core import GatewaySettings, SettingsError

VERSION_HEADER = "X-Octavo-Version"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_EXPOSED_HEADERS = ", ".join([*HEADER_NAMES, "X-Request-Id", IGNORED_FIELDS_HEADER, VERSION_HEADER])
_PREFLIGHT_SECONDS = 600
_PROXY_HEADERS = (hdrs.FORWARDED, hdrs.X_FORWARDED_FOR, hdrs.VIA, "X-Real-IP")


class OriginPolicy:
    def __init__(self, settings: GatewaySettings, hosts: HostPolicy, has_keys: bool) -> None:
        self._origins = [_allowed_origin(origin) for origin in settings.allowed_origin]
        self._hosts = hosts
        self._has_keys = has_keys

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        origin, host = request.headers.get(hdrs.ORIGIN), request.headers.get(hdrs.HOST, "")
        if not (self._has_keys or request.path in OPEN_ROUTES):
            if not self._hosts.allows(host):
                raise _refusal(hdrs.HOST, host, "--allowed-host")
            if origin is not None and _is_foreign(request) and not self._allows_origin(origin):
                raise _refusal(hdrs.ORIGIN, origin, "--allowed-origin")
        # A browser asks this first, and sends no key with the question.
        if request.method == hdrs.METH_OPTIONS and origin and self._allows_origin(origin):
            return _preflight_answer(request)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add(hdrs.VARY, hdrs.ORIGIN)
            if (origin := request.headers.get(hdrs.ORIGIN)) and self._allows_origin(origin):
                response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
                response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED_HEADERS

    def _allows_origin(self, origin: str) -> bool:
        return is_plain(origin) and matches(origin.lower(), self._origins)


def is_from_this_machine(request: web.Request) -> bool:
    """For a request that came over loopback, says that no proxy or foreign page shows behind it."""
    is_forwarded = any(header in request.headers for header in _PROXY_HEADERS)
    return not (is_forwarded or _is_foreign(request))


def _is_foreign(request: web.Request) -> bool:
    """Says whether a page that is not served under the gateway's own name sent the request."""
    origin, host = request.headers.get(hdrs.ORIGIN), request.headers.get(hdrs.HOST, "")
    return origin is not None and not (host and origin.partition("://")[2].lower() == host.lower())


def _preflight_answer(request: web.Request) -> web.Response:
    asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, PUT, DELETE",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked if is_plain(asked) else "",
        hdrs.ACCESS_CONTROL_MAX_AGE: str(_PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)


def _refusal(header: str, value: str, flag: str) -> ApiError:
    problem = f"a gateway without --api-keys serves {value[:200]!a} only if {flag} names it"
    return ApiError(403, f"{header}: {problem}", str(header))


def _allowed_origin(text: str) -> str:
    """Returns the origin as a browser sends it: in lower case, with no path or default port."""
    origin = text.strip().lower()
    scheme, _, rest = origin.partition("://")
    if origin in ("*", "null"):
        return origin
    if not (scheme and rest) or not is_plain(origin) or set(origin) & set(" ,"):
        problem = f"must be one origin like https://app.example.com, not {text!r}"
        raise SettingsError(f"--allowed-origin {problem}")
    return f"{scheme}://{rest.partition('/')[0].removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
