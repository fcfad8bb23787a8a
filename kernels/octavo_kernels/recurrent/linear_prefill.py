"""Linear attention for prefills, in chunks, on the matrix units.

The first kernel does all that does not depend on the state, for every chunk at once. For each value
head it writes two matrices, whose rows and columns are the chunk's tokens:

- the *solver*, which turns S's errors in predicting the values into the updates (delta rule only);
- the *scores*, which turn the updates into each token's output from within the chunk.

The second kernel then walks each sequence's chunks, with S in registers. Queries and keys stay as
the convolution left them: their norms are in those matrices, and in a few scales for each token.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent import linear_hopper_scan
from octavo_kernels.recurrent.linear_heads import (
    CHUNK,
    CHUNK_DECAY,
    L2_NORM_EPS,
    NUM_SCALES,
    folded_cells,
    gates,
    head_state,
    layer_sizes,
    load_state,
    state_arguments,
    store_folded,
)
from octavo_kernels.recurrent.linear_tensors import (
    CHUNK_TOKENS,
    LinearInputs,
    LinearState,
    LinearWeights,
    Prefills,
)
from octavo_kernels.recurrent.recurrence import LOG2_E, count_lanes, load_row
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_CHUNK_LEVELS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_SCAN_VALUES = tl.constexpr(32)
_SPARE_CHUNKS = 8


@triton.jit
def _chunk_cells(
    ptr: tl.tensor,
    chunk: tl.tuple,
    STRIDE: tl.constexpr,
    num_columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the pointers to some columns of a chunk's tokens, and their mask.

    `chunk` is its first token, and how many of its row's tokens are left from there.
    """
    places, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, COLUMNS)[None, :]
    ptrs = ptr + chunk[0] * STRIDE + (places * STRIDE + columns)
    return ptrs, (places < chunk[1]) & (columns < num_columns)


