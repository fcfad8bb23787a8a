"""A real Redis: in a container where a Docker engine answers, or else a local process."""

import functools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import docker
import redis

from octavo import OctavoError
from tests.support.programs import free_port, skip_outside_ci
from tests.support.serving import wait_for

IMAGE = "redis:7-alpine"
PASSWORD = "s3cret/p@ss"


@functools.cache
def has_docker():
    with suppress(docker.errors.DockerException, OSError), closing(docker.from_env(timeout=5)) as c:
        return c.ping()
    return False


class _Process:
    def __init__(self, flags, port, folder):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        if not (program := shutil.which("redis-server", path=path)):
            skip_outside_ci("needs Docker or redis-server, which `make test` obtains")
        if "--tls-port" in flags:
            trial = [program, "--port", "0", "--tls-port", "0"]
            if "Bad directive" in subprocess.run(trial, capture_output=True, text=True).stderr:
                skip_outside_ci("this redis-server has no TLS")
        self._process = subprocess.Popen([program, *flags, "--bind", "127.0.0.1"], cwd=folder)
        self.freeze = functools.partial(self._process.send_signal, signal.SIGSTOP)
        self.thaw = functools.partial(self._process.send_signal, signal.SIGCONT)

    def stop(self):
        self._process.kill()
        self._process.wait()


class _Container:
    def __init__(self, flags, port, folder):
        from testcontainers.core.container import DockerContainer

        container = DockerContainer(IMAGE).with_bind_ports(port, ("127.0.0.1", port))
        # As root, and past the image's entry point, it can read pytest's private folder.
        container.with_kwargs(entrypoint="redis-server").with_command(flags)
        container.with_volume_mapping(str(folder), str(folder)).start()
        wrapped = container.get_wrapped_container()
        self.freeze, self.thaw, self.stop = wrapped.pause, wrapped.unpause, container.stop


class RedisServer:
    """It has a password, keeps nothing on disk, and keeps its port across restarts."""

    def __init__(self, folder, *, tls=False):
        self._port = port = free_port()
        self._folder, self._running = folder, None
        self._flags = ["--save", "", "--requirepass", PASSWORD, "--port", str(0 if tls else port)]
        self.url = f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}"
        if tls:
            certificate, key = _self_signed(folder)
            self._flags += ["--tls-port", str(port), "--tls-auth-clients", "no"]
            self._flags += ["--tls-cert-file", certificate, "--tls-key-file", key]
            self.url = f"{self.url.replace('redis:', 'rediss:')}?ssl_ca_certs={certificate}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=60)

    def start(self):
        kind = _Container if has_docker() else _Process
        self._running = kind(self._flags, self._port, self._folder)
        wait_for(self._answers, "Redis to start")
        return self

    def stop(self):
        if self._running:
            self._running.stop()
            self._running = None

    def freeze(self):
        self._running.freeze()

    def thaw(self):
        self._running.thaw()

    def stream_keys(self):
        return self.client.keys("*:events:*")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.stop()

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


def _self_signed(folder):
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    if not shutil.which("openssl"):
        skip_outside_ci("needs openssl")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def poll_until(reader, condition, what):
    def holds():
        with suppress(OctavoError):  # Its connection may be to a Redis that has since stopped.
            reader.poll()
        return condition()

    return wait_for(holds, what)
