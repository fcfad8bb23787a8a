"""Starts the services as processes on this machine."""

import os
import queue
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil

from octavo.client.request import octavo_errors
from octavo_api.auth import tls
from octavo_api.auth.authenticator import Gate
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.runtime import process
from octavo_api.settings.core import GatewaySettings, HostSettings, LaunchSettings, gather, select
from octavo_api.settings.fitting import FittingSettings
from octavo_api.v1.executor_pb2 import GetStatusRequest
from octavo_api.v1.executor_pb2_grpc import ExecutorStub

_ROLES = {"gpu_worker": "worker", "scheduler_service": "scheduler", "octavo.gateway": "gateway"}
_POLL_SECONDS = 0.02
_STOP_SECONDS = 5
_RESTART_SECONDS = 0.2
# A socket's path holds about 100 bytes.
_MAX_TEMP_DIR_CHARS = 60


class LaunchError(Exception):
    """A service ended. It wrote its reason to standard error."""


class ServiceProcess:
    """A service in a fresh interpreter: a forked one would inherit gRPC without its threads."""

    def __init__(
        self,
        package: str,
        values: Mapping[str, Any],
        changes: "queue.Queue[ServiceProcess] | None" = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """The process puts itself in `changes` when it becomes ready, and when it ends."""
        self.package = package
        self.again = partial(ServiceProcess, package, values, changes, environment)
        self.address: str | None = None
        self.has_ended = threading.Event()
        self._changes = changes or queue.Queue()
        launch = process.environment(values, is_supervised=True)
        self.process = subprocess.Popen(
            process.command(package),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**(environment or {}), **os.environ, **launch},
            text=True,
            # Ctrl-C then reaches only the launcher, which stops the services in order.
            start_new_session=True,
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def wait_until_ready(self) -> str:
        while self.address is None:
            self._changes.get().require_alive()
        return self.address

    def require_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            ending = f"ended with status {status}"
            if status < 0:
                ending = f"was ended by signal {-status} ({signal.strsignal(-status)})"
            raise LaunchError(f"the {_ROLES[self.package]} {ending}")

    def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        # Before the process watches its input, only a signal reaches it.
        self.process.terminate()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _watch(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if self.address is None and line.startswith(process.READY_PREFIX):
                    self.address = line.removeprefix(process.READY_PREFIX).strip()
                    self._changes.put(self)
                else:
                    sys.stderr.write(line)
        self.process.wait()
        self.has_ended.set()
        self._changes.put(self)


class LocalServer:
    """A scheduler and its workers. The constructor returns when they are ready.

    Settings are those of `octavo serve`, such as `kv_blocks=64`. The port defaults to a free one,
    and without `state_dir` the adapters are kept only until the server closes. With
    `gateway=True`, or any setting of the gateway's, there is a gateway too, at `url`.

    Whatever keys and TLS guard `address`, its owner can call `socket` with `credentials`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        values = {"port": 0, **gather(settings, {}, None)}
        launch = select(LaunchSettings, values)
        has_gateway = values.get("gateway", any(f.name in values for f in fields(GatewaySettings)))
        gate = _checked_gate(values, has_gateway)
        num_workers, fitting = launch.workers, select(FittingSettings, values)
        num_ranks = num_workers * fitting.tp * fitting.pp
        self._drain_seconds = select(HostSettings, values).drain_seconds
        self._changes: queue.Queue[ServiceProcess] = queue.Queue()
        self._closed = threading.Event()
        self._restart_lock = threading.Lock()
        self._restarts = launch.restart_workers
        with ExitStack() as stack:
            is_short = len(tempfile.gettempdir()) <= _MAX_TEMP_DIR_CHARS
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="octavo-", dir=None if is_short else "/tmp")
            )
            if not (gate.is_open or gate.settings.service_secret_file):
                values["service_secret_file"] = _make_secret(folder)
            self.socket = f"unix:{folder}/scheduler"
            self.credentials = Credentials(api_key=Credentials.of_service(values).api_key)
            sockets = [f"unix:{folder}/worker-{index}" for index in range(num_workers)]
            self.workers: list[ServiceProcess] = []
            stack.callback(self._stop_workers)
            for index, socket in enumerate(sockets):
                own = {"model": os.fspath(model), "host": socket, "device_offset": index}
                worker = ServiceProcess(
                    "gpu_worker", values | own, self._changes, _thread_share(num_ranks)
                )
                self.workers.append(worker)
            # The gateway starts at once, and so cannot wait to learn the scheduler's port.
            own = {"worker_address": sockets, "socket": self.socket}
            own["expects_tokenizer"] = _may_have_tokenizer(Path(model).expanduser())
            self.scheduler = ServiceProcess("scheduler_service", values | own, self._changes)
            stack.callback(self.scheduler.stop)
            self.gateway = None
            if has_gateway:
                own = _gateway_values(values) | {"server": self.socket}
                self.gateway = ServiceProcess("octavo.gateway", own, self._changes)
                stack.callback(self.gateway.stop)
            for worker in self.workers:
                worker.wait_until_ready()
            self.address = self.scheduler.wait_until_ready()
            self.url = self.gateway.wait_until_ready() if self.gateway else None
            if num_workers > 1:
                self._wait_until_all_are_leased()
            self._cleanup = stack.pop_all()
        for index in range(num_workers if self._restarts else 0):
            threading.Thread(target=self._keep_running, args=(index,), daemon=True).start()

    def watch(self) -> None:
        """Blocks, and raises LaunchError once the scheduler, gateway or last worker has ended.

        A worker counts only once it will not be started again.
        """
        while True:
            for service in filter(None, (self.scheduler, self.gateway)):
                service.require_alive()
            if all(map(self._is_gone, self.workers)):
                self.workers[-1].require_alive()
            self._changes.get()

    def drain(self) -> None:
        """Refuses new requests, and gives the open ones `drain_seconds` to finish."""
        services = [service for service in (self.gateway, self.scheduler) if service]
        deadline = time.monotonic() + self._drain_seconds
        for service in services:
            service.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                service.process.wait(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_gone(self, worker: ServiceProcess) -> bool:
        # One that dies as it starts would only do so again.
        return worker.process.poll() is not None and not (self._restarts and worker.address)

    def _keep_running(self, index: int) -> None:
        while True:
            worker = self.workers[index]
            worker.has_ended.wait()
            if self._closed.wait(_RESTART_SECONDS) or self._is_gone(worker):
                return
            with self._restart_lock:
                if self._closed.is_set():
                    return
                print(f"worker {index} has ended; starting it again", file=sys.stderr)
                worker.stop()
                self.workers[index] = worker.again()

    def _stop_workers(self) -> None:
        with self._restart_lock:
            self._closed.set()
        for worker in self.workers:
            worker.stop()

    def _wait_until_all_are_leased(self) -> None:
        """The scheduler is ready as soon as it has one."""
        with open_channel(self.socket, self.credentials) as channel, octavo_errors():
            stub = ExecutorStub(channel)
            while not all(worker.is_live for worker in stub.GetStatus(GetStatusRequest()).workers):
                for worker in self.workers:
                    worker.require_alive()
                time.sleep(_POLL_SECONDS)


def _checked_gate(values: dict[str, Any], has_gateway: bool) -> Gate:
    """The services check the same, but each would report it, and after a model began to load."""
    gate, host = Gate(values), select(HostSettings, values).host
    if has_gateway:
        gate.check_http_host(host)
    gate.check_grpc_host(host)
    tls.grpc_server(gate.settings, gate.mutual_tls.tls_client_ca)
    return gate


def _make_secret(folder: str) -> str:
    """Only this user can enter the folder."""
    path = Path(folder, "secret")
    path.write_text(secrets.token_urlsafe(32))
    return str(path)


def _may_have_tokenizer(model: Path) -> bool:
    """A wrong guess costs only time."""
    return not model.is_dir() or any(model.glob("tokenizer*"))


def _gateway_values(values: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"http_port": 0} if values["port"] == 0 else {}
    own |= values
    if own.get("host", "").startswith("unix:"):
        own["host"] += ".http"
    return own


def _thread_share(num_ranks: int) -> dict[str, str]:
    """Workers that each spin a thread on every core slow one another many times over."""
    if num_ranks == 1:
        return {}
    return {"OMP_NUM_THREADS": str(max((psutil.cpu_count(logical=False) or 1) // num_ranks, 1))}
