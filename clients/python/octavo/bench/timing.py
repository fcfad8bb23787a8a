"""A workload's timed runs: all at once, and at its arrival rates."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from octavo.bench.driver import Driver, Run
from octavo.bench.report import Report, summarize
from octavo.bench.workloads import Job, Workload
from octavo.io.terminal import echo

_WARM_UP_REQUESTS = 8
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
        """A few short requests, and one for each adapter that a file names, which loads it."""
        jobs = workload.shortened(_WARM_UP_REQUESTS).jobs(self.vocab_size)
        # Reversed, so that an error names the first line that has the adapter.
        by_adapter = {job.adapter: job for job in reversed(workload.file_jobs)}
        jobs = [
            job._replace(
                num_output_tokens=min(job.num_output_tokens, _WARM_UP_TOKENS), later_turns=()
            )
            for job in (*jobs, *(job for job in by_adapter.values() if job.adapter is not None))
        ]
        self.driver.time_run(workload, jobs)
        return jobs

    def reports(self, at_once: Callable[[], Report]) -> Iterator[Report]:
        workload = self.workload
        arrivals: list[tuple[float, float | None]] = [(rate, None) for rate in workload.rates]
        if workload.loads or not workload.rates:
            yield (peak := at_once())
            arrivals += [(load * peak.request_rate, load) for load in workload.loads]
            if workload.overload:
                yield self._overloaded(peak)
        for rate, load in sorted(arrivals, key=lambda arrival: arrival[0]):
            yield self.summarize(self.runs(rate), rate, load)

    def at_once(self) -> Report:
        return self.summarize(self.runs())

    def runs(self, rate: float | None = None) -> list[Run]:
        return [self.run(index, rate) for index in range(self.num_runs)]

    def run(self, index: int, rate: float | None = None) -> Run:
        workload = self.workload
        run = self.driver.time_run(workload, workload.jobs(self.vocab_size), rate)
        label = workload.name + (f" at {rate:.4g}/s" if rate else "")
        echo(f"{label}: run {index + 1} took {run.seconds:.2f} s", file=sys.stderr)
        return run

    def summarize(
        self, runs: list[Run], rate: float | None = None, load: float | None = None
    ) -> Report:
        return summarize(self.workload, self.model, self.device, runs, rate, load)

    def _overloaded(self, peak: Report) -> Report:
        """So many times the requests arrive in the time that the workload took at its peak."""
        factor = self.workload.overload
        flood = replace(
            self, workload=replace(self.workload, lengths=self.workload.lengths * factor)
        )
        rate = factor * peak.request_rate
        report = flood.summarize(flood.runs(rate), rate, factor)
        return replace(
            report, peer_rates={"peak": peak.rate}, ratios={"peak": report.rate / peak.rate}
        )
