"""The product of a quantised weight with any number of tokens."""

import torch
from torch import Tensor

from octavo_kernels.quantized_weight import LARGEST_CODES, QuantizedWeight


def quantize_tokens(x: Tensor, kind: torch.dtype, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Codes like `x`, and float32 scales [tokens, 1]."""
    x, largest = x.float(), LARGEST_CODES[kind]
    if scale is None:
        scale = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / largest
    codes = (x / scale).clamp(-largest, largest)
    return (codes.round() if kind == torch.int8 else codes).to(kind), scale.expand(len(x), 1)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    values = weight.values
    if values.dtype == torch.uint8:
        values = torch.stack((values & 15, values >> 4), 2).flatten(1)
    groups = values.float().unflatten(1, (weight.scales.shape[1], -1))
    if weight.zeros is not None:
        groups -= weight.zeros[:, :, None]
    return groups.mul_(weight.scales[:, :, None]).flatten(1).to(dtype)


def quantized_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    inputs = x.float()
    if weight.quantizes_inputs:
        codes, scales = quantize_tokens(x, weight.values.dtype, weight.input_scale)
        inputs = codes.float() * scales
    y = inputs @ dequantize(weight, torch.float32).T
    if bias is not None:
        y += bias
    return y.to(x.dtype) if out is None else out.copy_(y)
