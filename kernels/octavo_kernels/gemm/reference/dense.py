"""The matmul of an unquantised weight with any number of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Returns x times the transposed weight, plus the bias. `weight` and `out` are contiguous."""
    if out is not None and bias is None:
        return torch.mm(x, weight.T, out=out)
    y = F.linear(x, weight, bias)
    return y if out is None else out.copy_(y)
