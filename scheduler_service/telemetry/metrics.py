"""The scheduler's Prometheus metrics."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from octavo_api.auth.authenticator import Authenticator
from octavo_api.http.hosts import HostPolicy
from octavo_api.rpc.transport import worker_name
from octavo_api.runtime.buckets import LATENCY_BUCKETS
from octavo_api.runtime.process_metrics import ServiceCollector
from octavo_api.v1.executor_pb2 import WorkerStatus
from scheduler_service.telemetry.usage_metrics import UsageMetrics

# Each row has a name, a description and a field of WorkerStatus. Names ending in _total are
# counters.
_WORKER_METRICS = (
    ("worker_up", "1 while the worker is leased.", "is_live"),
    ("sequences_running", "Sequences that hold KV blocks.", "num_running"),
    ("sequences_waiting", "Sequences that wait for room.", "num_waiting"),
    ("steps_total", "Steps finished.", "num_steps"),
    ("step_tokens_total", "Tokens computed, of prompts and outputs.", "num_step_tokens"),
    ("step_encoder_tokens_total", "Tokens that the encoder computed.", "num_encoder_tokens"),
    ("output_tokens_total", "Tokens generated.", "num_new_tokens"),
    ("draft_tokens_total", "Drafts verified.", "num_draft_tokens"),
    ("accepted_draft_tokens_total", "Drafts accepted.", "num_accepted_draft_tokens"),
    ("busy_seconds_total", "Time that the device spent in steps.", "busy_seconds"),
    ("preemptions_total", "Times that a sequence gave up its blocks.", "num_preemptions"),
    ("kv_blocks", "Blocks on the device.", "kv_cache.max_num_blocks"),
    ("kv_used_blocks", "Blocks that a sequence, step or pin holds.", "kv_cache.used_num_blocks"),
    ("kv_cached_blocks", "Blocks that can serve as a prefix.", "num_cached_blocks"),
    ("kv_pinned_blocks", "Blocks that pins hold.", "kv_cache.pinned_blocks"),
    ("kv_host_blocks", "Blocks on the host.", "kv_cache.max_host_blocks"),
    ("kv_host_cached_blocks", "Host blocks that hold a prefix.", "kv_cache.cached_host_blocks"),
    ("kv_offloaded_blocks_total", "Blocks copied to the host.", "kv_cache.offloaded_blocks"),
    ("kv_onboarded_blocks_total", "Blocks copied back.", "kv_cache.onboarded_blocks"),
    ("kv_loaded_blocks_total", "Blocks that the connector loaded.", "kv_cache.loaded_blocks"),
    ("kv_saved_blocks_total", "Blocks that the connector saved.", "kv_cache.saved_blocks"),
    ("cross_kv_blocks", "Blocks for cross-attention.", "cross_kv_cache.max_num_blocks"),
    ("cross_kv_used_blocks", "Those that are held.", "cross_kv_cache.used_num_blocks"),
    ("adapters_in_use", "Adapters that open requests use.", "adapter_cache.num_held"),
)
# These rows have the same form, with fields of AdapterTierStatus.
_TIER_METRICS = (
    ("adapters_resident", "Adapters in a cache.", "num_adapters"),
    ("adapter_pages", "Pages in a cache.", "num_pages"),
    ("adapter_free_pages", "Pages that hold no adapter.", "num_free_pages"),
    ("adapter_loads_total", "Adapters loaded into a cache.", "num_loads"),
)
_TOKENS_PER_STEP_BUCKETS = (1, 1.1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 16)


class BatchHistogram(Histogram):
    def observe_many(self, value: float, count: int) -> None:
        """Equals `count` calls of `observe`, which would cost more than a short input does."""
        self._sum.inc(value * count)
        self._buckets[bisect_left(self._upper_bounds, value)].inc(count)


class Metrics:
    """The registry of metrics. Use it only on the event loop."""

    def __init__(self, statuses: Callable[[], list[WorkerStatus]]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        registry.register(_Collecting(lambda: _of_workers(statuses())))
        self.usage = UsageMetrics()
        registry.register(self.usage)
        ServiceCollector("octavo_scheduler", registry=registry)
        own: dict[str, Any] = {"namespace": "octavo", "registry": registry}

        def seconds(name: str, meaning: str) -> BatchHistogram:
            return BatchHistogram(f"{name}_seconds", meaning, buckets=LATENCY_BUCKETS, **own)

        self.queue = seconds("queue", "From a request's arrival to its first step.")
        self.first_token = seconds("first_token", "From a request's arrival to its first token.")
        self.per_token = seconds("per_token", "A request's mean time for each later token.")
        self.request = seconds("request", "From a request's arrival to its last token.")
        self.tokens_per_step = Histogram(
            "tokens_per_step",
            "A request's mean tokens for a sequence in a step.",
            buckets=_TOKENS_PER_STEP_BUCKETS,
            **own,
        )
        self.requests = Counter("requests", "Requests that ended.", ["outcome"], **own)
        self.open_requests = Gauge("open_requests", "Queued, running or unread.", **own)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens in prompts.", **own)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens that were cached.", **own)
        self.encoder_tokens = Counter("encoder_tokens", "Tokens in encoders' inputs.", **own)
        self.cached_encoder_tokens = Counter(
            "cached_encoder_tokens", "Those whose cross-attention blocks were cached.", **own
        )

    def text(self, names: Sequence[str] = ()) -> str:
        """Returns the samples with these names, or all samples, in Prometheus's format."""
        registry = self._registry
        return generate_latest(registry.restricted_registry(names) if names else registry).decode()

    async def listen(
        self, host: str, port: int, authenticator: Authenticator, hosts: HostPolicy
    ) -> str:
        """Serves the metrics over HTTP to the callers that may see them, and returns the URL."""
        # aiohttp is slow to import, and most schedulers do without it.
        from scheduler_service.telemetry.metrics_port import serve_metrics

        return await serve_metrics(self.text, host, port, authenticator, hosts)


class _Collecting(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


def _of_workers(workers: list[WorkerStatus]) -> Iterator[Metric]:
    whole = [([worker_name(index, worker.address)], worker) for index, worker in enumerate(workers)]
    tiers = [
        ([*labels, tier], getattr(worker.adapter_cache, tier))
        for labels, worker in whole
        for tier in ("host", "device")
    ]
    for table, labels, sources in (
        (_WORKER_METRICS, ["worker"], whole),
        (_TIER_METRICS, ["worker", "tier"], tiers),
    ):
        for name, meaning, field in table:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"octavo_{name}", meaning, labels=labels)
            for values, source in sources:
                family.add_metric(values, attrgetter(field)(source))
            yield family
