"""Workers that die, come back, or are not what they should be."""

import asyncio
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
import torch

from octavo import AsyncClient, Client, Completion, LaunchError, OctavoError
from octavo.launcher import ServiceProcess
from tests.support.checkpoints import tiny_model
from tests.support.programs import (
    health,
    run_octavo,
    start_local_server,
    start_scheduler,
    start_worker,
)
from tests.support.rig import start_rig
from tests.support.serving import wait_for, worker_status

SHORT = {"max_tokens": 8, "ignore_eos": True}
NO_WAIT = ("--worker-wait-seconds", 0)


@pytest.fixture
def unix_socket():
    """Unlike a port, no other program can take it while the worker is down."""
    # pytest's own folders can be too deep for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"unix:{folder}/worker"


def errors_of_open_requests(address, upset):
    """Opens a request of each kind, and calls `upset` once they all run."""

    async def drain(pieces):
        async for _ in pieces:
            pass

    async def run():
        async with AsyncClient(address) as client, client.multiplex() as multiplexer:
            calls = asyncio.gather(
                client.generate([5], ignore_eos=True),
                drain(client.stream([5], ignore_eos=True)),
                multiplexer.generate([5], ignore_eos=True),
                return_exceptions=True,
            )
            while (await client.status()).workers[0].num_running < 3:
                await asyncio.sleep(0.02)
            upset()
            return await calls

    return asyncio.run(asyncio.wait_for(run(), 60))


def test_a_scheduler_outlives_its_worker_and_takes_back_only_the_same_weights(
    plain_model, tmp_path, unix_socket
):
    retrained = tiny_model(max_position_embeddings=65536)
    with torch.no_grad():
        retrained.model.norm.weight[0] += 1
    retrained.save_pretrained(tmp_path / "retrained")
    flags = ("--host", unix_socket, "--kv-blocks", 4096)

    with start_scheduler(unix_socket, *NO_WAIT) as scheduler, ExitStack() as stack:
        worker = stack.enter_context(start_worker(plain_model, *flags))
        address = scheduler.wait_until_ready()
        client = stack.enter_context(Client(address))
        prompt = list(range(5, 45))
        expected = client.generate(prompt, **SHORT)

        for error in errors_of_open_requests(address, worker.process.kill):
            assert error.code == grpc.StatusCode.UNAVAILABLE
            assert "lost worker" in error.message
        wait_for(lambda: health(address) == "NOT_SERVING", "health to turn")
        with pytest.raises(OctavoError, match="no worker is ready") as caught:
            client.generate(prompt)
        assert caught.value.code == grpc.StatusCode.UNAVAILABLE
        state = json.loads(run_octavo("status", "--json", "--server", address).stdout)
        assert (state["num_open_requests"], state["workers"][0]["is_live"]) == (0, False)

        with start_worker(tmp_path / "retrained", *flags):
            scheduler.wait_for_line("are not those being served")
            assert health(address) == "NOT_SERVING"

        stack.enter_context(start_worker(plain_model, *flags))
        wait_for(lambda: health(address) == "SERVING", "the new worker to be leased")
        # Equal usage too: the dead worker's cached prefix is forgotten.
        assert client.generate(prompt, **SHORT) == expected
        assert "Traceback" not in scheduler.output


def test_a_worker_outlives_its_scheduler(plain_model):
    with start_worker(plain_model, "--kv-blocks", 4096) as worker:
        worker_address = worker.wait_until_ready()
        for ending in ("kill", "terminate"):
            with start_scheduler(worker_address, "--drain-seconds", 0.2) as scheduler:
                address = scheduler.wait_until_ready()
                errors = errors_of_open_requests(address, getattr(scheduler.process, ending))
                assert [error.code for error in errors] == [grpc.StatusCode.UNAVAILABLE] * 3
                assert scheduler.wait() == (0 if ending == "terminate" else -9)
                assert "Traceback" not in scheduler.output

        with start_scheduler(worker_address) as scheduler:
            address = scheduler.wait_until_ready()
            with Client(address) as client:
                stream = client.stream([5], request_id="last", ignore_eos=True)
                next(stream)
                scheduler.process.terminate()
                wait_for(lambda: health(address) == "NOT_SERVING", "the drain")
                with pytest.raises(OctavoError, match="shutting down"):
                    client.generate([5], **SHORT)
                assert client.cancel("last") and list(stream)[-1].usage
            assert scheduler.wait() == 0
        assert health(worker_address) == "SERVING"
        assert "Traceback" not in worker.output


def test_an_error_on_the_device_ends_the_worker_and_fails_its_requests(plain_model):
    with start_rig(plain_model, *NO_WAIT, kv_blocks=4096) as rig:
        errors = errors_of_open_requests(rig.address, rig.worker.break_device)
        assert [error.code for error in errors] == [grpc.StatusCode.UNAVAILABLE] * 3
        assert rig.worker.wait() == 1
        assert "illegal memory access" in rig.worker.output


def test_a_hung_worker_is_given_up_and_exits(plain_model):
    flags = ("--step-timeout-seconds", 2, *NO_WAIT)
    with start_rig(plain_model, *flags, kv_blocks=64) as rig, Client(rig.address) as client:
        with rig.hold(after_steps=2), pytest.raises(OctavoError, match="step_timeout_seconds"):
            try:
                client.generate([5], **SHORT)
            finally:
                assert rig.worker.wait() == 1
        assert "the device has hung" in rig.worker.output


def test_streams_outlive_a_killed_worker_and_a_drained_one(plain_model):
    settings = {"kv_blocks": 4096, "workers": 2, "drain_seconds": 0.3}
    with (
        ThreadPoolExecutor(1) as pool,
        start_local_server(plain_model, **settings) as server,
        Client(server.address) as client,
    ):

        def running():
            return [worker.num_running for worker in client.status().workers]

        watch = pool.submit(server.watch)
        options = {"ignore_eos": True, "temperature": 1, "seed": 7}
        stream = client.stream([5], request_id="a", **options)
        pieces = [next(stream)]
        index = running().index(1)
        server.workers[index].process.kill()
        wait_for(lambda: running()[1 - index] == 1, "the request to move")

        # It then has to wait for either to start again.
        drained = server.workers[1 - index].process
        drained.terminate()
        assert drained.wait(60) == 0
        wait_for(lambda: not client.status().workers[1 - index].is_live, "the lease to end")
        wait_for(lambda: any(w.num_steps > 3 for w in client.status().workers), "it to go on")
        assert client.cancel("a")
        token_ids = Completion.join([*pieces, *stream]).token_ids
        assert token_ids == client.generate([5], max_tokens=len(token_ids), **options).token_ids
        assert not watch.done()

        server.scheduler.process.kill()
        with pytest.raises(LaunchError, match="the scheduler was ended by signal 9"):
            watch.result(60)


def test_workers_start_again_and_again_in_a_process_that_uses_grpc(
    plain_server, plain_model, unix_socket
):
    """A forked child would hang as soon as it used gRPC, so only the last loads its model."""
    values = {"model": str(plain_model), "device": "cpu", "kv_blocks": 8, "host": unix_socket}
    for index in range(20):
        assert worker_status(plain_server.address).is_live
        worker = ServiceProcess("gpu_worker", values)
        try:
            assert health(unix_socket) in ("NOT_SERVING", "SERVING")
            if index == 19:
                assert health(worker.wait_until_ready()) == "SERVING"
        finally:
            worker.stop()
        assert worker.process.returncode == 0
