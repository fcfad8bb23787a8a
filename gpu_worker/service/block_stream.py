"""Streams KV blocks between workers, as bytes in chunks whose size does not depend on the model."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from gpu_worker.kv.whole_blocks import WholeBlocks

# Chunks are copied on the loop that also serves the step stream, so each must be quick.
CHUNK_BYTES = 1 << 20
# Blocks are gathered from the ranks in batches of this size, which spreads the cost of asking.
_BATCH_BYTES = 8 * CHUNK_BYTES


def chunks(blocks: Iterable[memoryview], chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Cut the blocks into chunks, reading their memory only as each chunk is asked for."""
    parts, room = [], chunk_bytes
    for block in blocks:
        while block:
            parts.append(block[:room])
            block, room = block[room:], room - len(parts[-1])
            if not room:
                yield b"".join(parts)
                parts, room = [], chunk_bytes
    if parts:
        yield b"".join(parts)


class BlockFiller:
    def __init__(self, blocks: Iterable[memoryview]) -> None:
        self.num_full = 0
        self._unfilled = deque(blocks)

    async def write(self, chunk: bytes) -> None:
        """Copy a chunk into the blocks without waiting, or raise ValueError if they are full."""
        data = memoryview(chunk)
        while data:
            if not self._unfilled:
                raise ValueError("it sent more bytes than the blocks hold")
            block = self._unfilled.popleft()
            count = min(len(block), len(data))
            block[:count], data = data[:count], data[count:]
            if count < len(block):
                self._unfilled.appendleft(block[count:])
            else:
                self.num_full += 1


async def gathered_chunks(
    blocks: "WholeBlocks", group: int, block_ids: list[int]
) -> AsyncIterator[bytes]:
    size = max(_BATCH_BYTES // blocks.block_bytes[group], 1)
    for first in range(0, len(block_ids), size):
        job = blocks.start_reading(group, block_ids[first : first + size])
        for chunk in chunks([(await asyncio.wrap_future(job)).data]):
            yield chunk


class Scatterer:
    """Fills blocks that lie across several ranks. A block is full once every rank has its part."""

    def __init__(self, blocks: "WholeBlocks", group: int, block_ids: list[int]) -> None:
        self.num_full = 0
        self._blocks = blocks
        self._group = group
        self._block_ids = block_ids
        self._pending = bytearray()

    async def write(self, chunk: bytes) -> None:
        """Take a chunk. Nothing is awaited before the write starts, so a new lease waits for it."""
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
