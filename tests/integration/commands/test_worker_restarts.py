"""`octavo serve` replaces a worker that dies or freezes, and gives up on one that cannot start."""

import json
import shutil
import signal

import psutil
import pytest

from octavo import Client, LaunchError, launcher
from tests.support.programs import OCTAVO, Program, has_ended, start_local_server
from tests.support.serving import wait_for

SHORT = {"max_tokens": 4, "ignore_eos": True}


def wait_until_served(client):
    wait_for(lambda: client.status().workers[0].is_live, "the new worker to be leased")


def test_a_worker_killed_again_as_it_reloads_comes_back_and_every_line_is_json(plain_model):
    flags = ("--device", "cpu", "--kv-blocks", 8, "--port", 0, "--log-format", "json")
    with Program(*OCTAVO, "serve", plain_model, *flags) as program:
        address = program.wait_for_line(f"Serving {plain_model} on ").partition(". ")[0]

        def kill_service(package):
            def find():
                children = psutil.Process(program.process.pid).children()
                return [it for it in children if not has_ended(it) and package in it.cmdline()]

            (service,) = wait_for(find, package)
            service.kill()
            wait_for(lambda: has_ended(service), "it to end")

        with Client(address) as client:
            expected = client.generate([5], **SHORT).token_ids
            kill_service("gpu_worker")
            kill_service("gpu_worker")
            wait_until_served(client)
            assert client.generate([5], **SHORT).token_ids == expected
        kill_service("scheduler_service")
        assert program.wait() == 1
        entries = [json.loads(line) for line in program.output.splitlines()]
    messages = [entry["message"] for entry in entries if entry["service"] == "launcher"]
    assert messages.count("worker 0 was ended by signal 9 (Killed); starting it again") == 2
    assert messages[-1].startswith("error: the scheduler was ended by signal 9")


def test_a_frozen_worker_is_replaced_and_one_that_cannot_start_is_given_up(
    plain_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(launcher, "_PROBE_SECONDS", 0.2)
    monkeypatch.setattr(launcher, "_MAX_FAILED_STARTS", 1)
    model = shutil.copytree(plain_model, tmp_path / "model")
    with start_local_server(model, kv_blocks=8) as server, Client(server.address) as client:
        expected = client.generate([5], **SHORT).token_ids
        (frozen,) = server.workers
        frozen.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: server.workers[0] is not frozen, "its replacement")
        assert frozen.process.returncode == -signal.SIGKILL
        wait_until_served(client)
        assert client.generate([5], **SHORT).token_ids == expected

        (model / "config.json").unlink()
        server.workers[0].process.kill()
        with pytest.raises(LaunchError, match="the worker ended with status 1"):
            server.watch()
