"""A stored block's file: a header, then the block's bytes as they lie in a pool."""

import struct
import zlib
from io import BufferedReader

from gpu_worker.kv.connector import LAYOUT_VERSION, BlockKey

FORMAT_VERSION = 1

_MAGIC = b"OCTAVOKV"
# The fields are the magic, the two versions, the group, the hash, the block's size and its CRC-32.
_HEADER = struct.Struct("<8sHHI16sQI")
HEADER_BYTES = _HEADER.size


def header(key: BlockKey, block: memoryview) -> bytes:
    # zlib releases the GIL while it computes.
    checksum = zlib.crc32(block)
    versions = (FORMAT_VERSION, LAYOUT_VERSION)
    return _HEADER.pack(_MAGIC, *versions, key.group, key.hash, block.nbytes, checksum)


def read_into(file: BufferedReader, key: BlockKey, block: memoryview) -> bool:
    """Reads a block, and tells whether the file is exactly what saving it would have written."""
    found = file.read(HEADER_BYTES)
    return file.readinto(block) == block.nbytes and not file.read(1) and found == header(key, block)
