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


def sandwich_norm(
    x: Tensor,  # [tokens, width], a block's output
    weight: Tensor,  # [width]
    residual: Tensor,
    scale: float,
    next_weights: Tensor,  # [n, width]
    eps: float,
    branch: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Adds x's RMSNorm to the residual and scales the sum, in place, as Gemma 4 does.

    Returns the sum's RMSNorm under each of `next_weights`, [n, tokens, width]. `branch` is the
    output of a second block and [2, width] weights. With it, x stands for the sum of the two
    outputs' norms.
    """
    if branch is not None:
        other, weights = branch
        x = rms_norm(x, weights[0], eps) + rms_norm(other, weights[1], eps)
    residual.copy_((residual + rms_norm(x, weight, eps)) * scale)
    return torch.stack([rms_norm(residual, it, eps) for it in next_weights]).to(residual.dtype)
