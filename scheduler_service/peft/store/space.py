"""The room that a store takes: the quota over all its schedulers, and collection."""

import math
import threading
import time
from pathlib import Path

import grpc

from octavo_api.errors import OctavoError
from scheduler_service.peft.store.folder import StoreFolder
from scheduler_service.peft.store.holds import Holds

# How stale a growing upload's view of the other schedulers may be.
_MEASURE_SECONDS = 1.0


class StoreSpace:
    """Thread-safe. Our uploads count as they reserve, and others' as they reach the disk."""

    def __init__(self, folder: StoreFolder, holds: Holds, quota_bytes: int) -> None:
        self._folder = folder
        self._holds = holds
        self._quota_bytes = quota_bytes
        self._guard = threading.RLock()
        self._sizes: dict[str, int] = {}
        self._own_uploads: dict[Path, int] = {}
        self._other_upload_bytes = 0
        self._measured_at = -math.inf

    def is_stored(self, digest: str) -> bool:
        """As of the last measurement."""
        return digest in self._sizes

    def reserve(self, upload: Path, num_bytes: int) -> None:
        """Raises the upload's share of the quota to `num_bytes`."""
        with self._guard:
            is_new = upload not in self._own_uploads
            self._own_uploads.setdefault(upload, 0)
            if is_new or time.monotonic() - self._measured_at > _MEASURE_SECONDS:
                self._measure()
            if self._try_reserve(upload, num_bytes):
                return
        with self._folder.lock(), self._guard:
            self.collect(num_bytes - self._own_uploads[upload])
            if not self._try_reserve(upload, num_bytes):
                raise self._full()

    def end_upload(self, upload: Path) -> None:
        with self._guard:
            self._own_uploads.pop(upload, None)

    def put_version(self, finished: Path, digest: str, num_bytes: int) -> None:
        """With the folder locked, which makes this the check that no race gets past."""
        with self._guard:
            self._measure()
            if sum((self._sizes | {digest: num_bytes}).values()) > self._quota_bytes:
                self.collect(0)
                if sum((self._sizes | {digest: num_bytes}).values()) > self._quota_bytes:
                    raise self._full()
            self._folder.put_version(finished, digest)
            self._sizes[digest] = num_bytes
            self._own_uploads[finished.parent] = 0

    def collect(self, num_wanted_bytes: float) -> None:
        """With the folder locked. Deletes what nothing refers to, and then retired versions,
        oldest first, until `num_wanted_bytes` are free. It may be infinite, of either sign.
        """
        self._folder.sweep_uploads()
        deadlines = self._sweep_names()
        self._holds.settle()
        with self._guard:
            self._sizes = self._folder.version_sizes({})
            self._measure()
            unnamed = [digest for digest in self._sizes if deadlines.get(digest) != math.inf]
            if unnamed:
                # A version must not go before the change that freed it is sure to last.
                self._folder.sync_names()
            for digest in sorted(unnamed, key=lambda digest: deadlines.get(digest, 0)):
                if digest in deadlines and self._free_bytes() >= num_wanted_bytes:
                    break
                with self._holds.exclude(digest) as is_unheld:
                    if is_unheld:
                        self._folder.version_path(digest).unlink(missing_ok=True)
                        del self._sizes[digest]

    def _sweep_names(self) -> dict[str, float]:
        """Deletes removed names whose grace is over. Returns until when each version is wanted."""
        now = time.time()
        deadlines: dict[str, float] = {}
        for record in self._folder.read_names():
            retired = record.unexpired(now)
            for old in retired:
                deadlines[old.digest] = max(old.kept_until, deadlines.get(old.digest, 0))
            if record.current:
                deadlines[record.current.digest] = math.inf
            elif not retired:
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

    def _full(self) -> OctavoError:
        return OctavoError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the adapter store would exceed its quota of {self._quota_bytes} bytes. "
            "Remove adapters, or raise the quota",
        )
