"""What a name points at, what it lately pointed at, and who may use each."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from octavo_api.errors import OctavoError

MAX_NAME_CHARS = 128
# With these, a page of the list fits in a message.
MAX_TENANTS = 64
MAX_TENANT_BYTES = 256
# A record is read for every request, however often its name is replaced.
MAX_RETIRED = 32
DIGEST = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"\w[\w.:@+=-]*(/\w[\w.:@+=-]*)*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Pointer:
    """Owners belong here and not to the version, which other tenants' names may share."""

    digest: str
    tenants: tuple[str, ...] = ()  # none if it is public
    fingerprint: str = ""  # of the folder that it came from, if it did
    kept_until: float = 0.0  # Unix time, once it is retired

    def admits(self, tenant: str | None) -> bool:
        """None stands for an administrator."""
        return tenant is None or not self.tenants or tenant in self.tenants


@dataclass(frozen=True, slots=True)
class NameRecord:
    name: str
    current: Pointer | None = None  # None once the name is removed
    retired: tuple[Pointer, ...] = ()  # newest first

    def find(self, tenant: str | None, digest: str, now: float) -> Pointer | None:
        """The current pointer, or with `digest` any that has not expired."""
        pointers = [self.current] if self.current else []
        if digest:
            pointers = [p for p in (*pointers, *self.unexpired(now)) if p.digest == digest]
        return next((pointer for pointer in pointers if pointer.admits(tenant)), None)

    def unexpired(self, now: float) -> list[Pointer]:
        return [pointer for pointer in self.retired if pointer.kept_until > now]

    def pointed_at(self, new: Pointer | None, now: float, grace_seconds: float) -> "NameRecord":
        retired = self.unexpired(now)
        if old := self.current:
            retired.insert(0, replace(old, fingerprint="", kept_until=now + grace_seconds))
        if new:
            # Or requests that each carry the same weights would crowd out the real history.
            retired = [p for p in retired if (p.digest, p.tenants) != (new.digest, new.tenants)]
        return NameRecord(self.name, new, tuple(retired[:MAX_RETIRED]))

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, data: bytes) -> "NameRecord":
        """Raises ValueError for a damaged record."""
        try:
            fields = json.loads(data)
            current = None if fields["current"] is None else _pointer(**fields["current"])
            if not is_valid_name(fields["name"]):
                raise ValueError("not a name")
            return cls(fields["name"], current, tuple(_pointer(**p) for p in fields["retired"]))
        except (KeyError, TypeError) as error:
            raise ValueError(str(error)) from None


def is_valid_name(name: str) -> bool:
    return len(name) <= MAX_NAME_CHARS and _NAME.fullmatch(name) is not None


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise OctavoError.invalid(
            "name",
            f"must have 1 to {MAX_NAME_CHARS} characters: ASCII letters, digits and "
            '"_.:@+=-", in parts that "/" joins and that start with a letter, a digit or "_"',
        )


def checked_tenants(tenants: Iterable[str]) -> tuple[str, ...]:
    """Sorted, and without repeats."""
    distinct = sorted(set(tenants))
    if len(distinct) > MAX_TENANTS:
        raise OctavoError.invalid("tenants", f"has {len(distinct)}, over the limit {MAX_TENANTS}")
    if not all(0 < len(tenant.encode()) <= MAX_TENANT_BYTES for tenant in distinct):
        raise OctavoError.invalid("tenants", f"each must have 1 to {MAX_TENANT_BYTES} bytes")
    return tuple(distinct)


def _pointer(digest: str, tenants: list[str], fingerprint: str, kept_until: float) -> Pointer:
    # No defaults: a record that has lost its owners must not pass for a public one.
    is_sound = isinstance(tenants, list) and all(isinstance(tenant, str) for tenant in tenants)
    if not is_sound or not DIGEST.fullmatch(digest):
        raise ValueError("not a pointer")
    return Pointer(digest, tuple(tenants), fingerprint, float(kept_until))
