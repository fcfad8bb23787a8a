"""Copies to the device that never make the host wait."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Return the values in a host tensor that is safe to copy with `non_blocking`.

    torch keeps a pinned buffer from reuse until the copies from it have run.
    """
    # torch warns of a read-only array, such as a view of a message.
    tensor = torch.from_numpy(values if values.flags.writeable else values.copy())
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[:] = values
    return pinned


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)
