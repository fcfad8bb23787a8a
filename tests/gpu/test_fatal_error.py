import os
import subprocess
import sys

import grpc
import pytest

from octavo import Client, OctavoError
from octavo.launcher import ServiceProcess
from octavo_api.runtime.process import environment
from tests.support.checkpoints import save_tiny

pytestmark = pytest.mark.gpu

# A worker whose third step also indexes out of bounds on the device.
WORKER = """
import runpy, torch
from gpu_worker.runner.runner import Runner

def launch(self, step, launch=Runner.launch):
    if step.step_number == 3:
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
    return launch(self, step)

Runner.launch = launch
runpy.run_module("gpu_worker", run_name="__main__")
"""


def test_a_cuda_error_ends_the_worker_and_fails_its_requests(tmp_path):
    values = {"model": str(save_tiny(tmp_path)), "port": 0, "device": "cuda", "kv_blocks": 8}
    env = os.environ | environment(values, is_supervised=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER], env=env, **pipes) as worker:
        addresses = worker.stdout.readline().split()[1:]
        settings = {"port": 0, "worker_address": addresses, "worker_wait_seconds": 0.0}
        scheduler = ServiceProcess("scheduler_service", settings)
        try:
            with Client(scheduler.wait_until_ready()) as client, pytest.raises(OctavoError) as lost:
                client.generate([5, 6, 7], max_tokens=20, ignore_eos=True, timeout=60)
        finally:
            scheduler.stop()
        assert lost.value.code == grpc.StatusCode.UNAVAILABLE
        assert worker.wait(60) == 1
