"""Chooses each token's experts by a softmax, and sums their outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_MIXED_OUTPUTS = 512
_LEAST_KEY = tl.constexpr(-(1 << 31))


@triton.jit
def _choose_kernel(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,  # not counting a shared one
    K: tl.constexpr,
    IS_NORMALIZED: tl.constexpr,
    HAS_SHARED: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_CHOICES: tl.constexpr,
) -> None:
    # A 16-bit logit leaves this many low bits of a float32 free.
    HAS_ROOM: tl.constexpr = logits_ptr.dtype.element_ty != tl.float32 and TILE_EXPERTS <= 1 << 13
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_EXPERTS)
    logits_ptr += token * STRIDE
    ids_ptr += token * (K + HAS_SHARED)
    shares_ptr += token * (K + HAS_SHARED)
    await_inputs()
    logits = tl.load(logits_ptr + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    if HAS_SHARED:
        shared_logit = tl.load(logits_ptr + EXPERTS).to(tl.float32)
    odds = tl.exp(logits - tl.max(logits, 0))
    # These integers have the logits' order, and a warp finds their maximum in one instruction.
    # Whatever the logits, NaN included, K different experts are chosen.
    bits = tl.where(logits > -float("inf"), logits, -float("inf")).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    if HAS_ROOM:
        keys += TILE_EXPERTS - 1 - experts
    choices, ids = tl.arange(0, TILE_CHOICES), tl.zeros((TILE_CHOICES,), tl.int32)
    for choice in tl.static_range(K):
        best = tl.max(keys, 0)
        if HAS_ROOM:
            expert = TILE_EXPERTS - 1 - (best & TILE_EXPERTS - 1)
        else:
            expert = tl.min(tl.where(keys == best, experts, TILE_EXPERTS), 0)
        ids = tl.where(choices == choice, expert, ids)
        keys = tl.where(experts == expert, _LEAST_KEY, keys)
    shares = tl.where(choices < K, tl.gather(odds, ids, 0), 0.0)
    shares /= tl.sum(shares if IS_NORMALIZED else odds, 0)
    if scales_ptr is not None:
        shares *= tl.load(scales_ptr + ids).to(tl.float32)
    tl.store(ids_ptr + choices, ids, choices < K)
    tl.store(shares_ptr + choices, shares, choices < K)
    if HAS_SHARED:
        tl.store(ids_ptr + K, EXPERTS)
        tl.store(shares_ptr + K, tl.sigmoid(shared_logit))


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
    logits: Tensor,
    k: int,
    is_normalized: bool,
    expert_scales: Tensor | None = None,
    has_shared: bool = False,
) -> tuple[Tensor, Tensor]:
    num_tokens, num_routed = len(logits), logits.shape[1] - has_shared
    ids = logits.new_empty(num_tokens, k + has_shared, dtype=torch.int32)
    shares = torch.empty_like(ids, dtype=torch.float32)
    _choose_kernel[(num_tokens,)](
        logits, expert_scales, ids, shares, logits.stride(0), num_routed, k, is_normalized,
        int(has_shared), triton.next_power_of_2(num_routed), triton.next_power_of_2(k), num_warps=1,
        **early_launch(logits.device),
    )  # fmt: skip
    return ids, shares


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
