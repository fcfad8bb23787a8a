"""Runs any number of copies between raw addresses in one launch."""

import triton
import triton.language as tl
from torch import Tensor

_CHUNK_BYTES = 32768
_BLOCK = 1024


@triton.jit
def _copy_words(
    target: tl.tensor, source: tl.tensor, count: tl.tensor, WORD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    target_ptr, source_ptr = target.to(tl.pointer_type(WORD)), source.to(tl.pointer_type(WORD))
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        tl.store(target_ptr + places, tl.load(source_ptr + places, places < count), places < count)


@triton.jit
def _copy_memory_kernel(
    copies_ptr: tl.tensor, CHUNK_BYTES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row_ptr = copies_ptr + 3 * tl.program_id(0)
    start = tl.program_id(1).to(tl.int64) * CHUNK_BYTES
    target, source = tl.load(row_ptr) + start, tl.load(row_ptr + 1) + start
    num_bytes = tl.maximum(tl.minimum(tl.load(row_ptr + 2) - start, CHUNK_BYTES), 0).to(tl.int32)
    if ((target | source | num_bytes) & 7) == 0:
        _copy_words(target, source, num_bytes // 8, tl.int64, BLOCK)
    else:
        _copy_words(target, source, num_bytes, tl.int8, BLOCK)


def copy_memory(copies: Tensor, max_bytes: int) -> None:
    grid = (len(copies), triton.cdiv(max_bytes, _CHUNK_BYTES))
    _copy_memory_kernel[grid](copies, CHUNK_BYTES=_CHUNK_BYTES, BLOCK=_BLOCK)
