"""Lists a step's work for linear attention, in one program."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.linear_heads import CHUNK, LOG
from octavo_kernels.recurrent.linear_tensors import CHUNK_TOKENS, MAX_DRAFTS, LinearBatch, Prefills
from octavo_kernels.recurrent.recurrence import store_rows
from octavo_kernels.recurrent.tensors import ROW_WORDS, RecurrentBatch
from octavo_kernels.runtime.tensors import StepRows

_TILE_ROWS = 256


@triton.jit(do_not_specialize=["num_rows"])
def _plan_kernel(
    num_folded_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    decodes_logged_ptr: tl.tensor,
    prefills_ptr: tl.tensor,
    prefills_logged_ptr: tl.tensor,
    num_prefills_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    num_chunks_ptr: tl.tensor,
    num_rows: int,
    SLOT_STRIDE: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    num_decodes, num_prefills, num_chunks = 0, 0, 0
    for first in range(0, num_rows, TILE_ROWS):
        rows = first + tl.arange(0, TILE_ROWS)
        is_row = rows < num_rows
        is_root = tl.load(nodes_ptr + rows, is_row, -1) == 0
        slots = tl.load(slots_ptr + rows, is_row, 0)
        starts = tl.load(query_starts_ptr + rows, is_row, 0)
        counts = tl.where(is_root, tl.load(query_starts_ptr + rows + 1, is_row, 0) - starts, 0)
        ends = tl.load(context_lens_ptr + rows, is_row, 0)
        num_drafts = tl.zeros_like(rows)
        for node in tl.static_range(1, MAX_DRAFTS + 1):
            is_own = tl.load(nodes_ptr + rows + node, rows + node < num_rows, 0) == node
            num_drafts += (is_root & is_own).to(tl.int32)
        earlier, folded_ptrs = ends - counts, num_folded_ptr + slots * SLOT_STRIDE
        logged = earlier - tl.load(folded_ptrs, is_root & (earlier > 0), 0)

        is_prefill = counts > 1
        if tl.max(counts) > 1:
            places = num_prefills + tl.cumsum(is_prefill.to(tl.int32), 0) - 1
            store_rows(prefills_ptr, places, (slots, starts, counts, earlier), is_prefill)
            tl.store(prefills_logged_ptr + places, logged, is_prefill)
            num_prefills += tl.sum(is_prefill.to(tl.int32))
            own_chunks = tl.where(is_prefill, tl.cdiv(counts, CHUNK), 0)
            chunk_ptrs = chunks_ptr + 2 * (num_chunks + tl.cumsum(own_chunks, 0) - own_chunks)
            for chunk in range(tl.max(own_chunks)):
                is_chunk, left = chunk < own_chunks, counts - chunk * CHUNK
                tl.store(chunk_ptrs + 2 * chunk, starts + chunk * CHUNK, is_chunk)
                tl.store(chunk_ptrs + 2 * chunk + 1, tl.minimum(left, CHUNK), is_chunk)
            num_chunks += tl.sum(own_chunks)

        # What is left of a prefill is its drafts.
        taken = tl.where(is_prefill, counts, 0)
        starts, counts, earlier = starts + taken, counts - taken + num_drafts, earlier + taken
        logged = tl.where(is_prefill, 0, logged)
        # The rows with tokens fill the table from its start, and the others from its end.
        is_decode = (counts > 0).to(tl.int32)
        before = num_decodes + tl.cumsum(is_decode, 0) - is_decode
        places = tl.where(counts > 0, before, num_rows - 1 - (rows - before))
        store_rows(decodes_ptr, places, (slots, starts, counts, earlier), is_row)
        tl.store(decodes_logged_ptr + places, logged, is_row)
        num_decodes += tl.sum(is_decode)
        tl.store(folded_ptrs, tl.where(logged + counts > LOG, earlier, earlier - logged), is_root)
    tl.store(num_prefills_ptr, num_prefills)
    tl.store(num_chunks_ptr, num_chunks)


def plan_linear_attention(
    num_folded: Tensor, rows: StepRows, nodes: Tensor, context_lens: Tensor, has_prefills: bool
) -> LinearBatch:
    num_rows, num_tokens, new = len(nodes), len(rows.token_rows), nodes.new_empty
    prefills = Prefills(
        RecurrentBatch(new(num_rows, ROW_WORDS), new(()), rows.token_rows),
        new(num_rows),
        new(()),
        new(num_tokens // CHUNK_TOKENS + num_rows, 2),
    )
    batch = LinearBatch(new(num_rows, ROW_WORDS), new(num_rows), prefills if has_prefills else None)
    _plan_kernel[(1,)](
        num_folded,
        rows.slots,
        rows.query_starts,
        nodes,
        context_lens,
        batch.decodes,
        batch.num_logged,
        prefills.batch.rows,
        prefills.num_logged,
        prefills.batch.num_long_rows,
        prefills.chunks,
        prefills.num_chunks,
        num_rows,
        num_folded.stride(0),
        MAX_DRAFTS,
        _TILE_ROWS,
    )
    return batch
