"""Starts the services as processes on this machine."""

import logging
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
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from octavo.client.sync_client import Client
from octavo.client.transport.errors import octavo_errors
from octavo.installation import HAS_SERVER, HOW_TO_GET_SERVER
from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.runtime import process
from octavo_api.runtime.backoff import Backoff
from octavo_api.settings.core import (
    DEFAULT_HTTP_PORT,
    GatewaySettings,
    HostSettings,
    LaunchSettings,
    SettingsError,
    gather,
    select,
)
from octavo_api.v1.executor_pb2 import GetStatusRequest
from octavo_api.v1.executor_pb2_grpc import ExecutorStub

_ROLES = {"gpu_worker": "worker", "scheduler_service": "scheduler", "octavo.gateway": "gateway"}
_POLL_SECONDS = 0.02
_STOP_SECONDS = 5
_RESTART_SECONDS = (0.4, 30.0)
# A worker that fails by itself at this many starts in a row is not started again.
_MAX_FAILED_STARTS = 5
_PROBE_SECONDS = 2.0
# A worker counts as frozen once it has missed this many health checks in a row. One that is loading
# may be busy compiling, and so gets longer. Unlike a time limit, a count does not run out while the
# launcher itself is paused.
_MAX_MISSED_PROBES = 15
_MAX_MISSED_PROBES_LOADING = 150
# The path of a Unix socket may have only about 100 bytes.
_MAX_TEMP_DIR_CHARS = 60

logger = logging.getLogger(__name__)


class LaunchError(Exception):
    """A service could not start, or it ended and wrote the reason to standard error."""


class ServiceProcess:
    """A worker, scheduler or gateway that runs as a child process.

    It gets a fresh interpreter, because a forked one would inherit gRPC without its threads.
    """

    def __init__(
        self,
        package: str,
        values: Mapping[str, Any],
        changes: "queue.Queue[ServiceProcess] | None" = None,
        folder: str | None = None,
    ) -> None:
        """Starts `package` with the settings in `values`.

        This object is put on `changes` when the service becomes ready, and again when it ends. The
        service removes `folder` if the launcher dies without stopping it.
        """
        self.package = package
        self.again = partial(ServiceProcess, package, values, changes, folder)
        self.address: str | None = None
        self.has_ended = threading.Event()
        self._changes = changes or queue.Queue()
        self._children: list[psutil.Process] = []
        launch = process.environment(values, is_supervised=True, folder=folder)
        self.process = subprocess.Popen(
            process.command(package),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | launch,
            text=True,
            errors="backslashreplace",
            # Ctrl-C then reaches only the launcher, which stops the services in order.
            start_new_session=True,
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def wait_until_ready(self) -> str:
        """Returns the service's address.

        Raises LaunchError if any service on its queue ends first.
        """
        while self.address is None:
            self._changes.get().require_alive()
        return self.address

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise LaunchError(f"the {_ROLES[self.package]} {self.describe_ending()}")

    def describe_ending(self) -> str:
        if (status := self.process.returncode) < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def kill_children(self) -> None:
        """Kills the processes that an ended service left, since a frozen rank keeps GPU memory."""
        for child in self._children:
            with suppress(psutil.Error):
                child.kill()

    def stop(self) -> None:
        """Asks the service to end, and kills it if it has not done so after a few seconds."""
        assert self.process.stdin
        # The newline tells the service that the launcher is alive, so it leaves the folder alone.
        with suppress(BrokenPipeError, ValueError), self.process.stdin as pipe:
            pipe.write("\n")
        # A service that is still starting does not read its input yet, so it needs a signal.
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
                if self.address is None and (address := process.ready_address(line)):
                    with suppress(psutil.Error):
                        self._children = psutil.Process(self.process.pid).children()
                    self.address = address
                    self._changes.put(self)
                else:
                    sys.stderr.write(line)
        self.process.wait()
        self.has_ended.set()
        self._changes.put(self)


class _WorkerSupervisor:
    """Replaces a worker that ends or freezes, once `start` has been called."""

    def __init__(
        self, index: int, worker: ServiceProcess, changes: "queue.Queue[ServiceProcess]"
    ) -> None:
        self.worker = worker
        self._index = index
        self._changes = changes
        self._will_replace = False
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._keep_running, daemon=True)

    @property
    def is_gone(self) -> bool:
        return not self._will_replace and self.worker.process.poll() is not None

    def start(self) -> None:
        self._will_replace = True
        self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self.worker.stop()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    def _keep_running(self) -> None:
        socket, backoff, num_failed_starts = str(self.worker.address), Backoff(*_RESTART_SECONDS), 0
        try:
            while True:
                self._wait_until_ended(socket)
                if self._stopped.is_set():
                    return
                if self.worker.address:
                    num_failed_starts = 0
                elif self.worker.process.returncode > 0:
                    num_failed_starts += 1
                if num_failed_starts == _MAX_FAILED_STARTS:
                    logger.error("worker %d keeps failing as it starts; giving up", self._index)
                    return
                ending = self.worker.describe_ending()
                logger.warning("worker %d %s; starting it again", self._index, ending)
                self._stopped.wait(backoff.next_pause())
                with self._lock:
                    if self._stopped.is_set():
                        return
                    self.worker.stop()
                    self.worker.kill_children()
                    self.worker = self.worker.again()
        finally:
            self._will_replace = False
            self._changes.put(self.worker)

    def _wait_until_ended(self, socket: str) -> None:
        """Kills the worker if it stops answering health checks."""
        worker, num_missed = self.worker, 0
        # Waiting first keeps this connection out of the way of the caller's own first calls.
        if worker.has_ended.wait(_PROBE_SECONDS):
            return
        with open_channel(socket, Credentials()) as channel:
            check = HealthStub(channel).Check
            while True:
                was_ready = worker.address is not None
                probe = check.future(HealthCheckRequest(), wait_for_ready=True)
                if worker.has_ended.wait(_PROBE_SECONDS):
                    return
                # Only a call that is still unanswered can be cancelled.
                is_unanswered = probe.cancel()
                has_become_ready = not was_ready and worker.address is not None
                num_missed = num_missed + 1 if is_unanswered and not has_become_ready else 0
                if num_missed == (_MAX_MISSED_PROBES if was_ready else _MAX_MISSED_PROBES_LOADING):
                    logger.warning("worker %d is frozen; killing it", self._index)
                    worker.process.kill()


