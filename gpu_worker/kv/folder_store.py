"""The connector behind `--kv-store-dir`: a file for each block, in a folder that workers share."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from gpu_worker.kv.block_file import FORMAT_VERSION, HEADER_BYTES, header, read_into
from gpu_worker.kv.connector import BlockKey, KvLayout
from gpu_worker.kv.folder_space import FolderSpace

logger = logging.getLogger(__name__)


class FolderStore:
    """Keeps each KV block in a file. Nothing is synced, since a checksum reveals a damaged one."""

    def __init__(self, folder: Path, max_bytes: int, layout: KvLayout) -> None:
        self._file_bytes = [HEADER_BYTES + group.block_bytes for group in layout.groups]
        if max_bytes < (least := max(self._file_bytes)):
            raise ValueError(f"--kv-store-bytes {max_bytes} is too small: a block needs {least}")
        folder.mkdir(parents=True, exist_ok=True)
        root = folder / f"octavo-kv-{FORMAT_VERSION}.{layout.version}"
        self._space = FolderSpace(root, max_bytes)
        try:
            self._space.tidy()
        except OSError as error:
            logger.warning("warning: saves to %s may fail: %s", folder, error)

    def has(self, key: BlockKey) -> bool:
        path, expected_bytes = self._space.path(key), self._file_bytes[key.group]
        try:
            num_bytes = path.stat().st_size
        except FileNotFoundError:
            return False
        if num_bytes != expected_bytes:
            self._discard(key)
        return num_bytes == expected_bytes

    def load(self, key: BlockKey, buffer: memoryview) -> bool:
        try:
            with self._space.path(key).open("rb") as file:
                is_sound = read_into(file, key, buffer)
        except FileNotFoundError:
            return False
        if is_sound:
            self._mark_used(key)
        else:
            self._discard(key)
        return is_sound

    def save(self, key: BlockKey, buffer: memoryview) -> bool:
        if self.has(key):
            self._mark_used(key)
            return True
        adding = self._space.adding(self._space.path(key), self._file_bytes[key.group])
        with adding as temporary, temporary.open("r+b") as file:
            file.write(header(key, buffer))
            file.write(buffer)
        return True

    def _mark_used(self, key: BlockKey) -> None:
        with suppress(OSError):
            os.utime(self._space.path(key))

    def _discard(self, key: BlockKey) -> None:
        path = self._space.path(key)
        logger.warning("warning: dropping the damaged KV block %s", path)
        self._space.remove(path, self._file_bytes[key.group])
