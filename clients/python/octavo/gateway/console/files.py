"""Serves the console's files. They hold no data, so they need no key."""

from pathlib import Path

from aiohttp import web

from octavo.gateway.operations.context import Services

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {it.name: it for it in Path(__file__).with_name("static").iterdir() if it.suffix in _TYPES}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # With these two, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # A browser checks each file again, so that it never mixes the modules of two releases.
    "Cache-Control": "no-cache",
}


async def serve_file(request: web.Request, services: Services) -> web.FileResponse:
    if not (path := _FILES.get(request.match_info.get("file", "index.html"))):
        raise web.HTTPNotFound
    content_type = f"{_TYPES[path.suffix]}; charset=utf-8"
    return web.FileResponse(path, headers=_HEADERS | {"Content-Type": content_type})
