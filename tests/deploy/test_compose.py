"""The compose file: its own commands as local processes, and in containers where that can be."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from octavo import Client
from tests.support.checkpoints import save_tiny
from tests.support.http import openai_client
from tests.support.programs import OCTAVO, Program, clean_environment, free_port
from tests.support.redis import RedisServer, has_docker
from tests.support.serving import wait_for

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")


def image_variables(prefix="OCTAVO_"):
    lines = re.findall(r"^ENV (.*)", DOCKERFILE, re.MULTILINE)
    pairs = (pair.split("=") for line in lines for pair in shlex.split(line))
    return {name: value for name, value in pairs if name.startswith(prefix)}


def assert_serves(url, address, num_workers):
    with Client(address) as client:
        wait_for(lambda: sum(w.is_live for w in client.status().workers) == num_workers, "workers")
    openai = openai_client(url)
    model = openai.models.list().data[0].id
    answer = openai.completions.create(
        model=model, prompt=[5, 6], max_tokens=4, extra_body={"ignore_eos": True}
    )
    assert answer.usage.completion_tokens == 4


def test_the_services_as_local_processes_with_the_worker_scaled(tmp_path):
    """Only what a container has to itself is replaced: names, ports, addresses and volumes."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    model = save_tiny(tmp_path / "model")
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path)).start()
        port = free_port()
        address = f"127.0.0.1:{port}"
        names = {"redis://redis:6379": redis.url, "scheduler:50051": address}

        def start(name, **own):
            service = services[name]
            words = [re.sub(r"\$\{MODEL:-.*\}", str(model), word) for word in service["command"]]
            variables = image_variables() | {k: v for k, v in service["environment"].items() if v}
            assert variables["OCTAVO_ALLOW_UNAUTHENTICATED"] == "true"
            variables |= {"OCTAVO_HOST": "127.0.0.1", "OCTAVO_STATE_DIR": str(tmp_path), **own}
            command = (names.get(word, word) for word in words)
            return stack.enter_context(Program(*OCTAVO, *command, **variables))

        workers = [start("worker", OCTAVO_PORT="0", OCTAVO_DEVICE="cpu") for _ in range(2)]
        start("scheduler", OCTAVO_PORT=str(port))
        url = start("gateway", OCTAVO_HTTP_PORT="0").wait_until_ready()
        assert_serves(url, address, 2)

        check = [sys.executable, ROOT / re.search(r"/src/(\S+health_check.py)", DOCKERFILE)[1]]
        for target in (address, workers[0].wait_until_ready()):
            subprocess.run([*check, target], env=clean_environment(), check=True)
        code = services["gateway"]["healthcheck"]["test"][-1].replace("http://127.0.0.1:8000", url)
        subprocess.run([sys.executable, "-c", code], check=True)


def test_a_worker_finds_the_driver_on_gke_and_has_shared_memory_for_nccl():
    assert "/usr/local/nvidia/lib64" in image_variables("LD_")["LD_LIBRARY_PATH"].split(":")
    worker = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["worker"]
    assert worker["shm_size"] == "2gb"


def test_the_image_pins_the_torch_that_ci_tests():
    pinned = re.search(r"^ARG TORCH=(torch==\S+)", DOCKERFILE, re.MULTILINE)[1]
    assert f"TORCH={pinned}\n" in (ROOT / ".ci/run").read_text()


@pytest.mark.timeout(3600)
def test_the_services_in_containers():
    if not has_docker():
        pytest.skip("needs a Docker engine")
    from testcontainers.compose import DockerCompose

    with DockerCompose(ROOT, "docker-compose.yml", build=True, wait=True):
        assert_serves("http://127.0.0.1:8000", "127.0.0.1:50051", 1)
