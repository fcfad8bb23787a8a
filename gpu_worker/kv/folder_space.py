"""Keeps a folder of blocks within its size, together with the other workers that use it."""

import fcntl
import heapq
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpu_worker.kv.connector import BlockKey

# KV blocks reveal their prompts, so other users get no access, whatever the umask.
_FILE_MODE, _FOLDER_MODE = 0o660, 0o770
_SHARD = re.compile(r"[0-9a-f]{2}")
_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9]+\.(kv|[0-9a-f]{16}\.tmp)")
_USAGE_DIGITS = 20
_ABANDONED_SECONDS = 600
_LOCK_SECONDS, _LOCK_POLL_SECONDS = 5.0, 0.002
_MAX_VICTIMS = 1 << 16


class _File(NamedTuple):
    used_ns: int
    num_bytes: int
    path: str


class FolderSpace:
    """The file `usage` holds the total of all workers' files, and its lock guards each addition.

    The total rises before a file appears and falls after it goes, so a crash can only leave it
    too high, until the next scan. A file's modification time is its last use. A scan lists the
    oldest files: whatever is written or used later is newer, so the list stays right until it
    runs out.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._thread_lock = threading.Lock()
        self._victims: list[_File] = []  # the oldest last

    def path(self, key: BlockKey) -> Path:
        name = key.hash.hex()
        return self._root / name[:2] / f"{name}-{key.group}.kv"

    def tidy(self) -> None:
        with self._locked() as usage:
            _write_total(usage, self._evict(self._scan(), 0))

    @contextmanager
    def adding(self, path: Path, num_bytes: int) -> Iterator[Path]:
        """Yields a temporary file of that size to fill, which then takes the name `path`."""
        temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            self._reserve(temporary, num_bytes)
            yield temporary
            # The lock keeps a scan from missing the file under both of its names.
            with self._locked():
                if not path.exists():
                    temporary.rename(path)
        finally:
            if temporary.exists():
                self.remove(temporary, num_bytes)

    def remove(self, path: Path, num_bytes: int) -> None:
        """Removes a file that was added with `num_bytes`, unless the folder is read-only."""
        with suppress(OSError), self._locked() as usage:
            counted_bytes = min(path.stat().st_size, num_bytes)
            path.unlink()
            if (total := _read_total(usage)) is not None:
                _write_total(usage, total - counted_bytes)

    def _reserve(self, temporary: Path, num_bytes: int) -> None:
        with self._locked() as usage:
            total = _read_total(usage)
            total = self._evict(self._scan() if total is None else total, num_bytes)
            has_room = total + num_bytes <= self._max_bytes
            _write_total(usage, total + num_bytes * has_room)
            if not has_room:
                raise OSError(f"unfinished saves fill {self._root}")
            try:
                _create(temporary, num_bytes)
            except OSError:
                # Otherwise a full disk would have every block evicted, one failed save at a time.
                _write_total(usage, total)
                raise

    def _evict(self, total: int, num_bytes: int) -> int:
        """Evicts files until the new bytes fit, if it can, and returns the new total."""
        while total + num_bytes > self._max_bytes:
            if not self._victims:
                total = self._scan()
                if not self._victims:
                    break
                continue
            victim = self._victims.pop()
            with suppress(FileNotFoundError):
                if os.lstat(victim.path).st_mtime_ns == victim.used_ns:
                    os.unlink(victim.path)
                    total -= victim.num_bytes
        return total

    def _scan(self) -> int:
        """Lists the next victims, removes abandoned files, and returns the true total."""
        total, blocks = 0, []
        abandoned_ns = time.time_ns() - _ABANDONED_SECONDS * 10**9
        for file in self._own_files():
            if file.path.endswith(".kv"):
                blocks.append(file)
            elif file.used_ns < abandoned_ns:
                Path(file.path).unlink(missing_ok=True)
                continue
            total += file.num_bytes
        self._victims = heapq.nsmallest(_MAX_VICTIMS, blocks)[::-1]
        return total

    def _own_files(self) -> Iterator[_File]:
        for shard in list(os.scandir(self._root)):
            if not _SHARD.fullmatch(shard.name) or not shard.is_dir(follow_symlinks=False):
                continue
            for entry in list(os.scandir(shard)):
                if _OWN_FILE.fullmatch(entry.name) and entry.name.startswith(shard.name):
                    with suppress(FileNotFoundError):
                        found = entry.stat(follow_symlinks=False)
                        if stat.S_ISREG(found.st_mode):
                            yield _File(found.st_mtime_ns, found.st_size, entry.path)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Opens the usage file anew: the folder may be emptied, and NFS refreshes on a lock."""
        deadline = time.monotonic() + _LOCK_SECONDS
        with self._thread_lock:
            self._root.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
            usage = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, _FILE_MODE)
            try:
                while not _try_lock(usage):
                    # A worker that froze with the lock must not hold up the others' next lease.
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"another worker keeps {self._root} locked")
                    time.sleep(_LOCK_POLL_SECONDS)
                yield usage
            finally:
                os.close(usage)


def _create(path: Path, num_bytes: int) -> None:
    """Creates a file at its full size, so that a scan counts it before it is written."""
    path.parent.mkdir(_FOLDER_MODE, exist_ok=True)
    path.touch(_FILE_MODE, exist_ok=False)
    try:
        os.truncate(path, num_bytes)
    except OSError:
        path.unlink()
        raise


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_total(usage: int) -> int | None:
    text = os.pread(usage, _USAGE_DIGITS, 0)
    return int(text) if len(text) == _USAGE_DIGITS and text.isdigit() else None


def _write_total(usage: int, total: int) -> None:
    os.pwrite(usage, b"%0*d" % (_USAGE_DIGITS, max(total, 0)), 0)
