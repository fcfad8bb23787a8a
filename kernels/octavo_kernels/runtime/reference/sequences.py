import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import PADDING, Branches, SequenceTables, StepInputs, StepRows


def gather_inputs(
    tables: SequenceTables, rows: StepRows, branches: Branches, tokens_per_block: int
) -> StepInputs:
    """Reads a step's inputs from the tables. Known tokens go on from `num_computed`."""
    starts, ends = rows.query_starts[:-1], rows.query_starts[1:]
    is_live = rows.token_rows >= 0
    token_rows = rows.token_rows.clamp(min=0)
    slots = rows.slots[token_rows].clamp(min=0)
    indices = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
    indices = (tables.num_computed[slots] + indices - starts[token_rows]) * is_live
    nodes, roots = branches.nodes[token_rows] * is_live, tables.num_known[slots] - 1
    drafts, is_draft = branches.trees.token_ids[slots, nodes], nodes > 0
    token_ids = torch.where(is_draft, drafts, tables.token_ids[slots, indices])
    positions = torch.where(is_draft, roots + branches.depths[token_rows], indices)
    indices = torch.where(is_draft, roots + nodes, indices)
    blocks = tables.block_ids[:, slots, indices // tokens_per_block]
    places = blocks * tokens_per_block + indices % tokens_per_block
    context_lens = torch.where(
        branches.depths > 0,
        tables.num_known[rows.slots] + branches.depths,
        tables.num_computed[rows.slots] + ends - starts,
    )
    is_live_row = rows.slots >= 0
    return StepInputs(
        token_ids=token_ids * is_live,
        positions=positions + tables.position_offsets[slots] * is_live,
        slot_mapping=torch.where(is_live, places, PADDING),
        context_lens=context_lens * is_live_row,
        last_tokens=(ends - 1) * is_live_row,
    )


def advance_sequences(
    tables: SequenceTables, rows: StepRows, token_ids: Tensor, logprobs: Tensor
) -> Tensor:
    """Counts the step's tokens as computed, and gives each row that caught up its sample.

    Returns [rows, 4]: tokens computed, tokens yielded, the sample, and the bits of its
    log-probability. Padding rows are 0.
    """
    is_live = rows.slots >= 0
    num_computed = tables.num_computed[rows.slots] + rows.query_starts.diff()
    yields = is_live & (num_computed == tables.num_known[rows.slots])
    tables.num_computed[rows.slots[is_live]] = num_computed[is_live]
    tables.token_ids[rows.slots[yields], num_computed[yields]] = token_ids[yields]
    tables.num_known[rows.slots[yields]] += 1
    columns = (num_computed, yields.int(), token_ids, logprobs.view(torch.int32))
    return torch.stack(columns, dim=1) * is_live[:, None]
