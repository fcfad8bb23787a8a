"""Measures a healthy stream, short requests and memory beside one tenant's costly requests."""

import asyncio
import json
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from rich.table import Table

from octavo.bench.isolation import loads
from octavo.bench.isolation.loads import CHAT, COMPLETIONS, LOADS, Load
from octavo.io.terminal import PlainConsole
from octavo.launcher import LocalServer
from octavo.openai_api.session import allow_more_files
from octavo_api.runtime.bench_arguments import read_arguments

MAX_GAP_SECONDS, MAX_GROWTH_MIB = 1.0, 512
_SETTINGS = {"random_weights": True, "device": "cpu", "adapters": False, "kv_blocks": 2048}
_STREAM = {"prompt": [1, 2], "max_tokens": 2000, "temperature": 0, "ignore_eos": True}
_SHORT_REQUESTS = {
    "plain": loads.chat(),
    "schema": loads.chat(response_format=loads.schema_format({"enum": ["yes", "no"]})),
}
_PROBE_SECONDS = 0.1
_SAMPLE_SECONDS = 0.02
# Work that a load has left behind still counts against it for this long.
_AFTERMATH_SECONDS = 2.0
_HELPERS = "children"


class Figures(NamedTuple):
    load: str
    # This counts how the load's own requests ended, such as {"400": 4}.
    outcomes: dict[str, int]
    seconds: float
    longest_gap_seconds: float
    longest_wait_seconds: dict[str, float]
    num_failed_short_requests: int
    # The keys are the services. The entry for their child processes is the largest growth of any.
    peak_growth_mib: dict[str, int]

    @property
    def is_isolated(self) -> bool:
        return (
            self.longest_gap_seconds < MAX_GAP_SECONDS
            and max(self.peak_growth_mib.values()) < MAX_GROWTH_MIB
            and not self.num_failed_short_requests
        )


class _Bystanders:
    """Two other tenants: one reads a stream, and one sends a short request now and then."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.is_done = False
        self.longest_gap = 0.0
        self.longest_waits = dict.fromkeys(_SHORT_REQUESTS, 0.0)
        self.num_failed = 0
        self.has_token = asyncio.Event()
        self._session = session
        self._url = url

    async def read_streams(self) -> None:
        """Starts the next stream as each ends, and counts the time between them as a gap."""
        body, last = _STREAM | {"stream": True, "return_token_ids": True}, None
        while True:
            async with self._post(COMPLETIONS, body, "reader") as response:
                response.raise_for_status()
                async for line in response.content:
                    if line.startswith(b'data: {"error"'):
                        sys.exit(f"error: the healthy stream failed: {line.decode().strip()}")
                    if line.startswith(b"data: {"):
                        now = time.perf_counter()
                        self.longest_gap, last = max(self.longest_gap, now - (last or now)), now
                        self.has_token.set()
                        if self.is_done:
                            return

    async def ask(self, name: str) -> None:
        while True:
            started = time.perf_counter()
            async with self._post(CHAT, _SHORT_REQUESTS[name], "asker") as response:
                await response.read()
            self.num_failed += response.status != 200
            self.longest_waits[name] = max(self.longest_waits[name], time.perf_counter() - started)
            if self.is_done:
                return
            await asyncio.sleep(_PROBE_SECONDS)

    def _post(self, route: str, body: dict[str, Any], tenant: str) -> Any:
        return self._session.post(self._url + route, json=body, headers={"X-Octavo-Tenant": tenant})


@contextmanager
def _watching_memory(server: LocalServer) -> Iterator[dict[str, int]]:
    """Yields the peak growth of resident memory in MiB. A new process grows from nothing."""
    assert server.gateway
    services = {
        "gateway": server.gateway,
        "scheduler": server.scheduler,
        "worker": server.workers[0],
    }
    processes = {name: psutil.Process(service.process.pid) for name, service in services.items()}
    growth, is_done = dict.fromkeys([*processes, _HELPERS], 0), threading.Event()

    def sample() -> Iterator[tuple[str, int, int]]:
        children = set(psutil.Process().children(recursive=True)) - set(processes.values())
        for name, process in [*processes.items(), *((_HELPERS, child) for child in children)]:
            with suppress(psutil.NoSuchProcess):
                yield name, process.pid, process.memory_info().rss >> 20

    def watch() -> None:
        while not is_done.wait(_SAMPLE_SECONDS):
            for name, pid, size in sample():
                growth[name] = max(growth[name], size - before.get(pid, 0))

    before = {pid: size for _, pid, size in sample()}
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        is_done.set()
        watcher.join()


async def _measure(name: str, load: Load, server: LocalServer) -> Figures:
    assert server.url
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"X-Octavo-Tenant": "heavy"},
            timeout=aiohttp.ClientTimeout(),
        ) as session,
        asyncio.TaskGroup() as tasks,
    ):
        others = _Bystanders(session, server.url)
        tasks.create_task(others.read_streams())
        await others.has_token.wait()
        for kind in _SHORT_REQUESTS:
            tasks.create_task(others.ask(kind))
        started, calls = time.perf_counter(), []
        with _watching_memory(server) as growth:
            for call in load.calls:
                calls.append(asyncio.ensure_future(call(session, server.url)))
                await asyncio.sleep(load.spacing_seconds)
            outcomes = Counter(await asyncio.gather(*calls))
            seconds = time.perf_counter() - started
            await asyncio.sleep(_AFTERMATH_SECONDS)
        others.is_done = True
    waits = others.longest_waits
    return Figures(
        name, dict(outcomes), seconds, others.longest_gap, waits, others.num_failed, growth
    )


def _print_table(results: list[Figures]) -> None:
    table = Table("Load", "Its outcomes", box=None)
    waits = (f"Wait s\n{kind}" for kind in _SHORT_REQUESTS)
    growths = (f"MiB\n{name}" for name in results[0].peak_growth_mib)
    for heading in ("Took s", "Gap s", *waits, "Failed", *growths):
        table.add_column(heading, justify="right")
    for it in results:
        times = (it.seconds, it.longest_gap_seconds, *it.longest_wait_seconds.values())
        table.add_row(
            it.load,
            ", ".join(f"{count} x {outcome}" for outcome, count in it.outcomes.items()),
            *(f"{seconds:.2f}" for seconds in times),
            *map(str, (it.num_failed_short_requests, *it.peak_growth_mib.values())),
        )
    PlainConsole(width=160).print(table)


def main() -> None:
    names, as_json = read_arguments(LOADS)
    allow_more_files()
    # The model is too small to gain from torch's threads, which would spin on the services' cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        loads.save_model(Path(folder))
        own = {"chat_template": f"{folder}/chat.jinja", "http_stall_seconds": loads.HEADER_SECONDS}
        with LocalServer(folder, **_SETTINGS, **own) as server:
            # The first run warms the server up, and compiles the short request's schema.
            asyncio.run(_measure("", Load([]), server))
            results = []
            for name in names:
                print(f"measuring: {name}", file=sys.stderr)
                results.append(asyncio.run(_measure(name, LOADS[name](), server)))
    if as_json:
        print(json.dumps([it._asdict() for it in results], indent=2))
    else:
        _print_table(results)
    if failed := [it.load for it in results if not it.is_isolated]:
        bounds = (
            f"a gap of {MAX_GAP_SECONDS:g} s, growth of {MAX_GROWTH_MIB} MiB or a failed request"
        )
        sys.exit(f"These caused {bounds}: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
