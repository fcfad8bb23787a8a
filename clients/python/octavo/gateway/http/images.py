"""Fetches the images that a chat names by URL, from the hosts that the operator allows.

Whoever can make the gateway fetch a URL can reach what the gateway reaches. So no host is allowed
by default, no pattern allows every host, and each redirect is checked as the first URL was.
"""

import asyncio
import re
from collections.abc import Callable, Iterable

import aiohttp
from aiohttp import hdrs
from yarl import URL

from octavo_api.settings.core import GatewaySettings, SettingsError
from octavo_api.v1.request_pb2 import ChatMessage

# No image file starts like this, so a part holds its URL in place of its bytes until it is fetched.
_WEB_URL = re.compile(rb"https?://", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 3
_MAX_URLS = 32
_MAX_URL_BYTES = 8 << 10


class ImageError(Exception):
    """An image may not be fetched, or could not be."""


def is_web_url(data: bytes) -> bool:
    return bool(_WEB_URL.match(data))


class ImageFetcher:
    def __init__(self, settings: GatewaySettings) -> None:
        self._hosts = [_allowed_host(text) for text in settings.allowed_image_host]
        self._max_bytes = settings.max_http_body_bytes
        self._seconds = settings.image_fetch_seconds

    async def fetch_all(
        self, messages: Iterable[ChatMessage], on_bytes: Callable[[int], None]
    ) -> None:
        """Replaces each URL with its image, and tells `on_bytes` the size of each piece that comes.

        The limits on size and time are for all the images together.
        """
        parts = [it for message in messages for it in message.parts if is_web_url(it.image)]
        if not parts:
            return
        if len(parts) > _MAX_URLS:
            raise ImageError(f"at most {_MAX_URLS} images may be given by URL")
        urls = [self._checked(part.image) for part in parts]
        num_bytes = 0
        try:
            # A session of its own shares no connection with another tenant's request.
            async with (
                asyncio.timeout(self._seconds),
                aiohttp.ClientSession(
                    auto_decompress=False,
                    cookie_jar=aiohttp.DummyCookieJar(),
                    headers={hdrs.ACCEPT_ENCODING: "identity"},
                ) as session,
            ):
                for part, url in zip(parts, urls, strict=True):
                    data = await self._fetch(session, url, self._max_bytes - num_bytes, on_bytes)
                    if is_web_url(data) or not data:
                        raise ImageError(f"{url.host} sent no image")
                    part.image, num_bytes = data, num_bytes + len(data)
        except TimeoutError:
            raise ImageError(f"fetching the images took over {self._seconds:g} s") from None
        except aiohttp.ClientError as error:
            # The error's text may hold addresses on the operator's network.
            raise ImageError(f"an image could not be fetched: {type(error).__name__}") from None

    async def _fetch(
        self,
        session: aiohttp.ClientSession,
        url: URL,
        max_bytes: int,
        on_bytes: Callable[[int], None],
    ) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and hdrs.LOCATION in response.headers:
                    location = response.headers[hdrs.LOCATION].encode(errors="replace")
                    url = self._checked(location, base=url)
                    continue
                if response.status != 200:
                    raise ImageError(f"{url.host} answered with status {response.status}")
                data = bytearray()
                async for chunk in response.content.iter_any():
                    on_bytes(len(chunk))
                    data += chunk
                    if len(data) > max_bytes:
                        raise ImageError(f"the images by URL exceed {self._max_bytes} bytes")
                return bytes(data)
        raise ImageError(f"an image's URL redirects over {_MAX_REDIRECTS} times")

    def _checked(self, text: bytes, base: URL | None = None) -> URL:
        """Parses the URL once, so that the host that is checked is the one that is called."""
        try:
            if len(text) > _MAX_URL_BYTES:
                raise ValueError
            url = base.join(URL(text.decode())) if base else URL(text.decode())
            if url.scheme not in ("http", "https") or not url.raw_host or url.user or url.password:
                raise ValueError
            is_allowed = any(_matches(url, host, port) for host, port in self._hosts)
        except ValueError:
            raise ImageError("an image's URL must be plain http or https, with no user") from None
        if not is_allowed:
            place = "the host that a redirect leads to" if base else f"{url.raw_authority!r:.300}"
            raise ImageError(f"--allowed-image-host does not name {place}; send a data URL instead")
        return url


def _matches(url: URL, host: str, port: int | None) -> bool:
    name = (url.raw_host or "").removesuffix(".")
    has_name = name.endswith(host[1:]) if host.startswith("*.") else name == host
    return has_name and (url.is_default_port() if port is None else url.port == port)


def _allowed_host(text: str) -> tuple[str, int | None]:
    """Returns a host or a pattern like `*.example.com`, and its port if it has one."""
    authority = text.strip().rpartition("://")[2].removesuffix("/")
    wildcard = "*." if authority.startswith("*.") else ""
    try:
        url = URL(f"http://{authority.removeprefix(wildcard)}")
        name = (url.raw_host or "").removesuffix(".")
        # A pattern that ends in a number would match IP addresses.
        is_name = re.fullmatch(r"[\w.-]*[a-z]" if wildcard else r"[\w.:-]+", name)
        if is_name and not set(authority) & set("/@?#"):
            return wildcard + name, url.explicit_port
    except ValueError:
        pass
    form = "one host like img.example.com, *.example.com or 10.0.0.5:9000"
    raise SettingsError(f"--allowed-image-host must be {form}, not {text!r}")
