"""MoE routing: choosing each token's experts, sorting by expert, and summing their outputs.

Every grid depends on the number of tokens alone, and no sum depends on the order of programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.moe.tiles import Routing, expert_tile_shape
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_MIXED_OUTPUTS = 512


@triton.jit
def _choose_kernel(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    IS_NORMALIZED: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE_EXPERTS)
    await_inputs()
    logits = tl.load(logits_ptr + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    logits = logits.to(tl.float32)
    odds = tl.exp(logits - tl.max(logits, 0))
    # Whatever the logits, NaN included, K different experts are chosen.
    keys = tl.where(logits > -3e38, logits, -3e38)
    choices = tl.full((TILE_EXPERTS,), K, tl.int32)
    for choice in tl.static_range(K):
        best = tl.argmax(tl.where(choices < K, -float("inf"), keys), 0)
        choices = tl.where(experts == best, choice, choices)
    is_chosen = choices < K
    if IS_NORMALIZED:
        odds = tl.where(is_chosen, odds, 0.0)
    tl.store(ids_ptr + token * K + choices, experts, mask=is_chosen)
    shares = odds / tl.sum(odds, 0)
    if scales_ptr is not None:
        shares *= tl.load(scales_ptr + experts, is_chosen).to(tl.float32)
    tl.store(shares_ptr + token * K + choices, shares, mask=is_chosen)


@triton.jit
def _routed_experts(
    ids_ptr: tl.tensor, owners_ptr: tl.tensor, pairs: tl.tensor, num_pairs: int, K: tl.constexpr
) -> tl.tensor:
    ids = tl.load(ids_ptr + pairs, mask=pairs < num_pairs, other=-1)
    owners = tl.load(owners_ptr + pairs // K, mask=pairs < num_pairs, other=-1)
    return tl.where((owners >= 0) & (ids >= 0) & (ids < tl.num_programs(0)), ids, -1).to(tl.int32)


@triton.jit(do_not_specialize=["num_pairs", "num_tiles"])
def _group_kernel(
    ids_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_pairs: int,
    num_tiles: int,
    K: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Each expert's program reads all the pairs, so none waits for another's count.
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs()
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_pairs, BLOCK):
        experts = _routed_experts(ids_ptr, owners_ptr, first + lanes, num_pairs, K)
        earlier += ((experts >= 0) & (experts < expert)).to(tl.int32)
    start = tl.sum(earlier, 0)
    end = start
    for first in range(0, num_pairs, BLOCK):
        pairs = first + lanes
        experts = _routed_experts(ids_ptr, owners_ptr, pairs, num_pairs, K)
        tl.store(experts_ptr + pairs, experts, mask=pairs < tl.where(expert == 0, num_pairs, 0))
        own = (experts == expert).to(tl.int32)
        tl.store(members_ptr + end + tl.cumsum(own, 0) - 1, pairs, mask=experts == expert)
        end += tl.sum(own, 0)

    # Both terms bound how many tiles the earlier experts have. Spare tiles are left empty.
    first_tile = tl.minimum(start, start // TILE_PAIRS + expert)
    end_tile = tl.minimum(end, end // TILE_PAIRS + expert + 1)
    end_tile = tl.where(expert == tl.num_programs(0) - 1, num_tiles, end_tile)
    for first in range(first_tile, end_tile, 128):
        tiles = first + tl.arange(0, 128)
        firsts = start + (tiles - first_tile) * TILE_PAIRS
        counts = tl.minimum(tl.maximum(end - firsts, 0), TILE_PAIRS)
        tl.store(tiles_ptr + tiles * 4, expert, mask=tiles < end_tile)
        tl.store(tiles_ptr + tiles * 4 + 1, firsts, mask=tiles < end_tile)
        tl.store(tiles_ptr + tiles * 4 + 2, counts, mask=tiles < end_tile)


@triton.jit
def _mix_kernel(
    y_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    BLOCKS_PER_TOKEN: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS_PER_TOKEN).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS_PER_TOKEN * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(K):
        pair = token * K + choice
        y = tl.load(y_ptr + pair * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        weighted = y.to(tl.float32) * tl.load(shares_ptr + pair).to(tl.float32)
        total += tl.where(tl.load(experts_ptr + pair) >= 0, weighted, 0.0)
    tl.store(out_ptr + token * WIDTH + columns, total, mask=columns < WIDTH)


def choose_experts(
    logits: Tensor, k: int, is_normalized: bool, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = logits.shape
    ids = logits.new_empty(num_tokens, k, dtype=torch.int32)
    shares = logits.new_empty(num_tokens, k, dtype=torch.float32)
    _choose_kernel[(num_tokens,)](
        logits,
        expert_scales,
        ids,
        shares,
        num_experts,
        k,
        is_normalized,
        triton.next_power_of_2(num_experts),
        num_warps=1,
        **early_launch(logits.device),
    )
    return ids, shares


def group_by_expert(
    expert_ids: Tensor, owners: Tensor, num_experts: int, dtype: torch.dtype
) -> Routing:
    shape, num_pairs = expert_tile_shape(expert_ids, num_experts, dtype), expert_ids.numel()
    num_tiles = min(num_pairs, num_pairs // shape.pairs + num_experts)
    experts, members = owners.new_empty(expert_ids.shape), owners.new_empty(num_pairs)
    tiles = owners.new_empty(num_tiles, 4)
    _group_kernel[(num_experts,)](
        expert_ids.contiguous(),
        owners,
        experts,
        members,
        tiles,
        num_pairs,
        num_tiles,
        expert_ids.shape[1],
        shape.pairs,
        shape.sorted_pairs,
        num_warps=max(shape.sorted_pairs // 256, 4),
        **early_launch(owners.device),
    )
    return Routing(num_experts, experts, members, tiles, shape)


def mix_experts(y: Tensor, shares: Tensor, routing: Routing) -> Tensor:
    (num_tokens, k), width = shares.shape, y.shape[1]
    out = y.new_empty(num_tokens, width)
    _mix_kernel[(num_tokens * -(-width // _MIXED_OUTPUTS),)](
        y,
        shares.contiguous(),
        routing.experts,
        out,
        width,
        k,
        _MIXED_OUTPUTS,
        num_warps=2,
        **early_launch(y.device),
    )
    return out
