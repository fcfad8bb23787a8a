"""Opens HTTP sessions to a server that speaks OpenAI's API."""

import json
import resource
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp

from octavo_api.auth import tls
from octavo_api.rpc.channels import Credentials
from octavo_api.settings.core import SettingsError

_CONNECT_SECONDS = 30
_MAX_FILES = 1 << 20
_MAX_QUOTED_CHARS = 400
# An event with log-probabilities may be a very long line.
_READ_BUFFER_BYTES = 8 << 20


def root_url(url: str) -> str:
    """Returns a server's URL without the /v1 that people often add."""
    with suppress(ValueError):
        if urlsplit(url).scheme in ("http", "https") and urlsplit(url).netloc:
            return url.rstrip("/").removesuffix("/v1")
    raise SettingsError(f"--url must be like http://HOST:PORT, not {url!r}")


def open_session(headers: dict[str, str] | None = None) -> aiohttp.ClientSession:
    """Opens a session with the API key and TLS settings in Octavo's environment variables.

    OPENAI_API_KEY is not read, because that would send a key meant for OpenAI to any server.
    """
    allow_more_files()
    credentials = Credentials.from_environment()
    key = credentials.api_key

    async def name_server(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if request.is_ssl():
            request.server_hostname = credentials.tls_server_name
        return await send(request)

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls.http_client(credentials)),
        middlewares=[name_server] if credentials.tls_server_name else [],
        headers={**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})},
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        read_bufsize=_READ_BUFFER_BYTES,
    )


def error_message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body.decode(errors="replace")[:_MAX_QUOTED_CHARS].strip()


def allow_more_files() -> None:
    """Raises the limit on open files, usually 1024, because each connection takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_FILES)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
