"""A workload's figures."""

from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.table import Table

from octavo.bench.driver import Run
from octavo.bench.workloads import Workload

_PERCENTILES = (50, 90, 99)
_PEER_NAMES = {"vllm": "vLLM"}


@dataclass(frozen=True)
class Report:
    """Of the best run, except for `rates`."""

    workload: str
    model: str
    device: str
    unit: str
    rate: float
    rates: list[float]
    first_token_ms: dict[str, float]
    per_token_ms: dict[str, float]
    idle_share: float
    peer_rates: dict[str, float]
    ratios: dict[str, float]
    # On an idle server, by where the adapter was.
    adapter_first_token_ms: dict[str, float]


def summarize(
    workload: Workload,
    model: str,
    device: str,
    num_tokens: int,
    runs: list[Run],
    peer_rates: dict[str, float],
    adapter_first_token_ms: dict[str, float],
) -> Report:
    best = min(runs, key=lambda run: run.seconds)
    rate = num_tokens / best.seconds
    return Report(
        workload=workload.name,
        model=model,
        device=device,
        unit=f"{'prompt' if workload.counts_prompt_tokens else 'output'} tokens/s",
        rate=rate,
        rates=[num_tokens / run.seconds for run in runs],
        first_token_ms=_percentiles(best.first_token_seconds),
        per_token_ms=_percentiles(best.token_gap_seconds),
        idle_share=1 - best.busy_seconds / best.seconds,
        peer_rates=peer_rates,
        ratios={peer: rate / peer_rate for peer, peer_rate in peer_rates.items()},
        adapter_first_token_ms=adapter_first_token_ms,
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in _PERCENTILES if seconds}


def print_table(reports: list[Report]) -> None:
    console = Console(markup=False, highlight=False, width=160)
    levels = "/".join(f"p{p}" for p in _PERCENTILES)
    for device, model in dict.fromkeys((report.device, report.model) for report in reports):
        latencies = (f"First token ms {levels}", f"Per token ms {levels}")
        table = Table("Workload", "Rate", *latencies, "Idle", "Ratio", box=None)
        for report in reports:
            if (report.device, report.model) == (device, model):
                ratios = (f"{r:.2f} x {_PEER_NAMES.get(p, p)}" for p, r in report.ratios.items())
                table.add_row(
                    report.workload,
                    f"{report.rate:,.1f} {report.unit}",
                    " / ".join(f"{ms:,.0f}" for ms in report.first_token_ms.values()),
                    " / ".join(f"{ms:,.1f}" for ms in report.per_token_ms.values()),
                    f"{report.idle_share:.1%}",
                    ", ".join(ratios) or "no figure for this card and model",
                )
        console.print(f"{device}: {model}", table)
    for report in reports:
        for tier, ms in report.adapter_first_token_ms.items():
            console.print(
                f"{report.workload}: first token {ms:.1f} ms with the adapter on the {tier}"
            )