class LocalServer:
    """Runs a scheduler and its workers on this machine, until it is closed.

    The constructor returns when they are ready, or raises LaunchError. `settings` are those of
    `octavo serve`, such as `kv_blocks=64`. The scheduler listens at `address`, by default on a free
    port. Without `state_dir`, adapters and usage last until the server closes. With `gateway=True`,
    or any of the gateway's settings, an HTTP gateway listens at `url`.

    Whatever API keys and TLS protect `address`, the process that started the server can always
    reach it at `socket` with `credentials`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if not HAS_SERVER:
            raise LaunchError(f"a server cannot be started here: {HOW_TO_GET_SERVER}")
        values = {"port": 0, **gather(settings, {}, None)}
        launch = select(LaunchSettings, values)
        has_gateway = values.get("gateway", any(f.name in values for f in fields(GatewaySettings)))
        authenticator = _checked_authenticator(values, has_gateway)
        adapters = [_name_and_source(text) for text in launch.add_adapter]
        num_workers = launch.workers
        self._drain_seconds = select(HostSettings, values).drain_seconds
        self._changes: queue.Queue[ServiceProcess] = queue.Queue()
        self._supervisors: list[_WorkerSupervisor] = []
        with ExitStack() as stack:
            is_short = len(tempfile.gettempdir()) <= _MAX_TEMP_DIR_CHARS
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="octavo-", dir=None if is_short else "/tmp")
            )
            if not (authenticator.is_open or authenticator.settings.service_secret_file):
                values["service_secret_file"] = _make_secret(folder)
            self.socket = f"unix:{folder}/scheduler"
            self.credentials = Credentials(api_key=Credentials.of_service(values).api_key)
            sockets = [f"unix:{folder}/worker-{index}" for index in range(num_workers)]
            start = partial(ServiceProcess, changes=self._changes, folder=folder)
            stack.callback(self._stop_workers)
            for index, socket in enumerate(sockets):
                own = {"model": os.fspath(model), "host": socket, "device_offset": index}
                worker = start("gpu_worker", values | own)
                self._supervisors.append(_WorkerSupervisor(index, worker, self._changes))
            # The gateway starts at once, and so cannot wait to learn the scheduler's port.
            own = {"worker_address": sockets, "socket": self.socket}
            own["expects_tokenizer"] = _may_have_tokenizer(Path(model).expanduser())
            self.scheduler = start("scheduler_service", values | own)
            stack.callback(self.scheduler.stop)
            self.gateway = None
            if has_gateway:
                own = _gateway_values(values) | {"server": self.socket}
                self.gateway = start("octavo.gateway", own)
                stack.callback(self.gateway.stop)
            for worker in self.workers:
                worker.wait_until_ready()
            self.address = self.scheduler.wait_until_ready()
            for name, source in adapters:
                with Client(self.socket, credentials=self.credentials) as client:
                    client.add_adapter(name, source)
            self.url = self.gateway.wait_until_ready() if self.gateway else None
            if num_workers > 1:
                self._wait_until_all_are_leased()
            self._cleanup = stack.pop_all()
        if launch.restart_workers:
            for supervisor in self._supervisors:
                supervisor.start()

    @property
    def workers(self) -> list[ServiceProcess]:
        return [supervisor.worker for supervisor in self._supervisors]

    def watch(self) -> None:
        """Blocks until the scheduler, the gateway or the last worker ends, and raises LaunchError.

        A worker that is about to be restarted does not count as ended.
        """
        while True:
            for service in filter(None, (self.scheduler, self.gateway)):
                service.require_alive()
            if all(supervisor.is_gone for supervisor in self._supervisors):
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
        """Stops every service. Call `drain` first to let open requests finish."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stop_workers(self) -> None:
        for supervisor in self._supervisors:
            supervisor.stop()

    def _wait_until_all_are_leased(self) -> None:
        """Waits for the scheduler to lease every worker. It reports ready after the first."""
        with open_channel(self.socket, self.credentials) as channel, octavo_errors():
            stub = ExecutorStub(channel)
            while not all(worker.is_live for worker in stub.GetStatus(GetStatusRequest()).workers):
                for worker in self.workers:
                    worker.require_alive()
                time.sleep(_POLL_SECONDS)


