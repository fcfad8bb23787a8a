"""The adapter store's bookkeeping: names, holds, the quota and collection."""

import logging
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import grpc

from octavo_api.errors import OctavoError
from octavo_api.process import StartupError
from scheduler_service.peft.store_folder import NameRecord, StoreFolder

logger = logging.getLogger(__name__)


class AdapterStore:
    """Thread-safe. `hold`, `release`, `is_used` and `has_garbage` never wait for the disk.

    The folder is the truth. The names in memory are a copy, so that a request resolves its
    adapter at once.
    """

    def __init__(self, root: Path | None, quota_bytes: int) -> None:
        self._folder = StoreFolder(root.absolute()) if root else None
        self._is_temporary = root is None
        self._is_created = False
        self._quota_bytes = quota_bytes
        # Taken first, and held over file work.
        self._disk = threading.Lock()
        # Guards what follows, and is never held over file work.
        self._memory = threading.Lock()
        self._names: dict[str, str] = {}
        self._uses: Counter[str] = Counter()  # names and holds, by digest
        self._sizes: dict[str, int] = {}
        self._own_uploads: dict[Path, int] = {}
        self._other_upload_bytes = 0
        self.has_garbage = False
        if self._folder:
            self._open(self._folder)

    def _open(self, folder: StoreFolder) -> None:
        try:
            if not folder.check_version():
                return
            self._adopt(folder.read_names())
            self._sizes = folder.version_sizes()
        except OSError as error:
            raise StartupError(f"cannot read the adapter store {folder.root}: {error}") from None
        self.collect()

    def path(self, digest: str) -> Path:
        assert self._folder is not None
        return self._folder.version_path(digest)

    def hold(self, name: str) -> str | None:
        """The name's digest, whose file now lasts until `release`."""
        with self._memory:
            digest = self._names.get(name)
            if digest:
                self._uses[digest] += 1
            return digest

    def release(self, digest: str) -> None:
        with self._memory:
            self._drop_use(digest)

    def is_used(self, digest: str) -> bool:
        return digest in self._uses

    def read_name(self, name: str) -> NameRecord | None:
        """Reads it from the folder, where another process may have changed it."""
        with self._disk:
            record = self._folder.read_name(name) if self._folder else None
            self._point(name, record.digest if record else None)
            return record

    def read_names(self) -> list[str]:
        with self._disk:
            if self._folder:
                self._adopt(self._folder.read_names())
            return sorted(self._names)

    def remove(self, name: str) -> bool:
        with self._disk:
            if not self._folder or not self._folder.read_name(name):
                self._point(name, None)
                return False
            with self._folder.lock():
                try:
                    self._folder.delete_name(name)
                except FileNotFoundError:
                    return False
                self._point(name, None)
                self._folder.sync_names()
            return True

    def begin_upload(self) -> tuple[Path, BinaryIO]:
        with self._disk:
            if self._folder is None:
                self._folder = StoreFolder(Path(tempfile.mkdtemp(prefix="octavo-adapters-")))
            if not self._is_created:
                self._folder.create()
                self._is_created = True
            with self._folder.lock():
                upload, lock = self._folder.begin_upload()
            with self._memory:
                self._own_uploads[upload] = 0
            return upload, lock

    def reserve(self, upload: Path, num_bytes: int) -> None:
        """Raises the upload's share of the quota to `num_bytes`."""
        if self._try_reserve(upload, num_bytes):
            return
        self.collect()
        if not self._try_reserve(upload, num_bytes):
            raise OctavoError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the adapter store would exceed its quota of {self._quota_bytes} bytes. "
                "Remove adapters, or raise the quota",
            )

    def end_upload(self, upload: Path, lock: BinaryIO) -> None:
        # What cannot be deleted now counts as abandoned once its lock is gone.
        shutil.rmtree(upload, ignore_errors=True)
        lock.close()
        with self._memory:
            del self._own_uploads[upload]

    def publish(self, record: NameRecord, finished: Path, num_bytes: int) -> None:
        """Moves an upload's finished file into place, points the name, and takes a hold."""
        folder = self._folder
        assert folder is not None
        staged = folder.stage_name(record, finished.parent)
        with self._disk, folder.lock():
            try:
                folder.put_version(finished, record.digest)
                with self._memory:
                    self._sizes[record.digest] = num_bytes
                    self._own_uploads[finished.parent] = 0
                folder.put_name(staged, record.name)
                self._point(record.name, record.digest)
                folder.sync_names()
            except OSError:
                self.has_garbage = True
                raise
            self.hold(record.name)

    def collect(self) -> None:
        """Deletes abandoned uploads, and versions that have neither a name nor a hold."""
        with self._disk:
            self.has_garbage = False
            if self._folder is None:
                return
            try:
                with self._folder.lock():
                    self._collect(self._folder)
            except OSError as error:
                logger.warning("Cannot clean up the adapter store %s: %s", self._folder.root, error)

    def close(self) -> None:
        if self._is_temporary and self._folder:
            shutil.rmtree(self._folder.root, ignore_errors=True)

    def _collect(self, folder: StoreFolder) -> None:
        uploads = folder.sweep_uploads()
        self._adopt(folder.read_names())
        sizes = folder.version_sizes()
        with self._memory:
            # A hold is only ever taken through a name, so these cannot come back into use.
            unused = sizes.keys() - self._uses.keys()
        if unused:
            # A version must not go before the change that freed it is sure to last.
            folder.sync_names()
        for digest in unused:
            folder.version_path(digest).unlink(missing_ok=True)
            del sizes[digest]
        with self._memory:
            self._sizes = sizes
            self._other_upload_bytes = sum(
                size for upload, size in uploads.items() if upload not in self._own_uploads
            )

    def _try_reserve(self, upload: Path, num_bytes: int) -> bool:
        with self._memory:
            more = num_bytes - self._own_uploads[upload]
            if more <= 0:
                return True
            uploading = sum(self._own_uploads.values()) + self._other_upload_bytes
            if sum(self._sizes.values()) + uploading + more > self._quota_bytes:
                return False
            self._own_uploads[upload] = num_bytes
            return True

    def _adopt(self, names: Mapping[str, str]) -> None:
        for name in self._names.keys() | names.keys():
            if self._names.get(name) != names.get(name):
                self._point(name, names.get(name))

    def _point(self, name: str, digest: str | None) -> None:
        with self._memory:
            before = self._names.pop(name, None)
            if digest:
                self._names[name] = digest
                self._uses[digest] += 1
            if before:
                self._drop_use(before)

    def _drop_use(self, digest: str) -> None:
        self._uses[digest] -= 1
        if self._uses[digest] <= 0:
            del self._uses[digest]
            self.has_garbage = True
