"""Sums what a worker will hold in host memory, against what it may have."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import psutil

from gpu_worker.runner.runner import Runner
from octavo_api.runtime.process import StartupError
from octavo_api.runtime.resources import memory_limit
from octavo_api.settings.core import AdapterSettings

_KV_HOST = "the KV host pool (--kv-host-bytes)"
_STREAMED = "the streamed weights so far (--gpu-weights-percent)"
_ADAPTER_HOST = "the adapter host cache (--peft-host-cache-size)"
# By default the adapter host cache takes at most this share of what the other parts leave. The rest
# is for requests' buffers and for the scheduler.
_MAX_DEFAULT_SHARE = 0.8

logger = logging.getLogger(__name__)


class HostBudget:
    def __init__(self, settings: AdapterSettings, kv_host_bytes: int, num_workers: int) -> None:
        """`num_workers` share the limit equally. Each of a worker's ranks counts as one."""
        self._settings = settings
        self._kv_host_bytes = kv_host_bytes
        self._num_workers = num_workers
        limit_bytes, self._owner = memory_limit()
        self._max_bytes = limit_bytes // num_workers

    def check_settings(self) -> None:
        """Refuses settings that are known not to fit before the model loads."""
        adapter_bytes = self._settings.peft_host_cache_size or 0
        is_used = self._settings.adapters and not self._settings.peft_num_host_module_layer
        self._check(self._known_parts() | {_ADAPTER_HOST: adapter_bytes * is_used})

    def check_streamed(self, num_bytes: int) -> None:
        """Refuses streamed weights that do not fit, while the model is still loading.

        The resident size is left out, because until then it includes the mapped weight files.
        """
        self._check({_STREAMED: num_bytes, _KV_HOST: self._kv_host_bytes})

    def fit(self, runner: Runner) -> int:
        """Return the bytes that the worker may come to hold, apart from a growing KV host pool.

        Call it before any host cache is made. It may shrink a default adapter host cache.
        """
        parts, lora = self._known_parts(), runner.lora
        # On a CPU these are not resident until they are written.
        if not runner.groups[0].pool.is_cuda:
            parts["the KV pools (--kv-blocks)"] = sum(group.pool.nbytes for group in runner.groups)
            snapshots = (group.pool for group in runner.listed_groups[len(runner.groups) :])
            parts["the state snapshots (--state-snapshots)"] = sum(it.nbytes for it in snapshots)
            states = runner.slot_pools
            parts["the recurrent state (--max-batch-size)"] = sum(pool.nbytes for pool in states)
            if lora:
                name = "the adapter device cache (--peft-device-cache-percent)"
                num_lent = lora.limits.lent.num_pages if lora.limits.lent else 0
                parts[name] = lora.pool.pages[num_lent:].nbytes
        if lora:
            page_bytes = lora.pool.pages[0].nbytes
            left_bytes = self._max_bytes - sum(parts.values())
            num_pages = max(int(_MAX_DEFAULT_SHARE * left_bytes) // page_bytes, 1)
            is_set = (
                self._settings.peft_host_cache_size or self._settings.peft_num_host_module_layer
            )
            if not is_set and num_pages < lora.limits.num_host_pages:
                lora.limits = replace(lora.limits, num_host_pages=num_pages)
                logger.info("adapter host cache: cut to %s to fit", _gib(num_pages * page_bytes))
            parts[_ADAPTER_HOST] = lora.limits.num_host_pages * page_bytes
        self._check(parts)
        return sum(parts.values())

    def _known_parts(self) -> dict[str, int]:
        resident_bytes = psutil.Process().memory_info().rss
        return {"what the process holds": resident_bytes, _KV_HOST: self._kv_host_bytes}

    def _check(self, parts: Mapping[str, int]) -> None:
        if (total := sum(parts.values())) <= self._max_bytes:
            return
        terms = " + ".join(f"{_gib(size)} for {name}" for name, size in parts.items() if size)
        share = f" for each of {self._num_workers} workers" if self._num_workers > 1 else ""
        raise StartupError(
            f"host memory is too small: {terms} = {_gib(total)}, "
            f"and the {self._owner} has {_gib(self._max_bytes)}{share}"
        )


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
