import torch
from torch import Tensor

from octavo_kernels.moe.tiles import GroupRule


def choose_in_groups(
    partial_logits: Tensor,  # float32 [tokens, parts, experts], to be added up
    bias: Tensor | None,  # float32 [experts]
    rule: GroupRule,
) -> tuple[Tensor, Tensor]:
    """Returns each token's experts and their float32 shares, [tokens, chosen]. The first wins ties.

    With no bias, the shares are a softmax, and a group is as good as its best expert. With a bias,
    the shares are sigmoids, the bias affects only the choice, and a group is as good as its best
    two.
    """
    logits = partial_logits.sum(dim=1)
    shares = logits.softmax(dim=1) if bias is None else logits.sigmoid()
    merits = (shares if bias is None else shares + bias).unflatten(1, (rule.num_groups, -1))
    group_merits = merits.topk(1 if bias is None else 2).values.sum(dim=2)
    group_ranks = group_merits.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    merits = merits.masked_fill(group_ranks[..., None] >= rule.num_kept_groups, -torch.inf)
    ids = merits.flatten(1).argsort(dim=1, descending=True, stable=True)[:, : rule.num_chosen]
    shares = shares.gather(1, ids)
    if rule.is_normalized:
        shares /= shares.sum(dim=1, keepdim=True) + 1e-20
    return ids.int(), shares * rule.scale
