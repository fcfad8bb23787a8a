"""Prometheus's usual process metrics, for a service that may have several processes."""

from collections.abc import Iterable
from contextlib import suppress

import psutil
from prometheus_client import Metric, ProcessCollector


class ServiceCollector(ProcessCollector):
    """Counts the CPU time and the resident memory of the service's child processes too."""

    def collect(self) -> Iterable[Metric]:
        own = psutil.Process()
        # The time of children that have ended is included, so that the counter never falls.
        seconds, num_bytes = sum(own.cpu_times()[2:4]), 0
        for child in own.children(recursive=True):
            with suppress(psutil.Error):
                seconds += sum(child.cpu_times()[:4])
                num_bytes += child.memory_info().rss
        for metric in super().collect():
            for suffix, more in (("cpu_seconds", seconds), ("resident_memory_bytes", num_bytes)):
                if metric.name.endswith(suffix):
                    metric.samples = [it._replace(value=it.value + more) for it in metric.samples]
            yield metric
