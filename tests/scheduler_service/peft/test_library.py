import asyncio
import gc
import hashlib
import json
import os
import shutil
import threading
import tracemalloc

import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file

from octavo.io import torch_pickle
from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from scheduler_service.peft.formats.stored_file import StoredFile
from scheduler_service.peft.store import verdicts
from scheduler_service.peft.store.library import AdapterLibrary
from scheduler_service.peft.store.owners import Ownership
from scheduler_service.peft.store.store import AdapterStore
from tests.scheduler_service.peft.shelf import edit_config, failure, stream, wait_until
from tests.support.adapters import pieces, save_peft, save_trtllm, trtllm_rows


def test_names_are_listed_in_pages_and_outlast_a_restart(open_shelf, samples):
    names = ["17", "A", "a", "org/name-v1.2", "z" * 128]
    first = open_shelf()
    (adapter,) = {first.add(samples[0], name) for name in reversed(names)}
    shelf = open_shelf()
    assert shelf.collected() == [adapter.path]
    assert shelf.acquire("org/name-v1.2") == adapter
    assert shelf.names() == names
    assert [info.name for info in shelf.describe(after="A", limit=2)] == names[2:4]
    (info,) = shelf.describe(name="a")
    assert (info.digest, info.num_bytes) == (adapter.digest, adapter.num_bytes)
    assert (info.max_rank, info.num_pages, info.problem) == (4, adapter.num_pages, "")
    assert shelf.describe(name="b") == []


def test_unknown_names(shelf):
    for call, field in ((shelf.acquire, "lora"), (shelf.remove, "name")):
        error = failure(call, "a")
        assert (error.code, error.field) == (StatusCode.NOT_FOUND, field)


def test_a_version_lasts_while_it_has_a_name_or_a_hold(no_grace, shelf, samples):
    shelf.add(samples[0])
    old = shelf.acquire("a")
    new = shelf.add(samples[1])
    shelf.add(samples[1], "b")
    shelf.remove("b")
    shelf.add(samples[2], "c")
    shelf.remove("c")
    assert shelf.collected() == sorted([old.path, new.path])
    shelf.library.release(old)
    wait_until(lambda: shelf.collected() == [new.path])
    assert shelf.acquire("a") == new


def test_a_refused_acquire_leaves_no_hold(no_grace, shelf, sample):
    shelf.add(sample)
    del shelf.capacity.modules[1]
    assert "q_proj" in failure(shelf.acquire, "a").message
    shelf.remove("a")
    assert shelf.collected() == []


def test_a_damaged_version_fails_alone_and_is_mended(open_shelf, samples):
    first = open_shelf()
    damaged, sound = first.add(samples[0]), first.add(samples[1], "b")
    damaged.path.write_bytes(damaged.path.read_bytes()[:-1])
    (first.root / "names" / ("0" * 64)).write_text("{")
    shelf = open_shelf()
    assert failure(shelf.acquire, "a").code == StatusCode.DATA_LOSS
    assert [bool(info.problem) for info in shelf.describe()] == [True, False]
    assert shelf.acquire("b") == sound
    shelf.add(samples[0])
    assert open_shelf().acquire("a") == damaged


def test_the_capacitys_error_passes_through(sample):
    def no_worker():
        raise OctavoError(StatusCode.UNAVAILABLE, "no worker")

    library = AdapterLibrary(1 << 30, no_worker)
    for call in (library.add("a", stream(pieces(sample)), Ownership()), library.acquire("a")):
        assert failure(asyncio.run, call).code == StatusCode.UNAVAILABLE
    library.close()


