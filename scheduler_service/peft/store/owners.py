"""Decides who owns a name after an upload. Only an explicit request changes a name's owners."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import grpc

from octavo_api.errors import OctavoError
from scheduler_service.peft.refusals import damaged_name
from scheduler_service.peft.store.name_record import NameRecord, NameUpdate, Pointer
from scheduler_service.peft.store.names import managing_tenant

# These limits let a page of the adapter list fit in one message.
MAX_TENANTS = 64
MAX_TENANT_BYTES = 256


@dataclass(frozen=True, slots=True)
class Ownership:
    """What an upload says about its owners. By default it says nothing, and they stay."""

    # The owners that were asked for, which replace the name's. An empty tuple makes it public.
    tenants: tuple[str, ...] | None = None
    # The tenant whose request brought the files, if one did. It owns the name if that is new, and
    # it may replace only an adapter that it may use. Requests with no tenant have an empty one.
    sender: str | None = None

    def checked(self, is_known_tenant: Callable[[str], bool]) -> "Ownership":
        if self.sender:
            checked_tenants([self.sender], lambda _: True)
        if self.tenants is None:
            return self
        return Ownership(checked_tenants(self.tenants, is_known_tenant), self.sender)

    def apply(self, record: NameRecord, digest: str, added_by: str) -> NameRecord:
        return record.pointed_at(Pointer(digest, self._owners(record)), added_by)

    def _owners(self, record: NameRecord) -> tuple[str, ...]:
        if manager := managing_tenant(record.name):
            if self.tenants not in (None, (manager,)) or self.sender not in (None, manager):
                message = "tenants: a tenant's own adapter cannot be public or have other owners"
                raise OctavoError(grpc.StatusCode.PERMISSION_DENIED, message, "tenants")
            return (manager,)
        if record.current and not record.current.admits(self.sender):
            message = f"lora: the name {record.name!r} belongs to other tenants"
            raise OctavoError(grpc.StatusCode.PERMISSION_DENIED, message, "lora")
        if self.tenants is not None:
            return self.tenants
        if record.is_damaged:
            raise damaged_name(record.name)
        if record.current:
            return record.current.tenants
        return (self.sender,) if self.sender else ()


@dataclass(frozen=True, slots=True)
class IfUnclaimed:
    """Applies `update` unless the name already stands for other weights."""

    update: NameUpdate

    def apply(self, record: NameRecord, digest: str, added_by: str) -> NameRecord:
        if record.current and record.current.digest != digest:
            message = f"the adapter {record.name!r} is already registered, with other weights"
            raise OctavoError(grpc.StatusCode.ALREADY_EXISTS, message, "name")
        return self.update.apply(record, digest, added_by)


def checked_tenants(
    tenants: Iterable[str], is_known_tenant: Callable[[str], bool]
) -> tuple[str, ...]:
    """Returns the tenants sorted and without repeats, or raises OctavoError."""
    distinct = sorted(set(tenants))
    if len(distinct) > MAX_TENANTS:
        raise OctavoError.invalid("tenants", f"has {len(distinct)}, over the limit {MAX_TENANTS}")
    if not all(0 < len(tenant.encode()) <= MAX_TENANT_BYTES for tenant in distinct):
        raise OctavoError.invalid("tenants", f"each must have 1 to {MAX_TENANT_BYTES} bytes")
    if unknown := [repr(tenant) for tenant in distinct if not is_known_tenant(tenant)]:
        problem = f"the --api-keys file has no tenant {' or '.join(unknown[:3])}"
        raise OctavoError.invalid("tenants", problem)
    return tuple(distinct)
