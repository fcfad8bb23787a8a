"""Copies between raw addresses, for memory that no tensor of this process owns."""

import ctypes

from torch import Tensor


def copy_memory(copies: Tensor, max_bytes: int) -> None:
    """Runs every row of `copies`, an int64 [copies, 3] of target address, source address and bytes.

    No row has more than `max_bytes`, and no target overlaps another target or a source.
    """
    for target, source, num_bytes in copies.tolist():
        ctypes.memmove(target, source, num_bytes)