def test_a_temporary_store_is_made_late_and_removed(open_shelf, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    shelf = open_shelf(state=None)
    assert shelf.names() == []
    assert list(tmp_path.iterdir()) == [sample]
    assert shelf.add(sample).path.is_relative_to(tmp_path)
    shelf.library.close()
    assert list(tmp_path.iterdir()) == [sample]


def test_concurrent_adds_of_one_name(no_grace, shelf, samples):
    async def race():
        uploads = [stream(pieces(folder, 1000)) for folder in samples * 4]
        return await asyncio.gather(
            *(shelf.library.add("a", upload, Ownership()) for upload in uploads)
        )

    adapters = [adapter for adapter, _ in asyncio.run(race())]
    assert len(set(adapters)) == 3
    for adapter in adapters:
        assert hashlib.sha256(adapter.path.read_bytes()).hexdigest() == adapter.digest
        shelf.library.release(adapter)
    winner = shelf.acquire("a")
    wait_until(lambda: shelf.collected() == [winner.path])


def cancel_inside(monkeypatch, owner, function, call):
    """Cancels `call` twice while a thread of the library is in `function`."""
    entered, resume = threading.Event(), threading.Event()
    original = getattr(owner, function)

    def paused(*arguments):
        result = original(*arguments)
        entered.set()
        resume.wait()
        return result

    async def cancel():
        task = asyncio.create_task(call)
        await asyncio.to_thread(entered.wait, 60)
        for _ in range(2):
            task.cancel()
            for _ in range(5):
                await asyncio.sleep(0)
        resume.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    monkeypatch.setattr(owner, function, paused)
    asyncio.run(cancel())


@pytest.mark.parametrize(
    ("owner", "function"),
    [(AdapterStore, "begin_upload"), (StoredFile, "write"), (AdapterStore, "publish")],
)
def test_a_cancelled_add_leaves_nothing_behind(
    no_grace, owner, function, shelf, sample, monkeypatch
):
    cancel_inside(
        monkeypatch, owner, function, shelf.library.add("a", stream(pieces(sample)), Ownership())
    )
    wait_until(lambda: not shelf.files("uploads"))
    assert shelf.names() == (["a"] if function == "publish" else [])
    for name in shelf.names():
        shelf.remove(name)
    wait_until(lambda: not shelf.collected())


def test_a_cancelled_acquire_leaves_no_hold(no_grace, open_shelf, sample, monkeypatch):
    open_shelf().add(sample)
    shelf = open_shelf()
    cancel_inside(monkeypatch, verdicts, "read_stored", shelf.library.acquire("a"))
    shelf.remove("a")
    wait_until(lambda: not shelf.collected())


def test_a_folder_of_adapters(models, shelf, samples, tmp_path, caplog):
    root = tmp_path / "adapters"
    for name in ("plain", "pickled", "broken", "bad name", ".hidden"):
        shutil.copytree(samples[0], root / name)
    weights = root / "pickled" / "adapter_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    edit_config(root / "broken", r=5)
    adapted = save_peft(tmp_path, models["llama"], target_modules=["q_proj"])
    save_trtllm(root / "7", trtllm_rows(adapted))
    (root / "empty").mkdir()
    (root / "README.md").touch()
    assert shelf.add_folder(root) == shelf.names() == ["7", "pickled", "plain"]
    assert shelf.acquire("pickled") == shelf.acquire("plain") == shelf.add(samples[0])
    assert all(str(root / name) in caplog.text for name in ("broken", "bad name", "empty"))
    with pytest.raises(StartupError, match="missing"):
        shelf.add_folder(tmp_path / "missing")


def test_a_restart_converts_only_changed_folders(open_shelf, samples, tmp_path):
    root = tmp_path / "adapters"
    for name, folder in zip("abc", samples, strict=True):
        shutil.copytree(folder, root / name)
    first = open_shelf()
    first.add_folder(root)
    a, b, c = map(first.acquire, "abc")
    inode = a.path.stat().st_ino
    edit_config(root / "b", lora_alpha=16)
    c.path.unlink()
    shelf = open_shelf()
    assert shelf.add_folder(root) == ["a", "b", "c"]
    assert shelf.acquire("a").path.stat().st_ino == inode
    assert shelf.acquire("b").digest != b.digest
    assert shelf.acquire("c").path.exists()


def test_unpickling_copes_with_shared_memory(tmp_path):
    weight = torch.arange(6.0).view(2, 3).bfloat16()
    torch.save({"a": weight, "b": weight.T}, tmp_path / "x.bin")
    torch_pickle.convert(tmp_path / "x.bin", tmp_path / "y")
    torch.testing.assert_close(load_file(tmp_path / "y"), {"a": weight, "b": weight.T})


@pytest.mark.parametrize(
    "value", [[torch.ones(1)], {"a": {"b": torch.ones(1)}}, {1: torch.ones(1)}, {"a": print}]
)
def test_only_a_flat_dict_of_tensors_is_unpickled(value, tmp_path):
    torch.save(value, tmp_path / "x.bin")
    with pytest.raises(ValueError, match=r"x\.bin"):
        torch_pickle.convert(tmp_path / "x.bin", tmp_path / "y")
    assert not (tmp_path / "y").exists()


def test_two_thousand_adapters_take_little_memory(open_shelf, sample):
    first = open_shelf()
    data = first.add(sample).path.read_bytes()
    first.remove("a")
    names = [f"tenant/{index:04}" for index in range(2000)]
    # Laid out by hand, which also pins the layout that existing stores have.
    for name in names:
        own = data[:-4] + int(name[-4:]).to_bytes(4, "little")
        digest = hashlib.sha256(own).hexdigest()
        (first.root / "versions" / f"{digest}.safetensors").write_bytes(own)
        record = first.root / "names" / hashlib.sha256(name.encode()).hexdigest()
        current = {"digest": digest, "tenants": [], "fingerprint": "", "kept_until": 0}
        record.write_text(json.dumps({"name": name, "current": current, "retired": []}))

    async def list_and_acquire(library):
        listed = [""]
        while page := await library.describe(listed[-1], 500):
            listed += [info.name for info in page if not info.problem]
        assert listed[1:] == names
        num_open = len(os.listdir("/dev/fd"))
        assert len({(await library.acquire(name)).digest for name in names}) == 2000
        assert len(os.listdir("/dev/fd")) <= num_open + 1

    tracemalloc.start()
    try:
        asyncio.run(list_and_acquire(open_shelf().library))
        gc.collect()
        traces = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    # pathlib interns names, and so may happen to rebuild the whole process's table of those.
    kept = sum(t.size for t in traces if t.size < 1 << 20 or "pathlib" not in str(t.traceback))
    assert kept < 2000 * 2048
