import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm over the last dimension, in float32."""
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True).add_(eps))).mul_(weight)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Adds x [tokens, width] to the residual in place; returns the sum's RMSNorm and the sum."""
    total = x if residual is None else residual.add_(x)
    return rms_norm(total, weight, eps).to(x.dtype), total


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Adds x [tokens, width] to the residual in place; returns the sum's LayerNorm and the sum."""
    total = x if residual is None else residual.add_(x)
    return F.layer_norm(total, weight.shape, weight, bias, eps), total
