import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation


def gated_silu(gate_up: Tensor) -> Tensor:
    """Computes SwiGLU: the SiLU of each row's first half, times its second half."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def gated_gelu(gate_up: Tensor) -> Tensor:
    """Computes GeGLU: the tanh-approximated GELU of each row's first half, times its second."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh").mul_(up).to(gate_up.dtype)


def activate(y: Tensor, activation: Activation) -> Tensor:
    """Applies the function to a contiguous [rows, outputs]. A gated one halves the outputs."""
    if activation.kind == "swiglu":
        return gated_silu(y)
    if activation.kind == "geglu":
        return gated_gelu(y)
    if activation.kind == "relu2":
        return y.float().relu().square().to(y.dtype)
    _, slope, limit = activation
    gate, up = y[:, ::2].float().clamp(max=limit), y[:, 1::2].float().clamp(-limit, limit)
    return (gate * torch.sigmoid(slope * gate) * (up + 1)).to(y.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Multiplies a contiguous [tokens, width] by the sigmoid of `gate`, in place.

    The gate may be some of the columns of a wider tensor.
    """
    return x.copy_(gate.float().sigmoid().mul_(x))


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Squeezes a contiguous [rows, width] into (-cap, cap), in place."""
    return x.copy_(x.float().div_(cap).tanh_().mul_(cap))
