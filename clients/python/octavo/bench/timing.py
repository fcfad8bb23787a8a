"""Makes a workload's timed runs: at its own pace, and at each of its arrival rates."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from octavo.bench.driver import Driver, Run
from octavo.bench.report import Report, summarize
from octavo.bench.workloads import Job, Workload, random_ids
from octavo.io.terminal import echo

_WARM_UP_REQUESTS = 8
_WARM_UP_PROMPT_TOKENS = 4096
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Timer:
    driver: Driver
    workload: Workload
    vocab_size: int
    num_runs: int
    model: str
    device: str

    def warm_up(self, workload: Workload) -> list[Job]:
        """Send a few short requests, and one to load each adapter that a prompt file names."""
        jobs = workload.shortened(_WARM_UP_REQUESTS).jobs(self.vocab_size)
        if not workload.file_jobs:
            jobs = [job._replace(prompt=job.prompt[:_WARM_UP_PROMPT_TOKENS]) for job in jobs]
        # They are reversed so that an error names the first line that has the adapter.
        by_adapter = {job.adapter: job for job in reversed(workload.file_jobs)}
        jobs = [
            Job(job.prompt, min(job.num_output_tokens, _WARM_UP_TOKENS), job.adapter, job.source)
            for job in (*jobs, *(job for job in by_adapter.values() if job.adapter is not None))
        ]
        self.driver.time_run(workload, jobs)
        return jobs

    def reports(self, own_pace: Callable[[], Report]) -> Iterator[Report]:
        workload = self.workload
        arrivals: list[tuple[float, float | None]] = [(rate, None) for rate in workload.rates]
        if workload.loads or not workload.rates:
            yield (peak := own_pace())
            arrivals += [(load * peak.request_rate, load) for load in workload.loads]
            if workload.overload:
                yield self._overloaded(peak)
        for rate, load in sorted(arrivals, key=lambda arrival: arrival[0]):
            yield self.summarize(self.runs(rate), rate, load)

    def at_own_pace(self) -> Report:
        return self.summarize(self.runs())

    def runs(self, rate: float | None = None) -> list[Run]:
        return [self.run(index, rate) for index in range(self.num_runs)]

    def run(self, index: int, rate: float | None = None) -> Run:
        workload, tenant = self.workload, ""
        jobs = workload.jobs(self.vocab_size)
        if workload.has_cached_prefixes:
            jobs = list(jobs)
            prefixes = [Job(job.prompt[: workload.prefix_tokens], 1, job.adapter) for job in jobs]
            tenant = self.driver.time_run(workload, prefixes).tenant
        background = [
            Job(random_ids(length, self.vocab_size), num_output_tokens)
            for length, num_output_tokens in workload.background_lengths
        ]
        run = self.driver.time_run(workload, jobs, rate, tenant, background)
        label = workload.name + (f" at {rate:.4g}/s" if rate else "")
        echo(f"{label}: run {index + 1} took {run.seconds:.2f} s", file=sys.stderr)
        return run

    def summarize(
        self, runs: list[Run], rate: float | None = None, load: float | None = None
    ) -> Report:
        return summarize(self.workload, self.model, self.device, runs, rate, load)

    def _overloaded(self, peak: Report) -> Report:
        """Send several times the workload's requests in the time that it took at its peak."""
        factor = self.workload.overload
        flood = replace(
            self, workload=replace(self.workload, lengths=self.workload.lengths * factor)
        )
        rate = factor * peak.request_rate
        report = flood.summarize(flood.runs(rate), rate, factor)
        return replace(
            report, peer_rates={"peak": peak.rate}, ratios={"peak": report.rate / peak.rate}
        )
