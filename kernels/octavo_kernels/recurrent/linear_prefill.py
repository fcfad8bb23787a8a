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
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged

from octavo_kernels.recurrent.linear_heads import (
    CHUNK,
    L2_NORM_EPS,
    folded_cells,
    gates,
    head_state,
    layer_sizes,
    load_state,
    state_arguments,
)
from octavo_kernels.recurrent.linear_tensors import (
    CHUNK_TOKENS,
    LinearInputs,
    LinearState,
    LinearWeights,
    Prefills,
)
from octavo_kernels.recurrent.recurrence import LOG2_E, count_lanes, load_row
from octavo_kernels.runtime.hardware import is_hopper, tile_width
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_NUM_SCALES = tl.constexpr(4)
_CHUNK_LEVELS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_SCAN_VALUES = 64
_PREPARE_OPTIONS = {}
_SCAN_STAGES = 3
_MEMBERS = 0


@triton.jit
def _chunk_cells(
    chunk: tl.tuple,
    first_column: tl.tensor,
    STRIDE: tl.constexpr,
    num_columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk is a row's first token, its number of tokens, and how many precede the chunk."""
    start, count, done = chunk
    places, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, COLUMNS)[None, :]
    cells = (start + done).to(tl.int64) * STRIDE + first_column + (places * STRIDE + columns)
    return cells, (places < count - done) & (columns < num_columns)


