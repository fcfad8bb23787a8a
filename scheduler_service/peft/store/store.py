"""One scheduler's access to an adapter store. No name is cached, as others may change it."""

import errno
import logging
import math
import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from octavo_api.runtime.process import StartupError
from scheduler_service.peft.refusals import (
    another_models_store,
    is_disk_full,
    other_weights_in_folder,
)
from scheduler_service.peft.store.base_model import BaseModel, ModelRecord
from scheduler_service.peft.store.folder import StoreFolder
from scheduler_service.peft.store.holds import Holds
from scheduler_service.peft.store.name_record import NameRecord, NameUpdate, Pointer
from scheduler_service.peft.store.space import StoreSpace

logger = logging.getLogger(__name__)


class AdapterStore:
    """It is thread-safe. Every method but `path` and `holds.release` may wait for the disk."""

    def __init__(self, root: Path | None, model: BaseModel, quota_bytes: int) -> None:
        """Without `root` the store is temporary. Its folder is made by the first upload."""
        self._is_temporary = root is None
        root = root or Path(tempfile.gettempdir(), f"octavo-adapters-{uuid.uuid4().hex}")
        self._folder = StoreFolder(root.absolute())
        self._model = model
        self._checked_model_stamp: object = None
        self.holds = Holds(self._folder.holds_path)
        self.space = StoreSpace(self._folder, self.holds, quota_bytes)
        if self._folder.check_version():
            record = self._admitting_record()
            try:
                self._folder.make_private()
            except OSError as error:
                logger.warning("cannot close the adapter store %s to other users: %s", root, error)
            try:
                if record.including(model) != record:
                    with self._folder.lock():
                        self._claim()
            except OSError as error:
                # A read-only store still serves what it has.
                logger.warning("cannot record the model in the adapter store %s: %s", root, error)
        self.collect()

    def path(self, digest: str) -> Path:
        return self._folder.version_path(digest)

    def read(self, name: str) -> NameRecord:
        """Returns an empty record for a name that is not known."""
        record = self._folder.read_name(name)
        self._check_model()
        return record

    def hold(self, name: str, tenant: str | None, digest: str = "") -> Pointer | None:
        """Finds a version that the tenant may use, and keeps its file until it is released."""
        pointer = self.read(name).find(tenant, digest)
        while pointer:
            is_held = self.holds.take(pointer.digest)
            if is_held and self._folder.has_version(pointer.digest):
                return pointer
            if is_held:
                self.holds.release(pointer.digest)
            latest = self.read(name).find(tenant, digest)
            if latest != pointer:
                # The version was replaced and collected between the two reads.
                pointer = latest
            elif pointer.kept_until:
                # The retired version was deleted early to stay within the quota.
                return None
            elif self.holds.take(pointer.digest):
                # The file is lost. A worker may still cache it, and otherwise its load will fail.
                return pointer
            else:
                raise OSError(errno.EBUSY, "the adapter's file is locked")
        return None

    def read_names(self, tenant: str | None) -> list[str]:
        """Returns the names that the tenant may use, sorted. An administrator sees damaged ones."""
        names = sorted(
            record.name
            for record in self._folder.read_names()
            if (record.current and record.current.admits(tenant))
            or (record.is_damaged and record.name and tenant is None)
        )
        self._check_model()
        return names

    def update(self, name: str, change: Callable[[NameRecord], NameRecord]) -> None:
        """Rewrites a name's record, with no other change to the store in between."""
        with self._folder.lock():
            record = self.read(name)
            if (changed := change(record)) != record:
                self._folder.put_name(changed)

    def remove(self, name: str) -> bool:
        """Returns whether the name was registered."""
        if not _is_removable(self.read(name)):
            return False
        with self._folder.lock():
            if not _is_removable(record := self.read(name)):
                return False
            try:
                self._folder.put_name(record.pointed_at(None))
            except OSError as error:
                if not is_disk_full(error):
                    raise
                # Removal is the cure for a full disk, so it goes ahead without a grace period.
                self._folder.overwrite_name(replace(record.pointed_at(None), retired=()))
                self.space.collect(math.inf)
            return True

    def begin_upload(self) -> tuple[Path, BinaryIO]:
        # This is checked every time, because the folder can be deleted under a running server.
        if not self._folder.is_complete():
            self._folder.create()
        with self._folder.lock():
            self._claim()
            return self._folder.begin_upload()

    def end_upload(self, upload: Path, lock: BinaryIO) -> None:
        # The lock is closed first, because NFS cannot delete a folder that has an open file.
        lock.close()
        # Whatever cannot be deleted now is collected later, as an abandoned upload.
        shutil.rmtree(upload, ignore_errors=True)
        self.space.end_upload(upload)

    def publish(self, name: str, update: NameUpdate, finished: Path, digest: str) -> NameRecord:
        """Moves an upload's finished file into place, updates the name, and takes a hold."""
        with self._folder.lock():
            record = update.apply(self.read(name), digest)
            self.space.put_version(finished, digest)
            self._folder.put_name(record)
            # Only a collector could hold the version exclusively, and the lock keeps those out.
            if not self.holds.take(digest):
                raise OSError(errno.EBUSY, "the adapter's file is locked")
            return record

    def collect(self, *, keeps_retired: bool = True) -> None:
        """Deletes what is no longer wanted. If the store is busy, that is left for a later call."""
        try:
            if self._folder.check_version():
                with self._folder.lock(may_wait=False):
                    self.space.collect(-math.inf if keeps_retired else math.inf)
        except (OSError, StartupError) as error:
            is_expected = isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EROFS)
            level = logging.DEBUG if is_expected else logging.WARNING
            logger.log(level, "cannot clean up the adapter store %s: %s", self._folder.root, error)

    def close(self) -> None:
        self.holds.close()
        if self._is_temporary:
            shutil.rmtree(self._folder.root, ignore_errors=True)

    def _check_model(self) -> None:
        """Another model's server can claim a store that was still empty when this one opened it."""
        if (stamp := self._folder.model_stamp()) != self._checked_model_stamp:
            self._admitting_record()
            self._checked_model_stamp = stamp

    def _claim(self) -> None:
        """Records that the store is this model's. The caller holds the folder's lock."""
        record = self._admitting_record()
        if (claimed := record.including(self._model)) != record:
            self._folder.put_model(claimed)

    def _admitting_record(self) -> ModelRecord:
        record = self._folder.read_model()
        if record.had_other_weights_in_folder(self._model):
            raise other_weights_in_folder(self._folder.root, self._model.folder, self._model.name)
        if not record.admits(self._model):
            raise another_models_store(
                self._folder.root, record.models[0].names[0], self._model.name
            )
        return record


def _is_removable(record: NameRecord) -> bool:
    return record.current is not None or record.is_damaged
