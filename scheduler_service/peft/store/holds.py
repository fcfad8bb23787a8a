"""Tells every scheduler on a store which versions this one's requests are using.

A hold is a shared lock on one byte of an empty file, at an offset taken from the digest. So any
number of holds take one descriptor, they need no write to a full or read-only disk, and they end
with the process, however it ends. The locks belong to the open file and not to the process, so
that closing another descriptor drops none, and our own collector sees ours like anyone's.
"""

import fcntl
import os
import struct
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Holds:
    """Thread-safe. Only `release` is sure not to wait for the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Guards the file and `_locked`. Taken first, and held over file work.
        self._disk = threading.Lock()
        self._descriptor: int | None = None
        self._locked: set[int] = set()
        # Guards what follows, and is never held over file work.
        self._memory = threading.Lock()
        self._counts: Counter[int] = Counter()
        self._released: set[int] = set()

    def take(self, digest: str) -> bool:
        """False if the version is being deleted. It may also have gone already."""
        offset = _offset(digest)
        with self._disk:
            if offset not in self._locked:
                if self._descriptor is None:
                    self._descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o666)
                if not _try_lock(self._descriptor, fcntl.F_RDLCK, offset):
                    return False
                self._locked.add(offset)
            with self._memory:
                self._counts[offset] += 1
                self._released.discard(offset)
            return True

    def release(self, digest: str) -> bool:
        """Whether it was the last hold, whose lock stays until `settle`."""
        offset = _offset(digest)
        with self._memory:
            self._counts[offset] -= 1
            if self._counts[offset] > 0:
                return False
            del self._counts[offset]
            self._released.add(offset)
            return True

    def settle(self) -> None:
        """Unlocks what is no longer held."""
        with self._disk:
            with self._memory:
                released = self._released.copy()
            for offset in released:
                if self._descriptor is not None:
                    _try_lock(self._descriptor, fcntl.F_UNLCK, offset)
                self._locked.discard(offset)
                with self._memory:
                    self._released.discard(offset)

    @contextmanager
    def exclude(self, digest: str) -> Iterator[bool]:
        """Whether no scheduler holds the version. If so, none can until the block ends."""
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            yield _try_lock(descriptor, fcntl.F_WRLCK, _offset(digest))
        finally:
            os.close(descriptor)

    def close(self) -> None:
        with self._disk:
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = None
            self._locked.clear()


def _offset(digest: str) -> int:
    """60 bits, to stay clear of the largest offset. A collision only keeps a version longer."""
    return int(digest[:15], 16)


def _try_lock(descriptor: int, kind: int, offset: int) -> bool:
    # Python has no wrapper for these locks, so this is C's `struct flock`.
    if sys.platform == "darwin":
        command, lock = 90, struct.pack("qqihh", offset, 1, 0, kind, os.SEEK_SET)
    else:
        command, lock = fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, 1, 0)
    try:
        fcntl.fcntl(descriptor, command, lock)
    except (BlockingIOError, PermissionError):
        return False
    return True