@triton.jit
def _load_chunk(
    ptr: tl.tensor,
    chunk: tl.tuple,
    STRIDE: tl.constexpr,
    num_columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    ptrs, mask = _chunk_cells(ptr, chunk, STRIDE, num_columns, COLUMNS)
    return tl.load(ptrs, mask, 0.0)


@triton.jit
def _load_keys(ptr: tl.tensor, chunk: tl.tuple, head: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Loads the queries or the keys that serve a value head. `ptr` points to the first head's."""
    ptr += head // SIZES.group * SIZES.key_dim
    return _load_chunk(ptr, chunk, SIZES.conv_width, SIZES.key_dim, SIZES.key_block)


@triton.jit
def _invert(
    lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the inverse of the identity plus a strictly lower triangular matrix.

    Each round joins pairs of inverted blocks on the diagonal into blocks of twice the size.
    """
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ 1 == columns, -lower, 0.0))
    lower = lower.to(DTYPE)
    # Unrolling is faster, but in float32 it would take much longer to compile.
    UNROLL: tl.constexpr = 1 if tl.float32 == DTYPE else _CHUNK_LEVELS - 1
    for level in tl.range(1, _CHUNK_LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
        blocks = inverse.to(DTYPE)
        joins = tl.dot(blocks, lower, input_precision="ieee").to(DTYPE)
        joins = tl.dot(joins, blocks, input_precision="ieee")
        inverse = tl.where((rows >> level) ^ 1 == columns >> level, -joins, inverse)
    return inverse


@triton.jit
def _inverse_lengths(gram: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns what scales each vector to length 1, given the vectors' products with one another."""
    return tl.rsqrt(tl.sum(tl.where(rows == columns, gram, 0.0), 1) + L2_NORM_EPS)


@triton.jit
def _prepare_chunks_kernel(
    keys_ptr: tl.tensor,
    time_steps_ptr: tl.tensor,
    betas_ptr: tl.tensor,
    solvers_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    a_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    d_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    num_chunks_ptr: tl.tensor,
    limit: tl.tuple,
    STRIDE: tl.constexpr,
    HEAD_SIZES: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    SIZES: tl.constexpr = layer_sizes(HEAD_SIZES)
    # The triangular system and its inverse are small, so float16 holds them better than bfloat16.
    EXACT: tl.constexpr = tl.float32 if scores_ptr.dtype.element_ty == tl.float32 else tl.float16
    first_head, places = tl.program_id(0) * SIZES.group, tl.arange(0, CHUNK)
    rows, columns, members = places[:, None], places[None, :], tl.arange(0, GROUP_BLOCK)[None, :]
    heads, is_head = first_head + members, members < SIZES.group
    a, bias = tl.load(a_ptr + heads, is_head, 0.0), tl.load(bias_ptr + heads, is_head, 0.0)
    num_chunks = tl.load(num_chunks_ptr)
    await_inputs()
    for index in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), num_stages=1):
        chunk = (tl.load(chunks_ptr + 2 * index).to(tl.int64), tl.load(chunks_ptr + 2 * index + 1))
        first, is_token = chunk[0], places < chunk[1]
        # The gates and scales are [tokens, heads].
        at, is_gate = (first + rows) * STRIDE + heads, is_token[:, None] & is_head
        time_steps = tl.load(time_steps_ptr + at, is_gate, 0.0)
        betas = tl.load(betas_ptr + at, is_gate, 0.0)
        q = _load_keys(keys_ptr + SIZES.q_start, chunk, first_head, SIZES)
        k = _load_keys(keys_ptr + SIZES.k_start, chunk, first_head, SIZES)
        log_decays, all_rates = gates(time_steps, betas, a, bias, limit, SIZES.is_delta)
        all_sums = tl.cumsum(tl.where(is_gate, log_decays * LOG2_E, 0.0), 0)
        totals = tl.min(all_sums, 0)[None, :]
        from_start, to_end = tl.exp2(all_sums), tl.exp2(totals - all_sums)

        if SIZES.is_delta:
            qq = tl.dot(q, tl.trans(q), input_precision="ieee")
            q_scales = _inverse_lengths(qq, rows, columns) * SIZES.query_scale
            kk = tl.dot(k, tl.trans(k), input_precision="ieee")
            k_scales = _inverse_lengths(kk, rows, columns)
            kk = tl.where(rows > columns, kk * k_scales[:, None] * k_scales[None, :], 0.0)
            of_reads = tl.join(from_start * q_scales[:, None], from_start * k_scales[:, None])
        else:
            of_reads, to_end = tl.join(from_start, from_start), to_end * all_rates
        # A join adds the last axis, so it interleaves the two pairs.
        scales = tl.join(of_reads, tl.join(to_end, tl.exp2(totals).broadcast_to(to_end.shape)))
        scale_ptrs = scales_ptr + (((first + rows) * SIZES.heads + heads) * NUM_SCALES)[:, :, None]
        scales = scales.reshape(CHUNK, GROUP_BLOCK, NUM_SCALES)
        tl.store(scale_ptrs + tl.arange(0, NUM_SCALES)[None, None, :], scales, is_gate[:, :, None])

        qk = tl.where(rows >= columns, tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
        if SIZES.is_delta:
            qk *= q_scales[:, None]
        for member in tl.range(SIZES.group, num_stages=1):
            sums = tl.sum(tl.where(members == member, all_sums, 0.0), 1)
            rates = tl.sum(tl.where(members == member, all_rates, 0.0), 1)
            between = tl.exp2(tl.minimum(sums[:, None] - sums[None, :], 0.0))
            head = first_head + member
            cells = (first * SIZES.heads + head) * CHUNK + (rows * (SIZES.heads * CHUNK) + columns)
            if SIZES.is_delta:
                tl.store(scores_ptr + cells, qk * between, is_token[:, None])
                inverse = _invert(kk * between * rates[:, None], rows, columns, EXACT)
                solver = inverse * k_scales[:, None] * rates[None, :]
                tl.store(solvers_ptr + cells, solver, is_token[:, None])
            else:
                skips = tl.where(rows == columns, tl.load(d_ptr + head), 0.0)
                scores = qk * between * rates[None, :] + skips
                tl.store(scores_ptr + cells, scores, is_token[:, None])


@triton.jit
def _scan_chunks_kernel(
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    solvers_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    pools: tl.tuple,
    strides: tl.tuple,
    batch: tl.tuple,
    HEAD_SIZES: tl.constexpr,
) -> None:
    """Works on transposes, so that each matmul's result stays in registers as the next's input."""
    SIZES: tl.constexpr = layer_sizes(HEAD_SIZES)
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    SCALES: tl.constexpr = SIZES.heads * NUM_SCALES
    MATRICES: tl.constexpr = SIZES.heads * CHUNK
    head, first_value = tl.program_id(1), tl.program_id(0) * _SCAN_VALUES
    key_dims, value_dims = tl.arange(0, SIZES.key_block), first_value + tl.arange(0, _SCAN_VALUES)
    num_values = SIZES.value_dim - first_value
    values_ptr += SIZES.v_start + head * SIZES.value_dim + first_value
    out_ptr += head * SIZES.value_dim + first_value
    scales_ptr += head * NUM_SCALES
    await_inputs()
    for row in tl.range(tl.program_id(2), tl.load(batch[2]), tl.num_programs(2), num_stages=1):
        slot, start, count, num_earlier = load_row(batch[0], row)
        state = head_state(pools, strides, slot, head, SIZES)
        s = load_state(state, num_earlier, tl.load(batch[1] + row), key_dims, value_dims, SIZES)[0]
        # A second stage would not fit in the shared memory of the smaller cards.
        for done in tl.range(0, count, CHUNK, num_stages=1):
            chunk, rounded = (start + done, count - done), s.to(DTYPE)
            scales = _load_chunk(scales_ptr, chunk, SCALES, NUM_SCALES, NUM_SCALES)
            of_reads, of_writes = scales.reshape(CHUNK, 2, 2).split()
            q_scales, k_scales = of_reads.split()
            q = _load_keys(keys_ptr + SIZES.q_start, chunk, head, SIZES)
            out = tl.dot(rounded, tl.trans(q), input_precision="ieee") * q_scales[None, :]
            k = _load_keys(keys_ptr + SIZES.k_start, chunk, head, SIZES)
            updates = tl.trans(
                _load_chunk(values_ptr, chunk, SIZES.conv_width, num_values, _SCAN_VALUES)
            )
            if SIZES.is_delta:
                predicted = tl.dot(rounded, tl.trans(k), input_precision="ieee")
                errors = (updates - predicted * k_scales[None, :]).to(DTYPE)
                solver = _load_chunk(solvers_ptr + head * CHUNK, chunk, MATRICES, CHUNK, CHUNK)
                updates = tl.dot(errors, tl.trans(solver), input_precision="ieee")
            scores = _load_chunk(scores_ptr + head * CHUNK, chunk, MATRICES, CHUNK, CHUNK)
            out = tl.dot(updates.to(DTYPE), tl.trans(scores), out, input_precision="ieee")
            s *= tl.load(scales_ptr + chunk[0] * SCALES + CHUNK_DECAY)
            updates = (updates * of_writes.split()[0][None, :]).to(DTYPE)
            s = tl.dot(updates, k, s, input_precision="ieee")
            ptrs, mask = _chunk_cells(out_ptr, chunk, SIZES.value_width, num_values, _SCAN_VALUES)
            tl.store(ptrs, tl.trans(out.to(DTYPE)), mask)
        store_folded(folded_cells(state, key_dims[None, :], value_dims[:, None], SIZES), s, SIZES)


def prefill(
    convolved: Tensor,
    inputs: LinearInputs,
    weights: LinearWeights,
    state: LinearState,
    prefills: Prefills,
    out: Tensor,
) -> None:
    """Writes the prefills' outputs, before the norm, and leaves their states with empty logs."""
    shape, num_tokens, rows = weights.shape, len(out), prefills.batch.rows
    heads, group = shape.num_value_heads, shape.num_value_heads // shape.num_key_heads
    scores = out.new_empty(num_tokens, heads * CHUNK_TOKENS)
    solvers = out.new_empty(scores.shape) if weights.is_delta else None
    scales = weights.a.new_empty(num_tokens, heads, NUM_SCALES.value)
    # Matmuls in float32 are unrolled for each thread, so they compile faster for more threads.
    options = {"num_warps": 16 if out.itemsize == 4 else 4, **early_launch(out.device)}
    # Each prefill may leave one chunk partly filled. Past a few of those, programs take turns.
    num_lanes = num_tokens // CHUNK_TOKENS + min(len(rows), _SPARE_CHUNKS)
    _prepare_chunks_kernel[(shape.num_key_heads, num_lanes)](
        convolved,
        inputs.time_steps,
        inputs.betas,
        solvers,
        scores,
        scales,
        weights.a,
        weights.time_step_bias,
        weights.d,
        prefills.chunks,
        prefills.num_chunks,
        weights.time_step_limit,
        inputs.x.stride(0),
        weights.head_sizes,
        max(1 << (group - 1).bit_length(), 2),
        **options,
    )

    kernel, num_values = _scan_chunks_kernel, _SCAN_VALUES.value
    sources: tuple[object, ...] = (convolved, convolved, solvers, scores)
    if linear_hopper_scan.supports(shape, out):
        kernel, num_values = linear_hopper_scan.hopper_scan_kernel, linear_hopper_scan.VALUES.value
        sources = linear_hopper_scan.describe_sources(convolved, solvers, scores)
    num_blocks = -(-shape.value_dim // num_values)
    kernel[(num_blocks, heads, count_lanes(len(rows), num_blocks * heads))](
        *sources,
        out,
        scales,
        *state_arguments(state),
        (rows, prefills.num_logged, prefills.batch.num_long_rows),
        weights.head_sizes,
        **options,
    )
