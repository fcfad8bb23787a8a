"""Moves a name's traffic between its versions: canaries, promotions and rollbacks.

None of these changes the name's owners, so each refuses a version that was not added for all of
them. Every refusal raises OctavoError.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import UpdateAdapterRequest
from scheduler_service.peft.refusals import SHOWN_DIGEST_CHARS, ambiguous_digest
from scheduler_service.peft.store.name_record import NameRecord, NameUpdate, Pointer, Version
from scheduler_service.peft.store.names import short_name

_MAX_CHANGE_ID_CHARS = 64


@dataclass(frozen=True, slots=True)
class AsCanary:
    """Makes an upload the name's canary, where `update` would make it the current version."""

    update: NameUpdate
    percent: float

    def __post_init__(self) -> None:
        _check_percent(self.percent, "canary_percent")

    def apply(self, record: NameRecord, digest: str, added_by: str) -> NameRecord:
        owners = self.update.apply(record, digest, added_by).last_tenants
        if not record.current:
            raise _refusal(record, "is new, so it has no version to share its traffic with")
        if owners != record.current.tenants:
            raise OctavoError.invalid("tenants", "a canary cannot change the name's owners")
        added = record.with_version(digest, record.current.tenants, added_by)
        return _split(added, added.history[0], self.percent).after(record)


def apply_update(record: NameRecord, request: UpdateAdapterRequest) -> NameRecord:
    """Returns a registered name's record after a rollback, a split or a promotion."""
    if len(request.change_id) > _MAX_CHANGE_ID_CHARS:
        raise OctavoError.invalid("change_id", f"may have {_MAX_CHANGE_ID_CHARS} characters")
    if request.change_id and request.change_id == record.change_id:
        return record
    match request.WhichOneof("change"):
        case "rollback":
            changed = _roll_back(record, request.rollback.digest)
        case "split":
            _check_percent(request.split.percent, "percent")
            version = _find(record, request.split.digest or _canary(record))
            changed = _split(record, version, request.split.percent)
        case "promote":
            changed = record.advanced_to(_for_owners(record, _find(record, _canary(record))))
        case _:
            raise OctavoError.invalid("change", "one of rollback, split and promote must be set")
    return replace(changed.after(record), change_id=request.change_id)


def match_digest(versions: Iterable[Version], prefix: str, field: str) -> Version | None:
    """Returns the only version whose digest starts with `prefix`, if there is one."""
    matches = [version for version in versions if version.digest.startswith(prefix.lower())]
    if len(matches) > 1:
        raise ambiguous_digest(prefix, [version.digest for version in matches], field)
    return matches[0] if matches else None


def _roll_back(record: NameRecord, prefix: str) -> NameRecord:
    assert record.current
    if not prefix and record.canary:
        return replace(record, canary="", canary_percent=0.0)
    if not (prefix := prefix or _find(record, record.current.digest).previous):
        raise _refusal(record, "has no earlier version to go back to")
    pointer = _for_owners(record, _find(record, prefix))
    return replace(record, current=pointer, canary="", canary_percent=0.0)


def _split(record: NameRecord, canary: Version, percent: float) -> NameRecord:
    if record.current and canary.digest == record.current.digest:
        raise _refusal(record, "has these weights as its current version, and a split needs others")
    return replace(record, canary=_for_owners(record, canary).digest, canary_percent=percent)


def _canary(record: NameRecord) -> str:
    if not record.canary:
        raise _refusal(record, "has no canary. Add one, or give a split a version of its history")
    return record.canary


def _find(record: NameRecord, prefix: str) -> Version:
    if version := match_digest(record.history, prefix, "digest"):
        return version
    message = f"the history of {short_name(record.name)!r} has no digest that starts {prefix!r:.70}"
    raise OctavoError(grpc.StatusCode.NOT_FOUND, message, "digest")


def _for_owners(record: NameRecord, version: Version) -> Pointer:
    """Returns a pointer that gives the version to the name's owners, if it was added for them."""
    assert record.current
    owners = record.current.tenants
    if version.tenants and not (owners and set(owners) <= set(version.tenants)):
        raise _refusal(
            record,
            f"has owners now for whom version {version.digest[:SHOWN_DIGEST_CHARS]} was not added. "
            "To give them those weights, add the version's files again",
        )
    return Pointer(version.digest, owners)


def _check_percent(percent: float, field: str) -> None:
    if not 0 <= percent <= 100:
        raise OctavoError.invalid(field, f"must be from 0 to 100, not {percent:g}")


def _refusal(record: NameRecord, problem: str) -> OctavoError:
    message = f"the adapter {short_name(record.name)!r} {problem}"
    return OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message)
