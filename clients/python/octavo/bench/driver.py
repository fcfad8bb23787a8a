"""Sends one run's requests, and times their tokens."""

import asyncio
import secrets
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from octavo.bench.workloads import BenchError, Job, Workload
from octavo.client.async_client import AsyncClient
from octavo.client.completion import Completion
from octavo_api.errors import OctavoError

Stream = Callable[..., AsyncGenerator[Completion, None]]

_POLL_SECONDS = 0.005


# asyncio takes the repr of a run's result, which would take seconds.
@dataclass(repr=False)
class Run:
    tenant: str = ""
    jobs: Iterable[Job] = ()
    seconds: float = 0.0
    # This is the mean over the workers, if they can be asked.
    busy_seconds: float | None = None
    first_token_seconds: list[float] = field(default_factory=list)
    # A gap is the inter-token latency between a request's pieces. It is not divided among a piece's
    # tokens, because a stall would then not show.
    gap_seconds: list[float] = field(default_factory=list)
    num_tokens_after_gaps: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    # The workers count drafts for all of the server's clients together.
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    # Under overload, these are how long each refusal took and whether each health check passed.
    refusal_seconds: list[float] = field(default_factory=list)
    health_checks: list[bool] = field(default_factory=list)


class Driver:
    """All runs share one event loop, because gRPC logs errors for a loop that closes under it."""

    def __init__(self, runner: asyncio.Runner, server: str) -> None:
        self._runner = runner
        self.server = server

    def time_run(
        self,
        workload: Workload,
        jobs: Iterable[Job],
        rate: float | None = None,
        tenant: str = "",
        background: Iterable[Job] = (),
    ) -> Run:
        """Send the jobs at the workload's own pace, or as Poisson arrivals at `rate` a second."""
        # Tenants share no cached prefixes, so no run gains from the one before.
        run = Run(tenant or f"octavo-bench-{secrets.token_hex(8)}", jobs)
        try:
            self._runner.run(self._time_run(workload, rate, list(background), run))
        except ExceptionGroup as failures:
            raise _first_failure(failures) from None
        return run

    async def _time_run(
        self, workload: Workload, rate: float | None, background: list[Job], run: Run
    ) -> None:
        async with AsyncExitStack() as stack:
            stream = await stack.enter_async_context(self._connect(workload, run))
            client = None
            if self.server:
                client = await stack.enter_async_context(AsyncClient(self.server))
            if background:
                await stack.enter_async_context(_decoding(stream, background, run))
            before = await _counters(client) if client else (0.0, 0, 0)
            if workload.options.get("embedding") and not (rate or workload.concurrency):
                await _embed_all(self.server, workload, run)
            else:
                await _send_all(stream, workload, rate, run)
            if client:
                after = await _counters(client)
                run.busy_seconds = after[0] - before[0]
                run.num_draft_tokens = after[1] - before[1]
                run.num_accepted_draft_tokens = after[2] - before[2]

    @asynccontextmanager
    async def _connect(self, workload: Workload, run: Run) -> AsyncIterator[Stream]:
        async with AsyncClient(self.server, tenant=run.tenant) as client, AsyncExitStack() as stack:
            stream: Stream = client.stream
            if workload.is_multiplexed:
                stream = (await stack.enter_async_context(client.multiplex())).stream
            yield partial(stream, **workload.options)


def arrival_seconds(num_requests: int, rate: float) -> list[float]:
    """Draw Poisson arrivals from time 0, the same in every run and scaled to exactly the rate."""
    gaps = np.random.default_rng(0).exponential(size=num_requests - 1)
    return [0.0, *(gaps.cumsum() / gaps.mean() / rate).tolist()]


