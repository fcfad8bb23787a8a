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
    decay_updates,
    gates,
    head_state,
    layer_sizes,
    load_folded,
    load_log,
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
_SCAN_STAGES = 2
_USE_TMA = True
_TMA_STORE = True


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
def _prepare_chunks_kernel(
    x_ptr: tl.tensor,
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
    min_time_step: float,
    max_time_step: float,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    IS_DELTA: tl.constexpr = betas_ptr is not None
    SIZES: tl.constexpr = layer_sizes(KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, IS_DELTA)
    # The entries of the triangular system lie within 1 of 0, where float16 is the more exact.
    EXACT: tl.constexpr = tl.float32 if x_ptr.dtype.element_ty == tl.float32 else tl.float16
    key_head, places = tl.program_id(0), tl.arange(0, CHUNK)
    members = tl.arange(0, GROUP_BLOCK)[None, :]
    heads, is_head = key_head * SIZES.group + members, members < SIZES.group
    a, bias = tl.load(a_ptr + heads, is_head, 0.0), tl.load(bias_ptr + heads, is_head, 0.0)
    q_at, k_at = SIZES.q_start + key_head * KEY_DIM, SIZES.k_start + key_head * KEY_DIM
    rows, columns = places[:, None], places[None, :]
    await_inputs()
    for chunk in tl.range(
        tl.program_id(1), tl.load(num_chunks_ptr), tl.num_programs(1), num_stages=1
    ):
        first = tl.load(chunks_ptr + 2 * chunk).to(tl.int64)
        count = tl.load(chunks_ptr + 2 * chunk + 1)
        is_token = places < count
        q = _load_chunk(x_ptr, (first, count, 0), q_at, SIZES.conv_width, KEY_DIM, SIZES.key_block)
        k = _load_chunk(x_ptr, (first, count, 0), k_at, SIZES.conv_width, KEY_DIM, SIZES.key_block)
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        if IS_DELTA:
            q_scales = tl.rsqrt(tl.sum(q.to(tl.float32) * q, 1) + L2_NORM_EPS) * SIZES.query_scale
            k_scales = tl.rsqrt(tl.sum(k.to(tl.float32) * k, 1) + L2_NORM_EPS)
            qk *= q_scales[:, None]
            kk = tl.dot(k, tl.trans(k), input_precision="ieee")
            kk = tl.where(rows > columns, kk * k_scales[:, None] * k_scales[None, :], 0.0)
        qk = tl.where(rows >= columns, qk, 0.0)

        # The gates and scales of all the key head's value heads are [tokens, heads].
        at, is_gate = (first + rows) * STRIDE + heads, is_token[:, None] & is_head
        time_steps = tl.load(time_steps_ptr + at, is_gate, 0.0)
        betas = tl.load(betas_ptr + at, is_gate, 0.0) if IS_DELTA else None
        log_decays, all_rates = gates(time_steps, betas, a, bias, (min_time_step, max_time_step))
        all_sums = tl.cumsum(tl.where(is_gate, log_decays * LOG2_E, 0.0), 0)
        totals = tl.min(all_sums, 0)[None, :]
        from_start, to_end = tl.exp2(all_sums), tl.exp2(totals - all_sums)
        of_reads = tl.join(from_start, from_start)
        if IS_DELTA:
            of_reads = tl.join(from_start * q_scales[:, None], from_start * k_scales[:, None])
        else:
            to_end *= all_rates
        scales = tl.join(of_reads, tl.join(to_end, tl.exp2(totals).broadcast_to(to_end.shape)))
        scale_ptrs = scales_ptr + (((first + rows) * HEADS + heads) * _NUM_SCALES)[:, :, None]
        scales = scales.reshape(CHUNK, GROUP_BLOCK, _NUM_SCALES)
        tl.store(scale_ptrs + tl.arange(0, _NUM_SCALES)[None, None, :], scales, is_gate[:, :, None])

        for head in tl.range(key_head * SIZES.group, (key_head + 1) * SIZES.group, num_stages=1):
            sums = tl.sum(tl.where(heads == head, all_sums, 0.0), 1)
            rates = tl.sum(tl.where(heads == head, all_rates, 0.0), 1)
            between = tl.exp2(tl.minimum(sums[:, None] - sums[None, :], 0.0))
            cells = (first * HEADS + head) * CHUNK + (rows * (HEADS * CHUNK) + columns)
            scores = qk * between
            if not IS_DELTA:
                skips = tl.where(rows == columns, tl.load(d_ptr + head), 0.0)
                scores = scores * rates[None, :] + skips
            tl.store(scores_ptr + cells, scores, is_token[:, None])
            if IS_DELTA:
                inverse = _invert(kk * between * rates[:, None], rows, columns, EXACT)
                solver = inverse * k_scales[:, None] * rates[None, :]
                tl.store(solvers_ptr + cells, solver, is_token[:, None])


@triton.jit
def _scan_chunks_kernel(
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    solver_tiles: tl.tensor,
    score_tiles: tl.tensor,
    out_tiles: tl.tensor,
    scales_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    log_decays_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    num_logged_ptr: tl.tensor,
    num_rows_ptr: tl.tensor,
    FOLDED_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    UPDATES_STRIDE: tl.constexpr,
    LOG_DECAYS_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Works on transposes, so that each matmul's result stays in registers as the next's input."""
    IS_DELTA: tl.constexpr = solver_tiles is not None
    SIZES: tl.constexpr = layer_sizes(KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, IS_DELTA)
    WIDTH: tl.constexpr = SIZES.conv_width
    DTYPE: tl.constexpr = keys_ptr.dtype.element_ty
    SCALES: tl.constexpr = HEADS * _NUM_SCALES
    head, first_value = tl.program_id(1), tl.program_id(0) * VALUES
    key_dims, value_dims = tl.arange(0, SIZES.key_block), first_value + tl.arange(0, VALUES)
    key_at, out_at = head // SIZES.group * KEY_DIM, head * VALUE_DIM + first_value
    q_at, k_at, v_at = SIZES.q_start + key_at, SIZES.k_start + key_at, SIZES.v_start + out_at
    num_values = VALUES if VALUE_DIM % VALUES == 0 else VALUE_DIM - first_value
    pools = (folded_ptr, keys_ptr, updates_ptr, log_decays_ptr)
    strides = (FOLDED_STRIDE, KEYS_STRIDE, UPDATES_STRIDE, LOG_DECAYS_STRIDE)
    await_inputs()
    for row in tl.range(tl.program_id(2), tl.load(num_rows_ptr), tl.num_programs(2), num_stages=1):
        slot, start, count, num_earlier = load_row(rows_ptr, row)
        num_logged = tl.load(num_logged_ptr + row)
        state, num_folded = head_state(pools, strides, slot, head, SIZES), num_earlier - num_logged
        s, s_ptrs, is_cell = load_folded(
            state, num_folded, key_dims[None, :], value_dims[:, None], SIZES
        )
        keys, logged, sums, newest = load_log(
            state, num_folded, num_logged, key_dims, value_dims, SIZES
        )
        logged = tl.trans(decay_updates(logged, sums, newest))
        s = tl.dot(logged, keys, s * tl.exp(newest), input_precision="ieee")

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
            _store_chunk(
                out_tiles, chunk, out_at, SIZES.value_width, num_values, tl.trans(out.to(DTYPE))
            )
        tl.store(s_ptrs, s, is_cell)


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
    solvers = None if inputs.betas is None else out.new_empty(scores.shape)
    scales = weights.a.new_empty(num_tokens, heads, _NUM_SCALES.value)
    # Matmuls in float32 are unrolled for each thread, so they compile faster for more threads.
    num_warps = 16 if out.itemsize == 4 else 4
    num_lanes = num_tokens // CHUNK_TOKENS + count_lanes(len(rows), shape.num_key_heads * 4)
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
        *weights.time_step_limit,
        inputs.x.stride(0),
        *shape.head_sizes,
        max(1 << (heads // shape.num_key_heads - 1).bit_length(), 2),
        **{"num_warps": num_warps, **_PREPARE_OPTIONS},
        **options,
    )
    is_fast = is_hopper(out.device) and out.itemsize == 2
    num_values = min(_SCAN_VALUES if is_fast else 32, tile_width(shape.value_dim))
    num_blocks = -(-shape.value_dim // num_values)
    has_whole_tiles = (
        shape.key_dim == tile_width(shape.key_dim) and not shape.value_dim % num_values
    )

    def tiles(matrix: Tensor | None, num_columns: int) -> object:
        if matrix is None or not (_USE_TMA and is_fast and has_whole_tiles):
            return matrix
        return create_ragged_descriptor(matrix, [CHUNK_TOKENS, num_columns])

    _scan_chunks_kernel[(num_blocks, heads, count_lanes(len(rows), num_blocks * heads))](
        tiles(convolved, shape.key_dim),
        tiles(convolved, num_values),
        tiles(solvers, CHUNK_TOKENS),
        tiles(scores, CHUNK_TOKENS),
        tiles(out, num_values) if _TMA_STORE else out,
        scales,
        *state[1:],
        rows,
        prefills.num_logged,
        prefills.batch.num_long_rows,
        *(pool.stride(0) for pool in state[1:]),
        *shape.head_sizes,
        num_values,
        _SCAN_STAGES if is_fast else 1,
        num_warps=num_warps,
        **options,
    )
