import asyncio

import pytest

from gpu_worker.service.block_stream import BlockFiller, chunks


@pytest.mark.parametrize("chunk_bytes", [1, 3, 5, 7, 100])
def test_a_block_counts_only_once_it_is_whole(chunk_bytes):
    sources = [bytes(range(first, first + 5)) for first in (0, 10, 20)]
    targets = [bytearray(5) for _ in sources]
    filler, num_bytes = BlockFiller(map(memoryview, targets)), 0
    for chunk in chunks(map(memoryview, sources), chunk_bytes):
        assert len(chunk) <= chunk_bytes
        asyncio.run(filler.write(chunk))
        num_bytes += len(chunk)
        assert filler.num_full == num_bytes // 5
    assert targets == sources
    with pytest.raises(ValueError, match="more bytes"):
        asyncio.run(filler.write(b"x"))
