"""Merges each row's partial results of attention by their log-sum-exps, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.attention.walk import LN_2, sink_weight
from octavo_kernels.runtime.hardware import tile_width
from octavo_kernels.runtime.overlap import await_in_first_program, await_inputs, early_launch
from octavo_kernels.runtime.tensors import TILE_WORDS, AttentionBatch

# This stands in for -inf as a running maximum, so that a row that has seen no key makes no NaN.
NO_SCORE = tl.constexpr(-1e30)
ENTRY_WORDS = tl.constexpr(TILE_WORDS)
_MERGE_SPLITS = 16
# Each split of a prefill tile has this many programs to merge its share of the tile.
_PROGRAMS_PER_SPLIT = 4
_MERGE_VALUES = 4096


@triton.jit
def _merge_kernel(
    partial_out_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sink_logits_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
) -> None:
    entry_ptr, head = merges_ptr + tl.program_id(1) * ENTRY_WORDS, tl.program_id(0)
    row = tl.load(entry_ptr)
    if row < 0:
        await_in_first_program()
        return
    await_inputs()
    first_partial, num_splits = tl.load(entry_ptr + 1), tl.load(entry_ptr + 3 - HAS_WINDOW)
    output = tl.load(query_starts_ptr + row).to(tl.int64) * HEADS + head
    dims = tl.arange(0, TILE_DIM)
    acc = tl.zeros((TILE_DIM,), tl.float32)
    total = tl.zeros((), tl.float32)
    peak = tl.full((), NO_SCORE, tl.float32)
    for first in range(0, num_splits, TILE_SPLITS):
        splits = first + tl.arange(0, TILE_SPLITS)
        is_split = splits < num_splits
        partials = (first_partial + splits) * HEADS + head
        lses = tl.load(partial_lse_ptr + partials, mask=is_split, other=float("-inf"))
        outs = tl.load(
            partial_out_ptr + partials[:, None] * HEAD_DIM + dims[None, :],
            mask=is_split[:, None] & (dims < HEAD_DIM)[None, :],
            other=0.0,
        )
        new_peak = tl.maximum(peak, tl.max(lses))
        weights, decay = tl.exp2(lses - new_peak), tl.exp2(peak - new_peak)
        acc = acc * decay + tl.sum(weights[:, None] * outs, axis=0)
        total = total * decay + tl.sum(weights)
        peak = new_peak
    if lse_ptr is not None:
        tl.store(lse_ptr + output, (peak + tl.log2(total)) * LN_2)
    if sink_logits_ptr is not None:
        total += sink_weight(sink_logits_ptr + head, peak)
    tl.store(out_ptr + output * HEAD_DIM + dims, acc / total, mask=dims < HEAD_DIM)


def merge_partials(
    batch: AttentionBatch,
    partial_out: Tensor,
    partial_lse: Tensor,
    out: Tensor,
    lse: Tensor | None,
    sink_logits: Tensor | None = None,
) -> None:
    """The partials are [partials, heads, head dim] and, in base 2, [partials, heads]."""
    if not len(merges := batch.tiles.merges):
        return
    _, num_heads, head_dim = partial_out.shape
    _merge_kernel[(num_heads, len(merges))](
        partial_out,
        partial_lse,
        out,
        lse,
        sink_logits,
        merges,
        batch.query_starts,
        num_heads,
        head_dim,
        tile_width(head_dim),
        _MERGE_SPLITS,
        int(batch.window_tokens > 0),
        num_warps=max(tile_width(head_dim) // 128, 1),
        num_stages=1,
        **early_launch(out.device),
    )


@triton.jit
def _merge_prefills_kernel(
    partial_out_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sink_logits_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_VECTORS: tl.constexpr,
) -> None:
    entry_ptr = tiles_ptr + tl.program_id(0) * ENTRY_WORDS
    row, num_splits = tl.load(entry_ptr), tl.load(entry_ptr + 3)
    if (row < 0) | (num_splits <= 1):
        await_in_first_program()
        return
    await_inputs()
    first_token = tl.load(query_starts_ptr + row) + tl.load(entry_ptr + 1)
    num_vectors = (
        tl.minimum(tl.load(query_starts_ptr + row + 1) - first_token, TILE_QUERIES) * HEADS
    )
    first_partial, dims = tl.load(entry_ptr + 4), tl.arange(0, HEAD_DIM)[None, :]
    share = tl.load(entry_ptr + 2) * tl.num_programs(1) + tl.program_id(1)
    num_shares = num_splits * tl.num_programs(1)
    for first in range(share * TILE_VECTORS, num_vectors, num_shares * TILE_VECTORS):
        vectors = first + tl.arange(0, TILE_VECTORS)
        read = tl.minimum(vectors, num_vectors - 1)
        acc = tl.zeros((TILE_VECTORS, HEAD_DIM), tl.float32)
        total = tl.zeros((TILE_VECTORS,), tl.float32)
        peak = tl.full((TILE_VECTORS,), NO_SCORE, tl.float32)
        for partial in tl.range(first_partial, first_partial + num_splits, num_stages=3):
            places = partial * (TILE_QUERIES * HEADS) + read
            lses = tl.load(partial_lse_ptr + places)
            outs = tl.load(partial_out_ptr + places[:, None] * HEAD_DIM + dims)
            new_peak = tl.maximum(peak, lses)
            weights, decay = tl.exp2(lses - new_peak), tl.exp2(peak - new_peak)
            acc = acc * decay[:, None] + weights[:, None] * outs
            total, peak = total * decay + weights, new_peak
        outputs, is_live = first_token.to(tl.int64) * HEADS + vectors, vectors < num_vectors
        if lse_ptr is not None:
            tl.store(lse_ptr + outputs, (peak + tl.log2(total)) * LN_2, mask=is_live)
        if sink_logits_ptr is not None:
            total += sink_weight(sink_logits_ptr + vectors % HEADS, peak)
        out_ptrs = out_ptr + outputs[:, None] * HEAD_DIM + dims
        tl.store(out_ptrs, acc / total[:, None], mask=is_live[:, None])


def merge_prefill_splits(
    batch: AttentionBatch,
    partial_out: Tensor,
    partial_lse: Tensor,
    out: Tensor,
    lse: Tensor | None,
    sink_logits: Tensor | None,
) -> None:
    """The partials are [splits, tile queries, heads, head dim], and the same without the last."""
    num_splits, tile_queries, num_heads, head_dim = partial_out.shape
    if num_splits:
        _merge_prefills_kernel[(num_splits, _PROGRAMS_PER_SPLIT)](
            partial_out, partial_lse, out, lse, sink_logits, batch.tiles.prefill,
            batch.query_starts, num_heads, head_dim, tile_queries, _MERGE_VALUES // head_dim,
            **early_launch(out.device),
        )  # fmt: skip
