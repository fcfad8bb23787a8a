"""The inner loop of attention: a tile of queries against a run of paged keys."""

import math

import triton
import triton.language as tl

from octavo_kernels.elementwise.activation import tanh

LN_2 = tl.constexpr(math.log(2))


@triton.jit
def load_queries(ptrs: tl.tensor, mask: tl.tensor, cache_ptr: tl.tensor) -> tl.tensor:
    """Loads queries in the dtype of the matmuls. FP8 converts quickly only to float16."""
    q = tl.load(ptrs, mask=mask, other=0.0)
    if cache_ptr.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)
    return q


@triton.jit
def sink_weight(logit_ptrs: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Returns what a learned sink adds to the sum of a softmax whose largest score is `peak`."""
    return tl.exp2(tl.load(logit_ptrs) * (1 / LN_2) - peak)


@triton.jit
def _positions(
    first: tl.tensor,
    end: tl.tensor,
    gap: tl.tensor,
    IS_EDGE: tl.constexpr,
    SINKS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tensor:
    """Returns the positions that a tile's keys are read from, and whether the tile has any."""
    read = first + tl.arange(0, TILE_KEYS)
    if IS_EDGE:
        # Lanes past the end read the last key again: stale blocks may hold NaN.
        read = tl.minimum(read, end - 1)
    if SINKS > 0:
        read = tl.where(read < SINKS, read, read + gap)
    return read.to(tl.uint32), first + tl.zeros_like(read) < end


@triton.jit
def walk_keys(
    acc: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    q: tl.tensor,
    query_positions: tl.tensor,
    head_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    table_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    gap: tl.tensor,
    back_ptrs: tl.tensor,
    bias_ptrs: tl.tensor,
    scale: float,
    IS_EDGE: tl.constexpr,
    ARE_DRAFTS: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tensor:
    """Folds keys [start, end) into the softmax. Away from edges, all queries see all keys.

    Keys and queries are numbered as if the `gap` tokens after the sinks were not there.
    With `ARE_DRAFTS`, a key that has overflowed harms only the queries that see it.
    For a tree's keys, `back_ptrs[query][key]` is how far up the query's branch it is, or -1.
    `bias_ptrs[query][key]` is added to the scaled score.
    `peaks_ptr` has the head's magnitudes, if it holds codes. The caller then divides the scale
    and the result by the largest code.
    """
    dims = tl.arange(0, TILE_DIM)[None, :]
    read, is_due = _positions(start, end, gap, IS_EDGE, SINKS, TILE_KEYS)
    blocks = tl.load(table_ptr + read // TOKENS_PER_BLOCK, mask=is_due, other=0)
    for first in range(start, end, TILE_KEYS):
        keys = first + tl.arange(0, TILE_KEYS)
        read, is_due = _positions(first, end, gap, IS_EDGE, SINKS, TILE_KEYS)
        offsets = blocks.to(tl.int64) * BLOCK_STRIDE + read % TOKENS_PER_BLOCK * HEAD_DIM
        key_ptrs = head_ptr + offsets[:, None] + dims
        if TILE_DIM == HEAD_DIM:
            k = tl.load(key_ptrs)
            v = tl.load(key_ptrs + VALUE_OFFSET)
        else:
            k = tl.load(key_ptrs, mask=dims < HEAD_DIM, other=0.0)
            v = tl.load(key_ptrs + VALUE_OFFSET, mask=dims < HEAD_DIM, other=0.0)
        if peaks_ptr is not None:
            peak_ptrs = (
                peaks_ptr + blocks.to(tl.int64) * (BLOCK_STRIDE // 4) + read % TOKENS_PER_BLOCK
            )
            key_peaks, value_peaks = tl.load(peak_ptrs), tl.load(peak_ptrs + VALUE_OFFSET // 4)
            k, v = k.to(q.dtype), v.to(q.dtype)
        # Block ids are fetched an iteration ahead, or Triton would spend a pipeline stage on them.
        read, is_due = _positions(first + TILE_KEYS, end, gap, IS_EDGE, SINKS, TILE_KEYS)
        blocks = tl.load(table_ptr + read // TOKENS_PER_BLOCK, mask=is_due, other=0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if peaks_ptr is not None:
            scores *= key_peaks[None, :]
        if SOFT_CAP > 0:
            unscaled_cap = SOFT_CAP / LN_2 / scale
            scores = tanh(scores * (1 / unscaled_cap)) * unscaled_cap
        if bias_ptrs is not None:
            biases = tl.load(bias_ptrs[:, None] + tl.minimum(keys, end - 1)[None, :])
            scores += biases * (1 / LN_2 / scale)
        if ARE_DRAFTS:
            # A weight of 0 would not hide an overflow in a value, so that moves to the scores.
            flaws = 0 * tl.sum(v.to(tl.float32), axis=1)
            v = tl.where(tl.abs(v) < float("inf"), v, 0.0).to(v.dtype)
            if peaks_ptr is not None:
                flaws += 0 * value_peaks
                value_peaks = tl.where(value_peaks < float("inf"), value_peaks, 0.0)
            scores += flaws[None, :]
        if back_ptrs is not None:
            backs = tl.load(back_ptrs[:, None] + keys[None, :], mask=keys[None, :] < end, other=-1)
            is_seen = backs >= 0
            if WINDOW > 0:
                is_seen &= (backs < WINDOW) | (query_positions[:, None] + gap - backs < SINKS)
            scores = tl.where(is_seen, scores, float("-inf"))
        elif IS_EDGE:
            is_seen = keys[None, :] <= tl.minimum(query_positions, end - 1)[:, None]
            if WINDOW > 0:
                is_near = keys[None, :] > query_positions[:, None] - WINDOW
                if SINKS > 0:
                    is_near |= keys[None, :] < SINKS
                is_seen &= is_near
            scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        if peaks_ptr is not None:
            weights *= value_peaks[None, :]
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    return acc, total, peak
