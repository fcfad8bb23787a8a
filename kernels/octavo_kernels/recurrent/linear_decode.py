"""Linear attention for decodes and their drafts, with the convolution, in one launch.

A program takes one value head of one sequence. It holds S in registers, and reads S and the log
while the input projection is still running. For the gated delta net it also applies the norm.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent.conv import load_taps, load_window, slide
from octavo_kernels.recurrent.linear_heads import (
    KEY_LOG,
    L2_NORM_EPS,
    LOG,
    HeadState,
    decay_updates,
    gates,
    head_state,
    layer_sizes,
    load_folded,
    load_log,
)
from octavo_kernels.recurrent.linear_tensors import (
    LinearBatch,
    LinearInputs,
    LinearState,
    LinearWeights,
)
from octavo_kernels.recurrent.recurrence import load_row, only_if, silu
from octavo_kernels.runtime.hardware import tile_width
from octavo_kernels.runtime.overlap import (
    await_in_first_program,
    await_inputs,
    compiles_for_hopper,
    early_launch,
)

_FOLD_KEYS = 64
_OPTIONS = {}
_AHEAD = 8
_STREAM = False


@triton.jit
def _fold_log(
    state: HeadState,
    num_folded: tl.tensor,
    num_logged: tl.tensor,
    SIZES: tl.constexpr,
    FOLD_KEYS: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = min(FOLD_KEYS, SIZES.key_block)
    value_dims = tl.arange(0, SIZES.value_block)
    for first in tl.range(0, SIZES.key_dim, KEYS, num_stages=1):
        key_dims = first + tl.arange(0, KEYS)
        s, ptrs, mask = load_folded(
            state, num_folded, key_dims[:, None], value_dims[None, :], SIZES
        )
        keys, updates, sums, newest = load_log(
            state, num_folded, num_logged, key_dims, value_dims, SIZES
        )
        added = tl.dot(tl.trans(keys), decay_updates(updates, sums, newest), input_precision="ieee")
        tl.store(ptrs, tl.exp(newest) * s + added, mask)
    # Other threads read what this one has written.
    tl.debug_barrier()


@triton.jit
def _read_log(keys: tl.tensor, updates: tl.tensor, decays: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Returns x times each of the log's outer products."""
    return updates * (decays * tl.sum(keys * x[None, :], 1))[:, None]


