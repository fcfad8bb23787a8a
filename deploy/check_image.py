"""Builds the image with buildah, and runs the compose file's services from it, with no engine.

Each service gets a container, a host name and a network namespace of its own, and the compose
file's command, variables and volumes. They must answer a chat, and still have an adapter after
every container has been replaced. Run it as root. It needs buildah, iproute2, curl, redis-server
and the `dev` extra. docs/deployment.md has an example.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[1]
IMAGE = "localhost/octavo:check"
# These need neither a container runtime nor overlay mounts. Only Docker's format has HEALTHCHECK.
BUILDAH_SETTINGS = {
    "BUILDAH_ISOLATION": "chroot",
    "STORAGE_DRIVER": "vfs",
    "BUILDAH_FORMAT": "docker",
}
# It stands for the machine that runs compose, and holds the bridge.
OUTSIDE = "outside"
START_SECONDS = 900


def run(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def report(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


def build(base: str, wheels: Path | None) -> None:
    """Caches the dependencies' stage as an image. With --layers, vfs would copy it many times."""
    command = ["buildah", "build", f"--build-arg=BASE={base}"]
    command += [f"--build-context=wheels={wheels.resolve()}"] if wheels else []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    inputs = [
        run("buildah", "images", "--quiet", base) if base.startswith("localhost/") else base,
        (ROOT / "Dockerfile").read_text().partition("\nFROM dependencies")[0],
        project["dependencies"],
        project["optional-dependencies"]["media"],
        sorted(os.listdir(wheels)) if wheels else [],
    ]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    stage = f"localhost/octavo-dependencies:{digest[:12]}"
    images = run("buildah", "images", "--format={{.Name}}:{{.Tag}}").split()
    if stage not in images:
        subprocess.run([*command, "--target=dependencies", f"--tag={stage}", ROOT], check=True)
    if IMAGE in images:
        run("buildah", "rmi", IMAGE)
    reuse = f"--build-context=dependencies=container-image://{stage}"
    subprocess.run([*command, reuse, f"--tag={IMAGE}", ROOT], check=True)


