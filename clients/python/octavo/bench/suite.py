"""Starts each model once, and runs its workloads."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvloop

from octavo.bench import workloads as standard
from octavo.bench.driver import time_run
from octavo.bench.report import Report, summarize
from octavo.bench.workloads import Job, Workload
from octavo.client import Client
from octavo.launcher import LocalServer

_WARM_UP_REQUESTS = 8
_WARM_UP_TOKENS = 8


def run_suite(
    workloads: list[Workload],
    model: str | None,
    server: str | None,
    num_runs: int,
    settings: dict[str, Any],
) -> list[Report]:
    by_model: dict[str | None, list[Workload]] = {}
    for workload in workloads:
        by_model.setdefault(None if server else model or workload.model, []).append(workload)
    reports = []
    for name, chosen in by_model.items():
        with _serving(name, server, settings) as address:
            is_standard = not name and not server
            for workload in chosen:
                reports.append(_measure(workload, address, num_runs, settings, is_standard))
    return reports


@contextmanager
def _serving(model: str | None, server: str | None, settings: dict[str, Any]) -> Iterator[str]:
    if server:
        yield server
        return
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            (Path(folder) / "config.json").write_text(json.dumps(standard.STANDARD_CONFIG))
            settings = standard.STANDARD_SETTINGS | settings
        with LocalServer(model or folder, **settings) as local:
            yield local.address


def _measure(
    workload: Workload, address: str, num_runs: int, settings: dict[str, Any], is_standard: bool
) -> Report:
    with Client(address) as client:
        info = client.model_info()
        workers = [worker for worker in client.status().workers if worker.is_live]
    card = workers[0].device_name
    jobs = workload.jobs(info.vocab_size)
    warm_up = [Job(job.prompt, _WARM_UP_TOKENS) for job in jobs[:_WARM_UP_REQUESTS]]
    uvloop.run(time_run(address, warm_up))
    baseline = None
    if workload.is_compared_with_transformers:
        # Imported late: it brings in torch.
        from octavo.bench.baseline import TransformersBaseline

        device = "cpu" if card == "CPU" else "cuda"
        baseline = TransformersBaseline(info.model, settings.get("revision"), info.dtype, device)
        baseline.time_run(warm_up)

    runs, baseline_seconds = [], []
    for index in range(num_runs):
        jobs = workload.jobs(info.vocab_size)
        runs.append(uvloop.run(time_run(address, jobs)))
        print(f"{workload.name}: run {index + 1} took {runs[-1].seconds:.2f} s", file=sys.stderr)
        if baseline:
            baseline_seconds.append(baseline.time_run(jobs))

    num_tokens = sum(
        len(job.prompt) if workload.counts_prompt_tokens else job.num_output_tokens for job in jobs
    )
    is_comparable = is_standard and info.dtype == standard.STANDARD_SETTINGS["dtype"]
    reference = workload.references.get(card) if is_comparable else None
    peers: dict[str, float] = dict(reference._asdict()) if reference else {}
    if baseline_seconds:
        peers["transformers"] = num_tokens / min(baseline_seconds)
    model = standard.STANDARD_NAME if is_standard else info.model
    return summarize(workload, f"{model} in {info.dtype}", card, num_tokens, runs, peers)
