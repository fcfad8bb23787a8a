"""The product of a weight with any number of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """`weight` is [outputs, inputs]. It and `out`, if given, are contiguous."""
    if out is not None and bias is None:
        return torch.mm(x, weight.T, out=out)
    y = F.linear(x, weight, bias)
    return y if out is None else out.copy_(y)
