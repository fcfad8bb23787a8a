"""Enforces a store's quota across all its schedulers, and collects its garbage."""

import math
import threading
import time
from pathlib import Path

import grpc

from octavo_api.errors import OctavoError
from scheduler_service.peft.store.folder import StoreFolder
from scheduler_service.peft.store.holds import Holds
from scheduler_service.peft.store.name_record import NameRecord

# A growing upload measures the other schedulers' uploads again after this long.
_MEASURE_SECONDS = 1.0


class StoreSpace:
    """It is thread-safe. Local uploads count once reserved, and others once on the disk."""

    def __init__(self, folder: StoreFolder, holds: Holds, quota_bytes: int) -> None:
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

    def collect(self, num_wanted_bytes: float) -> None:
        """Deletes unreferenced files, and then retired versions until that many bytes are free.

        The oldest retired version goes first. `num_wanted_bytes` may be infinite, of either sign.
        The caller holds the folder's lock.
        """
        self._folder.sweep_uploads()
        records = list(self._folder.read_names())
        # A damaged or lost record could refer to any version, so all of them must be kept.
        self._has_damage = not self._folder.has_names() or any(it.is_damaged for it in records)
        self._folder.index_names(record.name for record in records if record.current)
        deadlines = self._sweep_names(records)
        self._holds.unlock_released()
        with self._mutex:
            self._sizes = self._folder.version_sizes({})
            self._measure()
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

    def _sweep_names(self, records: list[NameRecord]) -> dict[str, float]:
        """Deletes obsolete records, and returns the time until which each version is wanted."""
        deadlines: dict[str, float] = {}
        for record in records:
            for old in record.unexpired():
                deadlines[old.digest] = max(old.kept_until, deadlines.get(old.digest, 0))
            if record.current:
                deadlines[record.current.digest] = math.inf
            elif record.is_obsolete():
                self._folder.delete_name(record.name)
        return deadlines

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
