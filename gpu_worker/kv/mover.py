"""Moves blocks between the device's pools and the host's, beside the steps."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_worker.kv.copiers import make_copier
from gpu_worker.kv.host_growth import HostGrowth
from gpu_worker.kv.host_pool import HostPool, allocated_bytes
from gpu_worker.kv.ids import pool_of, read_ids
from octavo_api.v1 import worker_pb2


class Mover:
    """Runs KV block transfers beside the steps.

    The scheduler never lets the two touch the same block, so no CUDA event orders them.
    """

    def __init__(self, pools: Sequence[HostPool], growth: HostGrowth | None = None) -> None:
        self.pools = pools
        self.growth = growth
        # If this is set, the first group's blocks are marked in it as they come from the host.
        self.is_onboarded: NDArray[np.bool_] | None = None
        self._device = pools[0].device_pool.device
        self._thread = ThreadPoolExecutor(1, "move")
        self._copy = self._thread.submit(make_copier, self._device).result()

    @property
    def num_host_bytes(self) -> int:
        return allocated_bytes(self.pools)

    def start(self, transfer: worker_pb2.Transfer) -> Future[float]:
        """Queues a transfer, whose result is its seconds. A bad one raises OctavoError now."""
        pool, count = pool_of(self.pools, transfer.group), len(transfer.block_ids) // 4
        block_ids = read_ids("block_ids", transfer.block_ids, count, pool.num_device_blocks)
        host_ids = read_ids("host_block_ids", transfer.host_block_ids, count, pool.num_blocks)
        is_offload = transfer.is_offload
        if self.is_onboarded is not None and not (is_offload or transfer.group):
            self.is_onboarded[block_ids] = True
        return self._thread.submit(lambda: self._copy(pool.copies(block_ids, host_ids, is_offload)))

    def host_block_ids(self, group: int, column: bytes, count: int) -> list[int]:
        """Reads a column of `count` host blocks of the group, or raises OctavoError."""
        pool = pool_of(self.pools, group)
        ids: list[int] = read_ids("host_block_ids", column, count, pool.num_blocks).tolist()
        return ids

    def reset(self) -> None:
        """Waits for the last lease's transfers. Call it on the launch thread."""
        self._thread.submit(lambda: None).result()
        if self._device.type == "cuda":
            # The last lease's steps could still be writing blocks that the next lease onboards.
            torch.cuda.current_stream().synchronize()
