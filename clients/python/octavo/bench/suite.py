"""Starts each server once, and runs its workloads."""

import asyncio
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from octavo.bench import workloads as standard
from octavo.bench.adapters import first_token_ms, register_adapters
from octavo.bench.driver import BenchError, Driver, Run
from octavo.bench.event_reader import EventReader
from octavo.bench.prompt_file import check_prompts
from octavo.bench.report import Report, summarize
from octavo.bench.turns import Turns, pool_settings, without_host_pool
from octavo.bench.vocabulary import write_tokenizer
from octavo.bench.workloads import Job, Workload
from octavo.client import Client
from octavo.launcher import LocalServer

if TYPE_CHECKING:
    from octavo.bench.baseline import TransformersBaseline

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
    # `chat` goes first: others are compared with it. No adapter is loaded before it is needed.
    for workload in sorted(workloads, key=lambda w: (w.name != "chat", bool(w.adapter_ranks))):
        pools = pool_settings(workload, settings) if workload.num_later_turns else {}
        own = {**workload.capacities, **pools, **settings}
        hashable = frozenset((k, tuple(v) if isinstance(v, list) else v) for k, v in own.items())
        by_server.setdefault((model or workload.model, hashable), []).append(workload)
    chat_rate = None
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for (name, items), chosen in by_server.items():
            has_text = any(workload.needs_tokenizer for workload in chosen)
            with (
                _serving(name, server, dict(items), has_text) as address,
                Client(address) as client,
            ):
                driver, is_standard = Driver(runner, address), not name and not server
                bench = _Bench(client, driver, num_runs, settings, is_standard, not server)
                for workload in chosen:
                    bench.check(workload)
                try:
                    for workload in chosen:
                        for report in bench.measure(workload, chat_rate):
                            if workload.name == "chat" and not report.arrival_rate:
                                chat_rate = report.rate
                            yield report
                finally:
                    for adapter in bench.adapters if server else ():
                        client.remove_adapter(adapter)


