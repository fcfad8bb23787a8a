"""Grows the host KV pools beside the steps, as the scheduler finds a use for more blocks."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from gpu_worker.kv.host_pool import HostPool, allocated_bytes
from octavo_api.runtime.resources import free_memory, memory_limit

# Growth leaves this share of the host's memory free, for requests' buffers and other processes.
RESERVED_SHARE = 0.15
_RETRY_SECONDS = 10.0

logger = logging.getLogger(__name__)


class HostGrowth:
    """When memory is short or pinning fails, the pools stay smaller and the worker goes on."""

    def __init__(
        self, pools: Sequence[HostPool], max_bytes: int, other_bytes: Callable[[], int]
    ) -> None:
        """The pools share `max_bytes` with another cache, whose size is `other_bytes()`."""
        self._pools = pools
        self._max_bytes = max_bytes
        self._other_bytes = other_bytes
        self._thread = ThreadPoolExecutor(1, "pin")
        self._job: Future[None] | None = None
        self._retry_time = 0.0

    def sizes(self) -> list[int]:
        return [pool.num_blocks for pool in self._pools]

    def request(self, wanted_blocks: Sequence[int]) -> Future[None] | None:
        """Starts growing each pool to that size, unless it is busy or has just had to stop."""
        if (not self._job or self._job.done()) and time.monotonic() >= self._retry_time:
            self._job = self._thread.submit(self._grow, list(wanted_blocks))
        return self._job

    def _grow(self, wanted_blocks: list[int]) -> None:
        if (device := self._pools[0].device_pool.device).type == "cuda":
            torch.cuda.set_device(device)
        pairs = list(zip(self._pools, wanted_blocks, strict=False))
        # The groups grow in turn, because a prefix is of use only if every group has it.
        while short := [it for it, wanted in pairs if it.num_blocks < min(wanted, it.max_blocks)]:
            pool = min(short, key=lambda it: it.num_blocks / it.max_blocks)
            try:
                self._check_room(pool.slab_bytes)
                pool.add_slab()
            except (MemoryError, OSError, RuntimeError) as error:
                if not self._retry_time:
                    gib = allocated_bytes(self._pools) / 2**30
                    logger.info("the KV host pool stops growing at %.2f GiB: %s", gib, error)
                self._retry_time = time.monotonic() + _RETRY_SECONDS
                return

    def _check_room(self, num_bytes: int) -> None:
        if allocated_bytes(self._pools) + self._other_bytes() >= self._max_bytes:
            raise MemoryError("it has reached --kv-host-fraction, with the adapter cache")
        if free_memory() - num_bytes < RESERVED_SHARE * memory_limit()[0]:
            raise MemoryError("the host has little memory left")
