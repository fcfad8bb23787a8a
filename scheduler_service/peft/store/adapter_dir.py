"""Decides what a subfolder of --adapter-dir does to the name that it stands for.

A subfolder is applied when it is new and whenever its contents change. In between, whatever the
API did to the name stands, so a restart brings back no removed name and no replaced weights.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import grpc

from octavo_api.adapter_folder import OWNERS_FILE, find_files, read_owners
from octavo_api.errors import OctavoError
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.formats.sources import IMPORTER_VERSION
from scheduler_service.peft.refusals import damaged_name
from scheduler_service.peft.store.name_record import NameRecord, Pointer
from scheduler_service.peft.store.owners import checked_tenants


def list_subfolders(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.is_dir())


def find_inside(adapter_dir: Path | None, path: str) -> Path:
    """Returns the folder that a caller's path names, if that lies inside --adapter-dir.

    Paths outside get one answer whether or not they exist, so no caller can explore the disk.
    """
    if adapter_dir is None:
        message = (
            "path: the scheduler has no --adapter-dir to load from. Upload the adapter instead"
        )
        raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, "path")
    if not (path and path.isprintable()):
        raise OctavoError.invalid("path", "must be a folder's path")
    root = os.path.realpath(adapter_dir)
    # A relative path may also start from the scheduler's working folder, as it does in vLLM.
    candidates = (Path(os.path.realpath(it)) for it in (Path(root, path), path))
    inside = [folder for folder in candidates if folder.is_relative_to(root)]
    if not inside:
        message = "path: only folders inside --adapter-dir can be loaded. Upload any other"
        raise OctavoError(grpc.StatusCode.PERMISSION_DENIED, message, "path")
    if folder := next(filter(os.path.isdir, inside), None):
        return folder
    message = f"path: --adapter-dir has no folder {path!r:.200}"
    raise OctavoError(grpc.StatusCode.NOT_FOUND, message, "path")


class Subfolder:
    """Its constructor and `contents_hash` read the disk, and raise OSError or ValueError."""

    def __init__(
        self, folder: Path, capacity: AdapterCapacity, is_known_tenant: Callable[[str], bool]
    ) -> None:
        self.files = find_files(folder)
        stated = read_owners(folder)
        self._tenants = None if stated is None else checked_tenants(stated, is_known_tenant)
        paths = self.files | ({} if stated is None else {OWNERS_FILE: folder / OWNERS_FILE})
        statuses = {name: path.stat() for name, path in sorted(paths.items())}
        # Copying tools restore the modification time, but they cannot set the change time.
        self._changed_at = max(status.st_ctime for status in statuses.values())
        stamps = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()]
        digest = hashlib.sha256(repr((IMPORTER_VERSION, stamps)).encode())
        for module in capacity.modules:
            digest.update(module.SerializeToString(deterministic=True))
        # This changes whenever converting the files might give another result.
        self._fingerprint = digest.hexdigest()

    @cached_property
    def contents_hash(self) -> str:
        """Stays the same when the folder is copied or checked out again, as deployments do."""
        digest = hashlib.sha256(repr(self._tenants).encode())
        for name, path in sorted(self.files.items()):
            with path.open("rb") as file:
                digest.update(repr((name, hashlib.file_digest(file, "sha256").digest())).encode())
        return digest.hexdigest()

    def is_current(self, record: NameRecord) -> bool:
        """Returns whether the name points at what these very files were converted to."""
        return record.current is not None and record.current.fingerprint == self._fingerprint

    def is_overridden(self, record: NameRecord) -> bool:
        """Returns whether the API has replaced or removed the name since the folder changed."""
        if record.is_damaged:
            raise damaged_name(record.name)
        if record.current and record.current.fingerprint:
            return False
        if record.folder_hash:
            return record.folder_hash == self.contents_hash
        # The folder has not been read before, so only the times show which came later.
        return record.changed_at >= self._changed_at

    def noted_in(self, record: NameRecord) -> NameRecord:
        """Records the folder's contents, against which a later change will be recognised."""
        return record if record.is_damaged else replace(record, folder_hash=self.contents_hash)

    def apply(self, record: NameRecord, digest: str, added_by: str) -> NameRecord:
        # Another scheduler's API may have changed the name while the files were being converted.
        if not self.is_overridden(record):
            tenants = record.last_tenants if self._tenants is None else self._tenants
            if tenants is None:
                raise ValueError(f"the name's owners were lost, so {OWNERS_FILE} must state them")
            record = record.pointed_at(Pointer(digest, tenants, self._fingerprint), added_by)
        return self.noted_in(record)
