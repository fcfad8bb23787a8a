"""A worker's memory counters, and tensors that share one allocation."""

import time
from collections.abc import Callable, Mapping, Sequence

import psutil
import torch
from torch import Tensor

from octavo_api.v1 import stats_pb2

_PERIOD_SECONDS = 1.0


def empty_in(
    memory: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return an uninitialised tensor, which lies in the given bytes if there are any."""
    if memory is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return memory.view(dtype).view(*shape)


class MemoryMeter:
    def __init__(
        self,
        device: torch.device,
        cache_bytes: Callable[[], int],
        others: Mapping[int, stats_pb2.MemoryCounters],
    ) -> None:
        """`cache_bytes` counts the host caches and streamed weights, which torch did not pin.

        `others` are the other ranks' latest counters, which are added in.
        """
        self._others = others
        self._device = device
        self._cache_bytes = cache_bytes
        self._process = psutil.Process()
        self._due = 0.0

    def restart(self) -> None:
        self._due = 0.0

    def read_if_due(self) -> stats_pb2.MemoryCounters | None:
        """Read the counters at most once a second, since that is slow enough to delay a step."""
        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + _PERIOD_SECONDS
        counters = stats_pb2.MemoryCounters(cpu_bytes=self._process.memory_info().rss)
        if self._device.type == "cuda":
            counters.gpu_bytes = torch.cuda.memory_reserved(self._device)
            staging_bytes = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
            counters.pinned_bytes = staging_bytes + self._cache_bytes()
        for other in list(self._others.values()):
            counters.cpu_bytes += other.cpu_bytes
            counters.gpu_bytes += other.gpu_bytes
            counters.pinned_bytes += other.pinned_bytes
        return counters
