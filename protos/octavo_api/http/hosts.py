"""Decides by which names an HTTP port that asks for no key may be called.

A web page can point its own name at the port (DNS rebinding) and then read the answers. Only the
Host header shows that it has.
"""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from octavo_api.settings.core import SettingsError

# Nobody can register these in public DNS. Containers and Kubernetes services go by them.
_PRIVATE_NAMES = ("*.localhost", "*.internal", "*.svc", "*.cluster.local")


class HostPolicy:
    def __init__(self, address: str, allowed: Iterable[str] = ()) -> None:
        """`address` is the one that the port listens on, and `allowed` is --allowed-host."""
        own_names = [address.lower(), socket.gethostname().lower()]
        self._patterns = [*_PRIVATE_NAMES, *own_names, *map(_allowed_host, allowed)]
        # No browser can reach a Unix socket, and its clients make up a host.
        self._allows_any = address.startswith("unix:")

    def allows(self, host: str) -> bool:
        """Judges a Host header. It is empty only from clients that are not browsers."""
        if self._allows_any or not host:
            return True
        name = _host_name(host)
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        # A name with no dot, such as localhost or a compose service's, is not in public DNS.
        return bool(name) and ("." not in name or matches(name, self._patterns))


def matches(text: str, patterns: list[str]) -> bool:
    # Only `*` is special, because an IPv6 address has brackets.
    return any(fnmatchcase(text, pattern.replace("[", "[[]")) for pattern in patterns)


def is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _host_name(host: str) -> str:
    """Returns a host without its port, or nothing if it is malformed."""
    with suppress(ValueError):
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    return ""


def _allowed_host(text: str) -> str:
    """People write a name alone, with its port, or as a URL."""
    name = _host_name(text.strip().rpartition("://")[2])
    if not name or not is_plain(name) or set(name) & set(" ,"):
        raise SettingsError(f"--allowed-host must be one name like llm.example.com, not {text!r}")
    return name
