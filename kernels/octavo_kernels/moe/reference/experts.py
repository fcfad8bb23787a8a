import torch
from torch import Tensor

from octavo_kernels.moe.tiles import Routing, expert_tile_shape
from octavo_kernels.runtime.tensors import PADDING


def choose_experts(
    logits: Tensor, k: int, is_normalized: bool, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each token's top k experts, and their float32 shares of the softmax, [tokens, k].

    If `is_normalized`, the k shares are scaled to add up to 1. After that each is multiplied by
    its expert's scale, if there are any. The first expert wins a tie.
    """
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    shares = logits.float().softmax(dim=1).gather(1, ids)
    if is_normalized:
        shares /= shares.sum(dim=1, keepdim=True)
    return ids.int(), shares if expert_scales is None else shares * expert_scales[ids]


def group_by_expert(
    expert_ids: Tensor,  # int32 or int64 [tokens, k]
    owners: Tensor,  # [tokens] negative for padding
    num_experts: int,
    dtype: torch.dtype,  # of the matmuls that are to come
) -> Routing:
    """Sorts the pairs by expert, leaving out padding and any pair whose id is no expert's."""
    is_routed = (owners[:, None] >= 0) & (expert_ids >= 0) & (expert_ids < num_experts)
    keys = expert_ids.where(is_routed, num_experts).flatten()
    shape = expert_tile_shape(expert_ids, num_experts, dtype)
    tiles, start = [], 0
    for expert, count in enumerate(keys.bincount().tolist()[:num_experts]):
        end = start + count
        tiles += [(expert, n, min(end - n, shape.pairs), 0) for n in range(start, end, shape.pairs)]
        start = end
    return Routing(
        num_experts,
        expert_ids.where(is_routed, PADDING).int(),
        keys.argsort(stable=True).int(),
        torch.tensor(tiles, dtype=torch.int32, device=keys.device).view(-1, 4),
        shape,
    )


def mix_experts(y: Tensor, shares: Tensor, routing: Routing) -> Tensor:
    """Sums [pairs, outputs] for each token, weighted by `shares` [tokens, k]. Padding gets 0."""
    weighted: Tensor = y.float().unflatten(0, shares.shape) * shares.float()[..., None]
    return weighted.where(routing.experts[..., None] >= 0, 0).sum(dim=1).to(y.dtype)
