"""Starts, reuses and stops the processes that render chat templates."""

import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError
from multiprocessing import Pipe
from queue import Empty, LifoQueue

import grpc
import psutil

from octavo_api.errors import OctavoError
from scheduler_service.model.control_tokens import MarkedText
from scheduler_service.model.renderer_protocol import (
    RendererSetup,
    RenderJob,
    RenderResult,
    pack,
    unpack,
)

# Most chats render in a millisecond, and starting a process takes a few hundred.
_WAIT_FOR_IDLE_SECONDS = 0.05
# A process that has grown past this is replaced, so that it leaves the next chat enough memory.
_MAX_IDLE_BYTES = 128 << 20
_MAX_REPLY_BYTES = 128 << 20
_POLL_SECONDS = 0.1
# The limit on CPU time cannot end a process that has been stopped, so there is a deadline too.
_MAX_WAIT_SECONDS = 120
# A renderer gets none of the scheduler's other variables, which may hold keys.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "TZ")


class _Renderer:
    """The scheduler's end of one process. Dropping the object ends the process."""

    def __init__(self, setup: bytes) -> None:
        self._connection, theirs = Pipe()
        variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        module = "scheduler_service.model.renderer_process"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # Ctrl-C in a terminal is for the scheduler, which may still have chats to drain.
                process_group=0,
            )
        self.stop = weakref.finalize(self, _stop, self.process)
        self.usage = psutil.Process(self.process.pid)
        self._unsent = [setup]

    def render(
        self, job: RenderJob, chat: bytes, cancelled: threading.Event
    ) -> tuple[RenderResult, str]:
        for message in (*self._unsent, pack(job, chat)):
            self._connection.send_bytes(message)
        self._unsent = []
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while not self._connection.poll(_POLL_SECONDS):
            if cancelled.is_set():
                raise CancelledError
            if time.monotonic() > deadline:
                raise TimeoutError
        fields, text = unpack(self._connection.recv_bytes(_MAX_REPLY_BYTES))
        return RenderResult(*fields), text.decode()


def _stop(process: subprocess.Popen[bytes]) -> int:
    """Returns the exit status, which tells the signal if the process had already ended."""
    process.kill()
    return process.wait()


class RendererPool:
    """Gives each calling thread a process of its own, so the callers bound how many there are."""

    def __init__(self, setup: RendererSetup) -> None:
        self._setup = pack(setup)
        self._idle = LifoQueue[_Renderer]()

    def render(self, job: RenderJob, chat: bytes, cancelled: threading.Event) -> MarkedText:
        """Blocks until the chat is rendered, or raises CancelledError once it is abandoned."""
        renderer = self._take()
        try:
            result, text = renderer.render(job, chat, cancelled)
            if renderer.usage.memory_info().rss <= _MAX_IDLE_BYTES:
                self._idle.put(renderer)
            else:
                renderer.stop()
        except CancelledError:
            renderer.stop()
            raise
        except (EOFError, OSError, psutil.Error):
            if renderer.stop() == -signal.SIGPROF:
                problem = f"takes more than the limit of {job.max_cpu_seconds:g} CPU seconds"
                raise OctavoError.invalid("prompt.chat", f"the chat template {problem}") from None
            message = "the process that was rendering the chat template ended unexpectedly"
            raise OctavoError(grpc.StatusCode.INTERNAL, message) from None
        if result.field:
            raise OctavoError.invalid(result.field, result.problem)
        return MarkedText(text, result.has_quotes)

    def _take(self) -> _Renderer:
        while True:
            try:
                renderer = self._idle.get(timeout=_WAIT_FOR_IDLE_SECONDS)
            except Empty:
                return _Renderer(self._setup)
            if renderer.process.poll() is None:
                return renderer
