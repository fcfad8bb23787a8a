"""The two ends of a step: reading its inputs from the tables, and writing its samples back.

The host never needs a sequence's newest token or true length, so it never waits for them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.tensors import MAX_NODES, Branches, SequenceTables, StepInputs, StepRows

_BLOCK = 128


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "places_stride"])
def _gather_inputs_kernel(
    table_ids_ptr: tl.tensor,
    num_known_ptr: tl.tensor,
    num_computed_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    position_offsets_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    token_rows_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    last_tokens_ptr: tl.tensor,
    num_tokens: int,
    num_rows: int,
    places_stride: int,
    IDS_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Lane i serves token i, and then row i.
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)

    is_token = lanes < num_tokens
    rows = tl.load(token_rows_ptr + lanes, mask=is_token, other=-1)
    is_live = rows >= 0
    slots = tl.load(slots_ptr + rows, mask=is_live, other=0).to(tl.int64)
    starts = tl.load(query_starts_ptr + rows, mask=is_live, other=0)
    indices = tl.where(is_live, tl.load(num_computed_ptr + slots) + lanes - starts, 0)
    nodes = tl.load(nodes_ptr + rows, mask=is_live, other=0)
    is_draft, roots = nodes > 0, tl.load(num_known_ptr + slots) - 1
    token_ids = tl.load(table_ids_ptr + slots * IDS_STRIDE + indices, mask=is_live, other=0)
    token_ids = tl.where(is_draft, tl.load(drafts_ptr + slots * NODES + nodes), token_ids)
    positions = tl.where(is_draft, roots + tl.load(depths_ptr + rows, is_draft, 0), indices)
    indices = tl.where(is_draft, roots + nodes, indices)
    tl.store(token_ids_ptr + lanes, token_ids, mask=is_token)
    offsets = tl.load(position_offsets_ptr + slots, mask=is_live, other=0)
    tl.store(positions_ptr + lanes, positions + offsets, mask=is_token)
    entry_ptrs = block_ids_ptr + slots * TABLE_STRIDE + indices // TOKENS_PER_BLOCK
    for group in tl.static_range(GROUPS):
        blocks = tl.load(entry_ptrs + group * GROUP_STRIDE, mask=is_live, other=0)
        places = tl.where(is_live, blocks * TOKENS_PER_BLOCK + indices % TOKENS_PER_BLOCK, -1)
        tl.store(slot_mapping_ptr + group * places_stride + lanes, places, mask=is_token)

    is_row = lanes < num_rows
    row_slots = tl.load(slots_ptr + lanes, mask=is_row, other=-1)
    is_live_row = row_slots >= 0
    row_starts = tl.load(query_starts_ptr + lanes, mask=is_live_row, other=0)
    row_ends = tl.load(query_starts_ptr + lanes + 1, mask=is_live_row, other=0)
    num_computed = tl.load(num_computed_ptr + row_slots, mask=is_live_row, other=0)
    row_depths = tl.load(depths_ptr + lanes, mask=is_live_row, other=0)
    num_known = tl.load(num_known_ptr + row_slots, mask=is_live_row, other=0)
    context_lens = num_computed + row_ends - row_starts
    context_lens = tl.where(row_depths > 0, num_known + row_depths, context_lens)
    tl.store(context_lens_ptr + lanes, context_lens, mask=is_row)
    tl.store(last_tokens_ptr + lanes, tl.maximum(row_ends - 1, 0), mask=is_row)


# PyTorch indexes with this kernel's results, so it must really run even during precompiling.
INDEXING_KERNEL = _gather_inputs_kernel


def gather_inputs(
    tables: SequenceTables, rows: StepRows, branches: Branches, tokens_per_block: int
) -> StepInputs:
    num_tokens, num_rows = len(rows.token_rows), len(rows.slots)
    num_groups = len(tables.block_ids)
    new = rows.slots.new_empty
    # Each group's row is aligned to 16 bytes, since Triton compiles again for another alignment.
    places = new(num_groups, -(-num_tokens // 4) * 4)[:, :num_tokens]
    inputs = StepInputs(new(num_tokens), new(num_tokens), places, new(num_rows), new(num_rows))
    _gather_inputs_kernel[(-(-max(num_tokens, num_rows) // _BLOCK),)](
        tables.token_ids,
        tables.num_known,
        tables.num_computed,
        tables.block_ids,
        tables.position_offsets,
        rows.slots,
        rows.query_starts,
        rows.token_rows,
        branches.trees.token_ids,
        branches.nodes,
        branches.depths,
        inputs.token_ids,
        inputs.positions,
        inputs.slot_mapping,
        inputs.context_lens,
        inputs.last_tokens,
        num_tokens,
        num_rows,
        places.stride(0),
        tables.token_ids.stride(0),
        tables.block_ids.stride(0),
        tables.block_ids.stride(1),
        num_groups,
        tokens_per_block,
        MAX_NODES,
        _BLOCK,
    )
    return inputs


@triton.jit(do_not_specialize=["num_rows"])
def _advance_kernel(
    table_ids_ptr: tl.tensor,
    num_known_ptr: tl.tensor,
    num_computed_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    logprob_bits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    IDS_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_row = rows < num_rows
    slots = tl.load(slots_ptr + rows, mask=is_row, other=-1).to(tl.int64)
    is_live = slots >= 0
    starts = tl.load(query_starts_ptr + rows, mask=is_live, other=0)
    ends = tl.load(query_starts_ptr + rows + 1, mask=is_live, other=0)
    num_computed = tl.load(num_computed_ptr + slots, mask=is_live, other=0) + ends - starts
    yields = num_computed == tl.load(num_known_ptr + slots, mask=is_live, other=-1)
    token_ids = tl.load(token_ids_ptr + rows, mask=is_live, other=0)
    logprob_bits = tl.load(logprob_bits_ptr + rows, mask=is_live, other=0)

    tl.store(num_computed_ptr + slots, num_computed, mask=is_live)
    tl.store(table_ids_ptr + slots * IDS_STRIDE + num_computed, token_ids, mask=yields)
    tl.store(num_known_ptr + slots, num_computed + 1, mask=yields)
    tl.store(out_ptr + rows * 4, num_computed, mask=is_row)
    tl.store(out_ptr + rows * 4 + 1, yields.to(tl.int32), mask=is_row)
    tl.store(out_ptr + rows * 4 + 2, token_ids, mask=is_row)
    tl.store(out_ptr + rows * 4 + 3, logprob_bits, mask=is_row)


def advance_sequences(
    tables: SequenceTables, rows: StepRows, token_ids: Tensor, logprobs: Tensor
) -> Tensor:
    num_rows = len(rows.slots)
    out = rows.slots.new_empty(num_rows, 4)
    _advance_kernel[(-(-num_rows // _BLOCK),)](
        tables.token_ids,
        tables.num_known,
        tables.num_computed,
        rows.slots,
        rows.query_starts,
        token_ids,
        logprobs.view(torch.int32),
        out,
        num_rows,
        tables.token_ids.stride(0),
        _BLOCK,
    )
    return out
