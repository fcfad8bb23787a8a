"""Several schedulers on one store."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from grpc import StatusCode

from scheduler_service.peft.formats.stored_file import StoredFile
from scheduler_service.peft.store import folder as store_folder
from scheduler_service.peft.store import library
from scheduler_service.peft.store.holds import Holds
from tests.scheduler_service.peft.shelf import failure, wait_until
from tests.support.adapters import pieces


def room_for(count, sample):
    return int(sum(len(piece.data) for piece in pieces(sample)) * (count + 0.5))


def test_each_change_is_seen_by_the_next_call(open_shelf, samples):
    one, other = open_shelf(), open_shelf()
    assert other.names() == []
    for sample in samples:
        adapter = one.add(sample)
        assert other.acquire("a") == adapter
    one.add(samples[1], "b")
    other.remove("a")
    assert failure(one.acquire, "a").code == StatusCode.NOT_FOUND
    assert one.names() == other.names() == ["b"]


def test_a_schedulers_holds_and_uploads_last_until_it_is_killed(
    no_grace, open_shelf, sample, tmp_path, monkeypatch
):
    shelf = open_shelf()
    adapter = shelf.add(sample)
    (tmp_path / "capacity").write_bytes(shelf.capacity.SerializeToString())
    program = Path(__file__).with_name("busy_scheduler.py")
    command = [sys.executable, "-P", program, tmp_path / "state", tmp_path / "capacity"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"busy\n"
            shelf.remove("a")
            assert shelf.collected() == [adapter.path]
            assert len(shelf.files("uploads")) == 1
            # From here on, nobody asks for a collection.
            monkeypatch.setattr(library, "COLLECT_SECONDS", 0.01)
            open_shelf()
        finally:
            process.kill()
    wait_until(lambda: shelf.files("versions") == shelf.files("uploads") == [])


def test_the_quota_takes_the_oldest_retired_version_that_nobody_holds(open_shelf, samples):
    one, other = (open_shelf(quota=room_for(2, samples[0])) for _ in range(2))
    first, second = one.add(samples[0]), one.add(samples[1])
    one.remove("a")
    third = other.add(samples[2], "b")
    assert failure(one.acquire, "a", "", first.digest).code == StatusCode.NOT_FOUND
    assert one.acquire("a", "", second.digest) == second
    assert "quota" in failure(other.add, samples[0], "c").message
    one.library.release(second)
    one.library.collect()
    other.add(samples[0], "c")
    assert other.files("versions") == sorted([first.path, third.path])


def test_uploads_that_miss_each_other_cannot_both_pass_the_quota(open_shelf, samples, monkeypatch):
    one, other = (open_shelf(quota=room_for(1, samples[0])) for _ in range(2))
    write = StoredFile.write

    def let_the_other_in(stored, path):
        monkeypatch.setattr(StoredFile, "write", write)
        other.add(samples[1], "b")
        return write(stored, path)

    monkeypatch.setattr(store_folder.StoreFolder, "upload_size", lambda folder, upload: 0)
    monkeypatch.setattr(StoredFile, "write", let_the_other_in)
    assert "quota" in failure(one.add, samples[0]).message
    assert one.names() == ["b"]


def test_a_version_collected_during_a_lookup_gives_way_to_the_new(
    no_grace, open_shelf, samples, monkeypatch
):
    one, other = open_shelf(), open_shelf()
    old, take = one.add(samples[0]), Holds.take

    def replace_then_take(holds, digest):
        monkeypatch.setattr(Holds, "take", take)
        one.add(samples[1])
        assert old.path not in one.collected()
        return take(holds, digest)

    monkeypatch.setattr(Holds, "take", replace_then_take)
    assert [other.acquire("a").path] == one.files("versions") != [old.path]


def test_a_hung_scheduler_stops_changes_but_not_requests(open_shelf, shelf, sample, monkeypatch):
    adapter = shelf.add(sample)
    monkeypatch.setattr(store_folder, "MAX_LOCK_WAIT_SECONDS", 0.02)
    with store_folder.StoreFolder(shelf.root).lock():
        other = open_shelf()
        assert (other.acquire("a"), other.names()) == (adapter, ["a"])
        for error in (failure(other.add, sample, "b"), failure(other.remove, "a")):
            assert error.code == StatusCode.UNAVAILABLE


def test_what_is_held_stays_whole_while_all_replace_and_collect(no_grace, open_shelf, samples):
    def churn(shelf, sample):
        for _ in range(20):
            shelf.add(sample)
            adapter = shelf.acquire("a")
            shelf.library.collect()
            assert hashlib.sha256(adapter.path.read_bytes()).hexdigest() == adapter.digest
            shelf.library.release(adapter)

    shelves = [open_shelf() for _ in samples]
    with ThreadPoolExecutor(len(shelves)) as threads:
        list(threads.map(churn, shelves, samples))
    wait_until(lambda: len(shelves[0].collected()) == 1)
