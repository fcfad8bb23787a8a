"""The layout of an adapter store on disk.

    VERSION                        the layout's version
    MODEL                          a ModelRecord in JSON, which says whose adapters these are
    lock                           locked by the process that is changing names or versions
    holds                          empty; see holds.py
    versions/DIGEST.safetensors    never changed once it is there
    names/HASH                     a NameRecord in JSON. HASH is the name's SHA-256
    index/HASH                     the name alone, which shows that its record should exist
    audit.jsonl                    a line for each change; see audit.py
    uploads/ID/                    a registration's scratch files; its "lock" is held meanwhile

Files are finished elsewhere and renamed into place, a version before the name that points
at it. So a process that dies at any point leaves at worst some garbage to collect.

Version 2 added fields to the records. Those of version 1 are read as they are, and each is
migrated by its name's next change, so there is no moment at which a store is half converted.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Literal

import grpc

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from scheduler_service.peft.store.audit import Change, audited
from scheduler_service.peft.store.base_model import ModelRecord
from scheduler_service.peft.store.name_record import NameRecord
from scheduler_service.peft.store.names import DIGEST

STORE_VERSION = "2"
_READABLE_VERSIONS = ("1", STORE_VERSION)
# A scheduler that hangs with the lock must not hang the others' threads too.
MAX_LOCK_WAIT_SECONDS = 30.0
_LOCK_POLL_SECONDS = 0.005
_UPLOAD = re.compile(r"[0-9a-f]{32}")
_SUFFIX = ".safetensors"
_NAME_FIELD = re.compile(r'"name": "([^"]*)"')
_PRIVATE_MODE = 0o700
# Every request reads its adapter's record, and decoding a long history costs more than the read.
_decode_record = lru_cache(maxsize=512)(NameRecord.decode)

logger = logging.getLogger(__name__)


class StoreFolder:
    """The caller must hold `lock()` while it calls a method that changes the folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names = root / "names"
        self._index = root / "index"
        self._versions = root / "versions"
        self._uploads = root / "uploads"
        self._model_path = root / "MODEL"
        self.holds_path = root / "holds"
        # This process's threads queue here, so that only one of them polls the lock file.
        self._thread_lock = threading.Lock()
        # A file's name is the hash of its adapter's, so an entry here never goes out of date.
        self._names_by_file: dict[str, str] = {}

    def check_version(self) -> str | None:
        """Returns the store's version if it exists yet. Raises StartupError for an unknown one."""
        try:
            found = (self.root / "VERSION").read_text(errors="replace").strip()
        except FileNotFoundError:
            return None
        if found not in _READABLE_VERSIONS:
            raise StartupError(
                f"the adapter store {self.root} has version {found!r:.40}, and this release "
                f"reads {' and '.join(_READABLE_VERSIONS)}. Use the release that wrote it, or "
                "another --state-dir"
            )
        return found

    def upgrade(self) -> None:
        """Marks the store with this version, which keeps earlier releases from collecting it."""
        if self.check_version() != STORE_VERSION:
            self._put(self.root / "VERSION", f"{STORE_VERSION}\n".encode())

    def is_complete(self) -> bool:
        parts = (self.root / "VERSION", self._names, self._versions, self._uploads, self.holds_path)
        return all(part.exists() for part in parts)

    def create(self) -> None:
        """Makes whatever is missing of the store. It takes the lock itself."""
        self.root.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
        # The folder may be a mount point that belongs to another user.
        with suppress(PermissionError):
            self.make_private()
        with self.lock():
            self.upgrade()
            for folder in (self._names, self._versions, self._uploads):
                folder.mkdir(_PRIVATE_MODE, exist_ok=True)
            self.holds_path.open("ab").close()
            _sync(self.root)
            # The parent may be a folder that this user can pass through but not read.
            with suppress(PermissionError):
                _sync(self.root.parent)

    def make_private(self) -> None:
        """Closes the store, and so everything inside it, to the machine's other users."""
        if self.root.stat().st_mode & 0o077:
            self.root.chmod(_PRIVATE_MODE)

    def read_model(self) -> ModelRecord:
        try:
            return ModelRecord.decode(_read(self._model_path))
        except FileNotFoundError:
            # A new store gets this file before its first name, so look for it once more.
            is_mixed = bool(_entries(self._names))
            return self.read_model() if self.model_stamp() else ModelRecord(is_mixed=is_mixed)
        except ValueError as error:
            message = (
                f"{self._model_path} cannot be read ({error}). Restore it, or delete it to give "
                "the adapters to the next model that is served"
            )
            raise OctavoError(grpc.StatusCode.DATA_LOSS, message) from None

    def model_stamp(self) -> tuple[int, int] | None:
        """Returns a value that changes whenever the MODEL file does."""
        try:
            status = self._model_path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_ctime_ns

    def put_model(self, record: ModelRecord) -> None:
        self._put(self._model_path, record.encode())

    @contextmanager
    def lock(self, *, may_wait: bool = True) -> Iterator[None]:
        """Excludes other threads and processes. Raises EBUSY if one holds the lock too long."""
        seconds = MAX_LOCK_WAIT_SECONDS if may_wait else 0
        deadline = time.monotonic() + seconds
        busy = OSError(errno.EBUSY, "it is locked by another change")
        if not self._thread_lock.acquire(timeout=seconds):
            raise busy
        try:
            while not (file := _try_lock(self.root / "lock", "ab")):
                if time.monotonic() >= deadline:
                    raise busy
                time.sleep(_LOCK_POLL_SECONDS)
            with file:
                yield
        finally:
            self._thread_lock.release()

    def version_path(self, digest: str) -> Path:
        return self._versions / f"{digest}{_SUFFIX}"

    def has_version(self, digest: str) -> bool:
        _revalidate(self._versions)
        return os.path.exists(self.version_path(digest))

    def version_sizes(self, known: Mapping[str, int]) -> dict[str, int]:
        """Returns each version's size by digest. Files never change, so `known` sizes stand."""
        sizes = {}
        for entry in _entries(self._versions):
            digest = entry.removesuffix(_SUFFIX)
            if digest in known:
                sizes[digest] = known[digest]
            elif DIGEST.fullmatch(digest):
                with suppress(FileNotFoundError):
                    sizes[digest] = self.version_path(digest).stat().st_size
        return sizes

    def has_names(self) -> bool:
        """Returns whether the folder of names exists, even if it is empty."""
        return self._names.exists()

    def read_name(self, name: str) -> NameRecord:
        _revalidate(self._names)
        record = self._read_record(_name_file(name)) or NameRecord(name)
        return NameRecord.damaged(name) if record.is_damaged else record

    def list_names(self) -> list[str]:
        """Returns every name that has a record. It reads only the records that are new to it."""
        known, found = self._names_by_file, {}
        for file_name in self._record_files():
            if file_name in known:
                found[file_name] = known[file_name]
            elif (record := self._read_record(file_name)) and record.name:
                found[file_name] = record.name
        self._names_by_file = found
        return list(found.values())

    def read_names(self) -> Iterator[NameRecord]:
        """A damaged record has an empty name if even that cannot be recovered."""
        for file_name in self._record_files():
            if record := self._read_record(file_name):
                if record.is_damaged:
                    logger.warning(
                        "%s is damaged or missing. No version is deleted until it is restored, or "
                        "the adapter %s is added again or removed",
                        self._names / file_name,
                        record.name or "that it stood for",
                    )
                yield record

    def put_version(self, finished: Path, digest: str) -> None:
        # Replacing an equal file costs nothing, and repairs a damaged one.
        os.replace(finished, self.version_path(digest))
        _sync(self._versions)

    def put_name(self, change: Change) -> None:
        """Writes a name's new record and its line in the audit log."""
        record = change.after
        self.upgrade()
        with audited(self.root, change):
            self._replace(self._names / _name_file(record.name), record.encode())
        self.sync_names()
        self.index_names([record.name])

    def index_names(self, names: Iterable[str]) -> None:
        """Notes that these names have records, so that the loss of one will be noticed."""
        # The record has been written already. If the disk is full, the collector tries again.
        with suppress(OSError):
            self._index.mkdir(_PRIVATE_MODE, exist_ok=True)
            for name in names:
                if self._read_index(_name_file(name)) != name:
                    (self._index / _name_file(name)).write_text(name)

    def overwrite_name(self, record: NameRecord) -> None:
        """Writes over the old record, which needs no free space but is not atomic."""
        with (self._names / _name_file(record.name)).open("r+b") as file:
            file.write(record.encode())
            file.truncate()
            os.fsync(file.fileno())

    def delete_name(self, name: str) -> None:
        # In the other order, a crash in between would look like the loss of a record.
        with suppress(FileNotFoundError):
            (self._index / _name_file(name)).unlink()
            _sync(self._index)
        (self._names / _name_file(name)).unlink(missing_ok=True)

    def sync_names(self) -> None:
        _sync(self._names)

    def begin_upload(self) -> tuple[Path, BinaryIO]:
        """Returns a new folder and the lock that marks it as in use until the process ends."""
        folder = self._uploads / uuid.uuid4().hex
        folder.mkdir()
        if not (lock := _try_lock(folder / "lock", "ab")):
            raise OSError(errno.EBUSY, "a new upload is locked")
        return folder, lock

    def uploads(self) -> list[Path]:
        return [self._uploads / e for e in _entries(self._uploads) if _UPLOAD.fullmatch(e)]

    def upload_size(self, upload: Path) -> int:
        num_bytes = 0
        for entry in _entries(upload):
            # The upload's scheduler may be moving or deleting the file at this moment.
            with suppress(FileNotFoundError):
                num_bytes += (upload / entry).stat().st_size
        return num_bytes

    def sweep_uploads(self) -> None:
        """Deletes abandoned uploads."""
        for upload in self.uploads():
            if not _is_alive(upload):
                shutil.rmtree(upload, ignore_errors=True)

    def _record_files(self) -> Iterator[str]:
        return filter(DIGEST.fullmatch, {*_entries(self._names), *_entries(self._index)})

    def _read_record(self, file_name: str) -> NameRecord | None:
        path = self._names / file_name
        try:
            data = _read(path)
        except FileNotFoundError:
            if self._read_index(file_name) is None:
                return None
            # Another scheduler may have added the name between the two reads.
            _revalidate(self._names)
            data = _read(path) if path.exists() else b""
        with suppress(ValueError):
            record = _decode_record(data)
            if _name_file(str(record.name)) == file_name:
                return record
        names = [self._read_index(file_name), *_NAME_FIELD.findall(data.decode(errors="replace"))]
        sound = (name for name in names if name and _name_file(name) == file_name)
        return NameRecord.damaged(next(sound, ""))

    def _read_index(self, file_name: str) -> str | None:
        try:
            return _read(self._index / file_name).decode(errors="replace")
        except FileNotFoundError:
            return None

    def _put(self, path: Path, data: bytes) -> None:
        """Replaces a file atomically and durably."""
        self._replace(path, data)
        _sync(path.parent)

    def _replace(self, path: Path, data: bytes) -> None:
        draft = self.root / "name.new"
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


def _name_file(name: str) -> str:
    """Hashing makes any name a safe file name, distinct even where case is ignored."""
    return hashlib.sha256(name.encode()).hexdigest()


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _revalidate(folder: Path) -> None:
    """Opens a folder, which makes an NFS client refresh its cache of the folder's entries."""
    with suppress(OSError):  # The read that follows reports the error.
        os.close(os.open(folder, os.O_RDONLY))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    # On NFS, another machine replaced the file while it was open here.
    _revalidate(path.parent)
    return path.read_bytes()


def _try_lock(path: Path, mode: Literal["ab", "r+b"]) -> BinaryIO | None:
    # NFS grants an exclusive lock only on a file that is open for writing.
    file = path.open(mode)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except BaseException:
        file.close()
        raise
    return file


def _is_alive(upload: Path) -> bool:
    try:
        lock = _try_lock(upload / "lock", "r+b")
    except FileNotFoundError:
        return False
    if lock:
        lock.close()
    return lock is None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
