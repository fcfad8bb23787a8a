import math

import torch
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


def trace_branches(trees: TreeTables, slots: Tensor, nodes: Tensor) -> Branches:
    depths, ancestors = torch.zeros_like(nodes), nodes.new_zeros(len(nodes), MAX_NODES)
    above, backs = nodes.clamp(min=0), torch.full_like(ancestors, -1)
    for back in range(MAX_NODES):
        if not (is_draft := above > 0).any():
            break
        ancestors[:, back] = above
        backs[is_draft, above[is_draft]] = back
        depths += is_draft
        above = trees.parents[slots, above] * is_draft
    return Branches(trees, nodes, depths, ancestors, backs)


def accept_drafts(
    tables: SequenceTables, rows: StepRows, branches: Branches, picks: Tensor, logprobs: Tensor
) -> Tensor:
    """Does as `advance_sequences`, and extends each sequence by its longest right branch of drafts.

    A draft is right if it is the pick at its parent, and its own pick did not fail. That is
    left to a later step, which reports it. In the result, a draft's row has the tokens computed
    up to and with it, and yields its pick if it was accepted.
    """
    trees, nodes, depths = branches.trees, branches.nodes.tolist(), branches.depths.tolist()
    slots, picked, query_lens = rows.slots.tolist(), picks.tolist(), rows.query_starts.diff()
    is_sound = [math.isfinite(logprob) for logprob in logprobs.tolist()]
    out = torch.stack((picks, picks * 0, picks, logprobs.view(torch.int32)), dim=1)
    roots = [row for row, node in enumerate(nodes) if node == 0]
    num_live = sum(slot >= 0 for slot in slots)
    out[num_live:] = 0
    for root, end in zip(roots, [*roots[1:], num_live], strict=False):
        slot = slots[root]
        num_computed = int(tables.num_computed[slot] + query_lens[root])
        out[root:end, 0] = branches.depths[root:end] + num_computed
        trees.picks[slot, : end - root] = picks[root:end]
        tables.num_computed[slot] = num_computed
        if num_computed != tables.num_known[slot]:
            continue
        drafts, parents = trees.token_ids[slot].tolist(), trees.parents[slot].tolist()
        paths = {0: [root]}
        for node in range(1, end - root if is_sound[root] else 0):
            parent, row = parents[node], root + node
            if parent in paths and drafts[node] == picked[root + parent] and is_sound[row]:
                paths[node] = [*paths[parent], row]
        path = max(paths.values(), key=lambda path: depths[path[-1]])
        out[path, 1] = 1
        tables.token_ids[slot, num_computed : num_computed + len(path)] = picks[path]
        tables.num_computed[slot] += len(path) - 1
        tables.num_known[slot] += len(path)
    return out


def compact_kv(
    pool: Tensor,  # [blocks, layers, 2, KV heads, tokens per block, head dim]
    block_ids: Tensor,  # [slots, max blocks]
    slots: Tensor,
    nodes: Tensor,
    outcome: Tensor,  # from `accept_drafts`
) -> None:
    """Moves each accepted draft's KV from its node's place to its position."""
    rows, size = ((nodes > 0) & (outcome[:, 1] > 0)).nonzero()[:, 0], block_tokens(pool)
    old, new = outcome[rows - nodes[rows], 0] - 1 + nodes[rows], outcome[rows, 0] - 1
    for part in (
        (pool.view(torch.int8), magnitudes(pool)) if pool.dtype in LARGEST_CODES else [pool]
    ):
        moved = part[block_ids[slots[rows], old // size], :, :, :, old % size]
        part[block_ids[slots[rows], new // size], :, :, :, new % size] = moved
