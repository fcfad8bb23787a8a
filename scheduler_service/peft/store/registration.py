"""Receives one adapter's files, converts them and publishes the result in the store."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import grpc

from octavo_api.adapter_folder import OWNERS_FILE, PEFT_PICKLE, PEFT_WEIGHTS, read_owners_file
from octavo_api.adapter_format import read_modules
from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import AdapterFile
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.adapter import Adapter
from scheduler_service.peft.formats import sources
from scheduler_service.peft.formats.fit import count_pages, describe_stored
from scheduler_service.peft.formats.generation import BaseVocabulary
from scheduler_service.peft.refusals import refuse
from scheduler_service.peft.store.name_record import NameRecord, NameUpdate
from scheduler_service.peft.store.store import AdapterStore

_MAX_OWNERS_FILE_BYTES = 1 << 16


class Registration:
    """Its methods block on I/O, so they run on threads.

    Its share of the quota is the larger of the files received and the file that it makes.
    """

    def __init__(self, store: AdapterStore, name: str, who: str) -> None:
        self._store = store
        self._name = name
        self._who = who
        # A thread goes on after its caller is cancelled. This makes `abandon` wait for it.
        self._busy = threading.Lock()
        self._is_abandoned = False
        self._upload: tuple[Path, BinaryIO] | None = None
        self._files: dict[str, Path] = {}
        self._sizes: dict[str, int] = {}
        self._held_digest = ""

    @property
    def num_received_bytes(self) -> int:
        return sum(self._sizes.values())

    def append(self, piece: AdapterFile) -> None:
        name, data = piece.name, piece.data
        self._sizes[name] = self._sizes.get(name, 0) + len(data)
        if name != OWNERS_FILE:
            sources.check_upload(name, self._sizes[name], len(self._sizes))
        elif self._sizes[name] > _MAX_OWNERS_FILE_BYTES:
            raise refuse(name, f"is over the limit of {_MAX_OWNERS_FILE_BYTES} bytes")
        self._store.space.check_upload(self._name, self.num_received_bytes)
        with self._scratch() as folder:
            self._store.space.reserve(folder, self.num_received_bytes)
            # The caller's name for a file never becomes a path.
            spooled = self._files.setdefault(name, folder / f"received-{len(self._files)}")
            with spooled.open("ab") as file:
                file.write(data)

    def take_owners(self) -> tuple[str, ...] | None:
        """Returns the tenants that an uploaded owners.toml states, or None if there was none."""
        path = self._files.pop(OWNERS_FILE, None)
        try:
            return read_owners_file(path, OWNERS_FILE) if path else None
        except ValueError as error:
            raise OctavoError.invalid("files", str(error)) from None

    def use_files(self, files: Mapping[str, Path]) -> None:
        """Takes files that are on this machine, which are read in place."""
        self._files = dict(files)
        if pickled := self._files.pop(PEFT_PICKLE, None):
            with self._scratch() as folder:
                self._store.space.reserve(folder, pickled.stat().st_size)
                self._files[PEFT_WEIGHTS] = folder / PEFT_WEIGHTS
                sources.unpickle(pickled, folder / PEFT_WEIGHTS)

    def finish(
        self, capacity: AdapterCapacity, vocabulary: BaseVocabulary, update: NameUpdate
    ) -> tuple[Adapter, NameRecord]:
        """Publishes the version and takes a hold, which the caller must release or `abandon`."""
        with self._scratch() as folder:
            finished = folder / "finished"
            with sources.converted(self._files, capacity, vocabulary) as stored:
                num_pages = count_pages(read_modules(stored.header), capacity)
                self._store.space.reserve(folder, stored.num_bytes)
                digest = stored.write(finished)
            self._raise_if_cancelled()
            record = self._store.publish(self._name, update, finished, digest, self._who)
            self._held_digest = digest
            self._end_upload()
        path = self._store.path(digest)
        return describe_stored(path, stored.header, stored.num_bytes, num_pages), record

    def cancel(self) -> None:
        """Prevents publication, unless that has begun. It does not block."""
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
            self._raise_if_cancelled()
            self._upload = self._upload or self._store.begin_upload()
            yield self._upload[0]

    def _raise_if_cancelled(self) -> None:
        if self._is_abandoned:
            raise OctavoError(grpc.StatusCode.CANCELLED, "the registration was cancelled")

    def _end_upload(self) -> None:
        if self._upload:
            self._store.end_upload(*self._upload)
            self._upload = None
