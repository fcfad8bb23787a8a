import torch
from torch import Tensor

from octavo_kernels.moe.tiles import SortedRouting, count_tile_pairs
from octavo_kernels.runtime.tensors import PADDING


def group_by_expert(
    expert_ids: Tensor,  # int32 or int64 [tokens, k]
    owners: Tensor | None,  # [tokens] negative for padding
    num_experts: int,
    dtype: torch.dtype,  # of the matmuls that are to come
) -> SortedRouting:
    """Sorts the pairs by expert, leaving out padding and any pair whose id is no expert's."""
    is_routed = (expert_ids >= 0) & (expert_ids < num_experts)
    if owners is not None:
        is_routed &= owners[:, None] >= 0
    keys = expert_ids.where(is_routed, num_experts).flatten()
    size = count_tile_pairs(expert_ids, num_experts, dtype)
    tiles, start = [], 0
    for expert, count in enumerate(keys.bincount().tolist()[:num_experts]):
        end = start + count
        tiles += [(expert, n, min(end - n, size), 0) for n in range(start, end, size)]
        start = end
    members = keys.argsort(stable=True).int()
    return SortedRouting(
        num_experts,
        expert_ids.where(is_routed, PADDING).int(),
        members,
        members.new_tensor(tiles).view(-1, 4),
        members.new_tensor([len(tiles), 0]),
        size,
    )
