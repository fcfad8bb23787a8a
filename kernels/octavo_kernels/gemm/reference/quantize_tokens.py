"""Rounds tokens to eight bits, for a matmul with a weight of the same type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.gemm.quantized_weight import FP8_BLOCK, FP8_TOKEN_PADDING, MIN_TOKEN_RANGE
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
