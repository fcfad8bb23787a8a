"""The folder of blocks."""

import errno
import fcntl
import os
import subprocess
import sys
import time

import pytest

from gpu_worker.kv import folder_space, folder_store
from gpu_worker.kv.block_file import HEADER_BYTES
from gpu_worker.kv.connector import BlockKey, GroupLayout, KvLayout
from gpu_worker.kv.folder_space import FolderSpace
from gpu_worker.kv.folder_store import FolderStore

BLOCK_BYTES = 64
FILE_BYTES = HEADER_BYTES + BLOCK_BYTES
LAYOUT = KvLayout("float32", (GroupLayout((1, 2, 1, 2, 4), BLOCK_BYTES),) * 2)
WRITER = """
import os, sys
from pathlib import Path
from gpu_worker.kv.connector import *
from gpu_worker.kv.folder_store import FolderStore
store = FolderStore(Path(sys.argv[1]), {max_bytes}, {layout})
for i in range(300):
    key, block = BlockKey(0, bytes([i % 50]) * 16), memoryview(bytes([i % 50]) * 64)
    assert store.save(key, block)
    found = memoryview(bytearray(64))
    assert not store.load(key, found) or found == block
"""


def key(number, group=0):
    return BlockKey(group, number.to_bytes(16, "little"))


def open_store(folder, num_blocks=4):
    return FolderStore(folder, num_blocks * FILE_BYTES, LAYOUT)


def save(store, number):
    return store.save(key(number), memoryview(bytes([number % 256]) * BLOCK_BYTES))


def loads(store, number):
    buffer = memoryview(bytearray(BLOCK_BYTES))
    is_loaded = store.load(key(number), buffer)
    assert not is_loaded or buffer == bytes([number % 256]) * BLOCK_BYTES
    return is_loaded


def file_of(folder, number):
    (path,) = folder.rglob(f"{key(number).hash.hex()}-0.kv")
    return path


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def usage(folder):
    return int(next(folder.rglob("usage")).read_text())


def test_blocks_survive_a_restart_and_groups_are_apart(tmp_path):
    assert save(open_store(tmp_path), 1)
    store = open_store(tmp_path)
    assert store.has(key(1)) and loads(store, 1)
    assert not store.has(key(1, group=1)) and not store.has(key(2)) and not loads(store, 2)


@pytest.mark.parametrize("place", [0, 8, 10, 12, 16, 32, 40, HEADER_BYTES, -1, "cut", "longer"])
def test_a_damaged_file_is_dropped(tmp_path, place):
    store = open_store(tmp_path)
    save(store, 1)
    path = file_of(tmp_path, 1)
    data = bytearray(path.read_bytes())
    if isinstance(place, int):
        data[place] ^= 1
    path.write_bytes({"cut": data[:-1], "longer": data + b"\0"}.get(place, data))
    assert not loads(store, 1) and not path.exists()
    assert save(store, 1) and loads(store, 1)


def test_the_least_recently_used_by_any_worker_goes(tmp_path):
    first = open_store(tmp_path)
    for number in range(4):
        save(first, number)
        age(file_of(tmp_path, number), 100 - number)
    second = open_store(tmp_path)
    assert loads(first, 0) and save(first, 1)
    save(second, 4)
    assert [n for n in range(5) if first.has(key(n))] == [0, 1, 3, 4]
    open_store(tmp_path, num_blocks=3)
    assert [n for n in range(5) if first.has(key(n))] == [0, 1, 4]


def test_the_folder_is_scanned_once_a_turnover(tmp_path, monkeypatch):
    store, scans, scan = open_store(tmp_path, 50), [], FolderSpace._scan
    monkeypatch.setattr(FolderSpace, "_scan", lambda space: scans.append(1) or scan(space))
    for number in range(200):
        save(store, number)
    assert len(scans) == 3 and len(list(tmp_path.rglob("*.kv"))) == 50


def test_processes_share_the_bound(tmp_path):
    program = WRITER.format(max_bytes=20 * FILE_BYTES, layout=LAYOUT)
    writers = [subprocess.Popen([sys.executable, "-c", program, tmp_path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert not list(tmp_path.rglob("*.tmp"))
    num_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*.kv"))
    assert 17 * FILE_BYTES <= num_bytes == usage(tmp_path) <= 20 * FILE_BYTES


def test_only_its_own_abandoned_files_are_removed(tmp_path):
    save(open_store(tmp_path), 0)
    block = file_of(tmp_path, 0)
    abandoned, in_progress = (block.with_suffix(f".{digit * 16}.tmp") for digit in "ab")
    strangers = [tmp_path / block.name, block.with_name("notes.kv"), block.with_suffix(".tmp")]
    for path in (abandoned, in_progress, *strangers):
        path.write_bytes(bytes(FILE_BYTES))
        age(path, 1 if path == in_progress else 10_000)
    store = open_store(tmp_path)
    for number in range(1, 10):
        save(store, number)
    assert not abandoned.exists() and all(path.exists() for path in (in_progress, *strangers))
    assert sum(store.has(key(number)) for number in range(10)) == 3


@pytest.mark.parametrize("failing", [(folder_store, "header"), (os, "truncate")])
def test_a_full_disk_fails_only_the_save(tmp_path, monkeypatch, failing):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = open_store(tmp_path)
    save(store, 0)
    monkeypatch.setattr(*failing, fail)
    for number in range(1, 10):
        with pytest.raises(OSError, match="No space"):
            save(store, number)
    assert loads(store, 0) and usage(tmp_path) == FILE_BYTES and not list(tmp_path.rglob("*.tmp"))


def test_a_read_only_disk_still_serves_loads(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    save(open_store(tmp_path), 0)
    with monkeypatch.context() as patch:
        for name in ("open", "utime"):
            patch.setattr(os, name, fail)
        store = open_store(tmp_path)
        assert loads(store, 0)
        with pytest.raises(OSError, match="Read-only"):
            save(store, 1)


def test_a_frozen_worker_fails_only_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_space, "_LOCK_SECONDS", 0.01)
    store = open_store(tmp_path)
    save(store, 0)
    with next(tmp_path.rglob("usage")).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert loads(store, 0)
        with pytest.raises(TimeoutError):
            save(store, 1)


def test_a_lost_total_is_counted_again(tmp_path):
    store = open_store(tmp_path)
    save(store, 0)
    next(tmp_path.rglob("usage")).write_text("junk")
    save(store, 1)
    assert usage(tmp_path) == 2 * FILE_BYTES
