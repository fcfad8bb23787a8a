"""Running the `octavo` command, and the services, as a user does."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from octavo import LocalServer
from octavo_api.rpc.transport import channel_options
from octavo_api.runtime.process import ready_address
from tests.support.serving import wait_for

OCTAVO = (sys.executable, "-m", "octavo")
_BELOW_EPHEMERAL_PORTS = range(10_000, 32_768)


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def clean_environment(**variables):
    """The developer's own settings must not reach the program."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("OCTAVO_")}
    return inherited | variables


def start_local_server(model, **settings):
    return LocalServer(model, device="cpu", **settings)


def run_octavo(*arguments, **variables):
    return subprocess.run(
        [*OCTAVO, *map(str, arguments)],
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=180,
    )


def assert_clear_error(result, *phrases):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")
    for phrase in phrases:
        assert phrase in result.stderr


@contextmanager
def _handling_interrupts():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class Program:
    """A command in the background, leading a process group as it would under a shell."""

    def __init__(self, *command, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self.temporary_folder = Path(self._folder.name)
        self._log = self.temporary_folder / "log"
        with self._log.open("w") as log, _handling_interrupts():
            self.process = subprocess.Popen(
                list(map(str, command)),
                # Whatever a killed program leaves there is then removed.
                env=clean_environment(TMPDIR=self._folder.name, **variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_line(self, text):
        """Returns what follows the text on its line."""

        def find():
            is_alive = self.process.poll() is None
            lines = [line for line in self.output.split("\n")[:-1] if text in line]
            assert lines or is_alive, self.output
            return lines

        return wait_for(find, repr(text))[0].partition(text)[2]

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, self.output
            return list(filter(None, map(ready_address, self.output.split("\n")[:-1])))

        return wait_for(announced, "the service to be ready")[0]

    def wait(self):
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        # pytest shows this if the test failed.
        print(self.output)
        self._folder.cleanup()


def start_worker(model, *flags, port=0):
    return Program(*OCTAVO, "worker", model, "--device", "cpu", "--port", port, *flags)


def start_scheduler(worker_address, *flags):
    return Program(*OCTAVO, "scheduler", "--port", 0, "--worker-address", worker_address, *flags)


def child_services(pid, package):
    """A service's engine processes or gateway processes, oldest first."""
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * (package in child.cmdline())
    return sorted(found, key=lambda child: child.create_time())


def has_ended(process):
    """An orphan stays a zombie where, as in many containers, nothing collects it."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def bound_socket():
    """Holds a loopback port. Until it listens, connections to it are refused."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


def free_port():
    """For a server that binds later, or again: the system hands these to nobody meanwhile."""
    while True:
        port = random.SystemRandom().choice(_BELOW_EPHEMERAL_PORTS)
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
            return port


def health(address, service=""):
    """The name of the status, as soon as the service listens."""
    with grpc.insecure_channel(address, channel_options()) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service), wait_for_ready=True, timeout=60
        )
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)
