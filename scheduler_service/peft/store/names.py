"""How adapters are named, and which stored names a caller's name can mean.

Administrators manage one shared set of names. A tenant's own adapters are stored as @TENANT/NAME,
which no shared name can equal. The tenant itself calls them NAME.
"""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from octavo_api.errors import OctavoError

MAX_NAME_CHARS = 128
DIGEST = re.compile(r"[0-9a-f]{64}")
_DIGEST_PREFIX = re.compile(r"[0-9a-fA-F]{1,64}")
_NAME = re.compile(r"\w[\w.:@+=-]*(/\w[\w.:@+=-]*)*", re.ASCII)


def own_prefix(tenant: str) -> str:
    """Returns the start of the stored names of a tenant's own adapters."""
    return f"@{quote(tenant, safe='')}/"


def managing_tenant(stored_name: str) -> str:
    """Returns the tenant whose own adapter this is, or "" for a shared name."""
    return unquote(stored_name[1:].partition("/")[0]) if stored_name.startswith("@") else ""


def short_name(stored_name: str) -> str:
    """Returns a name without the prefix of its managing tenant."""
    tenant = managing_tenant(stored_name)
    return stored_name.removeprefix(own_prefix(tenant)) if tenant else stored_name


def is_valid_name(stored_name: str) -> bool:
    name = short_name(stored_name)
    return len(name) <= MAX_NAME_CHARS and _NAME.fullmatch(name) is not None


def stored_names(name: str, tenant: str | None) -> list[str]:
    """Returns the stored names that `name` can mean to a tenant, with its own adapter's first.

    A tenant of None stands for an administrator, to whom every name means only itself.
    """
    if not is_valid_name(name):
        return []
    if manager := managing_tenant(name):
        return [name] if tenant in (None, manager) else []
    return [own_prefix(tenant) + name, name] if tenant else [name]


def readings(name: str, tenant: str | None) -> Iterator[tuple[str, str]]:
    """Yields each stored name and digest prefix that `name` can mean, best first."""
    for stored_name in stored_names(name, tenant):
        yield stored_name, ""
    base, _, prefix = name.rpartition("@")
    if _DIGEST_PREFIX.fullmatch(prefix):
        for stored_name in stored_names(base, tenant):
            yield stored_name, prefix


def name_to_write(name: str, tenant: str | None) -> str:
    """Returns the stored name that an upload under `name` changes, or raises OctavoError."""
    if names := stored_names(name, tenant):
        return names[0]
    raise OctavoError.invalid(
        "name",
        f"must have 1 to {MAX_NAME_CHARS} characters: ASCII letters, digits and "
        '"_.:@+=-", in parts that "/" joins and that start with a letter, a digit or "_"',
    )
