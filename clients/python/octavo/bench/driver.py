"""Sends one run's requests, and times their tokens."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from octavo.bench.workloads import BenchError, Job, Workload
from octavo.client.async_client import AsyncClient
from octavo.client.completion import Completion
from octavo_api.errors import OctavoError

Stream = Callable[..., AsyncGenerator[Completion, None]]


# asyncio takes the repr of a run's result, which would take seconds.
@dataclass(repr=False)
class Run:
    tenant: str = ""
    jobs: list[Job] = field(default_factory=list)
    seconds: float = 0.0
    busy_seconds: float | None = None  # the mean over workers, if they can be asked
    first_token_seconds: list[float] = field(default_factory=list)
    # Between a request's pieces. Shared out over a piece's tokens, a stall would not show.
    gap_seconds: list[float] = field(default_factory=list)
    num_tokens_after_gaps: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    # Of all the server's clients, if its workers can be asked.
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    # Under overload: how long each refusal took, and whether each probe found the server healthy.
    refusal_seconds: list[float] = field(default_factory=list)
    health_checks: list[bool] = field(default_factory=list)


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
        async with AsyncExitStack() as stack:
            stream = await stack.enter_async_context(self._connect(workload, run))
            client = None
            if self.server:
                client = await stack.enter_async_context(AsyncClient(self.server))
            before = await _counters(client) if client else (0.0, 0, 0)
            await _send_all(stream, jobs, rate, run)
            if client:
                after = await _counters(client)
                run.busy_seconds = after[0] - before[0]
                run.num_draft_tokens = after[1] - before[1]
                run.num_accepted_draft_tokens = after[2] - before[2]
        return run

    @asynccontextmanager
    async def _connect(self, workload: Workload, run: Run) -> AsyncIterator[Stream]:
        async with AsyncClient(self.server, tenant=run.tenant) as client, AsyncExitStack() as stack:
            stream: Stream = client.stream
            if workload.is_multiplexed:
                stream = (await stack.enter_async_context(client.multiplex())).stream
            yield partial(stream, **workload.options)


def arrival_seconds(num_requests: int, rate: float) -> list[float]:
    """Poisson arrivals from time 0: the same draws in every run, scaled to exactly the rate."""
    gaps = np.random.default_rng(0).exponential(size=num_requests - 1)
    return [0.0, *(gaps.cumsum() / gaps.mean() / rate).tolist()]


async def _send_all(stream: Stream, jobs: list[Job], rate: float | None, run: Run) -> None:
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


async def _converse(stream: Stream, job: Job, sent: float, run: Run) -> None:
    """A next turn joins the back of the server's queue, so conversations go round-robin."""
    output = await _follow(stream, job, sent, run)
    for added in job.later_turns:
        job = job._replace(prompt=cast(list[int], job.prompt) + output + added)
        output = await _follow(stream, job, time.perf_counter(), run)


async def _follow(stream: Stream, job: Job, sent: float, run: Run) -> list[int]:
    output: list[int] = []
    last, usage, num_first = sent, None, 0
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
                    else:
                        run.first_token_seconds.append(now - last)
                        num_first = count
                    output += piece.token_ids
                    last = now
                usage = piece.usage
    except (BenchError, OctavoError) as error:
        if job.source:
            raise BenchError(f"{job.source}: {error}") from None
        raise
    if usage is None:  # It was refused, and counted as that.
        return output
    if (count := usage.num_output_tokens) != job.num_output_tokens:
        raise BenchError(f"a request got {count} tokens, not {job.num_output_tokens}")
    run.num_prompt_tokens += usage.num_prompt_tokens
    run.num_cached_tokens += usage.num_cached_tokens
    run.num_output_tokens += count
    run.num_tokens_after_gaps += count - num_first
    return output


async def _counters(client: AsyncClient) -> tuple[float, int, int]:
    """The workers' mean busy seconds, and their drafts proposed and accepted."""
    workers = [worker for worker in (await client.status()).workers if worker.is_live]
    return (
        sum(worker.busy_seconds for worker in workers) / max(len(workers), 1),
        sum(worker.num_draft_tokens for worker in workers),
        sum(worker.num_accepted_draft_tokens for worker in workers),
    )
