"""The record of an adapter's name: its owners, its versions, and which of those get its traffic."""

import hashlib
import json
import time
import zlib
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from scheduler_service.peft.refusals import damaged_name
from scheduler_service.peft.store.names import DIGEST

# A version that a tenant can no longer name stays open to it for this long, to resume a stream.
GRACE_SECONDS = 600.0
# Every request reads its adapter's record, so the record must stay small.
MAX_VERSIONS = 32
MAX_RETIRED = 32


@dataclass(frozen=True, slots=True)
class Pointer:
    """A version, and the tenants that may use it under one name. Names can share a stored file."""

    digest: str
    tenants: tuple[str, ...] = ()  # This is empty if the version is public.
    fingerprint: str = ""  # This is set only if the version came from --adapter-dir.
    kept_until: float = 0.0  # A retired version's grace period ends at this Unix time.

    def admits(self, tenant: str | None) -> bool:
        """A tenant of None stands for an administrator."""
        return tenant is None or not self.tenants or tenant in self.tenants


@dataclass(frozen=True, slots=True)
class Version:
    """An entry in a name's history. Times are Unix times, or 0 if they are not known."""

    digest: str
    # Its audience, which is the owners that the name had when the version was added.
    tenants: tuple[str, ...] = ()
    added_at: float = 0.0
    added_by: str = ""
    previous: str = ""  # The digest of the version that it replaced, which a rollback returns to.
    served_until: float = 0.0  # When it last stopped getting the name's traffic.


