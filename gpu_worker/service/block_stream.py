"""Blocks as one run of bytes, in chunks whose size does not depend on the model."""

from collections import deque
from collections.abc import Iterable, Iterator

# Chunks are copied on the loop that also serves the step stream, so each must be quick.
CHUNK_BYTES = 1 << 20


def chunks(blocks: Iterable[memoryview], chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Memory is read only as a chunk is asked for."""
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
        """Raises ValueError if the blocks have no room for it. Unlike a Scatterer, never waits."""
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
