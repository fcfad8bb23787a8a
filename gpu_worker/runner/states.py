"""The recurrent state of each slot."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_worker.models.base import StateShape
from gpu_worker.runner.transfer import upload


class States:
    def __init__(
        self, shapes: Sequence[StateShape], num_slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # The spare one is where PyTorch's indexing puts a slot of PADDING.
        self.pools = tuple(
            torch.zeros(
                num_slots + 1, *sizes, dtype=torch.float32 if is_float32 else dtype, device=device
            )
            for sizes, is_float32 in shapes
        )

    def copy(self, pairs: NDArray[np.int32]) -> None:
        """From each pair's first slot to its second, which may be another pair's first."""
        if not self.pools:
            return
        sources, targets = upload(pairs.astype(np.int64), self.pools[0].device).unbind(1)
        # A layer at a time, to bound the temporary memory.
        for layer in (layer for pool in self.pools for layer in pool.unbind(1)):
            layer.index_copy_(0, targets, layer.index_select(0, sources))
