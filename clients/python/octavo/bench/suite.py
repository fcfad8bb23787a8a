"""Starts each server once, and runs its workloads."""

import asyncio
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvloop

from octavo.bench import workloads as standard
from octavo.bench.adapters import first_token_ms, register_adapters
from octavo.bench.driver import Driver, Run
from octavo.bench.report import Report, summarize
from octavo.bench.workloads import Workload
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
) -> Iterator[Report]:
    # By model and settings.
    by_server: dict[tuple[str | None, frozenset[tuple[str, Any]]], list[Workload]] = {}
    # `chat` goes first: others are compared with it, and it runs before any adapter is loaded.
    for workload in sorted(workloads, key=lambda workload: workload.name != "chat"):
        own = {**workload.capacities, **settings}
        hashable = frozenset((k, tuple(v) if isinstance(v, list) else v) for k, v in own.items())
        by_server.setdefault((model or workload.model, hashable), []).append(workload)
    reports: list[Report] = []
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for (name, items), chosen in by_server.items():
            with _serving(name, server, dict(items)) as address, Client(address) as client:
                driver, is_standard = Driver(runner, address), not name and not server
                bench = _Bench(client, driver, num_runs, settings, is_standard)
                try:
                    for workload in chosen:
                        reports.append(bench.measure(workload, reports))
                        yield reports[-1]
                finally:
                    for adapter in bench.adapters if server else ():
                        client.remove_adapter(adapter)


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


class _Bench:
    def __init__(
        self,
        client: Client,
        driver: Driver,
        num_runs: int,
        settings: dict[str, Any],
        is_standard: bool,
    ) -> None:
        self.adapters: set[str] = set()
        self._client = client
        self._driver = driver
        self._num_runs = num_runs
        self._revision = settings.get("revision")
        self._info = info = client.model_info()
        self._card = next(w.device_name for w in client.status().workers if w.is_live)
        self._model = f"{standard.STANDARD_NAME if is_standard else info.model} in {info.dtype}"
        self._has_references = is_standard and info.dtype == standard.STANDARD_SETTINGS["dtype"]

    def measure(self, workload: Workload, earlier: list[Report]) -> Report:
        if workload.adapter_ranks:
            self.adapters.update(register_adapters(self._client, self._driver, workload))
        runs, baseline_seconds = self._time_runs(workload)
        num_tokens = sum(
            workload.prefix_tokens + own if workload.counts_prompt_tokens else num_output_tokens
            for own, num_output_tokens in workload.lengths
        )
        reference = workload.references.get(self._card) if self._has_references else None
        peers: dict[str, float] = dict(reference._asdict()) if reference else {}
        if baseline_seconds:
            peers["transformers"] = num_tokens / min(baseline_seconds)
        if workload.is_compared_with_chat:
            peers |= {r.workload: r.rate for r in earlier if r.workload == "chat"}
        probes = {}
        if workload.adapter_tier == "host":
            probes = first_token_ms(self._client, self._driver, workload)
        return summarize(workload, self._model, self._card, num_tokens, runs, peers, probes)

    def _time_runs(self, workload: Workload) -> tuple[list[Run], list[float]]:
        """Ours, and in turn with them the seconds that transformers takes for the same jobs."""
        info = self._info
        first_jobs = workload.jobs(info.vocab_size)[:_WARM_UP_REQUESTS]
        warm_up = [job._replace(num_output_tokens=_WARM_UP_TOKENS) for job in first_jobs]
        self._driver.time_run(warm_up)
        baseline = None
        if workload.is_compared_with_transformers:
            # Imported late: it brings in torch.
            from octavo.bench.baseline import TransformersBaseline

            device = "cpu" if self._card == "CPU" else "cuda"
            baseline = TransformersBaseline(info.model, self._revision, info.dtype, device)
            baseline.time_run(warm_up)
        runs, baseline_seconds = [], []
        for index in range(self._num_runs):
            jobs = workload.jobs(info.vocab_size)
            runs.append(self._driver.time_run(jobs))
            print(
                f"{workload.name}: run {index + 1} took {runs[-1].seconds:.2f} s", file=sys.stderr
            )
            if baseline:
                baseline_seconds.append(baseline.time_run(jobs))
        return runs, baseline_seconds
