import torch
from torch import Tensor

from octavo_kernels.elementwise.reference.activation import gated_gelu, gated_silu
from octavo_kernels.moe.epilogue import Activation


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
