"""Lays the adapter cache over the end of the KV pool, so that its unused pages can hold KV."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.batch.limits import Limits
from octavo_api.v1 import worker_pb2

# The cache keeps one page in this many, so that an adapter seldom waits for blocks that are in use.
_KEPT_ONE_IN = 8
# The kernels are compiled for pages that start on such a boundary.
_ALIGNMENT = 16

logger = logging.getLogger(__name__)


def lend_pages(limits: Limits, element_bytes: int, max_blocks: int) -> Limits:
    """Add to the first KV pool the blocks that fit in most of the adapter cache."""
    adapters, (group, *others) = limits.adapters, limits.groups
    # A draft model keeps a part of each block elsewhere. More blocks do not help a window.
    if not adapters or group.draft_model_bytes or group.window_tokens or not group.layers:
        return limits
    # The lent blocks stay a small part of the pool, whose size the user may have set as a fraction.
    max_blocks = min(max_blocks, group.num_blocks + group.num_blocks // 4)
    page_bytes = adapters.page_elements * element_bytes
    num_pages = min(
        adapters.num_device_pages * (_KEPT_ONE_IN - 1) // _KEPT_ONE_IN,
        (max_blocks - group.num_blocks) * group.block_bytes // page_bytes,
    )
    num_blocks = num_pages * page_bytes // group.block_bytes
    if num_blocks <= 0 or group.block_bytes % _ALIGNMENT:
        return limits
    lent = worker_pb2.LentPages(
        num_pages=num_pages,
        page_bytes=page_bytes,
        first_block=group.num_blocks,
        block_bytes=group.block_bytes,
    )
    logger.info("the adapter cache holds %d more KV blocks until adapters need it", num_blocks)
    grown = replace(group, num_blocks=group.num_blocks + num_blocks)
    return replace(limits, groups=(grown, *others), adapters=replace(adapters, lent=lent))


def allocate_shared(limits: Limits, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """Return the bytes of the first KV pool and of the adapter cache, if they overlap."""
    if not (limits.adapters and (lent := limits.adapters.lent)):
        return None, None
    start = lent.first_block * lent.block_bytes
    end = start + limits.adapters.num_device_pages * lent.page_bytes
    memory = torch.empty(end, dtype=torch.uint8, device=device)
    return memory[: limits.groups[0].num_blocks * lent.block_bytes], memory[start:]
