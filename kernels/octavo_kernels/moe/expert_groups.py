"""DeepSeek's group-limited routing, which chooses a token's experts from its best groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.moe.tiles import GroupRule
from octavo_kernels.runtime.overlap import await_inputs, early_launch

# This is below any real merit, and above the -inf of an expert that cannot be chosen.
_LEAST = tl.constexpr(-1e30)


@triton.jit
def _first_best(merits: tl.tensor, numbers: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    is_best = merits == tl.max(merits, axis, keep_dims=True)
    return tl.min(tl.where(is_best, numbers, 1 << 30), axis)


@triton.jit
def _choose_in_groups_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    CHOSEN: tl.constexpr,
    IS_NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_MEMBERS: tl.constexpr,
    TILE_CHOSEN: tl.constexpr,
) -> None:
    MEMBERS: tl.constexpr = EXPERTS // GROUPS
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_MEMBERS)[None, :]
    inside = (groups[:, None] < GROUPS) & (members < MEMBERS)
    experts = tl.where(inside, groups[:, None] * MEMBERS + members, EXPERTS)
    await_inputs()
    logits = tl.zeros((TILE_GROUPS, TILE_MEMBERS), tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(logits_ptr + (token * PARTS + part) * EXPERTS + experts, inside, 0.0)
    if bias_ptr is None:
        logits = tl.where(inside, logits, float("-inf"))
        shares = tl.exp(logits - tl.max(logits))
        shares /= tl.sum(shares)
        merits = shares
    else:
        shares = tl.sigmoid(logits)
        merits = shares + tl.load(bias_ptr + experts, inside, 0.0)
    # A token of NaN still chooses real experts.
    merits = tl.where(inside, tl.where(merits > _LEAST, merits, _LEAST), float("-inf"))

    if KEPT_GROUPS < GROUPS:
        group_merits = tl.max(merits, 1)
        if bias_ptr is not None:
            is_first = experts == _first_best(merits, experts, 1)[:, None]
            group_merits += tl.max(tl.where(is_first, float("-inf"), merits), 1)
        is_kept = groups < 0
        for _ in tl.static_range(KEPT_GROUPS):
            left = tl.where(is_kept, float("-inf"), group_merits)
            is_kept |= groups == _first_best(left, groups, 0)
        merits = tl.where(is_kept[:, None], merits, float("-inf"))

    places = tl.arange(0, TILE_CHOSEN)
    ids, chosen = tl.zeros((TILE_CHOSEN,), tl.int32), tl.zeros((TILE_CHOSEN,), tl.float32)
    for place in tl.static_range(CHOSEN):
        best = tl.min(tl.where(merits == tl.max(merits), experts, EXPERTS))
        ids = tl.where(places == place, best, ids)
        chosen = tl.where(places == place, tl.sum(tl.where(experts == best, shares, 0.0)), chosen)
        merits = tl.where(experts == best, float("-inf"), merits)
    if IS_NORMALIZED:
        chosen /= tl.sum(chosen) + 1e-20
    tl.store(ids_ptr + token * CHOSEN + places, ids, mask=places < CHOSEN)
    tl.store(shares_ptr + token * CHOSEN + places, chosen * SCALE, mask=places < CHOSEN)


def choose_in_groups(
    partial_logits: Tensor, bias: Tensor | None, rule: GroupRule
) -> tuple[Tensor, Tensor]:
    num_tokens, num_parts, num_experts = partial_logits.shape
    shares = partial_logits.new_empty(num_tokens, rule.num_chosen)
    ids = torch.empty_like(shares, dtype=torch.int32)
    counts = (rule.num_groups, num_experts // rule.num_groups, rule.num_chosen)
    _choose_in_groups_kernel[(num_tokens,)](
        partial_logits,
        bias,
        ids,
        shares,
        num_parts,
        num_experts,
        *rule,
        *(1 << (count - 1).bit_length() for count in counts),
        num_warps=1,
        **early_launch(ids.device),
    )
    return ids, shares
