"""Verifies trees of drafts: traces each node's branch, accepts the best, and compacts its KV."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.attention.kv_layout import block_tokens, magnitudes
from octavo_kernels.runtime.tensors import (
    LARGEST_CODES,
    MAX_NODES,
    Branches,
    SequenceTables,
    StepRows,
    TreeTables,
)

_NODES = tl.constexpr(MAX_NODES)
_ROWS_PER_PROGRAM = 8
_VECTORS_PER_PROGRAM = 32


@triton.jit(do_not_specialize=["num_rows"])
def _trace_kernel(
    parents_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    backs_ptr: tl.tensor,
    num_rows: int,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slots = tl.load(slots_ptr + rows, mask=rows < num_rows, other=0)
    nodes = tl.load(nodes_ptr + rows, mask=rows < num_rows, other=0)
    depths = tl.zeros_like(nodes)
    back_ptrs = backs_ptr + rows * _NODES
    tl.store(back_ptrs[:, None] + tl.arange(0, _NODES)[None, :], -1, mask=rows[:, None] < num_rows)
    tl.debug_barrier()
    while tl.max(nodes) > 0:
        is_draft = nodes > 0
        tl.store(ancestors_ptr + rows * _NODES + depths, nodes, mask=is_draft)
        tl.store(back_ptrs + nodes, depths, mask=is_draft)
        parents = tl.load(parents_ptr + slots * _NODES + nodes, mask=is_draft, other=0)
        # The minimum makes the loop end, whatever a drafter has written.
        nodes = tl.minimum(parents, nodes - 1)
        depths += is_draft.to(tl.int32)
    tl.store(depths_ptr + rows, depths, mask=rows < num_rows)


def trace_branches(trees: TreeTables, slots: Tensor, nodes: Tensor) -> Branches:
    num_rows = len(slots)
    traced = slots.new_empty(num_rows), *slots.new_empty(2, num_rows, MAX_NODES)
    _trace_kernel[(-(-num_rows // _ROWS_PER_PROGRAM),)](
        trees.parents, slots, nodes, *traced, num_rows, _ROWS_PER_PROGRAM, num_warps=1
    )
    return Branches(trees, nodes, *traced)


@triton.jit
def _own_rows(nodes_ptr: tl.tensor, root: tl.tensor, num_rows: int) -> tl.tensor:
    """Lane i stands for node i of the root's tree, and is true if the step has that node."""
    lanes = tl.arange(0, _NODES)
    return tl.load(nodes_ptr + root + lanes, mask=root + lanes < num_rows, other=-1) == lanes


@triton.jit
def _is_finite(logprob_bits: tl.tensor) -> tl.tensor:
    return (logprob_bits & 0x7F800000) != 0x7F800000


@triton.jit(do_not_specialize=["num_rows"])
def _accept_kernel(
    table_ids_ptr: tl.tensor,
    num_known_ptr: tl.tensor,
    num_computed_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tree_picks_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    logprob_bits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    IDS_STRIDE: tl.constexpr,
) -> None:
    root = tl.program_id(0)
    slot = tl.load(slots_ptr + root).to(tl.int64)
    if slot < 0:
        tl.store(out_ptr + root * 4 + tl.arange(0, 4), 0)
        return
    if tl.load(nodes_ptr + root) > 0:
        return
    lanes, is_own = tl.arange(0, _NODES), _own_rows(nodes_ptr, root, num_rows)
    rows, tree = root + lanes, slot * _NODES
    depths = tl.load(depths_ptr + rows, mask=is_own, other=0)
    picks = tl.load(picks_ptr + rows, mask=is_own, other=0)
    logprob_bits = tl.load(logprob_bits_ptr + rows, mask=is_own, other=0)
    query_len = tl.load(query_starts_ptr + root + 1) - tl.load(query_starts_ptr + root)
    num_computed = tl.load(num_computed_ptr + slot) + query_len
    num_known = tl.load(num_known_ptr + slot)
    # The comparison is made for each lane, because the interpreter cannot broadcast a lone boolean.
    yields = is_own & (lanes * 0 + num_computed == num_known)

    is_reached = yields & _is_finite(tl.load(logprob_bits_ptr + root + lanes * 0))
    for back in range(tl.max(depths)):
        has_step = back < depths
        nodes = tl.load(ancestors_ptr + rows * _NODES + back, mask=has_step, other=0)
        parents = tl.load(parents_ptr + tree + nodes, mask=has_step, other=0)
        is_picked = tl.load(drafts_ptr + tree + nodes) == tl.load(picks_ptr + root + parents)
        is_sound = _is_finite(tl.load(logprob_bits_ptr + root + nodes))
        is_reached &= (is_picked & is_sound) | ~has_step
    best = tl.argmax(tl.where(is_reached, depths, 0), axis=0, tie_break_left=True)
    num_accepted = tl.load(depths_ptr + root + best)
    is_above = is_own & (depths > 0) & (depths <= num_accepted)
    path_ptrs = ancestors_ptr + (root + best) * _NODES + num_accepted - depths
    is_kept = yields & (tl.load(path_ptrs, mask=is_above, other=0) == lanes)

    # Every thread must have read the lengths before any overwrites them.
    tl.debug_barrier()
    tl.store(table_ids_ptr + slot * IDS_STRIDE + num_computed + depths, picks, mask=is_kept)
    tl.store(tree_picks_ptr + tree + lanes, picks, mask=is_own)
    tl.store(num_computed_ptr + slot, num_computed + num_accepted)
    tl.store(num_known_ptr + slot, tl.maximum(num_computed + num_accepted + 1, num_known))
    tl.store(out_ptr + rows * 4, num_computed + depths, mask=is_own)
    tl.store(out_ptr + rows * 4 + 1, is_kept.to(tl.int32), mask=is_own)
    tl.store(out_ptr + rows * 4 + 2, picks, mask=is_own)
    tl.store(out_ptr + rows * 4 + 3, logprob_bits, mask=is_own)