class Deployment:
    """Does for the compose file what `docker compose` would."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        text = (ROOT / "docker-compose.yml").read_text()
        self.services = yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))["services"]
        self.folder = folder
        self.image = json.loads(run("buildah", "inspect", IMAGE))["Docker"]["config"]
        names = (OUTSIDE, *self.services)
        self.addresses = {name: f"192.0.2.{index}" for index, name in enumerate(names, 1)}
        self._containers: dict[str, str] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._make_network(stack)
        # buildah cannot run two commands in one container, so all but the services run in this one.
        self.spare = self._make_container(stack)

    @contextmanager
    def containers(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, service in self.services.items():
                if "build" in service:
                    self._containers[name] = self._make_container(stack)
                    self._make_volumes(name)
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the services, waits for their own health checks, and later sends them SIGTERM."""
        with ExitStack() as stack:
            for name in self.services:
                stack.enter_context(self._started(name))
            for name in self._containers:
                check = self.services[name].get("healthcheck", {}).get("test")
                kind, *words = check or self.image["Healthcheck"]["Test"]
                command = self.command(name, ["sh", "-c", *words] if kind == "CMD-SHELL" else words)
                self._wait_for(f"{name} to be healthy", lambda command=command: succeeds(command))
            yield

    def command(self, name: str, words: Sequence[str], *options: str) -> list[str]:
        """Returns what runs these words beside a service, with its network and its settings."""
        return [*self.network(name), *self.buildah_run(name), *options, self.spare, "--", *words]

    def buildah_run(self, name: str) -> list[str]:
        service = self.services[name]
        variables = service.get("environment", {}).items()
        return [
            *("buildah", "run", f"--hostname={name}"),
            *(f"--env={key}={value}" for key, value in variables if value is not None),
            *(f"--volume={self.folder / volume}" for volume in service.get("volumes", ())),
        ]

    def network(self, name: str) -> list[str]:
        return ["ip", "netns", "exec", self._namespace(name)]

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """Calls the gateway as a user of its published port does."""
        published, _, port = self.services["gateway"]["ports"][0].rpartition(":")
        curl = ("curl", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*")
        route = ("--connect-to", f"{published}:{self.addresses['gateway']}:{port}")
        request = (f"http://{published}{path}", "--json", json.dumps(body))
        return json.loads(run(*self.network(OUTSIDE), *curl, *route, *request))

    def _namespace(self, name: str) -> str:
        return f"{self.folder.name}-{name}"

    def _make_container(self, stack: ExitStack) -> str:
        hosts = [f"--add-host={host}:{address}" for host, address in self.addresses.items()]
        container = run("buildah", "from", *hosts, IMAGE)
        stack.callback(run, "buildah", "rm", container)
        return container

    def _make_network(self, stack: ExitStack) -> None:
        """Nothing in it can reach this machine's network, or be reached from there."""
        for name, address in self.addresses.items():
            run("ip", "netns", "add", self._namespace(name))
            stack.callback(run, "ip", "netns", "delete", self._namespace(name))
            ip, outside = (("ip", "-n", self._namespace(it)) for it in (name, OUTSIDE))
            if name == OUTSIDE:
                run(*ip, "link", "add", "name", "eth0", "type", "bridge")
            else:
                peer = ("peer", "name", name, "netns", self._namespace(OUTSIDE))
                run(*ip, "link", "add", "name", "eth0", "type", "veth", *peer)
                run(*outside, "link", "set", "dev", name, "master", "eth0", "up")
            run(*ip, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run(*ip, "link", "set", "dev", device, "up")

    def _make_volumes(self, name: str) -> None:
        """A new volume is a copy of the folder that it covers, with the same owner."""
        for volume in self.services[name].get("volumes", ()):
            source, _, target = volume.partition(":")
            if not (self.folder / source).exists():
                root = run("buildah", "mount", self._containers[name])
                run("cp", "--archive", root + target, self.folder / source)

    @contextmanager
    def _started(self, name: str) -> Iterator[None]:
        words = self.services[name]["command"]
        if name in self._containers:
            command = [*self.buildah_run(name), self._containers[name], "--"]
            command += [*self.image["Entrypoint"], *words]
        else:
            # This machine's Redis stands in for Redis's image, which has protected mode off.
            command = [*words, "--protected-mode", "no"]
        report(f"starting {name}: {shlex.join(words)}")
        self._processes[name] = process = subprocess.Popen(
            [*self.network(name), *command], stdin=subprocess.DEVNULL
        )
        try:
            yield
        finally:
            if process.poll() is None:
                service = psutil.Process(process.pid)
                while service.cmdline()[0].startswith("buildah") and service.children():
                    service = service.children()[0]
                service.terminate()
            status = process.wait(60)
        require(status == 0, f"{name} ends with status 0 after SIGTERM")

    def _wait_for(self, what: str, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not holds():
            ended = [name for name, it in self._processes.items() if it.poll() is not None]
            if ended or time.monotonic() > deadline:
                raise SystemExit(f"FAILED: waiting for {what}; services that have ended: {ended}")
            time.sleep(5)


def succeeds(command: list[str]) -> bool:
    return not subprocess.run(command, capture_output=True).returncode


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {claim}")
    report(f"ok: {claim}")


def write_adapter(folder: Path, hidden_size: int) -> None:
    """Writes a random LoRA adapter that is strong enough to change the logprobs."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    a, b = np.random.default_rng(0).normal(0, 0.05, (2, 4, hidden_size)).astype(np.float32)
    weights = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T.copy()}
    save_file(weights, folder / "adapter_model.safetensors")
    run("chmod", "--recursive", "a+rX", folder)


def chat(deployment: Deployment, model: str) -> tuple[str, float]:
    """Returns the answer, and the logprob of its first token."""
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"max_tokens": 12, "temperature": 0, "logprobs": True}
    body = deployment.post("/v1/chat/completions", {"model": model, "messages": messages} | options)
    (choice,) = body["choices"]
    return choice["message"]["content"], choice["logprobs"]["content"][0]["logprob"]


def check(deployment: Deployment) -> None:
    model, adapter = deployment.services["worker"]["command"][1], deployment.folder / "adapter"
    with deployment.containers():
        # The services' network leads nowhere, so the model goes into the worker's volume first.
        patterns = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        code = "import av, huggingface_hub as hub, os; print(os.getuid()); "
        code += f"hub.snapshot_download({model!r}, allow_patterns={patterns})"
        user = run(*deployment.buildah_run("worker"), deployment.spare, "--", "python", "-c", code)
        require(user == "1000", "user 1000 can import the media extra, and download the model")
        config = next(deployment.folder.glob("*/huggingface/hub/*/snapshots/*/config.json"))
        write_adapter(adapter, json.loads(config.read_text())["hidden_size"])
        with deployment.running():
            plain = chat(deployment, model)
            require("Paris" in plain[0], f"the gateway answers a chat: {plain}")
            code = "import urllib.request as it; it.urlopen('http://gateway:8000/v1/models')"
            is_reached = succeeds(deployment.command("worker", ["python", "-c", code]))
            require(is_reached, "another container can call the gateway by its name")
            add = ["octavo", "adapter", "add", "kept", "/adapter", "--server", "scheduler:50051"]
            report(run(*deployment.command("gateway", add, f"--volume={adapter}:/adapter:ro")))
            before = chat(deployment, "kept")
            require(abs(before[1] - plain[1]) > 1e-3, f"the adapter changes the answer: {before}")
    with deployment.containers(), deployment.running():
        after = chat(deployment, "kept")
        is_same = after[0] == before[0] and abs(after[1] - before[1]) < 1e-5
        require(is_same, f"new containers answer with the same adapter: {after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="The base image, as for the Dockerfile's BASE.")
    parser.add_argument("--wheels", type=Path, help="A folder of wheels, such as a CPU torch.")
    parser.add_argument("--no-build", action="store_true", help="Run the last image again.")
    arguments = parser.parse_args()
    os.environ.update(BUILDAH_SETTINGS)
    if not arguments.no_build:
        build(arguments.base, arguments.wheels)
    with tempfile.TemporaryDirectory(prefix="octavo-") as folder, ExitStack() as stack:
        check(Deployment(Path(folder), stack))
    report("PASSED")


if __name__ == "__main__":
    main()