def _first_failure(error: Exception) -> Exception:
    return _first_failure(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _send_all(stream: Stream, workload: Workload, rate: float | None, run: Run) -> None:
    arrivals = arrival_seconds(workload.num_requests, rate) if rate else None
    is_at_once = not (rate or workload.concurrency or workload.has_arrival_times)
    slots = asyncio.Semaphore(sys.maxsize if rate else workload.concurrency or sys.maxsize)
    started = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for index, job in enumerate(run.jobs):
            offset = arrivals[index] if arrivals else job.delay_seconds
            if (delay := started + offset - time.perf_counter()) > 0:
                await asyncio.sleep(delay)
            await slots.acquire()
            sent = started if is_at_once else time.perf_counter()
            task = tasks.create_task(_converse(stream, job, sent, run))
            task.add_done_callback(lambda _: slots.release())
    run.seconds = time.perf_counter() - started


async def _embed_all(server: str, workload: Workload, run: Run) -> None:
    """Embed the jobs' token ids in one call, as a program that has them all at hand would."""
    prompts = [job.prompt for job in run.jobs]
    async with AsyncClient(server, tenant=run.tenant) as client:
        started = time.perf_counter()
        await client.embed(prompts, **workload.options)
        run.seconds = time.perf_counter() - started
    run.num_prompt_tokens = sum(map(len, prompts))


@asynccontextmanager
async def _decoding(stream: Stream, jobs: list[Job], run: Run) -> AsyncIterator[None]:
    """Keep the jobs decoding throughout the block, and make their gaps there the run's."""
    streams = [Run() for _ in jobs]

    async def repeat(job: Job, own: Run) -> None:
        while True:
            await _follow(stream, job, time.perf_counter(), own)

    async def wait_for_a_gap_in_each() -> None:
        for own, count in [(own, len(own.gap_seconds)) for own in streams]:
            while len(own.gap_seconds) == count:
                await asyncio.sleep(_POLL_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(repeat(*pair)) for pair in zip(jobs, streams, strict=True)]
        await wait_for_a_gap_in_each()
        for own in streams:
            own.gap_seconds.clear()
        yield
        # A stream that is stalled right now has its longest gap still to come.
        await wait_for_a_gap_in_each()
        for task in running:
            task.cancel()
    run.gap_seconds = [gap for own in streams for gap in own.gap_seconds]
    run.num_tokens_after_gaps = 0


async def _converse(stream: Stream, job: Job, sent: float, run: Run) -> None:
    output = await _follow(stream, job, sent, run)
    while job.next_turn:
        job = job.next_turn(output)
        if job.delay_seconds:
            await asyncio.sleep(job.delay_seconds)
        output = await _follow(stream, job, time.perf_counter(), run)


async def _follow(stream: Stream, job: Job, sent: float, run: Run) -> list[int]:
    output: list[int] = []
    last, usage, num_first = sent, None, 0
    # A request for an embedding takes no option of generation.
    length = {"max_tokens": job.num_output_tokens, "ignore_eos": True}
    pieces = stream(job.prompt, adapter=job.adapter, **length if job.num_output_tokens else {})
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                if (count := len(piece.token_ids)) or piece.embedding is not None:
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
    if usage is None:  # The request was refused under overload, and has been counted as that.
        return output
    if (count := usage.num_output_tokens) != job.num_output_tokens:
        raise BenchError(f"a request got {count} tokens, not {job.num_output_tokens}")
    # A model that has an encoder takes the prompt there.
    run.num_prompt_tokens += usage.num_encoder_tokens or usage.num_prompt_tokens
    run.num_cached_tokens += usage.num_cached_encoder_tokens or usage.num_cached_tokens
    run.num_output_tokens += count
    run.num_tokens_after_gaps += count - num_first
    return output


async def _counters(client: AsyncClient) -> tuple[float, int, int]:
    """Return the workers' mean busy seconds, and their drafts proposed and accepted."""
    workers = [worker for worker in (await client.status()).workers if worker.is_live]
    return (
        sum(worker.busy_seconds for worker in workers) / max(len(workers), 1),
        sum(worker.num_draft_tokens for worker in workers),
        sum(worker.num_accepted_draft_tokens for worker in workers),
    )
