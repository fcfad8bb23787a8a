"""Rounds tokens to eight bits, for a matmul with a weight of the same type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.elementwise.reference.activation import activate
from octavo_kernels.elementwise.reference.norm import add_rms_norm
from octavo_kernels.gemm.quantized_weight import (
    FP8_BLOCK,
    FP8_TOKEN_PADDING,
    MIN_TOKEN_RANGE,
    QuantizedTokens,
    QuantizedWeight,
)
from octavo_kernels.runtime.tensors import LARGEST_CODES


def quantize_tokens(x: Tensor, kind: torch.dtype, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns codes shaped like `x`, and float32 scales [tokens, 1]."""
    x, largest = x.float(), LARGEST_CODES[kind]
    if scale is None:
        scale = x.abs().amax(1, keepdim=True).clamp(min=MIN_TOKEN_RANGE) * (1 / largest)
    codes = (x * scale.reciprocal()).clamp(-largest, largest)
    return (codes.round() if kind == torch.int8 else codes).to(kind), scale.expand(len(x), 1)


def quantize_token_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds tokens to FP8 with a scale for each group of FP8_BLOCK inputs.

    Returns codes [padded tokens, inputs] and float32 scales [groups, padded tokens]. The tokens are
    padded with zeros to a multiple of FP8_TOKEN_PADDING.
    """
    x = F.pad(x, (0, 0, 0, -len(x) % FP8_TOKEN_PADDING))
    codes, scales = quantize_tokens(x.reshape(-1, FP8_BLOCK), torch.float8_e4m3fn, None)
    return codes.view(x.shape), scales.view(len(x), x.shape[1] // FP8_BLOCK).T.contiguous()


def quantize_inputs(x: Tensor, weight: QuantizedWeight) -> QuantizedTokens:
    """Rounds x for a weight that `takes_quantized_tokens`."""
    if weight.block_scales is not None:
        return QuantizedTokens(weight, *quantize_token_groups(x), len(x), x.dtype)
    padded = F.pad(x, (0, weight.values.shape[1] - x.shape[1]))
    rounded = quantize_tokens(padded, weight.values.dtype, weight.input_scale)
    return QuantizedTokens(weight, *rounded, len(x), x.dtype)


def quantize_norm(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, weight: QuantizedWeight
) -> tuple[QuantizedTokens, Tensor]:
    """Does what `add_rms_norm` does, and rounds the norm for the weight."""
    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    return quantize_inputs(normed, weight), total


def quantize_activation(
    y: Tensor, activation: Activation, weight: QuantizedWeight
) -> QuantizedTokens:
    """Does what `activate` does, and rounds the result for the weight."""
    return quantize_inputs(activate(y, activation), weight)