@triton.jit
def _load_chunk(
    tiles: tl.tensor,
    chunk: tl.tuple,
    first_column: tl.tensor,
    STRIDE: tl.constexpr,
    num_columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Loads some columns of a chunk's tokens, through a descriptor or a pointer."""
    if isinstance(tiles, tl.tensor):
        cells, mask = _chunk_cells(chunk, first_column, STRIDE, num_columns, COLUMNS)
        tile = tl.load(tiles + cells, mask, 0.0)
    else:
        tile = load_ragged(tiles, chunk[0], chunk[1], [chunk[2], first_column])
    return tile


@triton.jit
def _store_chunk(
    tiles: tl.tensor,
    chunk: tl.tuple,
    first_column: tl.tensor,
    STRIDE: tl.constexpr,
    num_columns: tl.tensor,
    tile: tl.tensor,
) -> None:
    if isinstance(tiles, tl.tensor):
        cells, mask = _chunk_cells(chunk, first_column, STRIDE, num_columns, tile.shape[1])
        tl.store(tiles + cells, tile, mask)
    else:
        store_ragged(tiles, chunk[0], chunk[1], [chunk[2], first_column], tile)


@triton.jit
def _load_queries_and_keys(
    tiles: tl.tensor, chunk: tl.tuple, key_at: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    q = _load_chunk(
        tiles, chunk, SIZES.q_start + key_at, SIZES.conv_width, SIZES.key_dim, SIZES.key_block
    )
    return q, _load_chunk(
        tiles, chunk, SIZES.k_start + key_at, SIZES.conv_width, SIZES.key_dim, SIZES.key_block
    )


@triton.jit
def _invert(
    lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the inverse of the identity plus a strictly lower triangular matrix.

    Each round joins pairs of inverted blocks on the diagonal into blocks of twice the size.
    """
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ 1 == columns, -lower, 0.0))
    lower = lower.to(DTYPE)
    for level in tl.range(1, _CHUNK_LEVELS, num_stages=1):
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
    key_tiles: tl.tensor,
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
    MEMBERS: tl.constexpr,  # a program's value heads, which share a key head
    MEMBER_BLOCK: tl.constexpr,
) -> None:
    SIZES: tl.constexpr = layer_sizes(HEAD_SIZES)
    # The entries of the triangular system lie within 1 of 0, where float16 is the more exact.
    EXACT: tl.constexpr = tl.float32 if scores_ptr.dtype.element_ty == tl.float32 else tl.float16
    first_head, places = tl.program_id(0) * MEMBERS, tl.arange(0, CHUNK)
    rows, columns, members = places[:, None], places[None, :], tl.arange(0, MEMBER_BLOCK)[None, :]
    heads, is_head = first_head + members, members < MEMBERS
    a, bias = tl.load(a_ptr + heads, is_head, 0.0), tl.load(bias_ptr + heads, is_head, 0.0)
    key_at = first_head // SIZES.group * SIZES.key_dim
    num_chunks = tl.load(num_chunks_ptr)
    await_inputs()
    for index in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), num_stages=1):
        chunk = (tl.load(chunks_ptr + 2 * index), tl.load(chunks_ptr + 2 * index + 1), 0)
        first, is_token = chunk[0].to(tl.int64), places < chunk[1]
        # The gates and scales are [tokens, heads].
        at, is_gate = (first + rows) * STRIDE + heads, is_token[:, None] & is_head
        time_steps = tl.load(time_steps_ptr + at, is_gate, 0.0)
        betas = tl.load(betas_ptr + at, is_gate, 0.0)
        q, k = _load_queries_and_keys(key_tiles, chunk, key_at, SIZES)
        log_decays, all_rates = gates(time_steps, betas, a, bias, limit, SIZES.is_delta)
        all_sums = tl.cumsum(tl.where(is_gate, log_decays * LOG2_E, 0.0), 0)
        totals = tl.min(all_sums, 0)[None, :]
        from_start, to_end = tl.exp2(all_sums), tl.exp2(totals - all_sums)

        if SIZES.is_delta:
            qq = tl.dot(q, tl.trans(q), input_precision="ieee")
            q_scales = _inverse_lengths(qq, rows, columns) * SIZES.query_scale
            kk = tl.dot(k, tl.trans(k), input_precision="ieee")
            k_scales = _inverse_lengths(kk, rows, columns)
            of_reads = tl.join(from_start * q_scales[:, None], from_start * k_scales[:, None])
        else:
            of_reads, to_end = tl.join(from_start, from_start), to_end * all_rates
        scales = tl.join(of_reads, tl.join(to_end, tl.exp2(totals).broadcast_to(to_end.shape)))
        scale_ptrs = scales_ptr + (((first + rows) * SIZES.heads + heads) * _NUM_SCALES)[:, :, None]
        scales = scales.reshape(CHUNK, MEMBER_BLOCK, _NUM_SCALES)
        tl.store(scale_ptrs + tl.arange(0, _NUM_SCALES)[None, None, :], scales, is_gate[:, :, None])

        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        for member in tl.range(MEMBERS, num_stages=1):
            sums = tl.sum(tl.where(members == member, all_sums, 0.0), 1)
            rates = tl.sum(tl.where(members == member, all_rates, 0.0), 1)
            between = tl.where(rows >= columns, tl.exp2(sums[:, None] - sums[None, :]), 0.0)
            head = first_head + member
            cells = (first * SIZES.heads + head) * CHUNK + (rows * (SIZES.heads * CHUNK) + columns)
            if SIZES.is_delta:
                tl.store(scores_ptr + cells, qk * between * q_scales[:, None], is_token[:, None])
                system = kk * between * (rates * k_scales)[:, None] * k_scales[None, :]
                inverse = _invert(tl.where(rows > columns, system, 0.0), rows, columns, EXACT)
                solver = inverse * k_scales[:, None] * rates[None, :]
                tl.store(solvers_ptr + cells, solver, is_token[:, None])
            else:
                skips = tl.where(rows == columns, tl.load(d_ptr + head), 0.0)
                tl.store(
                    scores_ptr + cells, qk * between * rates[None, :] + skips, is_token[:, None]
                )


@triton.jit
def _scan_chunks_kernel(
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    solver_tiles: tl.tensor,
    score_tiles: tl.tensor,
    out_tiles: tl.tensor,
    scales_ptr: tl.tensor,
    pools: tl.tuple,
    strides: tl.tuple,
    rows_ptr: tl.tensor,
    num_logged_ptr: tl.tensor,
    num_rows_ptr: tl.tensor,
    HEAD_SIZES: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Works on transposes, so that each matmul's result stays in registers as the next's input."""
    SIZES: tl.constexpr = layer_sizes(HEAD_SIZES)
    IS_DELTA: tl.constexpr = SIZES.is_delta
    HEADS: tl.constexpr = SIZES.heads
    KEY_DIM: tl.constexpr = SIZES.key_dim
    WIDTH: tl.constexpr = SIZES.conv_width
    DTYPE: tl.constexpr = pools[0].dtype.element_ty
    SCALES: tl.constexpr = HEADS * _NUM_SCALES
    head, first_value = tl.program_id(1), tl.program_id(0) * VALUES
    key_dims, value_dims = tl.arange(0, SIZES.key_block), first_value + tl.arange(0, VALUES)
    key_at, out_at = head // SIZES.group * KEY_DIM, head * SIZES.value_dim + first_value
    q_at, k_at, v_at = SIZES.q_start + key_at, SIZES.k_start + key_at, SIZES.v_start + out_at
    num_values = VALUES if SIZES.value_dim % VALUES == 0 else SIZES.value_dim - first_value
    num_rows = tl.load(num_rows_ptr)
    await_inputs()
    for row in tl.range(tl.program_id(2), num_rows, tl.num_programs(2), num_stages=1):
        slot, start, count, num_earlier = load_row(rows_ptr, row)
        state, num_logged = (
            head_state(pools, strides, slot, head, SIZES),
            tl.load(num_logged_ptr + row),
        )
        s = load_state(state, num_earlier, num_logged, key_dims, value_dims, SIZES)[0]

        for done in tl.range(0, count, CHUNK, num_stages=STAGES):
            chunk = (start.to(tl.int32), count, done)
            scales = _load_chunk(
                scales_ptr, chunk, head * _NUM_SCALES, SCALES, _NUM_SCALES, _NUM_SCALES
            )
            decay = tl.load(scales_ptr + (start + done) * SCALES + (head + 1) * _NUM_SCALES - 1)
            of_reads, of_writes = scales.reshape(CHUNK, 2, 2).split()
            q_scales, k_scales = of_reads.split()
            rounded = s.to(DTYPE)
            q = _load_chunk(key_tiles, chunk, q_at, WIDTH, KEY_DIM, SIZES.key_block)
            out = tl.dot(rounded, tl.trans(q), input_precision="ieee")
            k = _load_chunk(key_tiles, chunk, k_at, WIDTH, KEY_DIM, SIZES.key_block)
            updates = tl.trans(_load_chunk(value_tiles, chunk, v_at, WIDTH, num_values, VALUES))
            if IS_DELTA:
                predicted = tl.dot(rounded, tl.trans(k), input_precision="ieee")
                errors = (updates - predicted * k_scales[None, :]).to(DTYPE)
                solver = _load_chunk(solver_tiles, chunk, head * CHUNK, HEADS * CHUNK, CHUNK, CHUNK)
                updates = tl.dot(errors, tl.trans(solver), input_precision="ieee")
            scores = _load_chunk(score_tiles, chunk, head * CHUNK, HEADS * CHUNK, CHUNK, CHUNK)
            out *= q_scales[None, :]
            out = tl.dot(updates.to(DTYPE), tl.trans(scores), out, input_precision="ieee")
            updates = (updates * of_writes.split()[0][None, :]).to(DTYPE)
            s = tl.dot(updates, k, s * decay, input_precision="ieee")
            out = tl.trans(out.to(DTYPE))
            _store_chunk(out_tiles, chunk, out_at, SIZES.value_width, num_values, out)
        ptrs, mask = folded_cells(state, key_dims[None, :], value_dims[:, None], SIZES)
        tl.store(ptrs, s, mask)


def prefill(
    convolved: Tensor,
    inputs: LinearInputs,
    weights: LinearWeights,
    state: LinearState,
    prefills: Prefills,
    out: Tensor,
) -> None:
    """Writes the prefills' outputs, before the norm, and leaves their states with empty logs."""
    shape, num_tokens, options = weights.shape, len(out), early_launch(out.device)
    heads, rows = shape.num_value_heads, prefills.batch.rows
    scores = out.new_empty(num_tokens, heads * CHUNK_TOKENS)
    solvers = out.new_empty(scores.shape) if weights.is_delta else None
    scales = weights.a.new_empty(num_tokens, heads, _NUM_SCALES.value)
    # Matmuls in float32 are unrolled for each thread, so they compile faster for more threads.
    num_warps = 16 if out.itemsize == 4 else 4
    is_fast = is_hopper(out.device) and out.itemsize == 2
    num_values = min(_SCAN_VALUES if is_fast else 32, tile_width(shape.value_dim))
    has_whole_tiles = (
        shape.key_dim == tile_width(shape.key_dim) and not shape.value_dim % num_values
    )

    def tiles(matrix: Tensor | None, num_columns: int) -> object:
        if matrix is None or not (is_fast and has_whole_tiles):
            return matrix
        return create_ragged_descriptor(matrix, [CHUNK_TOKENS, num_columns])

    key_tiles = tiles(convolved, shape.key_dim)
    num_members = _MEMBERS or heads // shape.num_key_heads
    num_lanes = num_tokens // CHUNK_TOKENS + count_lanes(len(rows), heads * 2)
    _prepare_chunks_kernel[(heads // num_members, num_lanes)](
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
        num_members,
        max(1 << (num_members - 1).bit_length(), 2),
        **{"num_warps": num_warps, **_PREPARE_OPTIONS},
        **options,
    )
    num_blocks = -(-shape.value_dim // num_values)
    _scan_chunks_kernel[(num_blocks, heads, count_lanes(len(rows), num_blocks * heads))](
        key_tiles,
        tiles(convolved, num_values),
        tiles(solvers, CHUNK_TOKENS),
        tiles(scores, CHUNK_TOKENS),
        tiles(out, num_values),
        scales,
        *state_arguments(state),
        rows,
        prefills.num_logged,
        prefills.batch.num_long_rows,
        weights.head_sizes,
        num_values,
        _SCAN_STAGES if is_fast else 1,
        num_warps=num_warps,
        **options,
    )
