"""One scheduler's access to an adapter store. No name is cached, as others may change it."""

import errno
import logging
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from octavo_api.auth.key_files import TenantRules
from octavo_api.runtime.process import StartupError
from scheduler_service.peft.refusals import (
    another_models_store,
    is_disk_full,
    not_managed,
    other_weights_in_folder,
    unknown_name,
)
from scheduler_service.peft.store.audit import Change, audited
from scheduler_service.peft.store.base_model import BaseModel, ModelRecord
from scheduler_service.peft.store.folder import StoreFolder
from scheduler_service.peft.store.holds import Holds
from scheduler_service.peft.store.name_record import NameRecord, NameUpdate
from scheduler_service.peft.store.names import managing_tenant, readings, short_name, stored_names
from scheduler_service.peft.store.rollout import match_digest
from scheduler_service.peft.store.space import StoreSpace

logger = logging.getLogger(__name__)


class Match(NamedTuple):
    """The name and the version that a caller's name for an adapter stands for."""

    record: NameRecord
    digest: str


class AdapterStore:
    """It is thread-safe. Every method but `path` and `holds.release` may wait for the disk."""

    def __init__(
        self,
        root: Path | None,
        model: BaseModel,
        quota_bytes: int,
        rules_of: Callable[[str], TenantRules],
    ) -> None:
        """Without `root` the store is temporary. Its folder is made by the first upload."""
        self._is_temporary = root is None
        root = root or Path(tempfile.gettempdir(), f"octavo-adapters-{uuid.uuid4().hex}")
        self._folder = StoreFolder(root.absolute())
        self._model = model
        self._checked_model_stamp: object = None
        self.holds = Holds(self._folder.holds_path)
        self.space = StoreSpace(self._folder, self.holds, quota_bytes, rules_of)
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

    def find(
        self,
        name: str,
        tenant: str | None,
        digest: str = "",
        conversation_key: Callable[[], bytes] | None = None,
    ) -> Match | None:
        """Finds the version that a tenant gets for a name. None stands for an administrator.

        `digest` asks for the version that an earlier call gave. Without `conversation_key`, a name
        that splits its traffic gives its current version.
        """
        for stored_name, prefix in readings(name, tenant):
            record = self.read(stored_name)
            if digest:
                if record.can_resume(tenant, digest):
                    return Match(record, digest)
            elif record.admits(tenant) and record.current:
                if prefix:
                    named = (
                        v
                        for v in record.versions_for(tenant)
                        if v.digest.startswith(prefix.lower())
                    )
                    kept = (v for v in named if self._is_kept(record, v.digest))
                    version = match_digest(kept, prefix, "model")
                    return Match(record, version.digest) if version else None
                if conversation_key:
                    return Match(record, record.choose(conversation_key))
                return Match(record, record.current.digest)
        return None

    def hold(self, find: Callable[[], Match | None]) -> Match | None:
        """Keeps the file of the version that `find` gives, until the caller releases it."""
        match = find()
        while match:
            is_held = self.holds.take(match.digest)
            if is_held and self._folder.has_version(match.digest):
                return match
            if is_held:
                self.holds.release(match.digest)
            if (latest := find()) != match:
                # The version was replaced and collected between the two reads.
                match = latest
            elif match.digest not in match.record.serving:
                # The old version was deleted to stay within a quota.
                return None
            elif self.holds.take(match.digest):
                # The file is lost. A worker may still cache it, and otherwise its load will fail.
                return match
            else:
                raise OSError(errno.EBUSY, "the adapter's file is locked")
        return None

    def read_names(self, tenant: str | None, after: str) -> Iterator[NameRecord]:
        """Yields the records of the names that a tenant may use, sorted as the tenant spells them.

        They are read one at a time, from the first name past `after`. An administrator also gets
        the damaged ones.
        """
        existing = set(self._folder.list_names())
        names = existing if tenant is None else set(map(short_name, existing))
        for name in sorted(name for name in names if name > after):
            for stored_name in filter(existing.__contains__, stored_names(name, tenant)):
                record = self.read(stored_name)
                if tenant is None if record.is_damaged else record.admits(tenant):
                    yield record
                    break

    def update(
        self, name: str, change: Callable[[NameRecord], NameRecord], who: str, action: str
    ) -> NameRecord:
        """Rewrites a name's record, with no other change to the store in between.

        `change` is given the record without the versions whose files a quota has taken.
        """
        with self._folder.lock():
            record = self.read(name)
            lost = [it.digest for it in record.history if not self._is_kept(record, it.digest)]
            if (changed := change(record.without(lost))) != record:
                self.space.check_tenant(record, changed, {})
                self._folder.put_name(Change(who, action, record, changed))
            return changed

    def managed_name(self, name: str, tenant: str | None) -> str:
        """Returns the stored name that a change to `name` applies to, or raises OctavoError."""
        for stored_name in stored_names(name, tenant):
            record = self.read(stored_name)
            if tenant in (None, managing_tenant(stored_name)):
                if _is_removable(record):
                    return stored_name
            elif record.current and record.admits(tenant):
                raise not_managed(name)
        raise unknown_name(name, "name")

    def remove(self, name: str, who: str) -> None:
        with self._folder.lock():
            if not _is_removable(record := self.read(name)):
                return
            change = Change(who, "remove", record, record.removed())
            try:
                self._folder.put_name(change)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                # Removal is the cure for a full disk, so it goes ahead without a grace period.
                self._folder.overwrite_name(replace(change.after, retired=()))
                self.space.collect()
                try:
                    with audited(self._folder.root, change):
                        pass  # The change had to come first, to make room for its line.
                except OSError:
                    change.log()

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

    def publish(
        self, name: str, update: NameUpdate, finished: Path, digest: str, who: str
    ) -> NameRecord:
        """Moves an upload's finished file into place, updates the name, and takes a hold."""
        with self._folder.lock():
            before = self.read(name)
            record = update.apply(before, digest, who)
            needs_room = self.space.check_tenant(before, record, {digest: finished.stat().st_size})
            self.space.put_version(finished, digest)
            self._folder.put_name(Change(who, "add", before, record))
            if needs_room:
                self.space.collect()
            # Only a collector could hold the version exclusively, and the lock keeps those out.
            if not self.holds.take(digest):
                raise OSError(errno.EBUSY, "the adapter's file is locked")
            return record

    def collect(self, num_disk_bytes: int = 0) -> None:
        """Deletes what is no longer wanted, and old versions until `num_disk_bytes` are freed.

        If the store is busy, that is left for a later call.
        """
        try:
            if self._folder.check_version():
                with self._folder.lock(may_wait=False):
                    if num_disk_bytes:
                        self.space.free_disk(num_disk_bytes)
                    else:
                        self.space.collect()
        except (OSError, StartupError) as error:
            is_expected = isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EROFS)
            level = logging.DEBUG if is_expected else logging.WARNING
            logger.log(level, "cannot clean up the adapter store %s: %s", self._folder.root, error)

    def close(self) -> None:
        self.holds.close()
        if self._is_temporary:
            shutil.rmtree(self._folder.root, ignore_errors=True)

    def _is_kept(self, record: NameRecord, digest: str) -> bool:
        return digest in record.serving or self._folder.has_version(digest)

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
