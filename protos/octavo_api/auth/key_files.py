"""Reads the API keys' file and the services' secret.

Problems raise SettingsError. No message quotes a value, a path or an unknown name, because any
of them may be a key in the wrong place.
"""

import difflib
import hashlib
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Flag
from typing import Any, NamedTuple

from octavo_api.settings.core import SettingsError
from octavo_api.settings.text_files import read_text

_DIGEST_PREFIX = "sha256:"
_MIN_KEY_CHARS, _MAX_KEY_CHARS = 16, 1024
_KEY_RULE = f"{_MIN_KEY_CHARS} to {_MAX_KEY_CHARS} ASCII characters with no spaces"
_MAX_TENANT_CHARS = 256
_KEY_ID_CHARS = 8
_MIN_WEIGHT, _MAX_WEIGHT = 0.001, 1000


class Right(Flag):
    """What a caller may do. One right includes another if `other in one`."""

    USE = 1
    MANAGE_ADAPTERS = USE | 2
    MONITOR = USE | 4
    ADMIN = MANAGE_ADAPTERS | MONITOR | 8
    SERVICE = ADMIN | 16


KEY_LISTS = {
    Right.USE: "keys",
    Right.MANAGE_ADAPTERS: "adapter_keys",
    Right.MONITOR: "monitor_keys",
    Right.ADMIN: "admin_keys",
}
_LIMITS = (
    *("max_open_requests", "max_requests_per_minute", "max_tokens_per_minute"),
    *("max_adapters", "max_adapter_bytes"),
)
_MAX_LIMIT = 2**63 - 1
_TENANT_FIELDS = (*KEY_LISTS.values(), "weight", *_LIMITS)


class Caller(NamedTuple):
    tenant: str
    right: Right
    key_id: str = ""  # The first hex digits of the key's SHA-256, which tell keys apart in logs.

    @property
    def identity(self) -> str:
        return f"{self.tenant} (key {self.key_id})"


@dataclass(frozen=True)
class TenantRules:
    weight: float = 1.0
    max_open_requests: int | None = None
    max_requests_per_minute: int | None = None
    max_tokens_per_minute: int | None = None
    # These two bound the adapters that the tenant manages itself.
    max_adapters: int = 100
    max_adapter_bytes: int = 8 << 30


@dataclass(frozen=True)
class Keys:
    callers: dict[bytes, Caller] = field(default_factory=dict, repr=False)  # Keyed by `digest`.
    tenants: dict[str, TenantRules] = field(default_factory=dict)


def digest(key: str) -> bytes:
    """Hashes a key for look-ups, so that their timing reveals nothing about the keys."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def read_private(flag: str, path: str) -> str:
    try:
        return read_text(path)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(f"cannot read the file that {flag} names: {cause}") from None


def read_secrets(path: str | None) -> list[str]:
    """Reads the secrets. A service sends the first and accepts all, so they can be rotated."""
    if not path:
        return []
    lines = read_private("--service-secret-file", path).strip().splitlines()
    secrets = [line.strip() for line in lines if line.strip()]
    if not (secrets and all(map(_is_key, secrets))):
        raise SettingsError(f"--service-secret-file must hold a secret of {_KEY_RULE}")
    return secrets


def admin_keys(keys: Sequence[str]) -> Keys:
    """Makes each key of --api-key an administrator of the unnamed tenant."""
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise SettingsError("--api-key must be ASCII, with no spaces")
    hashes = map(digest, keys)
    return Keys({it: Caller("", Right.ADMIN, it.hex()[:_KEY_ID_CHARS]) for it in hashes})


def parse_keys(text: str) -> Keys:
    keys = Keys()
    for name, table in _tenant_tables(text).items():
        keys.tenants[name] = _rules(name, table)
        for right, list_name in KEY_LISTS.items():
            for place, hashed in _digests(name, list_name, table.get(list_name, [])):
                if other := keys.callers.get(hashed):
                    first = f"{KEY_LISTS[other.right]} of tenant {other.tenant!r}"
                    raise _problem(f"{place} is already among the {first}")
                keys.callers[hashed] = Caller(name, right, hashed.hex()[:_KEY_ID_CHARS])
    return keys


def _tenant_tables(text: str) -> dict[str, dict[str, Any]]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r" \(at [\w ,]+\)$", str(error))
        raise _problem(f"it is not valid TOML{position[0] if position else ''}") from None
    except (RecursionError, ValueError):
        raise _problem("it is not valid TOML") from None
    tables = document.pop("tenants", None)
    # An empty file is more likely a failed write than a wish to lock everyone out.
    if (
        document
        or not (tables and isinstance(tables, dict))
        or not all(isinstance(table, dict) for table in tables.values())
    ):
        raise _problem("it must hold one or more [tenants.NAME] tables, and nothing else")
    for number, name in enumerate(tables, 1):
        if not (0 < len(name) <= _MAX_TENANT_CHARS and name.isprintable() and name == name.strip()):
            raise _problem(
                f"the name of tenant {number} must be 1 to {_MAX_TENANT_CHARS} printable "
                "characters, with no space at either end"
            )
    return tables


def _rules(name: str, table: dict[str, Any]) -> TenantRules:
    for unknown in table.keys() - _TENANT_FIELDS:
        close = difflib.get_close_matches(unknown.lower(), _TENANT_FIELDS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(_TENANT_FIELDS)}"
        if isinstance(table[unknown], dict):
            hint = "a name with a dot needs quotes"
        raise _problem(f"tenant {name!r} has an unknown field; {hint}")
    weight = table.get("weight", 1.0)
    if type(weight) not in (int, float) or not _MIN_WEIGHT <= weight <= _MAX_WEIGHT:
        rule = f"a number from {_MIN_WEIGHT} to {_MAX_WEIGHT}"
        raise _problem(f"weight of tenant {name!r} must be {rule}")
    limits = {limit: table[limit] for limit in _LIMITS if limit in table}
    for limit, value in limits.items():
        if type(value) is not int or not 1 <= value <= _MAX_LIMIT:
            raise _problem(f"{limit} of tenant {name!r} must be a whole number above 0")
    return TenantRules(float(weight), **limits)


def _digests(tenant: str, list_name: str, items: Any) -> Iterator[tuple[str, bytes]]:
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        place = f"item {number} in {list_name} of tenant {tenant!r}"
        if isinstance(item, str) and item.lower().startswith(_DIGEST_PREFIX):
            if not re.fullmatch("[0-9a-fA-F]{64}", digits := item[len(_DIGEST_PREFIX) :]):
                raise _problem(f"{place} must have 64 hex digits after {_DIGEST_PREFIX}")
            yield place, bytes.fromhex(digits)
        elif isinstance(item, str) and _is_key(item):
            yield place, digest(item)
        else:
            raise _problem(f"{place} must be text of {_KEY_RULE}")


def _is_key(text: str) -> bool:
    return _MIN_KEY_CHARS <= len(text) <= _MAX_KEY_CHARS and bool(re.fullmatch("[!-~]+", text))


def _problem(problem: str) -> SettingsError:
    return SettingsError(f"in the --api-keys file, {problem}")
