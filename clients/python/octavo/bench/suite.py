"""Starts each server once, and runs its workloads."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from octavo.bench.adapters import first_token_ms, register_adapters
from octavo.bench.driver import Driver
from octavo.bench.event_reader import EventReader
from octavo.bench.peers import STANDARD_PEERS, PeerResult, Setup, read_peers
from octavo.bench.prompt_file import check_prompts
from octavo.bench.report import Report
from octavo.bench.shapes import SHAPE_SETTINGS, STANDARD_SHAPE, Shape
from octavo.bench.timing import Timer
from octavo.bench.turns import Turns, pool_settings, without_host_pool
from octavo.bench.vocabulary import write_tokenizer
from octavo.bench.workloads import BenchError, Job, Workload
from octavo.client.model_kind import ModelKind
from octavo.client.request import Options
from octavo.client.sync_client import Client
from octavo.io.terminal import echo
from octavo.launcher import LocalServer

if TYPE_CHECKING:
    from octavo.bench.baseline import TransformersBaseline

_NUM_PROBES = 3
_PROBE_TOKENS = 128


def run_suite(
    workloads: list[Workload],
    model: str | Shape | None,
    server: str | None,
    num_runs: int,
    settings: dict[str, Any],
    peer_file: Path | None = None,
) -> Iterator[Report]:
    peers = read_peers(peer_file or STANDARD_PEERS)
    # Workloads share a server if they need the same model and settings.
    by_server: dict[tuple[str | Shape, frozenset[tuple[str, Any]]], list[Workload]] = {}
    # `chat` goes first, since others are compared with it, and those with adapters go last.
    for workload in sorted(workloads, key=lambda w: (w.name != "chat", bool(w.adapter_ranks))):
        pools = pool_settings(workload, settings) if workload.num_later_turns else {}
        if workload.is_over_http and server:
            raise BenchError(f"{workload.name} needs a gateway: give --url, and not --server")
        if workload.is_compared_with_transformers and isinstance(model, Shape):
            raise BenchError(f"{workload.name} needs real weights: give --model, and not --shape")
        # The gateway then has room for the workload, and refuses more.
        room = {"max_http_requests": workload.num_requests} if workload.overload else {}
        own = {**workload.settings, **pools, **room, **settings}
        hashable = frozenset((k, tuple(v) if isinstance(v, list) else v) for k, v in own.items())
        own_model = model or workload.model or STANDARD_SHAPE
        by_server.setdefault((own_model, hashable), []).append(workload)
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
                over_http = _http_driver(runner, address, url) if url else driver
                launched = None if server else name
                bench = _Bench(client, driver, over_http, num_runs, settings, launched, peers)
                if peer_file and not bench.peers:
                    warning = f"warning: {peer_file} has no result for {bench.setup}"
                    echo(warning, file=sys.stderr)
                checked = [bench.check(workload) for workload in chosen]
                try:
                    for workload in checked:
                        for report in bench.measure(workload, chat_rate):
                            if workload.name == "chat" and not report.arrival_rate:
                                chat_rate = report.rate
                            yield report
                finally:
                    for adapter in bench.adapters if server else ():
                        client.remove_adapter(adapter)


@contextmanager
def serving(
    model: str | Shape | None, server: str | None, settings: dict[str, Any], has_text: bool
) -> Iterator[tuple[str, str | None]]:
    """Yield the gRPC address and the URL of the given server, or of one that is started."""
    if server:
        yield server, None
        return
    model = model or STANDARD_SHAPE
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(model, Shape):
            (Path(folder) / "config.json").write_text(model.config_json, "utf-8")
            if has_text and model.vocab_size:
                write_tokenizer(Path(folder), model.vocab_size)
            model, settings = folder, SHAPE_SETTINGS | settings
        started = time.perf_counter()
        with LocalServer(model, **settings) as local:
            _report_launch(local.address, time.perf_counter() - started)
            yield local.address, local.url


def device_name(client: Client) -> str:
    return next(worker.device_name for worker in client.status().workers if worker.is_live)


def _report_launch(address: str, seconds: float) -> None:
    times = []
    with Client(address) as client:
        info = client.model_info()
        length = min(_PROBE_TOKENS, info.max_model_len // 2)
        options: Options = {"max_tokens": min(length, 8), "ignore_eos": True}
        if (kind := ModelKind.of(info)) is ModelKind.EMBEDDINGS:
            options = {"embedding": True}
        elif kind is ModelKind.SCORES:
            options = {"scores": True}
        for token_id in range(_NUM_PROBES):
            started = time.perf_counter()
            client.generate([token_id] * length, **options)
            times.append(f"{1000 * (time.perf_counter() - started):.0f}")
    print(
        f"ready in {seconds:.1f} s; the first requests took {', '.join(times)} ms", file=sys.stderr
    )


def _http_driver(runner: asyncio.Runner, address: str, url: str) -> Driver:
    # aiohttp is imported late, because it would slow the start of every command.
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
        launched: str | Shape | None,
        peers: list[PeerResult],
    ) -> None:
        """`launched` is the model's name if the benchmark started the server itself."""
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
        num_workers = sum(worker.is_live for worker in client.status().workers)
        num_devices = num_workers * max(len(info.world_config.device_ids), 1)
        name = launched.name if isinstance(launched, Shape) else launched or info.model
        self.setup = Setup(self._card, num_devices, name, info.dtype, weights, kv)
        self.peers = [result for result in peers if result.setup == self.setup]

    def check(self, workload: Workload) -> Workload:
        """Return the workload as this server can run it, or raise before any other has run."""
        only_embeds = ModelKind.of(self._info) is ModelKind.EMBEDDINGS
        if only_embeds != workload.options.get("embedding", False):
            kind = "generates text" if only_embeds else "gives embeddings"
            raise BenchError(f"{workload.name} needs a model that {kind}")
        if workload.file_jobs:
            check_prompts(self._client, workload.file_jobs)
        if workload.needs_tokenizer and not self._info.has_tokenizer:
            raise BenchError(f"{workload.name} needs a model with a tokenizer")
        if workload.num_later_turns:
            Turns(self._client, self._driver, workload).check()
        return workload.within_context(self._info.max_model_len)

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
            yield from timer.reports(lambda: self._compare(timer, warm_up, chat_rate))

    def _compare(self, timer: Timer, warm_up: list[Job], chat_rate: float | None) -> Report:
        workload = timer.workload
        baseline = self._baseline() if workload.is_compared_with_transformers else None
        if baseline:
            baseline.time_run(warm_up)
        runs, baseline_seconds = [], []
        for index in range(self._num_runs):
            runs.append(timer.run(index))
            if baseline:
                baseline_seconds.append(baseline.time_run([*workload.jobs(self._info.vocab_size)]))
        report = timer.summarize(runs)
        results = [it for it in self.peers if workload.name in it.rates and not workload.is_altered]
        peers = {result.peer: result.rates[workload.name] for result in results}
        if baseline_seconds:
            peers["transformers"] = report.num_output_tokens / min(baseline_seconds)
        if workload.is_compared_with_chat and chat_rate:
            peers["chat"] = chat_rate
        probes = {}
        if workload.adapter_tier == "host":
            probes = first_token_ms(self._client, self._driver, workload)
        ratios = {peer: report.rate / peer_rate for peer, peer_rate in peers.items()}
        return replace(
            report,
            peer_rates=peers,
            ratios=ratios,
            peer_notes={result.peer: result.note for result in results if result.note},
            adapter_first_token_ms=probes,
        )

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
        # This is imported late, because it brings in torch.
        from octavo.bench.baseline import TransformersBaseline

        device = "cpu" if self._card == "CPU" else "cuda"
        return TransformersBaseline(self._info.model, self._revision, self._info.dtype, device)
