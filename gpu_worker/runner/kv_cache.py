"""The paged KV pools."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.runner.groups import GroupPlan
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
    sink_tokens: int = 0

    def describe(self) -> kv_pb2.CacheGroup:
        return kv_pb2.CacheGroup(
            layers=self.layers,
            window_tokens=self.window_tokens,
            sink_tokens=self.sink_tokens,
            num_blocks=len(self.pool),
            block_bytes=self.pool[0].nbytes,
        )

    def copy_blocks(self, pairs: NDArray[np.int32]) -> None:
        """From each pair's first block to its second. No block is on both sides."""
        for some in upload(pairs.astype(np.int64), self.pool.device).split(_MAX_COPY_BLOCKS):
            self.pool.index_copy_(0, some[:, 1], self.pool.index_select(0, some[:, 0]))


def allocate_group(
    plan: GroupPlan, head_dim: int, dtype: torch.dtype, device: torch.device
) -> CacheGroup:
    """The pool is not cleared: nothing unwritten is read."""
    block = (len(plan.layers), 2, plan.num_kv_heads, plan.tokens_per_block, head_dim)
    pool = torch.empty(plan.num_blocks, *block, dtype=dtype, device=device)
    return CacheGroup(plan.window_tokens, plan.layers, pool, plan.sink_tokens)
