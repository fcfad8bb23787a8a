"""A token's row in a key-only cache: its latent, its rotary key, and any indexer's key."""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.reference.norm import rms_norm


def rotate_heads(x: Tensor, positions: Tensor, cos_sin: Tensor, is_interleaved: bool) -> Tensor:
    """Applies RoPE to the first values of each head in [tokens, heads, width].

    It rotates as many values as `cos_sin` is wide. The result is contiguous, and has the pairs'
    first values, then their second values, and then the rest.
    """
    size = cos_sin.shape[1]
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    pairs = x[..., :size].float()
    low, high = (pairs[..., ::2], pairs[..., 1::2]) if is_interleaved else pairs.chunk(2, dim=-1)
    turned = (low * cos - high * sin, high * cos + low * sin, x[..., size:].float())
    return torch.cat(turned, dim=-1).to(x.dtype)


def write_latent(
    compressed: Tensor,  # [tokens, latent + rotary]
    norm_weight: Tensor,  # [latent]
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    slot_mapping: Tensor,
    cache: Tensor,  # [blocks, tokens per block, latent + rotary], a part of the rows
) -> None:
    """Applies RMSNorm to each token's latent and RoPE to its key, and writes both to the cache."""
    size = len(norm_weight)
    latent = rms_norm(compressed[:, :size], norm_weight, eps).to(cache.dtype)
    key = rotate_heads(compressed[:, None, size:], positions, cos_sin, is_interleaved)[:, 0]
    _write(torch.cat((latent, key), dim=1), slot_mapping, cache)


def write_index_key(
    keys: Tensor,  # [tokens, width]
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,  # [blocks, tokens per block, width], a part of the rows
) -> None:
    """Applies LayerNorm and then RoPE to each token's indexer key, and writes it to the cache."""
    normed = F.layer_norm(keys.float(), keys.shape[1:], norm_weight.float(), norm_bias.float(), eps)
    turned = rotate_heads(normed[:, None], positions, cos_sin, False)[:, 0]
    _write(turned.to(cache.dtype), slot_mapping, cache)


def _write(rows: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
    is_live = slot_mapping >= 0
    places = slot_mapping[is_live]
    cache[places // cache.shape[1], places % cache.shape[1]] = rows[is_live]
