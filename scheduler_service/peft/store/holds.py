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
from contextlib import contextmanager, suppress
from pathlib import Path


class Holds:
    """Reference counts of stored versions. It is thread-safe, and `release` never blocks on I/O."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # This guards the file and `_locked`. It is taken first, and is held during I/O.
        self._file_mutex = threading.Lock()
        self._descriptor: int | None = None
        self._locked: set[int] = set()
        # This guards the fields below, and is never held during I/O.
        self._count_mutex = threading.Lock()
        self._counts: Counter[int] = Counter()
        self._released: set[int] = set()

    def take(self, digest: str) -> bool:
        """Returns False if the version is being deleted. True does not prove that it exists."""
        offset = _offset(digest)
        with self._file_mutex:
            descriptor = self._current_descriptor()
            if offset not in self._locked:
                if not _try_lock(descriptor, fcntl.F_RDLCK, offset):
                    return False
                self._locked.add(offset)
            with self._count_mutex:
                self._counts[offset] += 1
                self._released.discard(offset)
            return True

    def release(self, digest: str) -> bool:
        """Returns whether that was the last hold. Its lock stays until `unlock_released`."""
        offset = _offset(digest)
        with self._count_mutex:
            self._counts[offset] -= 1
            if self._counts[offset] > 0:
                return False
            del self._counts[offset]
            self._released.add(offset)
            return True

    def unlock_released(self) -> None:
        with self._file_mutex:
            with self._count_mutex:
                released = self._released.copy()
            for offset in released:
                if self._descriptor is not None:
                    _try_lock(self._descriptor, fcntl.F_UNLCK, offset)
                self._locked.discard(offset)
                with self._count_mutex:
                    self._released.discard(offset)

    @contextmanager
    def exclude(self, digest: str) -> Iterator[bool]:
        """Yields whether no scheduler holds the version. If so, none can until the block ends."""
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield _try_lock(descriptor, fcntl.F_WRLCK, _offset(digest))
        finally:
            os.close(descriptor)

    def close(self) -> None:
        with self._file_mutex:
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = None
            self._locked.clear()

    def _current_descriptor(self) -> int:
        """If the store was deleted and made again, this moves the locks to the new file."""
        if self._descriptor is not None:
            with suppress(OSError):
                if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                    return self._descriptor
        descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)
        self._locked = {it for it in self._locked if _try_lock(descriptor, fcntl.F_RDLCK, it)}
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor
        return descriptor


def _offset(digest: str) -> int:
    """Takes 60 bits, to stay below the largest offset. A collision only delays collection."""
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
