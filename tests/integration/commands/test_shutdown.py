"""However `octavo serve` ends, it leaves no process or folder behind, and prints no traceback."""

import os
import signal
from contextlib import contextmanager

import grpc
import psutil
import pytest

from octavo import Client, OctavoError
from tests.support.programs import OCTAVO, Program, bound_socket, has_ended, start_worker
from tests.support.serving import wait_for

each_signal = pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)


@contextmanager
def serving(model, *flags):
    """Yields the launcher and its services as soon as they exist."""
    command = ("serve", model, "--device", "cpu", "--kv-blocks", 4096, "--port", 0)
    with Program(*OCTAVO, *command, "--drain-seconds", 0.3, *flags) as program:

        def services():
            children = psutil.Process(program.process.pid).children()
            return children if len(children) == 3 else None

        children = wait_for(services, "the services to start")
        yield program, children
        program.wait()
        wait_for(lambda: all(map(has_ended, children)), "the services to end")
        assert "Traceback" not in program.output
        assert not list(program.temporary_folder.glob("octavo*"))


def address_of(program, model):
    return program.wait_for_line(f"Serving {model} on ").partition(". ")[0]


@each_signal
def test_a_signal_while_serving(plain_model, number):
    with serving(plain_model) as (program, _), Client(address_of(program, plain_model)) as client:
        stream = client.stream([5], ignore_eos=True, timeout=60)
        next(stream)
        os.killpg(program.process.pid, number)
        with pytest.raises(OctavoError) as caught:
            list(stream)
        assert caught.value.code == grpc.StatusCode.UNAVAILABLE
        assert program.wait() == (-number if number == signal.SIGKILL else 128 + number)


@each_signal
@pytest.mark.parametrize("after", [None, "waiting for worker"])
def test_a_signal_during_start_up(plain_model, number, after):
    with serving(plain_model) as (program, _):
        if after:
            program.wait_for_line(after)
        os.killpg(program.process.pid, number)
        assert program.wait() == (-number if number == signal.SIGKILL else 128 + number)


def test_closing_the_terminal_during_start_up(plain_model):
    with serving(plain_model) as (program, _):
        assert list(program.temporary_folder.glob("octavo*"))
        os.killpg(program.process.pid, signal.SIGHUP)
        assert program.wait() == -signal.SIGHUP


def test_the_death_of_the_only_worker(plain_model):
    with serving(plain_model, "--no-restart-workers") as (program, children):
        address_of(program, plain_model)
        (worker,) = (child for child in children if "gpu_worker" in child.cmdline())
        worker.kill()
        assert program.wait() == 1
        assert "error: the worker was ended by signal 9" in program.output


def test_a_port_that_another_server_has(plain_model, plain_server):
    port = plain_server.address.rpartition(":")[2]
    command = ("serve", plain_model, "--device", "cpu", "--kv-blocks", 8, "--port", port)
    with Program(*OCTAVO, *command) as program:
        assert program.wait() == 1
        assert f"cannot listen on {plain_server.address}: the port is in use" in program.output
        assert "Traceback" not in program.output


def test_a_worker_whose_port_is_in_use(plain_model):
    with bound_socket() as holder:
        holder.listen()
        with start_worker(plain_model, port=holder.getsockname()[1]) as worker:
            assert worker.wait() == 1
            assert "the port is in use" in worker.output
            assert "Traceback" not in worker.output


def test_ctrl_c_to_a_worker_that_is_starting(plain_model):
    with start_worker(plain_model, "--kv-blocks", 8) as worker:
        worker.wait_for_line("listening on")
        os.killpg(worker.process.pid, signal.SIGINT)
        assert worker.wait() == 0
        assert "Traceback" not in worker.output
