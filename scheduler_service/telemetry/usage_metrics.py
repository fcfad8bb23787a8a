"""Prometheus counters by tenant and adapter, with a bounded number of series."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from scheduler_service.usage.accounting import Counts
from scheduler_service.usage.meter import OTHER

MAX_PAIRS = 1000
IDLE_SECONDS = 3600
_MEANINGS = (
    "Requests that ended.",
    "Tokens in their prompts.",
    "Prompt tokens that were cached.",
    "Tokens that they were sent.",
)


class UsageMetrics(Collector):
    """Once it is full, a new pair replaces one that has long been idle, or counts as "(other)"."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each pair has its counts and the time of its last use. The longest idle comes first.
        self._pairs: OrderedDict[tuple[str, str], tuple[Counts, float]] = OrderedDict()

    def add(self, tenant: str, adapter: str, counts: Counts) -> None:
        pairs, pair, now = self._pairs, (tenant, adapter), self._clock()
        if pair not in pairs and len(pairs) >= MAX_PAIRS:
            _, last_use = next(iter(pairs.values()))
            if now - last_use > IDLE_SECONDS:
                pairs.popitem(last=False)
            else:
                pair = OTHER, OTHER
        before, _ = pairs.pop(pair, (Counts(), now))
        pairs[pair] = before.plus(counts), now

    def collect(self) -> Iterator[Metric]:
        for column, (name, meaning) in enumerate(zip(Counts._fields, _MEANINGS, strict=True)):
            labels = ["tenant", "adapter"]
            family = CounterMetricFamily(f"octavo_usage_{name}", meaning, labels=labels)
            for pair, (counts, _) in self._pairs.items():
                family.add_metric(pair, counts[column])
            yield family