def _checked_authenticator(values: dict[str, Any], has_gateway: bool) -> Authenticator:
    """Checks the access settings before any service starts.

    The services check them too, but each would report the same error, and only after the model had
    begun to load.
    """
    authenticator, host = Authenticator(values), select(HostSettings, values).host
    if has_gateway:
        http_host = values.get("http_host", host)
        authenticator.check_http_host(http_host)
        if (http_host, values.get("http_port", DEFAULT_HTTP_PORT)) == (host, values["port"] or -1):
            raise SettingsError(f"--port is gRPC's, and --http-port is {values['port']} too")
    authenticator.check_grpc_host(host)
    tls.grpc_server(authenticator.settings, authenticator.mutual_tls.tls_client_ca)
    return authenticator


def _name_and_source(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not (name and source):
        raise SettingsError(f"--add-adapter must be NAME=SOURCE, not {text!r}")
    return name, source


def _make_secret(folder: str) -> str:
    """Writes a new service secret into `folder`, which only this user can enter."""
    path = Path(folder, "secret")
    path.write_text(secrets.token_urlsafe(32))
    return str(path)


def _may_have_tokenizer(model: Path) -> bool:
    """Guesses whether the model has a tokenizer. A wrong guess only slows the start."""
    return not model.is_dir() or any(model.glob("tokenizer*"))


def _gateway_values(values: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"http_port": 0} if values["port"] == 0 else {}
    own["gateway_processes"] = select(LaunchSettings, values).workers
    own |= values
    if own.get("host", "").startswith("unix:"):
        own["host"] += ".http"
    return own
