"""Allocates the memory of the host caches, and pins it for a GPU."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor


class HostPages:
    """Holds pages in blocks, each of which is allocated and pinned when it is first used."""

    def __init__(
        self,
        num_pages: int,
        page_elements: int,
        pages_per_block: int,
        dtype: torch.dtype,
        *,
        is_pinned: bool,
    ) -> None:
        self._num_pages = num_pages
        self._page_elements = page_elements
        self._pages_per_block = pages_per_block
        self._dtype = dtype
        self._is_pinned = is_pinned
        self._blocks: dict[int, Tensor] = {}
        self._lock = threading.Lock()

    @property
    def num_bytes(self) -> int:
        """Count the bytes that have been allocated so far."""
        return sum(block.nbytes for block in list(self._blocks.values()))

    def view(self, first_page: int, count: int = 1) -> Tensor:
        """Return consecutive pages of one block, [count, page elements]."""
        number, index = divmod(first_page, self._pages_per_block)
        if number not in self._blocks:
            with self._lock:
                if number not in self._blocks:
                    num_left = self._num_pages - number * self._pages_per_block
                    self._blocks[number] = self._allocate(min(self._pages_per_block, num_left))
        return self._blocks[number][index : index + count]

    def runs(
        self, host_pages: list[int], device_pages: list[int], max_pages: int
    ) -> Iterator[tuple[Tensor, int]]:
        """Yield each run that is consecutive in both caches, with its first device page."""
        start = 0
        for end in range(1, len(host_pages) + 1):
            if (
                end == len(host_pages)
                or end - start == max_pages
                or host_pages[end] != host_pages[end - 1] + 1
                or device_pages[end] != device_pages[end - 1] + 1
                or host_pages[end] % self._pages_per_block == 0
            ):
                yield self.view(host_pages[start], end - start), device_pages[start]
                start = end

    def _allocate(self, num_pages: int) -> Tensor:
        num_bytes = num_pages * self._page_elements * self._dtype.itemsize
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        # Huge pages fault in several times faster, where the system has them.
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        block = torch.frombuffer(memory, dtype=self._dtype).view(num_pages, -1)
        if self._is_pinned:
            # The memory is touched first, so that page faults in the driver do not hold up
            # launches.
            block.zero_()
            # torch's pinned allocator would round the block up to a power of two.
            status = torch.cuda.cudart().cudaHostRegister(block.data_ptr(), num_bytes, 0)
            torch.cuda.check_error(int(status))
        return block