@contextmanager
def _serving(
    model: str | None, server: str | None, settings: dict[str, Any], has_text: bool
) -> Iterator[str]:
    if server:
        yield server
        return
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            (Path(folder) / "config.json").write_text(json.dumps(standard.STANDARD_CONFIG))
            if has_text:
                write_tokenizer(Path(folder), standard.STANDARD_VOCAB_SIZE)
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
        is_local: bool,
    ) -> None:
        self.adapters: set[str] = set()
        self._client = client
        self._driver = driver
        self._num_runs = num_runs
        self._is_local = is_local
        self._revision = settings.get("revision")
        self._info = info = client.model_info()
        self._card = next(w.device_name for w in client.status().workers if w.is_live)
        self._model = f"{standard.STANDARD_NAME if is_standard else info.model} in {info.dtype}"
        self._has_references = is_standard and info.dtype == standard.STANDARD_SETTINGS["dtype"]

    def check(self, workload: Workload) -> None:
        """A workload that cannot run is better found before the others than after them."""
        if workload.file_jobs:
            check_prompts(self._client, workload.file_jobs)
            return
        if workload.needs_tokenizer and not self._info.has_tokenizer:
            raise BenchError(f"{workload.name} needs a model with a tokenizer")
        if workload.num_later_turns:
            Turns(self._client, self._driver, workload).check()
        if (length := workload.max_length) > (limit := self._info.max_model_len):
            raise BenchError(f"{workload.name} needs a context of {length}; the limit is {limit}")

    def measure(self, workload: Workload, chat_rate: float | None) -> Iterator[Report]:
        if not workload.has_event_reader:
            yield from self._measure(workload, chat_rate)
            return
        with EventReader(self._driver.server) as reader:
            reports = list(self._measure(workload, chat_rate))
        yield from (replace(report, num_kv_events=reader.num_events) for report in reports)

    def _measure(self, workload: Workload, chat_rate: float | None) -> Iterator[Report]:
        if workload.adapter_ranks:
            self.adapters.update(register_adapters(self._client, self._driver, workload))
        warm_up = _warm_up_jobs(workload, self._info.vocab_size)
        # Blocks of a higher priority would crowd out those of the run without the host pool.
        warming = without_host_pool(workload) if workload.num_later_turns else workload
        self._driver.time_run(warming, warm_up)
        arrivals: list[tuple[float, float | None]] = [(rate, None) for rate in workload.rates]
        if workload.loads or not workload.rates:
            if workload.num_later_turns:
                report = self._measure_turns(workload)
            else:
                report = self._measure_at_once(workload, warm_up, chat_rate)
            yield report
            arrivals += [(load * report.request_rate, load) for load in workload.loads]
        for rate, load in sorted(arrivals, key=lambda arrival: arrival[0]):
            runs = [self._time_run(workload, index, rate) for index in range(self._num_runs)]
            yield summarize(workload, self._model, self._card, runs, rate, load)

    def _measure_at_once(
        self, workload: Workload, warm_up: list[Job], chat_rate: float | None
    ) -> Report:
        baseline = self._baseline() if workload.is_compared_with_transformers else None
        if baseline:
            baseline.time_run(warm_up)
        runs, baseline_seconds = [], []
        for index in range(self._num_runs):
            runs.append(self._time_run(workload, index, None))
            if baseline:
                baseline_seconds.append(baseline.time_run(workload.jobs(self._info.vocab_size)))
        report = summarize(workload, self._model, self._card, runs)
        reference = workload.references.get(self._card) if self._has_references else None
        peers: dict[str, float] = dict(reference._asdict()) if reference else {}
        if baseline_seconds:
            peers["transformers"] = report.num_output_tokens / min(baseline_seconds)
        if workload.is_compared_with_chat and chat_rate:
            peers["chat"] = chat_rate
        probes = {}
        if workload.adapter_tier == "host":
            probes = first_token_ms(self._client, self._driver, workload)
        ratios = {peer: report.rate / peer_rate for peer, peer_rate in peers.items()}
        return replace(report, peer_rates=peers, ratios=ratios, adapter_first_token_ms=probes)

    def _measure_turns(self, workload: Workload) -> Report:
        turns = Turns(self._client, self._driver, workload)
        rate_without = turns.rate_without_host_pool()
        runs = [self._time_run(workload, index, None) for index in range(self._num_runs)]
        report = summarize(workload, self._model, self._card, runs)
        return replace(
            report,
            peer_rates={"no host pool": rate_without},
            ratios={"no host pool": report.rate / rate_without},
            onboarding=turns.onboarding(runs[-1], self._is_local),
        )

    def _time_run(self, workload: Workload, index: int, rate: float | None) -> Run:
        run = self._driver.time_run(workload, workload.jobs(self._info.vocab_size), rate)
        label = workload.name + (f" at {rate:.4g}/s" if rate else "")
        print(f"{label}: run {index + 1} took {run.seconds:.2f} s", file=sys.stderr)
        return run

    def _baseline(self) -> "TransformersBaseline":
        # Imported late: it brings in torch.
        from octavo.bench.baseline import TransformersBaseline

        device = "cpu" if self._card == "CPU" else "cuda"
        return TransformersBaseline(self._info.model, self._revision, self._info.dtype, device)


def _warm_up_jobs(workload: Workload, vocab_size: int) -> list[Job]:
    """A few short requests, and one for each adapter that a file names, which loads it."""
    jobs = workload.shortened(_WARM_UP_REQUESTS).jobs(vocab_size)
    # Reversed, so that an error names the first line that has the adapter.
    by_adapter = {job.adapter: job for job in reversed(workload.file_jobs)}
    return [
        job._replace(num_output_tokens=min(job.num_output_tokens, _WARM_UP_TOKENS), later_turns=())
        for job in (*jobs, *(job for job in by_adapter.values() if job.adapter is not None))
    ]