def accept_drafts(
    tables: SequenceTables, rows: StepRows, branches: Branches, picks: Tensor, logprobs: Tensor
) -> Tensor:
    num_rows, trees = len(rows.slots), branches.trees
    out = rows.slots.new_empty(num_rows, 4)
    _accept_kernel[(num_rows,)](
        tables.token_ids,
        tables.num_known,
        tables.num_computed,
        trees.token_ids,
        trees.parents,
        trees.picks,
        rows.slots,
        rows.query_starts,
        branches.nodes,
        branches.depths,
        branches.ancestors,
        picks,
        logprobs.view(torch.int32),
        out,
        num_rows,
        tables.token_ids.stride(0),
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _compact_kernel(
    pool_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    outcome_ptr: tl.tensor,
    num_rows: int,
    TABLE_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,  # of a token: layers * 2 * KV heads
    TOKENS_PER_BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_VECTORS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    BLOCK_STRIDE: tl.constexpr = VECTORS * HEAD_STRIDE
    root = tl.program_id(0)
    if tl.load(nodes_ptr + root) != 0:
        return
    lanes, is_own = tl.arange(0, _NODES), _own_rows(nodes_ptr, root, num_rows)
    first = tl.load(outcome_ptr + root * 4) - 1
    ends = tl.load(outcome_ptr + (root + lanes) * 4, mask=is_own, other=0)
    is_kept = tl.load(outcome_ptr + (root + lanes) * 4 + 1, mask=is_own, other=0) > 0
    is_moved = is_kept & (ends - 1 != first + lanes)

    table_ptr = block_ids_ptr + tl.load(slots_ptr + root).to(tl.int64) * TABLE_STRIDE
    vectors = (tl.program_id(1) * TILE_VECTORS + tl.arange(0, TILE_VECTORS))[:, None]
    dims = tl.arange(0, TILE_DIM)[None, :]
    ptrs = pool_ptr + vectors * HEAD_STRIDE + dims
    inside = (vectors < VECTORS) & (dims < HEAD_DIM)
    # Nodes move in order of depth, because one may move to where an ancestor was.
    node = tl.min(tl.where(is_moved, lanes, _NODES))
    while node < _NODES:
        old, new = first + node, tl.load(outcome_ptr + (root + node) * 4) - 1
        old_block = tl.load(table_ptr + old // TOKENS_PER_BLOCK).to(tl.int64)
        new_block = tl.load(table_ptr + new // TOKENS_PER_BLOCK).to(tl.int64)
        x = tl.load(ptrs + old_block * BLOCK_STRIDE + old % TOKENS_PER_BLOCK * HEAD_DIM, inside)
        tl.store(ptrs + new_block * BLOCK_STRIDE + new % TOKENS_PER_BLOCK * HEAD_DIM, x, inside)
        tl.debug_barrier()
        node = tl.min(tl.where(is_moved & (lanes > node), lanes, _NODES))


def compact_kv(
    pool: Tensor, block_ids: Tensor, slots: Tensor, nodes: Tensor, outcome: Tensor
) -> None:
    num_vectors, parts = pool.shape[1:4].numel(), [pool]
    if pool.dtype in LARGEST_CODES:
        parts = [pool.view(torch.int8), magnitudes(pool)[..., None]]
    for part in parts:
        _compact_kernel[(len(slots), -(-num_vectors // _VECTORS_PER_PROGRAM))](
            part,
            block_ids,
            slots,
            nodes,
            outcome,
            len(slots),
            block_ids.stride(0),
            num_vectors,
            block_tokens(pool),
            part.stride(3),
            part.shape[5],
            _VECTORS_PER_PROGRAM,
            1 << (part.shape[5] - 1).bit_length(),
        )
