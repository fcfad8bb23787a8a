"""Decides what a subfolder of --adapter-dir does to the name that it stands for."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.formats.sources import IMPORTER_VERSION


def fingerprint(files: Mapping[str, Path], capacity: AdapterCapacity) -> str:
    """Changes whenever converting the files might give another result."""
    digest = hashlib.sha256(str(IMPORTER_VERSION).encode())
    for name, path in sorted(files.items()):
        status = path.stat()
        # Copying tools restore the modification time, but they cannot set the change time.
        digest.update(repr((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    for module in capacity.modules:
        digest.update(module.SerializeToString(deterministic=True))
    return digest.hexdigest()
