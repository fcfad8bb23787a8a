"""One adapter's way into the store. Its methods do file work, so they run on threads."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import grpc

from octavo_api.adapter_folder import PEFT_PICKLE, PEFT_WEIGHTS
from octavo_api.adapter_format import read_modules
from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import AdapterFile
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.adapter import Adapter
from scheduler_service.peft.formats import sources
from scheduler_service.peft.formats.fit import count_pages, describe_stored
from scheduler_service.peft.store.name_record import Pointer
from scheduler_service.peft.store.store import AdapterStore


class Registration:
    """Its share of the quota is the larger of the files received and the file it makes."""

    def __init__(self, store: AdapterStore, name: str, tenants: tuple[str, ...]) -> None:
        self._store = store
        self._name = name
        self._tenants = tenants
        # A thread goes on after its caller is cancelled. This makes `abandon` wait for it.
        self._busy = threading.Lock()
        self._is_abandoned = False
        self._upload: tuple[Path, BinaryIO] | None = None
        self._files: dict[str, Path] = {}
        self._sizes: dict[str, int] = {}
        self._fingerprint = ""
        self._held_digest = ""

    def append(self, piece: AdapterFile) -> None:
        name, data = piece.name, piece.data
        self._sizes[name] = self._sizes.get(name, 0) + len(data)
        sources.check_upload(name, self._sizes[name], len(self._sizes))
        with self._scratch() as folder:
            self._store.space.reserve(folder, sum(self._sizes.values()))
            # The caller's name for a file never becomes a path.
            spooled = self._files.setdefault(name, folder / f"received-{len(self._files)}")
            with spooled.open("ab") as file:
                file.write(data)

    def use_files(self, files: Mapping[str, Path], fingerprint: str) -> None:
        """Takes files that are on this machine, to be read where they lie."""
        self._files, self._fingerprint = dict(files), fingerprint
        if pickled := self._files.pop(PEFT_PICKLE, None):
            with self._scratch() as folder:
                self._store.space.reserve(folder, pickled.stat().st_size)
                self._files[PEFT_WEIGHTS] = folder / PEFT_WEIGHTS
                sources.unpickle(pickled, folder / PEFT_WEIGHTS)

    def finish(self, capacity: AdapterCapacity) -> Adapter:
        """Takes a hold, which is the caller's unless it goes on to `abandon`."""
        with self._scratch() as folder:
            finished = folder / "finished"
            with sources.converted(self._files, capacity) as stored:
                num_pages = count_pages(read_modules(stored.header), capacity)
                self._store.space.reserve(folder, stored.num_bytes)
                digest = stored.write(finished)
            self._check_wanted()
            pointer = Pointer(digest, self._tenants, self._fingerprint)
            self._store.publish(self._name, pointer, finished, stored.num_bytes)
            self._held_digest = digest
            self._end_upload()
        return describe_stored(self._store.path(digest), stored.header, stored.num_bytes, num_pages)

    def cancel(self) -> None:
        """Keeps the name from being pointed, unless that has begun. Does not block."""
        self._is_abandoned = True

    def abandon(self) -> None:
        self.cancel()
        with self._busy:
            self._end_upload()
            if self._held_digest:
                self._store.holds.release(self._held_digest)
                self._held_digest = ""

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        with self._busy:
            self._check_wanted()
            self._upload = self._upload or self._store.begin_upload()
            yield self._upload[0]

    def _check_wanted(self) -> None:
        if self._is_abandoned:
            raise OctavoError(grpc.StatusCode.CANCELLED, "the registration was cancelled")

    def _end_upload(self) -> None:
        if self._upload:
            self._store.end_upload(*self._upload)
            self._upload = None
