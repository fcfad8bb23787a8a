"""Enforces the quotas of a store and of its tenants, and collects its garbage.

Versions that get no traffic are kept while the quotas have room, and then go oldest first.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import grpc

from octavo_api.auth.key_files import TenantRules
from octavo_api.errors import OctavoError
from scheduler_service.peft.refusals import over_tenant_quota
from scheduler_service.peft.store.folder import StoreFolder
from scheduler_service.peft.store.holds import Holds
from scheduler_service.peft.store.name_record import GRACE_SECONDS, NameRecord
from scheduler_service.peft.store.names import managing_tenant, own_prefix

# A growing upload measures the other schedulers' uploads again after this long.
_MEASURE_SECONDS = 1.0


class StoreSpace:
    """It is thread-safe. Local uploads count once reserved, and others once on the disk."""

    def __init__(
        self,
        folder: StoreFolder,
        holds: Holds,
        quota_bytes: int,
        rules_of: Callable[[str], TenantRules],
    ) -> None:
        self._rules_of = rules_of
        self._folder = folder
        self._holds = holds
        self._quota_bytes = quota_bytes
        self._mutex = threading.RLock()
        self._sizes: dict[str, int] = {}
        self._own_uploads: dict[Path, int] = {}
        self._other_upload_bytes = 0
        self._measured_at = -math.inf
        self._has_damage = False

    def is_stored(self, digest: str) -> bool:
        """Returns whether the version was in the store when that was last measured."""
        return digest in self._sizes

    def version_sizes(self) -> dict[str, int]:
        """Returns the size of each version that is in the store now, by digest."""
        return self._folder.version_sizes(self._sizes)

    def check_upload(self, name: str, num_bytes: int) -> None:
        """Stops a tenant's upload as soon as it alone is larger than the tenant's quota."""
        tenant = managing_tenant(name)
        if tenant and num_bytes > (limit := self._rules_of(tenant).max_adapter_bytes):
            raise over_tenant_quota("max_adapter_bytes", limit)

    def check_tenant(self, before: NameRecord, after: NameRecord, added: Mapping[str, int]) -> bool:
        """Refuses a change that takes a tenant's names or serving versions past its limits.

        `added` has the size of a version that is not stored yet. The result says whether the
        tenant's older versions must make room. The caller holds the folder's lock.
        """
        if not (tenant := managing_tenant(after.name)):
            return False
        rules, prefix = self._rules_of(tenant), own_prefix(tenant)
        names = [it for it in self._folder.list_names() if it.startswith(prefix)]
        others = [self._folder.read_name(name) for name in names if name != after.name]
        if not before.current and sum(bool(it.current) for it in others) >= rules.max_adapters:
            raise over_tenant_quota("max_adapters", rules.max_adapters)
        sizes = self.version_sizes() | dict(added)

        def serving_bytes(record: NameRecord) -> int:
            return sum(sizes.get(d, 0) for d in {d for it in (record, *others) for d in it.serving})

        # A tenant whose limit was lowered can still make any change that takes no more room.
        if serving_bytes(after) > max(rules.max_adapter_bytes, serving_bytes(before)):
            raise over_tenant_quota("max_adapter_bytes", rules.max_adapter_bytes)
        kept = _deadlines([after, *others])
        return sum(sizes.get(digest, 0) for digest in kept) > rules.max_adapter_bytes

    def reserve(self, upload: Path, num_bytes: int) -> None:
        """Raises the upload's share of the quota to `num_bytes`."""
        with self._mutex:
            is_new = upload not in self._own_uploads
            self._own_uploads.setdefault(upload, 0)
            if is_new or time.monotonic() - self._measured_at > _MEASURE_SECONDS:
                self._measure()
            if self._try_reserve(upload, num_bytes):
                return
        with self._folder.lock(), self._mutex:
            self.collect(num_bytes - self._own_uploads[upload])
            if not self._try_reserve(upload, num_bytes):
                raise self._quota_error()

    def end_upload(self, upload: Path) -> None:
        with self._mutex:
            self._own_uploads.pop(upload, None)

    def put_version(self, finished: Path, digest: str) -> None:
        """The caller holds the folder's lock, so no two versions can pass the quota together."""
        num_bytes = finished.stat().st_size
        with self._mutex:
            self._measure()
            if sum((self._sizes | {digest: num_bytes}).values()) > self._quota_bytes:
                self.collect(0)
                if sum((self._sizes | {digest: num_bytes}).values()) > self._quota_bytes:
                    raise self._quota_error()
            self._folder.put_version(finished, digest)
            self._sizes[digest] = num_bytes
            self._own_uploads[finished.parent] = 0

    def free_disk(self, num_bytes: int) -> None:
        """Deletes that many bytes of old versions, if there are so many. It needs the lock."""
        with self._mutex:
            self._measure()
            self.collect(self._free_bytes() + num_bytes)

    def collect(self, num_wanted_bytes: float = -math.inf) -> None:
        """Deletes unreferenced files, and then old versions until that much of the quota is free.

        The caller holds the folder's lock.
        """
        self._folder.sweep_uploads()
        records = list(self._folder.read_names())
        # A damaged or lost record could refer to any version, so all of them must be kept.
        self._has_damage = not self._folder.has_names() or any(it.is_damaged for it in records)
        self._folder.index_names(record.name for record in records if record.current)
        for record in filter(NameRecord.is_obsolete, records):
            self._folder.delete_name(record.name)
        self._holds.unlock_released()
        with self._mutex:
            self._sizes = self._folder.version_sizes({})
            self._measure()
            deadlines = self._wanted_versions(records)
            unnamed = [digest for digest in self._sizes if deadlines.get(digest) != math.inf]
            if self._has_damage or not unnamed:
                return
            # The change that freed a version must be durable before the version is deleted.
            self._folder.sync_names()
            for digest in sorted(unnamed, key=lambda digest: deadlines.get(digest, 0)):
                if digest in deadlines and self._free_bytes() >= num_wanted_bytes:
                    break
                with self._holds.exclude(digest) as is_unheld:
                    if is_unheld:
                        self._folder.version_path(digest).unlink(missing_ok=True)
                        del self._sizes[digest]

    def _wanted_versions(self, records: list[NameRecord]) -> dict[str, float]:
        """Returns `_deadlines`, less the old versions that do not fit their tenant's quota."""
        by_tenant = defaultdict(list)
        for record in records:
            by_tenant[managing_tenant(record.name)].append(record)
        wanted: dict[str, float] = {}
        for tenant, own in by_tenant.items():
            room = self._rules_of(tenant).max_adapter_bytes if tenant else math.inf
            for digest, deadline in sorted(_deadlines(own).items(), key=lambda item: -item[1]):
                room -= self._sizes.get(digest, 0)
                if room >= 0 or deadline == math.inf:
                    wanted[digest] = max(deadline, wanted.get(digest, 0))
        return wanted

    def _measure(self) -> None:
        self._sizes = self._folder.version_sizes(self._sizes)
        others = (upload for upload in self._folder.uploads() if upload not in self._own_uploads)
        self._other_upload_bytes = sum(map(self._folder.upload_size, others))
        self._measured_at = time.monotonic()

    def _free_bytes(self) -> int:
        uploading = sum(self._own_uploads.values()) + self._other_upload_bytes
        return self._quota_bytes - sum(self._sizes.values()) - uploading

    def _try_reserve(self, upload: Path, num_bytes: int) -> bool:
        more = num_bytes - self._own_uploads[upload]
        if more > max(self._free_bytes(), 0):
            return False
        self._own_uploads[upload] += max(more, 0)
        return True

    def _quota_error(self) -> OctavoError:
        remedy = "Remove adapters, or raise the quota"
        if self._has_damage:
            remedy = "No version is deleted while a name's record is damaged; the log says which"
        return OctavoError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the adapter store would exceed its quota of {self._quota_bytes} bytes. {remedy}",
        )


def _deadlines(records: list[NameRecord]) -> dict[str, float]:
    """Returns each version that the records refer to, with the last time a stream may need it.

    That time is infinite for a version that gets traffic.
    """
    deadlines: dict[str, float] = {}
    for record in records:
        for digest, deadline in (
            *((it.digest, it.served_until + GRACE_SECONDS) for it in record.history),
            *((it.digest, it.kept_until) for it in record.unexpired()),
            *((digest, math.inf) for digest in record.serving),
        ):
            deadlines[digest] = max(deadline, deadlines.get(digest, 0))
    return deadlines
