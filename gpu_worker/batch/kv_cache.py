"""The paged KV pools."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.groups import GroupPlan
from gpu_worker.device.memory import empty_in
from gpu_worker.device.transfer import upload
from gpu_worker.models.base import StateShape
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import kv_pb2
from octavo_kernels.attention.kv_layout import KV_DTYPES, quantized_rows
from octavo_kernels.runtime.hardware import has_fp8

# This bounds the temporary memory of a copy.
_MAX_COPY_BLOCKS = 32


@dataclass(frozen=True)
class CacheGroup:
    window_tokens: int
    layers: tuple[int, ...]
    # [blocks, layers, KV factor, KV heads, tokens per block, head dim]. A block's layers lie
    # together, so that moving a block is one large copy. `kv_layout` has the quantised form.
    # State snapshots are [blocks, bytes].
    pool: Tensor
    sink_tokens: int
    dtype: torch.dtype  # the model's, which the pool may lack
    kind: kv_pb2.CacheKind.ValueType
    states: tuple[StateShape, ...] = ()  # a snapshot's tensors, in a whole model's group

    @cached_property
    def is_onboarded(self) -> NDArray[np.bool_]:
        """Mark the blocks that were filled from the host, which leaves any KV beside them stale.

        The mover sets a block's mark, and a drafter that keeps such KV clears it.
        """
        return np.zeros(len(self.pool), np.bool_)

    def describe(self) -> kv_pb2.CacheGroup:
        return kv_pb2.CacheGroup(
            layers=self.layers,
            window_tokens=self.window_tokens,
            sink_tokens=self.sink_tokens,
            num_blocks=len(self.pool),
            block_bytes=self.pool[0].nbytes,
            kind=self.kind,
        )

    def copy_blocks(self, pairs: NDArray[np.int32]) -> None:
        """Copies each pair's first block to its second. No block may be on both sides."""
        # PyTorch does not index float8 everywhere.
        pool = self.pool.view(torch.int8) if self.pool.itemsize == 1 else self.pool
        for some in upload(pairs.astype(np.int64), pool.device).split(_MAX_COPY_BLOCKS):
            pool.index_copy_(0, some[:, 1], pool.index_select(0, some[:, 0]))


def allocate_group(
    plan: GroupPlan, dtype: torch.dtype, device: torch.device, memory: Tensor | None = None
) -> CacheGroup:
    """The pool lies in `memory`, if given. It is not cleared, as nothing is read before a write."""
    cache, stored, num_rows = plan.cache, KV_DTYPES.get(plan.kv_dtype, dtype), plan.tokens_per_block
    if stored != dtype:
        num_rows = quantized_rows(num_rows, cache.head_dim)
    if plan.kv_dtype == "fp8" and not has_fp8(device):
        raise StartupError("--kv-dtype fp8 needs a GPU with FP8, from Ada on. int8 works on any.")
    block = (len(plan.layers), cache.kv_factor, cache.num_kv_heads, num_rows, cache.head_dim)
    pool = empty_in(memory, (plan.num_blocks, *block), stored, device)
    return CacheGroup(plan.window_tokens, plan.layers, pool, plan.sink_tokens, dtype, plan.kind)
