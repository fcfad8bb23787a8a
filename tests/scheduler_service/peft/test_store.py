import asyncio
import errno
import hashlib
import io
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from grpc import StatusCode

from octavo_api.runtime.process import StartupError
from octavo_api.v1.adapter_pb2 import AdapterFile
from scheduler_service.peft.store.owners import Ownership
from tests.scheduler_service.peft.shelf import failure, wait_until
from tests.support.adapters import pieces


def size_of(folder):
    return sum(len(piece.data) for piece in pieces(folder))


@pytest.mark.parametrize("is_new", [True, False], ids=["new store", "replacing"])
def test_a_kill_at_any_step_leaves_the_store_whole(is_new, open_shelf, samples, tmp_path):
    other = open_shelf(state=None)
    new = other.add(samples[1]).digest
    (tmp_path / "state").mkdir()
    old = None if is_new else open_shelf().add(samples[0]).digest
    (tmp_path / "capacity").write_bytes(other.capacity.SerializeToString())
    program = Path(__file__).with_name("dying_scheduler.py")
    arguments = [tmp_path / "state", samples[1], tmp_path / "capacity", tmp_path / "copies"]
    subprocess.run([sys.executable, "-P", program, *arguments], check=True)
    outcomes = []
    for state in sorted((tmp_path / "copies").iterdir()):
        shelf = open_shelf(state=state)
        digests = [info.digest for info in shelf.describe()]
        stored = [hashlib.sha256(path.read_bytes()).hexdigest() for path in shelf.files("versions")]
        is_replaced = old and digests == [new]
        assert set(stored) == {*digests, *([old] if is_replaced else [])}
        assert shelf.files("uploads") == []
        assert shelf.add(samples[1], "b").digest == new
        shelf.library.close()
        outcomes.append(digests[0] if digests else None)
    assert len(outcomes) > 30
    assert [digest for digest, _ in itertools.groupby(outcomes)] == [old, new]


def break_writes(patch, code, working=0):
    """After `working` calls that need room on the disk, the rest fail. Root ignores modes."""
    calls = itertools.count()

    def failing(function, is_write=lambda *arguments, **options: True):
        def call(*arguments, **options):
            if is_write(*arguments, **options) and next(calls) >= working:
                raise OSError(code, os.strerror(code))
            return function(*arguments, **options)

        return call

    patch.setattr(io, "open", failing(io.open, lambda path, mode="r", *rest: mode[0] in "wa"))
    for name in ("mkdir", "replace", "fsync"):
        patch.setattr(os, name, failing(getattr(os, name)))


def test_a_disk_that_fills_at_any_step_fails_only_that_registration(no_grace, shelf, samples):
    kept = shelf.add(samples[0], "kept")
    for working in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            break_writes(patch, errno.ENOSPC, working)
            error = failure(shelf.add, samples[1])
        assert (error.code, error.field) == (StatusCode.RESOURCE_EXHAUSTED, "")
        assert shelf.acquire("kept") == kept
        # The last step to fail comes after the name is pointed.
        if "a" in shelf.names():
            break
    assert working > 8
    shelf.add(samples[2])
    shelf.remove("a")
    wait_until(lambda: shelf.collected() == [kept.path])
    assert shelf.files("uploads") == []


def test_a_read_only_store_serves(open_shelf, samples, tmp_path, monkeypatch):
    adapter = open_shelf().add(samples[0])
    break_writes(monkeypatch, errno.EROFS)
    shelf, empty = open_shelf(), open_shelf(state=tmp_path / "absent")
    for error in (
        failure(shelf.add, samples[1]),
        failure(shelf.remove, "a"),
        failure(empty.add, samples[1]),
    ):
        assert error.code == StatusCode.FAILED_PRECONDITION
    assert shelf.acquire("a") == adapter
    assert (shelf.names(), empty.names()) == (["a"], [])


def test_a_store_that_cannot_be_used_stops_the_start(open_shelf, shelf, sample, tmp_path):
    adapter = shelf.add(sample)
    (shelf.root / "VERSION").write_text("3\n")
    with pytest.raises(StartupError, match="version '3'"):
        open_shelf()
    assert adapter.path.exists()
    with pytest.raises(StartupError, match="cannot read"):
        open_shelf(state=adapter.path)


def test_the_quota_counts_held_versions_until_they_are_released(open_shelf, samples):
    shelf = open_shelf(quota=size_of(samples[0]) * 5 // 2)
    shelf.add(samples[0])
    held = shelf.acquire("a")
    shelf.add(samples[1])
    error = failure(shelf.add, samples[2], "c")
    assert (error.code, error.field) == (StatusCode.RESOURCE_EXHAUSTED, "")
    assert "quota" in error.message
    shelf.library.release(held)
    shelf.add(samples[2], "c")
    assert shelf.names() == ["a", "c"]


def test_an_endless_upload_stops_at_the_quota(open_shelf):
    async def endless():
        while True:
            yield AdapterFile(name="adapter_model.safetensors", data=bytes(1000))

    shelf = open_shelf(quota=10_000)
    assert "quota" in failure(asyncio.run, shelf.library.add("a", endless(), Ownership())).message
    assert shelf.files("uploads") == []


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_upload_in_progress_counts_and_is_not_collected(is_shared, open_shelf, samples):
    quota = size_of(samples[0]) * 3 // 2
    shelf = open_shelf(quota=quota)

    async def interrupted():
        for piece in pieces(samples[0]):
            yield piece
        rival = await asyncio.to_thread(open_shelf, quota=quota) if is_shared else shelf
        error = await asyncio.to_thread(failure, rival.add, samples[1], "b")
        assert "quota" in error.message

    adapter, _ = asyncio.run(shelf.library.add("a", interrupted(), Ownership()))
    assert shelf.files("versions") == [adapter.path]


def test_a_full_disk_ends_the_grace_and_still_lets_names_go(shelf, samples, monkeypatch):
    shelf.add(samples[0])
    current = shelf.add(samples[1])

    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", no_room)
    assert "disk is full" in failure(shelf.add, samples[2], "b").message
    assert shelf.files("versions") == [current.path]
    shelf.remove("a")
    assert shelf.files("versions") == shelf.names() == []
