"""Makes the LoRA kernels' tiles for a MoE layer, on the device.

An expert's pairs are in the order of their tokens, so those of one request lie together.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.lora.tiles import RoutedLoraBatch, lora_tile_shape
from octavo_kernels.moe.tiles import SortedRouting
from octavo_kernels.runtime.tensors import LoraPool


@triton.jit
def _slots_at(
    slots_ptr: tl.tensor, member_ptrs: tl.tensor, is_live: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    pairs = tl.load(member_ptrs, mask=is_live, other=0)
    return tl.load(slots_ptr + pairs // K, mask=is_live, other=-1)


@triton.jit(do_not_specialize=["max_run"])
def _route_kernel(
    slots_ptr: tl.tensor,
    members_ptr: tl.tensor,
    expert_tiles_ptr: tl.tensor,
    num_tiles_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    max_run: int,
    K: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> None:
    own_ptr = expert_tiles_ptr + tl.program_id(0) * 4
    expert, first, count = tl.load(own_ptr), tl.load(own_ptr + 1), tl.load(own_ptr + 2)
    if count == 0:
        return
    lanes = tl.arange(0, TILE_PAIRS)
    member_ptrs = members_ptr + first + lanes
    slots = _slots_at(slots_ptr, member_ptrs, lanes < count, K)
    before = _slots_at(slots_ptr, member_ptrs - 1, (lanes < count) & (lanes % max_run > 0), K)
    starts_run = (slots >= 0) & (slots != before)
    runs = tl.where(slots >= 0, tl.cumsum(starts_run.to(tl.int32), 0), 0)
    lengths = tl.sum((runs[:, None] == runs[None, :]).to(tl.int32), 1)
    # The order of the tiles varies, and no result depends on it.
    tile_ptrs = tiles_ptr + (tl.atomic_add(num_tiles_ptr, tl.max(runs, 0)) + runs - 1) * 4
    tl.store(tile_ptrs, slots, mask=starts_run)
    tl.store(tile_ptrs + 1, first + lanes, mask=starts_run)
    tl.store(tile_ptrs + 2, lengths, mask=starts_run)
    tl.store(tile_ptrs + 3, expert, mask=starts_run)


def route_lora(pool: LoraPool, adapter_slots: Tensor, routing: SortedRouting) -> RoutedLoraBatch:
    members = routing.members
    num_tiles, tiles = members.new_zeros(1), members.new_empty(len(members), 4)
    _route_kernel[(len(routing.tiles),)](
        adapter_slots,
        members,
        routing.tiles,
        num_tiles,
        tiles,
        lora_tile_shape(len(members)).tokens,
        routing.experts.shape[1],
        routing.tile_pairs,
    )
    return RoutedLoraBatch(pool, num_tiles, tiles, members)
