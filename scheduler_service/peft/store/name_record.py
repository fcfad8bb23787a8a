"""The record of an adapter's name: its current version, its recent ones, and who may use each."""

import json
import re
import time
import zlib
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from octavo_api.errors import OctavoError
from scheduler_service.peft.refusals import damaged_name

MAX_NAME_CHARS = 128
# A replaced or removed version can be requested by its digest for this long, to resume a stream.
GRACE_SECONDS = 600.0
# Every request reads its adapter's record, so the record must stay small.
MAX_RETIRED = 32
DIGEST = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"\w[\w.:@+=-]*(/\w[\w.:@+=-]*)*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Pointer:
    """A version under one name. The owners are kept here because names can share a stored file."""

    digest: str
    tenants: tuple[str, ...] = ()  # This is empty if the version is public.
    fingerprint: str = ""  # This is set only if the version came from --adapter-dir.
    kept_until: float = 0.0  # A retired version's grace period ends at this Unix time.

    def admits(self, tenant: str | None) -> bool:
        """A tenant of None stands for an administrator."""
        return tenant is None or not self.tenants or tenant in self.tenants


@dataclass(frozen=True, slots=True)
class NameRecord:
    name: str
    current: Pointer | None = None  # This is None if the name is new or was removed.
    retired: tuple[Pointer, ...] = ()  # The newest comes first.
    # The owners that the name has, or had when it was removed. None if damage has lost them.
    last_tenants: tuple[str, ...] | None = ()
    # The Unix time at which the name was last pointed at a version or removed.
    changed_at: float = 0.0
    # A hash of the name's subfolder of --adapter-dir when a scheduler last read it. It is None if
    # no subfolder is known, and empty if there may be one whose contents were not recorded.
    folder_hash: str | None = None
    is_damaged: bool = False

    @classmethod
    def damaged(cls, name: str) -> "NameRecord":
        """Stands for a record that cannot be decoded, and so assumes nothing about the name."""
        return cls(name, last_tenants=None, folder_hash="", is_damaged=True)

    def find(self, tenant: str | None, digest: str = "") -> Pointer | None:
        """Returns the current version, or with `digest` any that is still kept for the tenant."""
        if self.is_damaged:
            raise damaged_name(self.name)
        pointers = [self.current] if self.current else []
        if digest:
            pointers = [p for p in (*pointers, *self.unexpired()) if p.digest == digest]
        return next((pointer for pointer in pointers if pointer.admits(tenant)), None)

    def unexpired(self) -> list[Pointer]:
        now = time.time()
        return [pointer for pointer in self.retired if pointer.kept_until > now]

    def is_obsolete(self) -> bool:
        """A removed name's record stays for as long as --adapter-dir could bring the name back."""
        return not (self.current or self.unexpired()) and self.folder_hash is None

    def pointed_at(self, new: Pointer | None) -> "NameRecord":
        """Retires the current version in favour of `new`. With None, the name is removed."""
        now, retired = time.time(), self.unexpired()
        if old := self.current:
            retired.insert(0, replace(old, fingerprint="", kept_until=now + GRACE_SECONDS))
        if new:
            # Otherwise requests that each carry the same weights would crowd out the real history.
            retired = [p for p in retired if (p.digest, p.tenants) != (new.digest, new.tenants)]
        last_tenants = new.tenants if new else self.last_tenants
        return NameRecord(
            self.name, new, tuple(retired[:MAX_RETIRED]), last_tenants, now, self.folder_hash
        )

    def encode(self) -> bytes:
        fields = asdict(self)
        del fields["is_damaged"]
        return json.dumps(fields | {"checksum": _checksum(fields)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "NameRecord":
        """Raises ValueError for a damaged record."""
        try:
            fields = json.loads(data)
            if "checksum" not in fields and len(fields) == len(("name", "current", "retired")):
                fields = _with_inferred_fields(**fields)
            elif fields.pop("checksum") != _checksum(fields):
                raise ValueError("the checksum does not match")
            current, last_tenants = fields["current"], fields["last_tenants"]
            return cls(
                fields["name"],
                None if current is None else _pointer(**current),
                tuple(_pointer(**pointer) for pointer in fields["retired"]),
                None if last_tenants is None else tuple(last_tenants),
                fields["changed_at"],
                fields["folder_hash"],
            )
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(str(error)) from None


class NameUpdate(Protocol):
    """Decides what a newly converted version does to a name. It runs under the store's lock."""

    def apply(self, record: NameRecord, digest: str) -> NameRecord:
        """Returns the record to write, or raises OctavoError to refuse the version."""


def is_valid_name(name: str) -> bool:
    return len(name) <= MAX_NAME_CHARS and _NAME.fullmatch(name) is not None


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise OctavoError.invalid(
            "name",
            f"must have 1 to {MAX_NAME_CHARS} characters: ASCII letters, digits and "
            '"_.:@+=-", in parts that "/" joins and that start with a letter, a digit or "_"',
        )


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _with_inferred_fields(name: str, current: Any, retired: list[Any]) -> dict[str, Any]:
    """The oldest records have only these three fields, from which the others follow."""
    return {
        "name": name,
        "current": current,
        "retired": retired,
        "last_tenants": (current or retired[0])["tenants"],
        "changed_at": retired[0]["kept_until"] - GRACE_SECONDS if retired else 0.0,
        "folder_hash": "" if current and current["fingerprint"] else None,
    }


def _pointer(digest: str, tenants: list[str], fingerprint: str, kept_until: float) -> Pointer:
    # No argument has a default, so that a record that has lost its owners is not taken for public.
    is_sound = isinstance(tenants, list) and all(isinstance(tenant, str) for tenant in tenants)
    if not is_sound or not DIGEST.fullmatch(digest):
        raise ValueError("not a pointer")
    return Pointer(digest, tuple(tenants), fingerprint, float(kept_until))
