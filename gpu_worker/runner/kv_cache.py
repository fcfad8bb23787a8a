"""The paged KV pools."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.models.base import ModelSpec


@dataclass(frozen=True)
class CacheGroup:
    window_tokens: int
    layers: tuple[int, ...]
    # [blocks, layers, 2, KV heads, tokens per block, head dim]. A block's layers lie
    # together, so that moving a block is one large copy.
    pool: Tensor


def bytes_per_token(spec: ModelSpec, dtype: torch.dtype) -> int:
    return len(spec.layer_windows) * 2 * spec.num_kv_heads * spec.head_dim * dtype.itemsize


def allocate_groups(
    spec: ModelSpec,
    num_blocks: int,
    tokens_per_block: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[CacheGroup]:
    """One group for each window size. The pools are not cleared: nothing unwritten is read."""
    groups = []
    for window in sorted(set(spec.layer_windows)):
        layers = tuple(i for i, size in enumerate(spec.layer_windows) if size == window)
        shape = (num_blocks, len(layers), 2, spec.num_kv_heads, tokens_per_block, spec.head_dim)
        groups.append(CacheGroup(window, layers, torch.empty(shape, dtype=dtype, device=device)))
    return groups
