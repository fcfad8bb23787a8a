"""Sends one run's requests, and times their tokens."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from octavo.async_client import AsyncClient
from octavo.bench.workloads import Job, Workload
from octavo.completion import Completion
from octavo_api.errors import OctavoError

_Stream = Callable[..., AsyncGenerator[Completion, None]]


class BenchError(Exception):
    """A run cannot be made, or cannot be counted."""


@dataclass
class Run:
    tenant: str = ""
    jobs: list[Job] = field(default_factory=list)
    seconds: float = 0.0
    busy_seconds: float = 0.0  # the mean over workers
    first_token_seconds: list[float] = field(default_factory=list)
    # Between a request's pieces. Shared out over a piece's tokens, a stall would not show.
    gap_seconds: list[float] = field(default_factory=list)
    num_tokens_after_gaps: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0


class Driver:
    """All runs share one event loop: gRPC logs errors for a loop that closes under it."""

    def __init__(self, runner: asyncio.Runner, server: str) -> None:
        self._runner = runner
        self.server = server

    def time_run(
        self, workload: Workload, jobs: list[Job], rate: float | None = None, tenant: str = ""
    ) -> Run:
        """Sends the jobs in the workload's way: `rate` a second, or else all at once."""
        # Tenants share no cached prefixes, so no run gains from the one before.
        tenant = tenant or f"octavo-bench-{secrets.token_hex(8)}"
        return self._runner.run(self._time_run(workload, jobs, rate, tenant))

    async def _time_run(
        self, workload: Workload, jobs: list[Job], rate: float | None, tenant: str
    ) -> Run:
        run = Run(tenant, jobs)
        async with AsyncClient(self.server, tenant=tenant) as client, AsyncExitStack() as stack:
            stream: _Stream = client.stream
            if workload.is_multiplexed:
                stream = (await stack.enter_async_context(client.multiplex())).stream
            busy_before = await _busy_seconds(client)
            await _send_all(partial(stream, **workload.options), jobs, rate, run)
            run.busy_seconds = await _busy_seconds(client) - busy_before
        return run


def arrival_seconds(num_requests: int, rate: float) -> list[float]:
    """Poisson arrivals from time 0: the same draws in every run, scaled to exactly the rate."""
    gaps = np.random.default_rng(0).exponential(size=num_requests - 1)
    return [0.0, *(gaps.cumsum() / gaps.mean() / rate).tolist()]


async def _send_all(stream: _Stream, jobs: list[Job], rate: float | None, run: Run) -> None:
    offsets = arrival_seconds(len(jobs), rate) if rate else [0.0] * len(jobs)
    started = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as tasks:
            for job, offset in zip(jobs, offsets, strict=True):
                if (delay := started + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(delay)
                sent = time.perf_counter() if rate else started
                tasks.create_task(_converse(stream, job, sent, run))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    run.seconds = time.perf_counter() - started


async def _converse(stream: _Stream, job: Job, sent: float, run: Run) -> None:
    """A next turn joins the back of the server's queue, so conversations go round-robin."""
    output = await _follow(stream, job, sent, run)
    for added in job.later_turns:
        job = job._replace(prompt=cast(list[int], job.prompt) + output + added)
        output = await _follow(stream, job, time.perf_counter(), run)


async def _follow(stream: _Stream, job: Job, sent: float, run: Run) -> list[int]:
    output: list[int] = []
    last = sent
    pieces = stream(
        job.prompt, max_tokens=job.num_output_tokens, ignore_eos=True, adapter=job.adapter
    )
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                if count := len(piece.token_ids):
                    now = time.perf_counter()
                    if output:
                        run.gap_seconds.append(now - last)
                        run.num_tokens_after_gaps += count
                    else:
                        run.first_token_seconds.append(now - last)
                    output += piece.token_ids
                    last = now
                if piece.usage:
                    run.num_prompt_tokens += piece.usage.num_prompt_tokens
                    run.num_cached_tokens += piece.usage.num_cached_tokens
    except OctavoError as error:
        if job.source:
            raise BenchError(f"{job.source}: {error}") from None
        raise
    if len(output) != job.num_output_tokens:
        raise BenchError(f"a request got {len(output)} tokens, not {job.num_output_tokens}")
    run.num_output_tokens += len(output)
    return output


async def _busy_seconds(client: AsyncClient) -> float:
    workers = [worker for worker in (await client.status()).workers if worker.is_live]
    return sum(worker.busy_seconds for worker in workers) / max(len(workers), 1)
