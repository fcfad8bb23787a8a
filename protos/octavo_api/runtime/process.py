"""The contract between a launcher and a service process.

The process gets its gathered settings as JSON in a variable, because any user can read its
arguments. A worker's also hold "model", and "device_offset" if it is one of several. A rank that
it spawns also gets "rank" and "rank_port". A gateway's hold "server". A scheduler's may hold
"socket", a second address to listen on, and the hint "expects_tokenizer". It writes
"ready ADDRESS" to standard output when it serves, and logs to standard error.
A supervised process exits when its standard input closes, so it cannot outlive even a launcher
that was killed. A launcher writes a byte there before it closes it. If none came, the launcher
has died, and the process removes its temporary folder.
SIGINT stops it at once, and SIGTERM after it has drained.
"""

import asyncio
import gc
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from select import select as readable
from typing import Any, NoReturn

from octavo_api.rpc.transport import ListenError
from octavo_api.runtime.logs import NO_PROGRESS_BARS, announce, start_logging, wrap_stray_output
from octavo_api.runtime.tracing import flush_spans, start_tracing
from octavo_api.settings.core import SettingsError, TelemetrySettings, select

_POLL_SECONDS = 0.02
_GC_ALLOCATIONS = 10_000
_REUSED_BUFFER_BYTES = 8 << 20
_LAUNCH_VARIABLE = "_OCTAVO_LAUNCH"
READY_PREFIX = "ready "

Serve = Callable[[Mapping[str, Any]], Coroutine[Any, Any, None]]


_drains: list[Callable[[], Coroutine[Any, Any, None]]] = []


class StartupError(Exception):
    """The service cannot start, for a reason that its user can act on."""


def command(package: str) -> list[str]:
    # -P keeps the working directory off the import path.
    return [sys.executable, "-P", "-m", package]


def environment(
    values: Mapping[str, Any], *, is_supervised: bool, folder: str | None = None
) -> dict[str, str]:
    """Returns the variables that `command` needs. `folder` is the launcher's temporary folder."""
    launch = {"values": values, "is_supervised": is_supervised, "folder": folder}
    quiet = NO_PROGRESS_BARS if values.get("log_format") == "json" else {}
    return {_LAUNCH_VARIABLE: json.dumps(launch), **quiet}


@cache
def take_launch() -> dict[str, Any]:
    """Returns what the launcher passed, and removes it so that no child process inherits it."""
    if _LAUNCH_VARIABLE not in os.environ:
        sys.exit("error: start a service with the `octavo` command")
    return dict(json.loads(os.environ.pop(_LAUNCH_VARIABLE)))


@contextmanager
def importing() -> Iterator[None]:
    """Pauses garbage collection during imports, which make many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_seldom() -> None:
    """Makes garbage collection rarer, since a step's thousands of objects are freed without it."""
    gc.set_threshold(_GC_ALLOCATIONS)


def settle_heap() -> None:
    """Freezes the start-up heap, whose collection would stall a step for tens of milliseconds."""
    gc.collect()
    gc.freeze()


def announce_ready(address: str) -> None:
    settle_heap()
    announce(READY_PREFIX + address)


def ready_address(line: str) -> str | None:
    """Returns the address in a service's announcement that it is ready, in either log format."""
    with suppress(ValueError, TypeError, KeyError):
        line = json.loads(line)["message"]
    return line.removeprefix(READY_PREFIX).strip() if line.startswith(READY_PREFIX) else None


def drain_on_sigterm(drain: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Has SIGTERM run `drain`. The service stops when that returns, or at a second signal."""
    _drains.append(drain)


async def wait_until(holds: Callable[[], object], seconds: float) -> None:
    """Waits until the condition holds or the time is up."""
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)


def _reuse_freed_buffers() -> None:
    """Stops glibc from returning each large message's memory to the system, to fault it in again.

    glibc keeps up to twice the largest buffer that has been freed, so this frees a large one.
    """
    bytes(_REUSED_BUFFER_BYTES)


def run_service(package: str, role: str, serve: Serve) -> NoReturn:
    """Runs `serve` until it fails or a signal cancels it."""
    # The launcher imports this module, also in the client distribution, which has no uvloop.
    import uvloop

    collect_seldom()
    _reuse_freed_buffers()
    launch = take_launch()
    telemetry = select(TelemetrySettings, launch["values"])
    streams = wrap_stray_output(role) if telemetry.log_format == "json" else ()
    start_logging(role, telemetry.log_format, *streams)
    logger = logging.getLogger(package)
    logger.setLevel(logging.INFO)
    logging.getLogger("octavo_api").setLevel(logging.INFO)
    if launch["is_supervised"]:
        threading.Thread(target=_follow_launcher, args=(launch["folder"],), daemon=True).start()

    async def start() -> None:
        try:
            start_tracing(role, telemetry.otlp_endpoint)
        except ValueError as error:
            raise StartupError(error) from None
        try:
            await serve(launch["values"])
        except Exception:
            # With the launcher gone, another service may have removed the sockets' folder.
            if not (launch["is_supervised"] and _is_input_closed()):
                raise

    async def main() -> None:
        task = asyncio.create_task(start())
        draining: list[asyncio.Task[None]] = []

        def terminate() -> None:
            if draining or not _drains:
                task.cancel()
            else:
                draining.append(asyncio.create_task(_drains[0]()))
                draining[0].add_done_callback(lambda _: task.cancel())

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, task.cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
        status = 1
        try:
            await task
        except asyncio.CancelledError:
            status = 0
        except (StartupError, ListenError, SettingsError) as error:
            logger.error("error: %s", error)
        except Exception:
            logger.exception("fatal error")
        flush_spans()
        # An orderly exit would wait for threads that are downloading or stuck on the device.
        os._exit(status)

    uvloop.run(main())
    raise AssertionError("unreachable")


def _is_input_closed() -> bool:
    """Says whether the launcher has closed standard input. It writes there only as it does so."""
    return bool(readable([0], [], [], 0)[0])


def _follow_launcher(folder: str | None) -> None:
    has_died = not os.read(0, 1)
    if has_died and folder:
        shutil.rmtree(folder, ignore_errors=True)
    # The second SIGTERM skips the drain. SIGINT would be ignored until the loop has its handlers.
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
