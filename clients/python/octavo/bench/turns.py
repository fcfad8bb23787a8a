"""Sizes the KV pools for `turns`, and measures what KV offloading gains there."""

import statistics
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from octavo.bench.driver import Driver, Run
from octavo.bench.shapes import STANDARD_KV_BYTES_PER_TOKEN
from octavo.bench.workloads import BenchError, Job, Workload, random_ids
from octavo.client.request import Options
from octavo.client.sync_client import Client
from octavo.io.terminal import echo
from octavo_api.settings.kv import KvPoolSettings

_DEVICE_SHARE = 4
# The host pool has room to spare for the partial blocks that each turn leaves behind.
_HOST_SLACK = 1.05
_MAX_PROBES = 5
# This priority is below kv_offload_min_priority, so evicted blocks never reach the host pool.
_NEVER_OFFLOADED: Options = {"retention_ranges": [(0, None, 0, 0)], "decode_retention": (0, 0)}


def pool_settings(workload: Workload, settings: Mapping[str, Any]) -> dict[str, int]:
    """Size the device pool for a quarter of the conversations, and the host pool for all."""
    tokens_per_block = settings.get("tokens_per_block", KvPoolSettings.tokens_per_block)
    num_blocks = -(-workload.max_length // tokens_per_block)
    all_tokens = workload.num_requests * num_blocks * tokens_per_block
    own = {
        "max_model_len": workload.max_length,
        "kv_host_bytes": int(_HOST_SLACK * all_tokens * STANDARD_KV_BYTES_PER_TOKEN),
    }
    if not settings.keys() & {"kv_max_tokens", "kv_memory_fraction"}:
        own["kv_blocks"] = max(workload.num_requests // _DEVICE_SHARE, 1) * num_blocks
    return own


def without_host_pool(workload: Workload) -> Workload:
    return replace(workload, options=workload.options | _NEVER_OFFLOADED)


class Turns:
    def __init__(self, client: Client, driver: Driver, workload: Workload) -> None:
        self._client = client
        self._driver = driver
        self._workload = workload
        self._info = client.model_info()

    def check(self) -> None:
        caches = [worker.kv_cache for worker in self._client.status().workers if worker.is_live]
        if not all(cache.max_host_blocks for cache in caches):
            raise BenchError(f"{self._workload.name} needs a server with --kv-host-bytes")

    def rate_without_host_pool(self) -> float:
        """Make only one run, because recomputing every turn is slow."""
        workload, before = without_host_pool(self._workload), self._onboarded()
        run = self._driver.time_run(workload, workload.jobs(self._info.vocab_size))
        echo(f"{workload.name} without the host pool took {run.seconds:.2f} s", file=sys.stderr)
        if self._onboarded()[0] > before[0]:
            raise BenchError("blocks of priority 0 were onboarded: raise --kv-offload-min-priority")
        return run.num_output_tokens / run.seconds

    def onboarding(self, last: Run, is_local: bool) -> dict[str, float]:
        """Ask again for the first openings of the last run, which it left on the host."""
        size = self._workload.lengths[0][0] - self._workload.turn_tokens
        count = min(_MAX_PROBES, self._workload.num_requests // 2)
        from_host, num_bytes, seconds = [], 0.0, 0.0
        for job in islice(last.jobs, count):
            before = self._onboarded()
            waited = self._first_token(self._workload, [*job.prompt[:size]], last.tenant)
            more_bytes, more_seconds = np.subtract(self._onboarded(), before).tolist()
            if more_seconds:
                from_host.append(waited)
                num_bytes, seconds = num_bytes + more_bytes, seconds + more_seconds
        if not from_host:
            return {}
        cold = without_host_pool(self._workload)
        computed = [self._first_token(cold, self._random(size), "") for _ in from_host]
        figures = {
            "prefix_tokens": size,
            "first_token_ms": 1000 * statistics.median(from_host),
            "computed_first_token_ms": 1000 * statistics.median(computed),
            "bytes_per_second": num_bytes / seconds,
        }
        if is_local:
            figures["copy_bytes_per_second"] = self._copy_rate()
        return figures

    def _first_token(self, workload: Workload, prefix: list[Any], tenant: str) -> float:
        job = Job(prefix + self._random(1), 1)
        return self._driver.time_run(workload, [job], tenant=tenant).first_token_seconds[0]

    def _random(self, count: int) -> list[int]:
        return random_ids(count, self._info.vocab_size)

    def _onboarded(self) -> tuple[float, float]:
        """Return the bytes and seconds so far, taking the mean block size of the cache groups."""
        caches = [worker.kv_cache for worker in self._client.status().workers if worker.is_live]
        num_bytes = sum(c.onboarded_blocks * c.allocated_bytes / c.max_num_blocks for c in caches)
        return num_bytes, sum(cache.onboard_seconds for cache in caches)

    def _copy_rate(self) -> float:
        """Measure in another process, so that no CUDA context is left for the next server."""
        device_ids = self._info.world_config.device_ids
        device = f"cuda:{device_ids[0]}" if device_ids else "cpu"
        command = [sys.executable, "-P", "-m", "octavo.bench.copy_rate", device]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if result.returncode:
            raise BenchError("the host-to-device copy rate could not be measured")
        return float(result.stdout)
