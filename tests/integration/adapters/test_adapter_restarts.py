"""The store through restarts, kills and failing disks, with the services started apart."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest
import torch
from safetensors.torch import load_file

from octavo import Client, OctavoError
from tests.support.adapters import save_trtllm, trtllm_rows
from tests.support.checkpoints import save_tiny, tiny_model
from tests.support.programs import free_port, start_scheduler, start_worker
from tests.support.served_adapters import cache_status, listed, make_sample
from tests.support.serving import wait_for, wait_until_idle


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def samples(model, tmp_path_factory):
    return [make_sample(tmp_path_factory.mktemp("sample"), model, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def worker_address(plain_model):
    with start_worker(plain_model, "--kv-blocks", 4096) as worker:
        yield worker.wait_until_ready()


@contextmanager
def serving(worker_address, state_dir, *flags):
    with (
        start_scheduler(worker_address, "--state-dir", state_dir, *flags) as scheduler,
        Client(scheduler.wait_until_ready()) as client,
    ):
        yield scheduler, client


def test_each_of_two_workers_gets_the_weights_and_again_after_a_restart(
    plain_model, worker_address, samples, tmp_path
):
    port = free_port()

    def wait_for_workers(count):
        wait_for(lambda: sum(w.is_live for w in client.status().workers) == count, "the workers")

    def assert_both_serve(sample):
        first = sample.assert_served_as(client, "a")
        second = sample.assert_served_as(client, "a")
        wait_until_idle(scheduler.wait_until_ready())
        assert [worker.is_on_device for worker in listed(client)["a"].residency] == [True, True]
        return sorted([first.usage.num_cached_tokens, second.usage.num_cached_tokens])

    flags = ("--worker-address", f"127.0.0.1:{port}", "--routing", "round-robin")
    with serving(worker_address, tmp_path, *flags) as (scheduler, client):
        with start_worker(plain_model, "--kv-blocks", 4096, port=port):
            wait_for_workers(2)
            for sample in samples[:2]:
                client.add_adapter("a", sample.folder)
                assert assert_both_serve(sample) == [0, 0]
        wait_for_workers(1)
        with start_worker(plain_model, "--kv-blocks", 4096, port=port):
            wait_for_workers(2)
            assert len(listed(client)["a"].residency) == 1
            assert assert_both_serve(samples[1]) == [0, 16]


def test_a_kill_during_a_registration_leaves_the_store_as_it_was(worker_address, samples, tmp_path):
    uploads, is_killed = tmp_path / "adapters" / "uploads", threading.Event()

    def stalling():
        yield "adapter_model.safetensors", bytes(2 << 20)
        is_killed.wait(60)

    with serving(worker_address, tmp_path) as (scheduler, client), ThreadPoolExecutor(1) as thread:
        added = [client.add_adapter(n, s.folder) for n, s in zip("abc", samples, strict=True)]
        client.remove_adapter("c")
        samples[0].assert_served_as(client, "a")
        upload = thread.submit(client.add_adapter, "a", stalling())
        wait_for(lambda: list(uploads.glob("*/received-*")), "the upload to reach the disk")
        scheduler.process.kill()
        assert upload.exception(60).code == grpc.StatusCode.UNAVAILABLE
        is_killed.set()

    with serving(worker_address, tmp_path) as (_, client):
        found = [client.get_adapter(it.name) for it in client.list_adapters()]
        # Where an adapter is loaded changes by itself, and is not a part of the store.
        for info in (*found, *added):
            for entry in (info, *info.versions):
                entry.ClearField("residency")
        assert found == added[:2]
        assert not list(uploads.iterdir())
        # The worker's first pages still hold "a", from the lease before.
        samples[1].assert_served_as(client, "b")
        samples[0].assert_served_as(client, "a")


def test_models_of_one_shape_share_no_adapters_and_a_restart_undoes_nothing(
    worker_address, samples, tmp_path
):
    @contextmanager
    def serving_by_default(address, *flags):
        with (
            start_scheduler(address, "--state-home", tmp_path, *flags) as scheduler,
            Client(scheduler.wait_until_ready()) as client,
        ):
            yield client

    for name in ("gone", "ok"):
        shutil.copytree(samples[0].folder, tmp_path / "ad" / name)
    flags = ("--adapter-dir", tmp_path / "ad", "--served-model-name", "tiny")
    with serving_by_default(worker_address, *flags) as client:
        client.add_adapter("gone", samples[0].folder, tenants=["acme"])
        client.remove_adapter("gone")
        client.add_adapter("ok", samples[1].folder)
        with pytest.raises(OctavoError, match="the served model's name"):
            client.add_adapter("tiny", samples[1].folder)

    other_model = save_tiny(tmp_path / "other", rms_norm_eps=1e-3)
    with start_worker(other_model, "--kv-blocks", 64) as worker:
        other_address = worker.wait_until_ready()
        (state_dir,) = (tmp_path / "models").iterdir()
        with serving_by_default(other_address) as client:
            assert not listed(client)
            client.add_adapter("ok", samples[2].folder)
        with start_scheduler(other_address, "--state-dir", state_dir) as refused:
            assert refused.process.wait(60) == 1
            refused.wait_for_line("--adapter-base")

    with serving_by_default(worker_address, *flags) as client:
        assert list(listed(client)) == ["ok"]
        samples[1].assert_served_as(client, "ok")
        shutil.rmtree(tmp_path / "models")
        client.add_adapter("ok", samples[2].folder)
        samples[2].assert_served_as(client, "ok")


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_or_read_only_disk_fails_only_that_registration(worker_address, samples, small_disk):
    def assert_fails_alone(code, reason):
        for name in ("a", "b"):
            with pytest.raises(OctavoError, match=reason) as caught:
                client.add_adapter(name, samples[1].folder)
            # Not LoraCacheFullException: the adapter is not at fault.
            assert (type(caught.value), caught.value.code) == (OctavoError, code)
        assert list(listed(client)) == ["a"]
        assert not list((small_disk / "adapters" / "uploads").iterdir())
        samples[0].assert_served_as(client, "a")

    with serving(worker_address, small_disk) as (_, client):
        client.add_adapter("a", samples[0].folder)
        # Room for the upload, but not for its converted copy too.
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - (48 << 10)))
        assert_fails_alone(grpc.StatusCode.RESOURCE_EXHAUSTED, "disk is full")
        (small_disk / "filler").unlink()

        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
        assert_fails_alone(grpc.StatusCode.FAILED_PRECONDITION, "disk is read-only")
        subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)

        client.add_adapter("b", samples[1].folder)
        samples[1].assert_served_as(client, "b")


def test_a_list_runs_on_past_a_page(worker_address, model, tmp_path):
    sample = make_sample(tmp_path / "last", model, target_modules=["v_proj"], lora_alpha=505)
    files = sample.files
    config = json.loads(files["adapter_config.json"])

    def add(alpha):
        own = {"adapter_config.json": json.dumps(config | {"lora_alpha": alpha}).encode()}
        return client.add_adapter(f"n{alpha:03}", (files | own).items()).digest

    with serving(worker_address, tmp_path) as (_, client), ThreadPoolExecutor(4) as threads:
        digests = list(threads.map(add, range(1, 506)))
        assert len(set(digests)) == 505
        assert [adapter.digest for adapter in client.list_adapters()] == digests
        sample.assert_served_as(client, "n505")


def fill_adapter_dir(folder, samples):
    """Saves an adapter of each format, and a broken one."""
    weights = "adapter_model.safetensors"
    shutil.copytree(samples[0].folder, folder / "peft")
    save_trtllm(folder / "42", trtllm_rows(samples[1].model))
    pickled = shutil.copytree(samples[2].folder, folder / "pickled")
    torch.save(load_file(pickled / weights), pickled / "adapter_model.bin")
    (pickled / weights).unlink()
    broken = shutil.copytree(samples[0].folder, folder / "broken")
    (broken / weights).write_bytes(samples[0].files[weights][:-1])
    return {"peft": samples[0], 42: samples[1], "pickled": samples[2]}


def converters(scheduler):
    with suppress(psutil.Error):
        children = psutil.Process(scheduler.process.pid).children()
        return [child for child in children if "octavo.io.torch_pickle" in child.cmdline()]


def test_a_folder_is_served_though_the_worker_restarts_meanwhile(plain_model, samples, tmp_path):
    expected = fill_adapter_dir(tmp_path / "folder", samples)
    port = free_port()
    flags = ("--state-dir", tmp_path, "--adapter-dir", tmp_path / "folder")
    with start_scheduler(f"127.0.0.1:{port}", *flags) as scheduler:
        with start_worker(plain_model, "--kv-blocks", 64, port=port):
            (converter,) = wait_for(lambda: converters(scheduler), "the pickle's conversion")
            converter.suspend()
        try:
            scheduler.wait_for_line("lost worker")
        finally:
            # Its result would be refused for want of a worker, and takes seconds to come.
            converter.kill()
        scheduler.wait_for_line("Skipping the adapter in " + str(tmp_path / "folder" / "pickled"))

        with (
            start_worker(plain_model, "--kv-blocks", 64, port=port),
            Client(scheduler.wait_until_ready()) as client,
        ):
            assert list(listed(client)) == sorted(map(str, expected))
            assert "broken: adapter_model.safetensors" in scheduler.output
            wait_for(lambda: cache_status(client).host.num_loads == 3, "the prefetch")
            for name, sample in expected.items():
                sample.assert_served_as(client, name)
