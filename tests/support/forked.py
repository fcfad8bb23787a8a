"""Real workers and schedulers, forked from one process that has already imported them.

Importing is nearly all that a tiny model's start costs, so a test can afford many layouts.
The workers run on the CPU, but warm up and pad their steps as they would on a GPU.
"""

import multiprocessing
import os
import pkgutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from octavo_api.runtime.process import environment, ready_address, run_service
from tests.support.programs import clean_environment, free_port
from tests.support.rigged_worker import start_as_on_a_gpu
from tests.support.serving import wait_for

_SERVERS = {"worker": "gpu_worker.service.server", "scheduler": "scheduler_service.api.server"}
_PRELOADED = [
    *_SERVERS.values(),
    "gpu_worker.service.follower",
    "transformers.models.auto.tokenization_auto",
    __name__,
]


@contextmanager
def forked_server(folder, worker_settings, scheduler_settings=()):
    """Yields the address of a scheduler with one CPU worker, whose ranks meet as under torchrun."""
    size, port = worker_settings.get("tp", 1) * worker_settings.get("pp", 1), free_port()
    values = {"model": str(folder), "device": "cpu", "port": port} | worker_settings
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    meeting |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(_service("worker", values, RANK=rank, LOCAL_RANK=rank, **meeting))
            for rank in range(size)
        ]
        own = {"port": 0, "worker_address": [ranks[0]()], **dict(scheduler_settings)}
        yield stack.enter_context(_service("scheduler", own))()


@contextmanager
def _service(role, values, **variables):
    """Yields a function that waits for the service's address."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        process = context.Process(target=_run, args=(role, values, variables, log))
        with patch.dict(os.environ, clean_environment(), clear=True):
            process.start()

        def announced():
            assert process.is_alive(), log.read_text()
            return next(filter(None, map(ready_address, log.read_text().split("\n")[:-1])), None)

        try:
            yield lambda: wait_for(announced, f"the {role} to be ready")
        finally:
            process.kill()
            process.join()
            # pytest shows this if the test failed.
            print(log.read_text())


def _run(role, values, variables, log):
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(environment(values, is_supervised=False))
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if role == "worker":
        start_as_on_a_gpu()
    module = _SERVERS[role]
    run_service(module.partition(".")[0], role, pkgutil.resolve_name(f"{module}:serve"))
