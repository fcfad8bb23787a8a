"""Copies to the device that never make the host wait."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: NDArray[np.integer], device: torch.device) -> Tensor:
    """A host tensor that is safe to copy with `non_blocking`.

    torch keeps a pinned buffer from reuse until the copies from it have run.
    """
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[:] = values
    return pinned
