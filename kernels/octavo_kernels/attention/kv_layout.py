"""How a KV block is laid out when it holds 8-bit codes.

A head's part of a block is [rows, head dim]. Unquantised, its rows are its tokens. Quantised, a few
more rows follow with a float32 for each token: the largest magnitude in its vector, which the
largest code stands for. So the cache needs no calibration, and a block moves as one run of bytes.
"""

import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import LARGEST_CODES

KV_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


def quantized_rows(tokens_per_block: int, head_dim: int) -> int:
    return tokens_per_block + -(-4 * tokens_per_block // head_dim)


def block_tokens(cache: Tensor) -> int:
    """Returns the tokens in a block, which are a power of two and at least half of its rows."""
    num_rows = cache.shape[-2]
    return 1 << (num_rows - 1).bit_length() - 1 if cache.dtype in LARGEST_CODES else num_rows


def as_floats(cache: Tensor) -> Tensor | None:
    """Returns a float32 view of a quantised cache, for reading its magnitudes, or else None."""
    return cache.view(torch.float32) if cache.dtype in LARGEST_CODES else None


def magnitudes(cache: Tensor) -> Tensor:
    """Returns a view of each vector's largest magnitude, [..., heads, tokens per block]."""
    size = block_tokens(cache)
    return cache[..., size:, :].flatten(-2).view(torch.float32)[..., :size]


def read_tokens(cache: Tensor, places: Tensor) -> Tensor:
    """Returns the float32 KV at some places of a slot mapping, [*places, 2, heads, head dim]."""
    size = block_tokens(cache)
    index = (places // size, slice(None), slice(None), places % size)
    if not (largest := LARGEST_CODES.get(cache.dtype)):
        return cache[index].float()
    # PyTorch does not index float8 everywhere.
    codes = cache.view(torch.int8)[index].view(cache.dtype)
    return codes.float() * (magnitudes(cache)[index] / largest)[..., None]
