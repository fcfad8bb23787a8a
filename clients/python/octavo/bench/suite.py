"""Starts each server once, and runs its workloads."""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from octavo.bench import workloads as standard
from octavo.bench.adapters import first_token_ms, register_adapters
from octavo.bench.driver import Driver
from octavo.bench.event_reader import EventReader
from octavo.bench.prompt_file import check_prompts
from octavo.bench.report import Report
from octavo.bench.timing import Timer
from octavo.bench.turns import Turns, pool_settings, without_host_pool
from octavo.bench.vocabulary import write_tokenizer
from octavo.bench.workloads import BenchError, Job, Workload
from octavo.client.sync_client import Client
from octavo.launcher import LocalServer

if TYPE_CHECKING:
    from octavo.bench.baseline import TransformersBaseline

_NUM_PROBES = 3
_PROBE_TOKENS = 128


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
        if workload.is_over_http and server:
            raise BenchError(f"{workload.name} needs a gateway: give --url, and not --server")
        # The gateway then has room for the workload, and refuses more.
        room = {"max_http_requests": workload.num_requests} if workload.overload else {}
        own = {**workload.capacities, **pools, **room, **settings}
        hashable = frozenset((k, tuple(v) if isinstance(v, list) else v) for k, v in own.items())
        by_server.setdefault((model or workload.model, hashable), []).append(workload)
    chat_rate = None
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for (name, items), chosen in by_server.items():
            has_text = any(workload.needs_tokenizer for workload in chosen)
            own = {**dict(items), "gateway": any(workload.is_over_http for workload in chosen)}
            with (
                serving(name, server, own, has_text) as (address, url),
                Client(address) as client,
            ):
                driver = Driver(runner, address)
                launched = None if server else name or standard.STANDARD_NAME
                over_http = _http_driver(runner, address, url) if url else driver
                bench = _Bench(client, driver, over_http, num_runs, settings, launched)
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
def serving(
    model: str | None, server: str | None, settings: dict[str, Any], has_text: bool
) -> Iterator[tuple[str, str | None]]:
    if server:
        yield server, None
        return
    model = model or standard.STANDARD_NAME
    with tempfile.TemporaryDirectory() as folder:
        if shape := standard.SHAPES.get(model):
            model = folder
            (Path(folder) / "config.json").write_text(json.dumps(shape))
            if has_text:
                write_tokenizer(Path(folder), standard.STANDARD_VOCAB_SIZE)
            settings = standard.STANDARD_SETTINGS | settings
        started = time.perf_counter()
        with LocalServer(model, **settings) as local:
            _report_launch(local.address, time.perf_counter() - started)
            yield local.address, local.url


def device_name(client: Client) -> str:
    return next(worker.device_name for worker in client.status().workers if worker.is_live)


def _report_launch(address: str, seconds: float) -> None:
    times = []
    with Client(address) as client:
        length = min(_PROBE_TOKENS, client.model_info().max_model_len // 2)
        for token_id in range(_NUM_PROBES):
            started = time.perf_counter()
            client.generate([token_id] * length, max_tokens=min(length, 8), ignore_eos=True)
            times.append(f"{1000 * (time.perf_counter() - started):.0f}")
    print(
        f"ready in {seconds:.1f} s; the first requests took {', '.join(times)} ms", file=sys.stderr
    )


def _http_driver(runner: asyncio.Runner, address: str, url: str) -> Driver:
    # aiohttp would slow the start of every command.
    from octavo.bench.over_http import HttpDriver

    return HttpDriver(runner, address, url, None)


class _Bench:
    def __init__(
        self,
        client: Client,
        driver: Driver,
        over_http: Driver,
        num_runs: int,
        settings: dict[str, Any],
        launched: str | None,
    ) -> None:
        """`launched` names the model, unless the server is someone else's."""
        self.adapters: set[str] = set()
        self._client = client
        self._driver = driver
        self._over_http = over_http
        self._num_runs = num_runs
        self._is_local = launched is not None
        self._revision = settings.get("revision")
        self._info = info = client.model_info()
        self._card = device_name(client)
        weights, kv = info.model_config.quantization, info.model_config.kv_dtype
        self._model = f"{launched or info.model} in {info.dtype}"
        self._model += f", {weights}" * bool(weights) + f", {kv} KV" * bool(kv)
        is_standard = launched == standard.STANDARD_NAME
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
        workload.require_context(self._info.max_model_len)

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
        driver = self._over_http if workload.is_over_http else self._driver
        vocab_size = self._info.vocab_size
        timer = Timer(driver, workload, vocab_size, self._num_runs, self._model, self._card)
        if workload.num_later_turns:
            # Blocks of a higher priority would crowd out those of the run without the host pool.
            timer.warm_up(without_host_pool(workload))
            yield from timer.reports(lambda: self._measure_turns(timer))
        else:
            warm_up = timer.warm_up(workload)
            yield from timer.reports(lambda: self._measure_at_once(timer, warm_up, chat_rate))

    def _measure_at_once(self, timer: Timer, warm_up: list[Job], chat_rate: float | None) -> Report:
        workload = timer.workload
        baseline = self._baseline() if workload.is_compared_with_transformers else None
        if baseline:
            baseline.time_run(warm_up)
        runs, baseline_seconds = [], []
        for index in range(self._num_runs):
            runs.append(timer.run(index))
            if baseline:
                baseline_seconds.append(baseline.time_run(workload.jobs(self._info.vocab_size)))
        report = timer.summarize(runs)
        peers = self._references(workload)
        if baseline_seconds:
            peers["transformers"] = report.num_output_tokens / min(baseline_seconds)
        if workload.is_compared_with_chat and chat_rate:
            peers["chat"] = chat_rate
        probes = {}
        if workload.adapter_tier == "host":
            probes = first_token_ms(self._client, self._driver, workload)
        ratios = {peer: report.rate / peer_rate for peer, peer_rate in peers.items()}
        return replace(report, peer_rates=peers, ratios=ratios, adapter_first_token_ms=probes)

    def _references(self, workload: Workload) -> dict[str, float]:
        """Only those that were measured with the same kind of quantisation."""
        if not (self._has_references and (reference := workload.references.get(self._card))):
            return {}
        weights, kv = self._info.model_config.quantization, self._info.model_config.kv_dtype
        if not (weights or kv):
            return {"vllm": reference.vllm, "floor": reference.floor}
        is_alike = weights.startswith("FP8") and kv == "fp8" and reference.vllm_fp8
        return {"vllm": reference.vllm_fp8} if is_alike else {}

    def _measure_turns(self, timer: Timer) -> Report:
        turns = Turns(self._client, self._driver, timer.workload)
        rate_without = turns.rate_without_host_pool()
        runs = timer.runs()
        report = timer.summarize(runs)
        return replace(
            report,
            peer_rates={"no host pool": rate_without},
            ratios={"no host pool": report.rate / rate_without},
            onboarding=turns.onboarding(runs[-1], self._is_local),
        )

    def _baseline(self) -> "TransformersBaseline":
        # Imported late: it brings in torch.
        from octavo.bench.baseline import TransformersBaseline

        device = "cpu" if self._card == "CPU" else "cuda"
        return TransformersBaseline(self._info.model, self._revision, self._info.dtype, device)
