"""Sends one run's requests at once, and times their tokens."""

import asyncio
import time
from dataclasses import dataclass, field

from octavo.async_client import AsyncClient
from octavo.bench.workloads import Job
from octavo.multiplexer import Multiplexer


class BenchError(Exception):
    """A run cannot be counted."""


@dataclass
class Run:
    seconds: float = 0.0
    busy_seconds: float = 0.0  # the mean over workers
    first_token_seconds: list[float] = field(default_factory=list)
    token_gap_seconds: list[float] = field(default_factory=list)


class Driver:
    """All runs share one event loop: gRPC logs errors for a loop that closes under it."""

    def __init__(self, runner: asyncio.Runner, server: str) -> None:
        self._runner = runner
        self._server = server

    def time_run(self, jobs: list[Job]) -> Run:
        return self._runner.run(_time_run(self._server, jobs))


async def _time_run(server: str, jobs: list[Job]) -> Run:
    run = Run()
    async with AsyncClient(server) as client, client.multiplex() as multiplexer:
        busy_before = await _busy_seconds(client)
        started = time.perf_counter()
        await asyncio.gather(*(_follow(multiplexer, job, started, run) for job in jobs))
        run.seconds = time.perf_counter() - started
        run.busy_seconds = await _busy_seconds(client) - busy_before
    return run


async def _follow(multiplexer: Multiplexer, job: Job, started: float, run: Run) -> None:
    num_tokens, last = 0, started
    pieces = multiplexer.stream(
        job.prompt, max_tokens=job.num_output_tokens, ignore_eos=True, adapter=job.adapter
    )
    async for piece in pieces:
        now, count = time.perf_counter(), len(piece.token_ids)
        if not num_tokens:
            run.first_token_seconds.append(now - started)
        elif count:
            run.token_gap_seconds += [(now - last) / count] * count
        num_tokens, last = num_tokens + count, now
    if num_tokens != job.num_output_tokens:
        raise BenchError(f"a request got {num_tokens} tokens, not {job.num_output_tokens}")


async def _busy_seconds(client: AsyncClient) -> float:
    workers = [worker for worker in (await client.status()).workers if worker.is_live]
    return sum(worker.busy_seconds for worker in workers) / max(len(workers), 1)
