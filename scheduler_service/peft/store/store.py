"""One scheduler's use of the adapter store. The folder is the only truth: no name is cached."""

import errno
import logging
import math
import shutil
import tempfile
import time
import uuid
from pathlib import Path
from typing import BinaryIO

from octavo_api.runtime.process import StartupError
from scheduler_service.peft.refusals import is_disk_full
from scheduler_service.peft.store.folder import StoreFolder
from scheduler_service.peft.store.holds import Holds
from scheduler_service.peft.store.name_record import NameRecord, Pointer
from scheduler_service.peft.store.space import StoreSpace

logger = logging.getLogger(__name__)


class AdapterStore:
    """Thread-safe. All but `path` and `holds.release` may wait for the disk."""

    def __init__(self, root: Path | None, quota_bytes: int, grace_seconds: float) -> None:
        self._is_temporary = root is None
        root = root or Path(tempfile.gettempdir(), f"octavo-adapters-{uuid.uuid4().hex}")
        self._folder = StoreFolder(root.absolute())
        self._grace_seconds = grace_seconds
        self._is_created = False
        self.holds = Holds(self._folder.holds_path)
        self.space = StoreSpace(self._folder, self.holds, quota_bytes)
        try:
            self._folder.check_version()
        except OSError as error:
            raise StartupError(f"cannot read the adapter store {root}: {error}") from None
        self.collect()

    def path(self, digest: str) -> Path:
        return self._folder.version_path(digest)

    def find(self, name: str, tenant: str | None = None, digest: str = "") -> Pointer | None:
        record = self._folder.read_name(name)
        return record.find(tenant, digest, time.time()) if record else None

    def hold(self, name: str, tenant: str | None, digest: str = "") -> Pointer | None:
        """Like `find`, but the version's file now lasts until the hold is released."""
        pointer = self.find(name, tenant, digest)
        while pointer:
            is_held = self.holds.take(pointer.digest)
            if is_held and self._folder.has_version(pointer.digest):
                return pointer
            if is_held:
                self.holds.release(pointer.digest)
            latest = self.find(name, tenant, digest)
            if latest != pointer:
                # It was replaced and collected between our two looks.
                pointer = latest
            elif pointer.kept_until:
                # The quota needed its room.
                return None
            elif self.holds.take(pointer.digest):
                # Lost, not collected. A worker may still have it, or its reader will say so.
                return pointer
            else:
                raise OSError(errno.EBUSY, "the adapter's file is locked")
        return None

    def read_names(self, tenant: str | None) -> list[str]:
        """Those that the tenant may use, sorted."""
        records = self._folder.read_names()
        return sorted(r.name for r in records if r.current and r.current.admits(tenant))

    def remove(self, name: str) -> bool:
        if not self.find(name):
            return False
        with self._folder.lock():
            if not self.find(name):
                return False
            try:
                self._point(name, None)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                # Removing is how a full disk is cured, so it goes ahead without the grace.
                self._folder.delete_name(name)
                self._folder.sync_names()
                self.space.collect(math.inf)
            return True

    def begin_upload(self) -> tuple[Path, BinaryIO]:
        if not self._is_created:
            self._folder.create(is_private=self._is_temporary)
            self._is_created = True
        with self._folder.lock():
            return self._folder.begin_upload()

    def end_upload(self, upload: Path, lock: BinaryIO) -> None:
        # Closed first, as NFS cannot delete a folder with an open file in it.
        lock.close()
        # What cannot be deleted now is collected as abandoned.
        shutil.rmtree(upload, ignore_errors=True)
        self.space.end_upload(upload)

    def publish(self, name: str, pointer: Pointer, finished: Path, num_bytes: int) -> None:
        """Moves an upload's finished file into place, points the name, and takes a hold."""
        with self._folder.lock():
            self.space.put_version(finished, pointer.digest, num_bytes)
            self._point(name, pointer)
            # Only a collector could be in the way, and the folder's lock keeps those out.
            if not self.holds.take(pointer.digest):
                raise OSError(errno.EBUSY, "the adapter's file is locked")

    def collect(self, *, keeps_retired: bool = True) -> None:
        """Deletes what is no longer wanted, unless the store is busy: there is a next time."""
        try:
            if self._folder.check_version():
                with self._folder.lock(may_wait=False):
                    self.space.collect(-math.inf if keeps_retired else math.inf)
        except (OSError, StartupError) as error:
            is_expected = isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EROFS)
            level = logging.DEBUG if is_expected else logging.WARNING
            logger.log(level, "Cannot clean up the adapter store %s: %s", self._folder.root, error)

    def close(self) -> None:
        self.holds.close()
        if self._is_temporary:
            shutil.rmtree(self._folder.root, ignore_errors=True)

    def _point(self, name: str, pointer: Pointer | None) -> None:
        record = self._folder.read_name(name) or NameRecord(name)
        self._folder.put_name(record.pointed_at(pointer, time.time(), self._grace_seconds))