@dataclass(frozen=True, slots=True)
class NameRecord:
    name: str
    # The current version and the name's owners. This is None if the name is new or was removed.
    current: Pointer | None = None
    # What the name lately offered and no longer does, newest first. Only resumed streams use it.
    retired: tuple[Pointer, ...] = ()
    # The owners that the name has, or had when it was removed. None if damage has lost them.
    last_tenants: tuple[str, ...] | None = ()
    # The Unix time at which the name was last changed.
    changed_at: float = 0.0
    # A hash of the name's subfolder of --adapter-dir when a scheduler last read it. It is None if
    # no subfolder is known, and empty if there may be one whose contents were not recorded.
    folder_hash: str | None = None
    # The name's versions, newest first, including the current one and the canary. The quota may
    # have taken the files of the others.
    history: tuple[Version, ...] = ()
    canary: str = ""  # The digest of the version that shares the traffic, if one does.
    canary_percent: float = 0.0
    change_id: str = ""  # The caller's id for the latest change, by which a retry is recognised.
    is_damaged: bool = False

    @classmethod
    def damaged(cls, name: str) -> "NameRecord":
        """Stands for a record that cannot be decoded, and so assumes nothing about the name."""
        return cls(name, last_tenants=None, folder_hash="", is_damaged=True)

    @property
    def serving(self) -> dict[str, float]:
        """The percentage of the traffic that the current version and any canary get, by digest."""
        shares = {self.current.digest: 100 - self.canary_percent} if self.current else {}
        return shares | ({self.canary: self.canary_percent} if self.canary else {})

    def admits(self, tenant: str | None) -> bool:
        """Returns whether the name is registered and the tenant may use it."""
        if self.is_damaged:
            raise damaged_name(self.name)
        return self.current is not None and self.current.admits(tenant)

    def versions_for(self, tenant: str | None) -> list[Version]:
        """A tenant must own the name now, and have owned it when the version was added."""
        if not self.admits(tenant):
            return []
        return [it for it in self.history if Pointer(it.digest, it.tenants).admits(tenant)]

    def can_resume(self, tenant: str | None, digest: str) -> bool:
        """Returns whether the tenant may use the version, or could within the grace period."""
        if any(version.digest == digest for version in self.versions_for(tenant)):
            return True
        return any(it.digest == digest and it.admits(tenant) for it in self.unexpired())

    def choose(self, conversation_key: Callable[[], bytes]) -> str:
        """Returns the digest of the version that a conversation gets.

        Each conversation has a fixed position, so raising the canary's share moves conversations
        only towards it. The position depends on the canary, so that the same conversations do
        not try every new version first.
        """
        assert self.current
        if self.canary:
            hashed = hashlib.sha256(self.canary.encode() + conversation_key()).digest()
            if 100 * int.from_bytes(hashed[:4]) < self.canary_percent * 2**32:
                return self.canary
        return self.current.digest

    def unexpired(self) -> list[Pointer]:
        now = time.time()
        return [pointer for pointer in self.retired if pointer.kept_until > now]

    def is_obsolete(self) -> bool:
        """A removed name's record stays for as long as --adapter-dir could bring the name back."""
        return not (self.current or self.unexpired()) and self.folder_hash is None

    def pointed_at(self, new: Pointer, added_by: str) -> "NameRecord":
        """Makes an upload the current version, which ends any split."""
        old = self.current
        if old and (old.digest, old.tenants) == (new.digest, new.tenants):
            return self.changed(current=new)
        return self.with_version(new.digest, new.tenants, added_by).advanced_to(new).after(self)

    def removed(self) -> "NameRecord":
        return self.changed(current=None, history=(), canary="", canary_percent=0.0)

    def with_version(self, digest: str, tenants: tuple[str, ...], added_by: str) -> "NameRecord":
        """Puts an upload at the head of the history, in place of an entry with the same digest."""
        new = Version(digest, previous=self.current.digest if self.current else "")
        known = next((it for it in self.history if it.digest == digest), new)
        version = replace(known, tenants=tenants, added_at=time.time(), added_by=added_by)
        return replace(self, history=(version, *(it for it in self.history if it is not known)))

    def advanced_to(self, new: Pointer) -> "NameRecord":
        """Makes a version in the history current, so that a rollback returns to today's."""
        history = self.history
        if self.current and self.current.digest != new.digest:
            # Taking the version out of its old place first keeps rollbacks from going in a circle.
            others = {it.digest: it for it in self.without([new.digest]).history}
            previous = self.current.digest
            history = tuple(
                others.get(it.digest) or replace(it, previous=previous) for it in history
            )
        return replace(self, current=new, history=history, canary="", canary_percent=0.0)

    def without(self, digests: Collection[str]) -> "NameRecord":
        """Drops versions from the history. A rollback then passes over them."""
        history = self.history
        for digest in digests:
            earlier = next(it.previous for it in history if it.digest == digest)
            history = tuple(
                replace(it, previous=earlier) if it.previous == digest else it
                for it in history
                if it.digest != digest
            )
        return replace(self, history=history)

    def changed(self, **fields: Any) -> "NameRecord":
        return replace(self, **fields).after(self)

    def after(self, before: "NameRecord") -> "NameRecord":
        """Completes a change: dates it, bounds the history, and retires what `before` offered."""
        now, stopped = time.time(), before.serving.keys() - self.serving.keys()
        history = [replace(v, served_until=now) if v.digest in stopped else v for v in self.history]
        idle = sorted(
            (v for v in history if v.digest not in self.serving), key=lambda v: v.served_until
        )
        surplus = [version.digest for version in idle[: max(len(history) - MAX_VERSIONS, 0)]]
        record = replace(self, history=tuple(history)).without(surplus)
        offers = record._offers()
        # Older versions expire a moment sooner, which is the order in which a quota takes them.
        lost = [
            replace(offer, kept_until=now + GRACE_SECONDS - age / 1000)
            for age, offer in enumerate(before._offers())
        ]
        retired = [
            p for p in (*lost, *before.unexpired()) if Pointer(p.digest, p.tenants) not in offers
        ]
        return replace(
            record,
            retired=tuple(retired[:MAX_RETIRED]),
            last_tenants=record.current.tenants if record.current else record.last_tenants,
            changed_at=now,
            change_id="",
            is_damaged=False,
        )

    def _offers(self) -> list[Pointer]:
        """Returns each version with the tenants that may use it now, the serving ones first."""
        owners, offers = self.current.tenants if self.current else (), []
        for version in sorted(self.history, key=lambda it: it.digest not in self.serving):
            if not (owners and version.tenants):
                offers.append(Pointer(version.digest, owners or version.tenants))
            elif both := tuple(owner for owner in owners if owner in version.tenants):
                offers.append(Pointer(version.digest, both))
        return offers

    def encode(self) -> bytes:
        fields = asdict(self)
        del fields["is_damaged"]
        return json.dumps(fields | {"checksum": _checksum(fields)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "NameRecord":
        """Reads a record of either version of the store. Raises ValueError for a damaged one."""
        try:
            fields = json.loads(data)
            if fields.keys() == {"name", "current", "retired"}:
                fields = _with_inferred_fields(**fields)
            elif fields.pop("checksum") != _checksum(fields):
                raise ValueError("the checksum does not match")
            current, last_tenants = fields["current"], fields["last_tenants"]
            fields |= {
                "current": None if current is None else _pointer(**current),
                "retired": tuple(_pointer(**pointer) for pointer in fields["retired"]),
                "last_tenants": None if last_tenants is None else tuple(last_tenants),
            }
            if "history" not in fields:
                return cls(
                    **fields, history=_inferred_history(fields["current"], fields["retired"])
                )
            history = (
                Version(**it | {"tenants": tuple(it["tenants"])}) for it in fields["history"]
            )
            return cls(**fields | {"history": tuple(history)})
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(str(error)) from None


class NameUpdate(Protocol):
    """Decides what a newly converted version does to a name. It runs under the store's lock."""

    def apply(self, record: NameRecord, digest: str, added_by: str) -> NameRecord:
        """Returns the record to write, or raises OctavoError to refuse the version."""


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _with_inferred_fields(name: str, current: Any, retired: list[Any]) -> dict[str, Any]:
    """A record of store version 1 has only these three fields, from which the others follow."""
    return {
        "name": name,
        "current": current,
        "retired": retired,
        "last_tenants": (current or retired[0])["tenants"],
        "changed_at": retired[0]["kept_until"] - GRACE_SECONDS if retired else 0.0,
        "folder_hash": "" if current and current["fingerprint"] else None,
    }


def _inferred_history(current: Pointer | None, retired: tuple[Pointer, ...]) -> tuple[Version, ...]:
    """In store version 1, each of a name's versions was added as the one before was retired."""
    pointers: dict[str, Pointer] = {}
    for pointer in (current, *retired) if current else ():
        pointers.setdefault(pointer.digest, pointer)
    chain = [*pointers.values(), Pointer("")]
    ends = [max(pointer.kept_until - GRACE_SECONDS, 0.0) for pointer in chain]
    return tuple(
        Version(pointer.digest, pointer.tenants, ends[i + 1], "", chain[i + 1].digest, ends[i])
        for i, pointer in enumerate(pointers.values())
    )


def _pointer(digest: str, tenants: list[str], fingerprint: str, kept_until: float) -> Pointer:
    # No argument has a default, so that a record that has lost its owners is not taken for public.
    is_sound = isinstance(tenants, list) and all(isinstance(tenant, str) for tenant in tenants)
    if not is_sound or not DIGEST.fullmatch(digest):
        raise ValueError("not a pointer")
    return Pointer(digest, tuple(tenants), fingerprint, float(kept_until))
