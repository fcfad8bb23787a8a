"""Redis key names and URLs. docs/events.md, fleet.md and responses.md say what the keys hold."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

from octavo_api.settings.core import SettingsError

BATCH_FIELD = b"batch"
_VERSION = 1
_FLEET_VERSION = 1
_RESPONSES_VERSION = 1
# A URL that other programs share may have these options. They are dropped, because Octavo's values
# are bytes and its keys are UTF-8.
_TEXT_OPTIONS = ("decode_responses", "encoding", "encoding_errors")


def directory_key(prefix: str) -> str:
    return f"{prefix}:kv:v{_VERSION}:workers"


def stream_key(prefix: str, name: str) -> str:
    return f"{prefix}:kv:v{_VERSION}:events:{name}"


def adverts_key(prefix: str, role: str) -> str:
    return f"{prefix}:fleet:v{_FLEET_VERSION}:{role}"


def responses_key(prefix: str, tenant_digest: str) -> str:
    """Returns what the keys of one tenant's stored responses start with."""
    return f"{prefix}:responses:v{_RESPONSES_VERSION}:{tenant_digest}"


class RedisUrl:
    """A checked Redis URL that prints without its password. Give `text` to redis-py."""

    def __init__(self, text: str) -> None:
        try:
            parts = urlsplit(text)
            has_server = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        except ValueError:
            has_server = False
        # A password with a bare /, ? or # spills into the URL's other parts, so the error quotes
        # none.
        if not has_server or "#" in text or "@" in parts.query:
            raise self.malformed()
        if not re.fullmatch("/?[0-9]*", parts.path):
            raise self.malformed()
        address, _, query = text.partition("?")
        options = [it for it in query.split("&") if it.partition("=")[0] not in _TEXT_OPTIONS]
        self.text = f"{address}?{'&'.join(options)}".removesuffix("?")
        self._server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._passwords = [
            unquote(parts.password or ""),
            *parse_qs(parts.query).get("password", ()),
        ]

    def __str__(self) -> str:
        return self._server

    @staticmethod
    def malformed() -> SettingsError:
        return SettingsError(
            "--redis must be redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB][?OPTION=VALUE], "
            "with the password percent-encoded, and only options that redis-py knows"
        )

    def describe(self, error: Exception) -> str:
        """Returns an error's text without the password, which Redis quotes if it refuses AUTH."""
        text = str(error) or type(error).__name__
        for password in filter(None, self._passwords):
            text = text.replace(password, "***")
        return text
