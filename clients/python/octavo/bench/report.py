"""Sums a workload's runs into its figures, and prints them."""

import statistics
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from rich.table import Table

from octavo.bench.driver import Run
from octavo.bench.workloads import Workload
from octavo.io.terminal import PlainConsole

_PERCENTILES = (50, 90, 99)
_PEER_NAMES = {"vllm": "vLLM"}
NO_CLAIM = (
    "Random weights and prompts make a model repeat itself, "
    "so on those a rate with accepted drafts is no speed-up claim."
)


@dataclass(frozen=True)
class Report:
    """The figures of the best run, or with arrivals of all runs. A list has one for each run."""

    workload: str
    model: str
    device: str
    num_requests: int
    # Poisson arrivals have a rate in requests a second, which may have come from a load.
    arrival_rate: float | None
    load: float | None
    concurrency: int | None
    has_arrival_times: bool
    unit: str
    rate: float
    rates: list[float]
    request_rate: float
    # These are the percentiles of TTFT and of inter-token latency.
    first_token_ms: dict[str, float]
    gap_ms: dict[str, float]
    mean_token_ms: float | None
    idle_share: float | None
    num_prompt_tokens: int
    num_output_tokens: int
    num_cached_tokens: list[int]
    # These shares of the prompt tokens were cached, and would be in a cache of no limit.
    cached_share: float
    best_cached_share: float | None
    num_skipped: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    caveat: str | None = None
    peer_rates: dict[str, float] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)
    peer_notes: dict[str, str] = field(default_factory=dict)
    # This is TTFT on an idle server, by the cache that held the adapter.
    adapter_first_token_ms: dict[str, float] = field(default_factory=dict)
    # These are measured on an idle server, for a prefix that is only on the host.
    onboarding: dict[str, float] = field(default_factory=dict)
    num_kv_events: int | None = None
    # These are measured under overload, over all runs.
    num_refused: int = 0
    refusal_ms: dict[str, float] = field(default_factory=dict)
    healthy_share: float | None = None


def summarize(
    workload: Workload,
    model: str,
    device: str,
    runs: list[Run],
    arrival_rate: float | None = None,
    load: float | None = None,
) -> Report:
    # The arrivals set a run's length, so the shortest run is no better than the others.
    has_arrival_times = workload.has_arrival_times and not arrival_rate
    is_open_loop = arrival_rate or has_arrival_times
    counted = runs if is_open_loop else [min(runs, key=lambda run: run.seconds)]
    seconds = statistics.fmean(run.seconds for run in counted)
    first = runs[0]
    is_prompt = workload.counts_prompt_tokens
    num_tokens = attrgetter("num_prompt_tokens" if is_prompt else "num_output_tokens")
    busy = [run.busy_seconds for run in counted if run.busy_seconds is not None]
    refusals = [refusal for run in counted for refusal in run.refusal_seconds]
    checks = [check for run in counted for check in run.health_checks]
    gaps = [gap for run in counted for gap in run.gap_seconds]
    num_tokens_after_gaps = sum(run.num_tokens_after_gaps for run in counted)
    num_accepted = sum(run.num_accepted_draft_tokens for run in counted)
    # Under overload, every request may have been refused.
    num_prompt_tokens = statistics.fmean(run.num_prompt_tokens for run in counted) or 1
    num_cacheable = workload.num_cacheable_tokens
    return Report(
        workload=workload.name,
        model=model,
        device=device,
        num_requests=workload.num_requests,
        arrival_rate=arrival_rate,
        load=load,
        concurrency=None if arrival_rate else workload.concurrency or None,
        has_arrival_times=has_arrival_times,
        unit=f"{'prompt' if is_prompt else 'output'} tokens/s",
        rate=statistics.fmean(map(num_tokens, counted)) / seconds,
        rates=[num_tokens(run) / run.seconds for run in runs],
        request_rate=(workload.num_requests - len(refusals) / len(counted)) / seconds,
        first_token_ms=_percentiles([s for run in counted for s in run.first_token_seconds]),
        gap_ms=_percentiles(gaps),
        mean_token_ms=1000 * sum(gaps) / num_tokens_after_gaps if num_tokens_after_gaps else None,
        idle_share=1 - statistics.fmean(busy) / seconds if busy else None,
        num_prompt_tokens=first.num_prompt_tokens,
        num_output_tokens=first.num_output_tokens,
        num_cached_tokens=[run.num_cached_tokens for run in runs],
        cached_share=statistics.fmean(run.num_cached_tokens for run in counted) / num_prompt_tokens,
        best_cached_share=None if num_cacheable is None else num_cacheable / num_prompt_tokens,
        num_skipped=workload.num_skipped,
        num_draft_tokens=sum(run.num_draft_tokens for run in counted),
        num_accepted_draft_tokens=num_accepted,
        caveat=NO_CLAIM if num_accepted else None,
        num_refused=len(refusals),
        refusal_ms=_percentiles(refusals),
        healthy_share=statistics.fmean(checks) if checks else None,
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in _PERCENTILES if seconds}


