"""The paged KV pools."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.models.base import ModelSpec
from gpu_worker.runner.transfer import upload
from octavo_api.v1 import kv_pb2

# Bounds the temporary memory of a copy.
_MAX_COPY_BLOCKS = 32


@dataclass(frozen=True)
class CacheGroup:
    window_tokens: int
    layers: tuple[int, ...]
    # [blocks, layers, 2, KV heads, tokens per block, head dim]. A block's layers lie
    # together, so that moving a block is one large copy.
    pool: Tensor

    def describe(self) -> kv_pb2.CacheGroup:
        return kv_pb2.CacheGroup(
            layers=self.layers,
            window_tokens=self.window_tokens,
            num_blocks=len(self.pool),
            block_bytes=self.pool[0].nbytes,
        )

    def copy_blocks(self, pairs: NDArray[np.int32]) -> None:
        """From each pair's first block to its second. No block is on both sides."""
        for some in upload(pairs.astype(np.int64), self.pool.device).split(_MAX_COPY_BLOCKS):
            self.pool.index_copy_(0, some[:, 1], self.pool.index_select(0, some[:, 0]))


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
