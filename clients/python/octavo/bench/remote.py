"""Runs workloads on a server that is known only by its URL."""

import asyncio
from collections.abc import Iterator

import uvloop

from octavo.bench.over_http import HttpDriver
from octavo.bench.report import Report
from octavo.bench.timing import Timer
from octavo.bench.workloads import BenchError, Workload


def run_remote(
    workloads: list[Workload], url: str, model: str | None, num_runs: int
) -> Iterator[Report]:
    for workload in workloads:
        if workload.needs_grpc:
            raise BenchError(f"{workload.name} needs Octavo's gRPC API, and cannot take --url")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        driver = HttpDriver(runner, "", url, model)
        name, vocab_size, limit = driver.model
        for workload in [workload.within_context(limit) for workload in workloads]:
            timer = Timer(driver, workload, vocab_size, num_runs, name, url)
            timer.warm_up(workload)
            yield from timer.reports(timer.at_own_pace)
