"""Real workers and schedulers, forked from one process that has already imported them.

Importing is nearly all that a tiny model's start costs, so a test can afford many layouts.
The workers run on the CPU, but warm up and pad their steps as they would on a GPU.
"""

import itertools
import multiprocessing
import os
import pkgutil
import signal
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from octavo_api.runtime.process import environment, ready_address, run_service
from tests.support.programs import clean_environment, free_port
from tests.support.rigged_worker import start_as_on_a_gpu
from tests.support.serving import wait_for

_FUSE_STEPS = 8
_SERVERS = {"worker": "gpu_worker.service.server", "scheduler": "scheduler_service.api.server"}
_PRELOADED = [
    *_SERVERS.values(),
    "gpu_worker.service.follower",
    "transformers.models.auto.tokenization_auto",
    __name__,
]


@contextmanager
def forked_server(folder, worker_settings, scheduler_settings=()):
    """Yields the address of a scheduler with one CPU worker."""
    with (
        forked_worker(folder, worker_settings) as worker,
        forked_scheduler(worker, scheduler_settings) as address,
    ):
        yield address


@contextmanager
def forked_worker(folder, settings, fuse=None):
    """Yields the address of a CPU worker, whose ranks meet as under torchrun.

    A few steps after the file `fuse` appears, the worker is killed.
    """
    size = settings.get("tp", 1) * settings.get("pp", 1)
    values = {"model": str(folder), "device": "cpu", "port": free_port()} | settings
    if fuse:
        # With drafts, a request could end before the worker does.
        values.setdefault("speculation", "off")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(_service("worker", values, fuse, RANK=it, LOCAL_RANK=it, **shared))
            for it in range(size)
        ]
        yield ranks[0]()


@contextmanager
def forked_scheduler(worker_address, settings=()):
    values = {"port": 0, "worker_address": [worker_address], **dict(settings)}
    with _service("scheduler", values) as wait_for_address:
        yield wait_for_address()


@contextmanager
def _service(role, values, fuse=None, **variables):
    """Yields a function that waits for the service's address."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        process = context.Process(target=_run, args=(role, values, variables, log, fuse))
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


def _die_after(fuse):
    from gpu_worker.runner.runner import Runner

    num_steps, launch = itertools.count(), Runner.launch

    def launch_or_die(runner, step):
        if fuse.exists() and next(num_steps) == _FUSE_STEPS:
            os.kill(os.getpid(), signal.SIGKILL)
        return launch(runner, step)

    Runner.launch = launch_or_die


def _run(role, values, variables, log, fuse):
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(environment(values, is_supervised=False))
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if role == "worker":
        start_as_on_a_gpu()
    if fuse:
        _die_after(fuse)
    module = _SERVERS[role]
    run_service(module.partition(".")[0], role, pkgutil.resolve_name(f"{module}:serve"))