@triton.jit
def _prefetch(ptr: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> None:
    if compiles_for_hopper():
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2;",
            "=r,l,r",
            [ptr + tl.arange(0, LANES) * (SIZE // LANES), SIZE // LANES * 4],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit(do_not_specialize=["follows_prefills"])
def _decode_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    time_steps_ptr: tl.tensor,
    betas_ptr: tl.tensor,
    out_ptr: tl.tensor,
    conv_weight_ptr: tl.tensor,
    conv_bias_ptr: tl.tensor,
    a_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    d_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    log_decays_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    num_logged_ptr: tl.tensor,
    follows_prefills: int,
    min_time_step: float,
    max_time_step: float,
    norm_eps: float,
    STRIDE: tl.constexpr,
    RING_STRIDE: tl.constexpr,
    FOLDED_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    UPDATES_STRIDE: tl.constexpr,
    LOG_DECAYS_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    FOLD_KEYS: tl.constexpr,
    AHEAD: tl.constexpr,
    STREAM: tl.constexpr,
) -> None:
    IS_DELTA: tl.constexpr = betas_ptr is not None
    SIZES: tl.constexpr = layer_sizes(KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, IS_DELTA)
    WIDTH: tl.constexpr = SIZES.conv_width
    head = tl.program_id(0)
    slot, start, count, num_earlier = load_row(rows_ptr, tl.program_id(1))
    num_logged = tl.load(num_logged_ptr + tl.program_id(1))
    if count == 0:
        await_in_first_program()
        return
    pools = (folded_ptr, keys_ptr, updates_ptr, log_decays_ptr)
    strides = (FOLDED_STRIDE, KEYS_STRIDE, UPDATES_STRIDE, LOG_DECAYS_STRIDE)
    state, num_folded = head_state(pools, strides, slot, head, SIZES), num_earlier - num_logged
    if AHEAD > 0 and tl.program_id(1) + AHEAD < tl.num_programs(1):
        later_slot, _, later_count, _ = load_row(rows_ptr, tl.program_id(1) + AHEAD)
        if later_count > 0:
            later = head_state(pools, strides, later_slot, head, SIZES)
            _prefetch(later.folded, KEY_DIM * VALUE_DIM, SIZES.value_block)
    # Drafts may continue from the state that this layer's prefill kernels are writing.
    if follows_prefills != 0:
        await_inputs()
    if num_logged + count > LOG:
        await_inputs()
        _fold_log(state, num_folded, num_logged, SIZES, FOLD_KEYS)
        num_folded, num_logged = num_earlier, 0

    key_dims, value_dims = tl.arange(0, SIZES.key_block), tl.arange(0, SIZES.value_block)
    is_key, is_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    if STREAM:
        _prefetch(state.folded, KEY_DIM * VALUE_DIM, SIZES.value_block)
    else:
        s = load_folded(state, num_folded, key_dims[:, None], value_dims[None, :], SIZES)[0]
    keys, updates, sums, newest = load_log(
        state, num_folded, num_logged, key_dims, value_dims, SIZES
    )
    key_channels, outputs = head // SIZES.group * KEY_DIM + key_dims, head * VALUE_DIM + value_dims
    q_at, k_at = SIZES.q_start + key_channels, SIZES.k_start + key_channels
    v_at = SIZES.v_start + outputs
    ring_ptr += slot * RING_STRIDE
    q_taps = load_taps(conv_weight_ptr, conv_bias_ptr, q_at, is_key, WIDTH, TAPS)
    q_window = load_window(ring_ptr + q_at, is_key, num_earlier, WIDTH, TAPS, RING)
    k_taps = load_taps(conv_weight_ptr, conv_bias_ptr, k_at, is_key, WIDTH, TAPS)
    k_window = load_window(ring_ptr + k_at, is_key, num_earlier, WIDTH, TAPS, RING)
    v_taps = load_taps(conv_weight_ptr, conv_bias_ptr, v_at, is_value, WIDTH, TAPS)
    v_window = load_window(ring_ptr + v_at, is_value, num_earlier, WIDTH, TAPS, RING)
    a, bias = tl.load(a_ptr + head), tl.load(bias_ptr + head)
    if IS_DELTA:
        norm = tl.load(norm_ptr + value_dims, is_value, 0.0)
    else:
        d = tl.load(d_ptr + head)
    writes_keys = only_if(is_key, head % SIZES.group == 0)
    await_inputs()

    for index in tl.range(count, num_stages=1):
        token, position = (start + index) * STRIDE, num_earlier + index
        q_in = tl.load(x_ptr + token + q_at, is_key, 0.0)
        k_in = tl.load(x_ptr + token + k_at, is_key, 0.0)
        v_in = tl.load(x_ptr + token + v_at, is_value, 0.0)
        time_step = tl.load(time_steps_ptr + token + head)
        beta = tl.load(betas_ptr + token + head) if IS_DELTA else None
        if IS_DELTA:
            gate = tl.load(gate_ptr + token + outputs, is_value, 0.0).to(tl.float32)
        q, q_window = slide(q_taps, q_window, q_in, True)
        k, k_window = slide(k_taps, k_window, k_in, True)
        v, v_window = slide(v_taps, v_window, v_in, True)
        log_decay, rate = gates(time_step, beta, a, bias, (min_time_step, max_time_step))
        newest += log_decay

        s_decay, decays = tl.exp(newest), tl.exp(newest - sums)
        if IS_DELTA:
            # Joined sums share their barriers.
            squares, products = tl.sum(
                tl.join(tl.join(q * q, k * k), tl.join(q * k, q * k)), 0
            ).split()
            q_scale, k_scale = tl.rsqrt(squares + L2_NORM_EPS).split()
            from_log = tl.join(
                _read_log(keys, updates, decays, q), _read_log(keys, updates, decays, k)
            )
            from_log = tl.sum(from_log, 0)
            q_rows, k_rows = q[:, None], k[:, None]
            if STREAM:
                s = load_folded(state, num_folded, key_dims[:, None], value_dims[None, :], SIZES)[0]
            out, predicted = (
                s_decay * tl.sum(tl.join(s * q_rows, s * k_rows), 0) + from_log
            ).split()
            update = rate * (v - k_scale * predicted)
            out = (out + products.split()[0] * k_scale * update) * (q_scale * SIZES.query_scale)
            k *= k_scale
            out *= tl.rsqrt(tl.sum(out * out) / VALUE_DIM + norm_eps) * norm * silu(gate)
        else:
            update = rate * v
            out = tl.sum(_read_log(keys, updates, decays, q), 0)
            q_rows = q[:, None]
            if STREAM:
                s = load_folded(state, num_folded, key_dims[:, None], value_dims[None, :], SIZES)[0]
            out += s_decay * tl.sum(s * q_rows, 0)
            out += tl.sum(q * k) * update + d * v
        tl.store(out_ptr + (start + index) * SIZES.value_width + outputs, out, is_value)

        ring_ptrs = ring_ptr + position % RING * WIDTH
        tl.store(ring_ptrs + q_at, q_in, writes_keys)
        tl.store(ring_ptrs + k_at, k_in, writes_keys)
        tl.store(ring_ptrs + v_at, v_in, is_value)
        tl.store(state.keys + position % KEY_LOG * KEY_DIM + key_dims, k, writes_keys)
        tl.store(state.updates + position % LOG * VALUE_DIM + value_dims, update, is_value)
        tl.store(state.log_decays + position % LOG, newest)
        if index + 1 < count:
            is_new = tl.arange(0, LOG) == num_logged + index
            keys = tl.where(is_new[:, None], k.to(keys.dtype)[None, :], keys)
            updates = tl.where(is_new[:, None], update.to(updates.dtype)[None, :], updates)
            sums = tl.where(is_new, newest, sums)


def decode(
    inputs: LinearInputs,
    weights: LinearWeights,
    state: LinearState,
    batch: LinearBatch,
    out: Tensor,
) -> None:
    shape = weights.shape
    _decode_kernel[(shape.num_value_heads, len(batch.decodes))](
        *inputs,
        out,
        weights.conv,
        weights.conv_bias,
        weights.a,
        weights.time_step_bias,
        weights.d,
        weights.norm,
        *state,
        batch.decodes,
        batch.num_logged,
        int(batch.prefills is not None),
        *weights.time_step_limit,
        weights.norm_eps,
        inputs.x.stride(0),
        *(pool.stride(0) for pool in state),
        *shape.head_sizes,
        shape.num_taps,
        state.conv.shape[1],
        _FOLD_KEYS,
        _AHEAD,
        _STREAM,
        **{"num_warps": max(tile_width(shape.value_dim) // 32, 1), **_OPTIONS},
        **early_launch(out.device),
    )
