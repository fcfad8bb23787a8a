"""Blocks that lie across several ranks, as one run of bytes in the layout of one rank."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import numpy as np

from gpu_worker.service.block_stream import CHUNK_BYTES, chunks

if TYPE_CHECKING:
    from gpu_worker.kv.whole_blocks import WholeBlocks

# Enough to spread the cost of asking the ranks.
_BATCH_BYTES = 8 * CHUNK_BYTES


async def gathered_chunks(
    blocks: "WholeBlocks", group: int, block_ids: list[int]
) -> AsyncIterator[bytes]:
    size = max(_BATCH_BYTES // blocks.block_bytes[group], 1)
    for first in range(0, len(block_ids), size):
        job = blocks.start_reading(group, block_ids[first : first + size])
        for chunk in chunks([(await asyncio.wrap_future(job)).data]):
            yield chunk


class Scatterer:
    """As BlockFiller. A block counts as full once every rank has its part."""

    def __init__(self, blocks: "WholeBlocks", group: int, block_ids: list[int]) -> None:
        self.num_full = 0
        self._blocks = blocks
        self._group = group
        self._block_ids = block_ids
        self._pending = bytearray()

    async def write(self, chunk: bytes) -> None:
        """It awaits nothing before the write has begun, so a new lease will wait for that."""
        block_bytes = self._blocks.block_bytes[self._group]
        self._pending += chunk
        if len(self._pending) > (len(self._block_ids) - self.num_full) * block_bytes:
            raise ValueError("it sent more bytes than the blocks hold")
        if count := len(self._pending) // block_bytes:
            data, self._pending = self._pending, self._pending[count * block_bytes :]
            whole = np.frombuffer(data, np.uint8, count * block_bytes)
            block_ids = self._block_ids[self.num_full :][:count]
            await asyncio.wrap_future(self._blocks.start_writing(self._group, block_ids, whole))
            self.num_full += count
