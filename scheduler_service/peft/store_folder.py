"""The adapter store as it lies on disk.

    VERSION                        the layout's version
    lock                           locked by the process that is changing names or versions
    versions/DIGEST.safetensors    never changed once it is there
    names/HASH                     JSON: a name and its digest. HASH is the name's SHA-256
    uploads/ID/                    a registration's scratch files; its "lock" is held meanwhile

Files are finished in an upload's folder and renamed into place, a version before the name
that points at it. So wherever a process dies, it leaves at worst something to collect.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from octavo_api.process import StartupError

STORE_VERSION = 1
_DIGEST = re.compile(r"[0-9a-f]{64}")
_UPLOAD = re.compile(r"[0-9a-f]{32}")
_SUFFIX = ".safetensors"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NameRecord:
    name: str
    digest: str
    fingerprint: str = ""  # of the folder that it came from, if it did


class StoreFolder:
    """Methods that change the folder are to be called with `lock()` held."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names = root / "names"
        self._versions = root / "versions"
        self._uploads = root / "uploads"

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

    def create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        with self.lock():
            if not self.check_version():
                _write_durably(self.root / "VERSION.new", f"{STORE_VERSION}\n")
                os.replace(self.root / "VERSION.new", self.root / "VERSION")
            for folder in (self._names, self._versions, self._uploads):
                folder.mkdir(exist_ok=True)
            _sync(self.root)
            # The parent may be one that we can pass through but not read.
            with suppress(PermissionError):
                _sync(self.root.parent)

    def lock(self) -> BinaryIO:
        """Keeps other processes out until the file returned is closed."""
        return _locked(self.root / "lock", fcntl.LOCK_EX)

    def version_path(self, digest: str) -> Path:
        return self._versions / f"{digest}{_SUFFIX}"

    def version_sizes(self) -> dict[str, int]:
        sizes = {}
        for entry in _entries(self._versions):
            digest = entry.removesuffix(_SUFFIX)
            if _DIGEST.fullmatch(digest):
                with suppress(FileNotFoundError):
                    sizes[digest] = self.version_path(digest).stat().st_size
        return sizes

    def read_name(self, name: str) -> NameRecord | None:
        return self._read_record(_name_file(name))

    def read_names(self) -> dict[str, str]:
        files = filter(_DIGEST.fullmatch, _entries(self._names))
        return {record.name: record.digest for record in map(self._read_record, files) if record}

    def stage_name(self, record: NameRecord, upload: Path) -> Path:
        _write_durably(upload / "name", json.dumps(asdict(record)))
        return upload / "name"

    def put_version(self, finished: Path, digest: str) -> None:
        # Replacing an equal file costs nothing, and mends a damaged one.
        os.replace(finished, self.version_path(digest))
        _sync(self._versions)

    def put_name(self, staged: Path, name: str) -> None:
        os.replace(staged, self._names / _name_file(name))

    def delete_name(self, name: str) -> None:
        (self._names / _name_file(name)).unlink()

    def sync_names(self) -> None:
        _sync(self._names)

    def begin_upload(self) -> tuple[Path, BinaryIO]:
        """A new folder, and the lock that marks it as alive. The kernel frees it on death."""
        folder = self._uploads / uuid.uuid4().hex
        folder.mkdir()
        return folder, _locked(folder / "lock", fcntl.LOCK_EX)

    def sweep_uploads(self) -> dict[Path, int]:
        """Deletes abandoned uploads. Returns the live ones' sizes."""
        sizes = {}
        for entry in filter(_UPLOAD.fullmatch, _entries(self._uploads)):
            folder = self._uploads / entry
            # Its owner may be deleting it just now.
            with suppress(FileNotFoundError):
                if _is_alive(folder):
                    sizes[folder] = sum(path.stat().st_size for path in folder.iterdir())
                else:
                    shutil.rmtree(folder, ignore_errors=True)
        return sizes

    def _read_record(self, file_name: str) -> NameRecord | None:
        path = self._names / file_name
        try:
            record = NameRecord(**json.loads(path.read_bytes()))
            if _name_file(record.name) == file_name and _DIGEST.fullmatch(record.digest):
                return record
        except FileNotFoundError:
            return None
        except (AttributeError, TypeError, ValueError):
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


def _locked(path: Path, mode: int, *, may_create: bool = True) -> BinaryIO:
    # Open for writing, without which NFS grants no exclusive lock.
    file = path.open("ab") if may_create else path.open("r+b")
    try:
        fcntl.flock(file, mode)
    except BaseException:
        file.close()
        raise
    return file


def _is_alive(upload: Path) -> bool:
    try:
        _locked(upload / "lock", fcntl.LOCK_EX | fcntl.LOCK_NB, may_create=False).close()
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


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
