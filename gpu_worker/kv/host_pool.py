"""The host's KV pools."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.device.host_pages import HostPages
from octavo_api.runtime.process import StartupError

# A step's own small copies share the copy engine, and cannot get ahead of a copy that has begun.
_MAX_COPY_BYTES = 32 << 20
# Memory is pinned in slabs of this size, because some kernels refuse over 2 GiB in one call.
_MAX_SLAB_BYTES = 1 << 30
# Pinning holds up kernel launches, so a pool that grows beside the steps takes smaller slabs.
_GROWING_SLAB_BYTES = 128 << 20
_MAX_GROWN_BLOCKS = 1 << 19


class HostPool:
    """One cache group's blocks in host memory, each laid out as on the device."""

    def __init__(self, device_pool: Tensor, num_blocks: int, grows: bool = False) -> None:
        """A pool that `grows` starts empty, and reaches `num_blocks` by calls to `add_slab`."""
        assert device_pool.is_contiguous()
        self.device_pool = device_pool
        self.max_blocks = num_blocks
        self.num_blocks = 0 if grows else num_blocks
        self.block_bytes = device_pool[0].nbytes
        self._copy_blocks = max(_MAX_COPY_BYTES // max(self.block_bytes, 1), 1)
        slab_bytes = _GROWING_SLAB_BYTES if grows else _MAX_SLAB_BYTES
        copies_per_slab = max(slab_bytes // max(self.block_bytes, _MAX_COPY_BYTES), 1)
        self._slab_blocks = size = self._copy_blocks * copies_per_slab
        self._pages = HostPages(
            num_blocks, self.block_bytes, size, torch.uint8, is_pinned=device_pool.is_cuda
        )
        self._slabs: list[NDArray[np.uint8]] = []  # each [blocks, bytes]
        self._slab_addresses = np.zeros(-(-num_blocks // size), np.int64)
        # A pipeline stage may have none of the group's layers, and then it has no slabs.
        if self.block_bytes and not grows:
            for _ in range(0, num_blocks, size):
                self.add_slab()
        self._device_address = device_pool.data_ptr()
        self.num_device_blocks = len(device_pool)

    @property
    def slab_bytes(self) -> int:
        return min(self._slab_blocks, self.max_blocks) * self.block_bytes

    def add_slab(self) -> None:
        """Allocates and pins more blocks. Other threads may use the earlier ones meanwhile."""
        first = len(self._slabs) * self._slab_blocks
        slab = self._pages.view(first, self._slab_blocks).numpy()
        self._slab_addresses[len(self._slabs)] = slab.ctypes.data
        self._slabs.append(slab)
        self.num_blocks = first + len(slab)

    def block(self, host_block_id: int) -> memoryview:
        slab, index = divmod(host_block_id, self._slab_blocks)
        view: memoryview = self._slabs[slab][index].data
        return view

    def copies(
        self, block_ids: NDArray[np.int32], host_block_ids: NDArray[np.int32], is_offload: bool
    ) -> list[list[int]]:
        """Returns [target address, source address, bytes] for each run of (valid) ids."""
        if not self.block_bytes:
            return []
        # The sort is stable, so that the last write to a block stays the last.
        order = np.argsort(host_block_ids if is_offload else block_ids, kind="stable")
        device, host = block_ids[order].astype(np.int64), host_block_ids[order].astype(np.int64)
        is_start = host % self._copy_blocks == 0
        is_start[:1] = True
        is_start[1:] |= (np.diff(device) != 1) | (np.diff(host) != 1)
        starts = np.flatnonzero(is_start)
        slabs, indices = np.divmod(host[starts], self._slab_blocks)
        on_host = self._slab_addresses[slabs] + indices * self.block_bytes
        on_device = self._device_address + device[starts] * self.block_bytes
        sizes = np.diff(starts, append=len(host)) * self.block_bytes
        ends = (on_host, on_device) if is_offload else (on_device, on_host)
        copies: list[list[int]] = np.stack([*ends, sizes], axis=1).tolist()
        if self.block_bytes <= _MAX_COPY_BYTES:
            return copies
        # A state snapshot can be larger than one copy should be.
        return [
            [target + first, source + first, min(size - first, _MAX_COPY_BYTES)]
            for target, source, size in copies
            for first in range(0, size, _MAX_COPY_BYTES)
        ]


def allocated_bytes(pools: Sequence[HostPool]) -> int:
    return sum(pool.num_blocks * pool.block_bytes for pool in pools)


def growing_host_pools(device_pools: Sequence[Tensor], max_bytes: int) -> list[HostPool]:
    """Returns empty pools. Each may grow to the share of `max_bytes` that it has of the device."""
    counts = _shares(device_pools, max_bytes)
    return [
        HostPool(pool, min(count, _MAX_GROWN_BLOCKS), grows=True)
        for pool, count in zip(device_pools, counts, strict=True)
    ]


def _shares(pools: Sequence[Tensor], num_bytes: int) -> list[int]:
    total_bytes = sum(pool.nbytes for pool in pools)
    return [num_bytes * len(pool) // total_bytes if pool.nbytes else 0 for pool in pools]


def allocate_host_pools(
    device_pools: Sequence[Tensor], num_bytes: int, whole_pools: Sequence[Tensor] = ()
) -> list[HostPool]:
    """Gives each cache group the share of `num_bytes` that it has of the device's bytes.

    With `whole_pools`, which are shaped as one rank's would be, all ranks share `num_bytes`.
    A group whose blocks hold nothing gets no blocks.
    """
    whole_pools = whole_pools or device_pools
    total_bytes = sum(pool.nbytes for pool in whole_pools)
    least_bytes = -(-total_bytes // min(len(pool) for pool in whole_pools if pool.nbytes))
    if num_bytes < least_bytes:
        raise StartupError(
            f"--kv-host-bytes {num_bytes} is too small: "
            f"a block in each cache group needs {least_bytes}"
        )
    counts = _shares(whole_pools, num_bytes)
    try:
        return [HostPool(pool, count) for pool, count in zip(device_pools, counts, strict=True)]
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot allocate --kv-host-bytes {num_bytes}: {error}") from None
