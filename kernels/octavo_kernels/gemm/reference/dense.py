"""The matmul of an unquantised weight with any number of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.elementwise.reference.activation import activate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Returns x times the transposed weight, plus the bias. `weight` and `out` are contiguous."""
    if out is not None and bias is None:
        return torch.mm(x, weight.T, out=out)
    y = F.linear(x, weight, bias)
    return y if out is None else out.copy_(y)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Applies SwiGLU or GeGLU to the matmul's outputs, which are the gates and then the ups."""
    return activate(linear(x, weight, bias, None), activation)


def linear_before_lora(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None
) -> tuple[Tensor, bool]:
    """Returns the result of `linear`, and the `is_x_ready` of the LoRA kernels that follow it."""
    return linear(x, weight, bias, out), False
