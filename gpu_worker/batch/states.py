"""The recurrent state of each slot."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_worker.device.transfer import upload
from gpu_worker.models.base import StateShape

# Bounds the temporary memory of a copy, unless one layer of it takes more.
_MAX_COPY_BYTES = 64 << 20


def state_bytes(shapes: Sequence[StateShape], num_slots: int, dtype: torch.dtype) -> int:
    return num_slots * sum(math.prod(it.sizes) * _dtype(it, dtype).itemsize for it in shapes)


def _dtype(shape: StateShape, model_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if shape.is_float32 else model_dtype


class States:
    def __init__(
        self, shapes: Sequence[StateShape], num_slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # A slot is written before it is read, so on a CPU only those that are used take memory.
        self.pools = tuple(
            torch.empty(num_slots, *it.sizes, dtype=_dtype(it, dtype), device=device)
            for it in shapes
        )

    def copy(self, pairs: NDArray[np.int32]) -> None:
        """From each pair's first slot to its second, which may be another pair's first."""
        if not self.pools:
            return
        sources, targets = upload(pairs.astype(np.int64), self.pools[0].device).unbind(1)
        for pool in self.pools:
            num_layers = max(_MAX_COPY_BYTES // (len(pairs) * pool[0, 0].nbytes), 1)
            for layers in pool.split(num_layers, dim=1):
                layers.index_copy_(0, targets, layers.index_select(0, sources))