def wide_console() -> PlainConsole:
    return PlainConsole(width=240)


def print_table(reports: list[Report]) -> None:
    console = wide_console()
    levels = "/".join(f"p{p}" for p in _PERCENTILES)
    latencies = (f"TTFT ms {levels}", f"ITL ms {levels}", "Mean ms/token")
    for device, model in dict.fromkeys((report.device, report.model) for report in reports):
        table = Table(
            "Workload", "Requests", "Rate", *latencies, "Cached", "Idle", "Ratio", box=None
        )
        for report in reports:
            if (report.device, report.model) == (device, model):
                table.add_row(*_cells(report))
        console.print(f"{device}: {model}", table)
    for report in reports:
        if report.num_skipped:
            console.print(
                f"{report.workload}: {report.num_skipped:,} requests were left out, "
                "because they or an earlier turn exceed the context limit"
            )
        for tier, ms in report.adapter_first_token_ms.items():
            console.print(f"{report.workload}: TTFT {ms:.1f} ms with the adapter on the {tier}")
        if report.healthy_share is not None and report.load:
            times = " / ".join(f"{ms:,.1f}" for ms in report.refusal_ms.values())
            console.print(
                f"{report.workload}@{report.load:g}: {report.num_refused} refused"
                + f" in {times} ms" * bool(times)
                + f"; {report.healthy_share:.0%} of health checks passed"
            )
        if report.onboarding:
            console.print(f"{report.workload}: {_describe_onboarding(report.onboarding)}")
        if report.num_draft_tokens:
            pace = f" at {report.arrival_rate:.4g}/s" if report.arrival_rate else ""
            console.print(
                f"{report.workload}{pace}: {report.num_draft_tokens:,} drafts proposed, "
                f"{report.num_accepted_draft_tokens:,} accepted"
            )
    notes = dict.fromkeys(pair for report in reports for pair in report.peer_notes.items())
    for peer, note in notes:
        names = dict.fromkeys(it.workload for it in reports if it.peer_notes.get(peer) == note)
        console.print(f"{_PEER_NAMES.get(peer, peer)} for {', '.join(names)}: {note}")
    for caveat in {report.caveat for report in reports if report.caveat}:
        console.print(caveat)


def _describe_onboarding(figures: dict[str, float]) -> str:
    rate = figures["bytes_per_second"]
    text = f"a prefix of {figures['prefix_tokens']} tokens onboards at {rate / 1e9:.1f} GB/s"
    if copy_rate := figures.get("copy_bytes_per_second"):
        text += f", {rate / copy_rate:.0%} of the copy rate of {copy_rate / 1e9:.1f} GB/s"
    return (
        f"{text}; TTFT {figures['first_token_ms']:.1f} ms, "
        f"against {figures['computed_first_token_ms']:.1f} ms computed"
    )


def _describe_pace(report: Report) -> str:
    if report.arrival_rate:
        return f" at {report.arrival_rate:.4g}/s"
    if report.concurrency:
        return f", {report.concurrency} at a time"
    return " at the trace's times" if report.has_arrival_times else " at once"


def _cells(report: Report) -> list[str]:
    best = report.best_cached_share
    ratios = (f"{r:.2f} x {_PEER_NAMES.get(peer, peer)}" for peer, r in report.ratios.items())
    return [
        report.workload + (f"@{report.load:g}" if report.load else ""),
        f"{report.num_requests}{_describe_pace(report)}",
        f"{report.rate:,.1f} {report.unit}",
        " / ".join(f"{ms:,.0f}" for ms in report.first_token_ms.values()),
        " / ".join(f"{ms:,.1f}" for ms in report.gap_ms.values()) or "-",
        "-" if report.mean_token_ms is None else f"{report.mean_token_ms:,.2f}",
        f"{report.cached_share:.1%}" + (f" of {best:.1%}" if best else ""),
        "-" if report.idle_share is None else f"{report.idle_share:.1%}",
        ", ".join(ratios) or "-",
    ]
