import torch
from torch import Tensor

from octavo_kernels.moe.tiles import Routing


def choose_experts(
    logits: Tensor,  # [tokens, experts], whose rows need not be contiguous
    k: int,
    is_normalized: bool,
    expert_scales: Tensor | None = None,
    has_shared: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each token's top k experts, and their float32 shares of the softmax, [tokens, k].

    If `is_normalized`, the k shares are scaled to add up to 1. After that each is multiplied by
    its expert's scale, if there are any. The first expert wins a tie.

    If `has_shared`, the last expert takes no part in that. It is every token's further choice, and
    its share is the sigmoid of its logit.
    """
    routed = logits[:, :-1] if has_shared else logits
    ids = routed.argsort(dim=1, descending=True, stable=True)[:, :k]
    shares = routed.float().softmax(dim=1).gather(1, ids)
    if is_normalized:
        shares /= shares.sum(dim=1, keepdim=True)
    if expert_scales is not None:
        shares *= expert_scales[ids]
    if has_shared:
        ids = torch.cat((ids, torch.full_like(ids[:, :1], routed.shape[1])), 1)
        shares = torch.cat((shares, logits[:, -1:].float().sigmoid()), 1)
    return ids.int(), shares


def mix_experts(y: Tensor, shares: Tensor, routing: Routing) -> Tensor:
    """Sums [pairs, outputs] for each token, weighted by `shares` [tokens, k]. Padding gets 0."""
    weighted: Tensor = y.float().unflatten(0, shares.shape) * shares.float()[..., None]
    return weighted.where(routing.experts[..., None] >= 0, 0).sum(dim=1).to(y.dtype)
