"""The adapter store as it lies on disk.

    VERSION                        the layout's version
    lock                           locked by the process that is changing names or versions
    holds                          empty; see holds.py
    versions/DIGEST.safetensors    never changed once it is there
    names/HASH                     a NameRecord in JSON. HASH is the name's SHA-256
    uploads/ID/                    a registration's scratch files; its "lock" is held meanwhile

Files are finished elsewhere and renamed into place, a version before the name that points
at it. So wherever a process dies, it leaves at worst something to collect.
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
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from octavo_api.runtime.process import StartupError
from scheduler_service.peft.store.name_record import DIGEST, NameRecord

STORE_VERSION = 1
# A scheduler that hangs with the lock must not hang the others' threads too.
MAX_LOCK_WAIT_SECONDS = 30.0
_LOCK_POLL_SECONDS = 0.005
_UPLOAD = re.compile(r"[0-9a-f]{32}")
_SUFFIX = ".safetensors"

logger = logging.getLogger(__name__)


class StoreFolder:
    """Methods that change the folder are to be called with `lock()` held."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names = root / "names"
        self._versions = root / "versions"
        self._uploads = root / "uploads"
        self.holds_path = root / "holds"
        # Our own threads queue here, so that only one polls the file.
        self._turn = threading.Lock()

    def check_version(self) -> bool:
        """Whether there is a store here yet."""
        try:
            found = (self.root / "VERSION").read_text(errors="replace").strip()
        except FileNotFoundError:
            return False
        if found != str(STORE_VERSION):
            raise StartupError(
                f"the adapter store {self.root} has version {found!r:.40}, and this release "
                f"reads {STORE_VERSION}. Use the release that wrote it, or another --state-dir"
            )
        return True

    def create(self, *, is_private: bool) -> None:
        self.root.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
        with self.lock():
            if not self.check_version():
                _write_durably(self.root / "VERSION.new", f"{STORE_VERSION}\n")
                os.replace(self.root / "VERSION.new", self.root / "VERSION")
            for folder in (self._names, self._versions, self._uploads):
                folder.mkdir(exist_ok=True)
            self.holds_path.open("ab").close()
            _sync(self.root)
            # The parent may be one that we can pass through but not read.
            with suppress(PermissionError):
                _sync(self.root.parent)

    @contextmanager
    def lock(self, *, may_wait: bool = True) -> Iterator[None]:
        """Keeps other threads and processes out. Raises EBUSY if they keep us out."""
        seconds = MAX_LOCK_WAIT_SECONDS if may_wait else 0
        deadline = time.monotonic() + seconds
        busy = OSError(errno.EBUSY, "it is locked by another change")
        if not self._turn.acquire(timeout=seconds):
            raise busy
        try:
            while not (file := _try_lock(self.root / "lock", "ab")):
                if time.monotonic() >= deadline:
                    raise busy
                time.sleep(_LOCK_POLL_SECONDS)
            with file:
                yield
        finally:
            self._turn.release()

    def version_path(self, digest: str) -> Path:
        return self._versions / f"{digest}{_SUFFIX}"

    def has_version(self, digest: str) -> bool:
        _revalidate(self._versions)
        return os.path.exists(self.version_path(digest))

    def version_sizes(self, known: Mapping[str, int]) -> dict[str, int]:
        """A version never changes, so only those that are not `known` are looked at."""
        sizes = {}
        for entry in _entries(self._versions):
            digest = entry.removesuffix(_SUFFIX)
            if digest in known:
                sizes[digest] = known[digest]
            elif DIGEST.fullmatch(digest):
                with suppress(FileNotFoundError):
                    sizes[digest] = self.version_path(digest).stat().st_size
        return sizes

    def read_name(self, name: str) -> NameRecord | None:
        _revalidate(self._names)
        return self._read_record(_name_file(name))

    def read_names(self) -> Iterator[NameRecord]:
        files = filter(DIGEST.fullmatch, _entries(self._names))
        return filter(None, map(self._read_record, files))

    def put_version(self, finished: Path, digest: str) -> None:
        # Replacing an equal file costs nothing, and mends a damaged one.
        os.replace(finished, self.version_path(digest))
        _sync(self._versions)

    def put_name(self, record: NameRecord) -> None:
        _write_durably(self.root / "name.new", record.encode())
        os.replace(self.root / "name.new", self._names / _name_file(record.name))
        self.sync_names()

    def delete_name(self, name: str) -> None:
        (self._names / _name_file(name)).unlink(missing_ok=True)

    def sync_names(self) -> None:
        _sync(self._names)

    def begin_upload(self) -> tuple[Path, BinaryIO]:
        """A new folder, and the lock that marks it as alive. The kernel frees it on death."""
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
            # Its owner may be moving or deleting it just now.
            with suppress(FileNotFoundError):
                num_bytes += (upload / entry).stat().st_size
        return num_bytes

    def sweep_uploads(self) -> None:
        """Deletes abandoned uploads."""
        for upload in self.uploads():
            if not _is_alive(upload):
                shutil.rmtree(upload, ignore_errors=True)

    def _read_record(self, file_name: str) -> NameRecord | None:
        path = self._names / file_name
        try:
            record = NameRecord.decode(_read(path))
            if _name_file(record.name) == file_name:
                return record
        except FileNotFoundError:
            return None
        except ValueError:
            pass
        logger.warning("Ignoring %s, which is damaged", path)
        return None


def _name_file(name: str) -> str:
    """Safe whatever the name, and distinct even where the file system ignores case."""
    return hashlib.sha256(name.encode()).hexdigest()


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _revalidate(folder: Path) -> None:
    """NFS trusts what it remembers of a folder's entries until the folder is opened."""
    with suppress(OSError):  # The look that follows reports it.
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
    # Open for writing, without which NFS grants no exclusive lock.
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


def _write_durably(path: Path, text: str) -> None:
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
