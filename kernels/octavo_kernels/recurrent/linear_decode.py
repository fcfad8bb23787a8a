"""Linear attention for decodes and their drafts, with the convolution, in one launch.

For the gated delta net it also applies the norm. The kernel here takes any shape on any card. It
applies the log to S in registers, and then runs the plain recurrence.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.recurrent import linear_replay_decode
from octavo_kernels.recurrent.linear_heads import (
    L2_NORM_EPS,
    LOG,
    folded_cells,
    layer_sizes,
    load_state,
    state_arguments,
    store_folded,
)
from octavo_kernels.recurrent.linear_tensors import (
    LinearBatch,
    LinearInputs,
    LinearState,
    LinearWeights,
)
from octavo_kernels.recurrent.linear_tokens import (
    activate,
    append_to_log,
    find_row,
    load_head,
    load_token,
)
from octavo_kernels.runtime.overlap import await_inputs, early_launch


@triton.jit(do_not_specialize=["follows_prefills"])
def _decode_kernel(
    inputs: tl.tuple,
    out_ptr: tl.tensor,
    weights: tl.tuple,
    pools: tl.tuple,
    strides: tl.tuple,
    batch: tl.tuple,
    limit: tl.tuple,
    norm_eps: float,
    follows_prefills: int,
    STRIDE: tl.constexpr,
    HEAD_SIZES: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    SIZES: tl.constexpr = layer_sizes(HEAD_SIZES)
    await_inputs()
    row = find_row(batch, pools, strides, SIZES)
    if row.count == 0:
        return
    key_dims, value_dims = tl.arange(0, SIZES.key_block), tl.arange(0, SIZES.value_block)
    head, windows = load_head(weights, row, key_dims, value_dims, SIZES, TAPS, RING)
    s, newest = load_state(row.state, row.num_earlier, row.num_logged, key_dims, value_dims, SIZES)
    # The log's new entries may replace some that other threads have just read.
    tl.debug_barrier()
    if row.num_logged + row.count > LOG:
        cells = folded_cells(row.state, key_dims[None, :], value_dims[:, None], SIZES)
        store_folded(cells, s, SIZES)
        newest = 0.0

    for index in tl.range(row.count, num_stages=1):
        token = load_token(inputs, (row.start + index) * STRIDE, row, head, SIZES)
        position = row.num_earlier + index
        qkv, log_decay, rate, term, windows = activate(
            token, windows, position, row, head, limit, SIZES, RING
        )
        q, k, v = qkv
        newest += log_decay
        s *= tl.exp(log_decay)
        if SIZES.is_delta:
            q *= tl.rsqrt(tl.sum(q * q) + L2_NORM_EPS) * SIZES.query_scale
            k *= tl.rsqrt(tl.sum(k * k) + L2_NORM_EPS)
            v -= tl.sum(s * k[None, :], 1)
        s += (rate * v)[:, None] * k[None, :]
        out = tl.sum(s * q[None, :], 1)
        if SIZES.is_delta:
            out *= tl.rsqrt(tl.sum(out * out) / SIZES.value_dim + norm_eps) * term
        else:
            out += term
        out_ptrs = out_ptr + ((row.start + index) * SIZES.heads + row.head) * SIZES.value_dim
        tl.store(out_ptrs + value_dims, out, value_dims < SIZES.value_dim)
        append_to_log(row, position, (k, rate * v, newest), key_dims, value_dims, SIZES)


def decode(
    inputs: LinearInputs,
    weights: LinearWeights,
    state: LinearState,
    batch: LinearBatch,
    out: Tensor,
) -> None:
    shape, is_usual = weights.shape, linear_replay_decode.supports(weights.shape, out)
    kernel = linear_replay_decode.replay_decode_kernel if is_usual else _decode_kernel
    extra = weights.norm if weights.is_delta else weights.d
    kernel[(shape.num_value_heads, len(batch.decodes))](
        tuple(inputs),
        out,
        (weights.conv, weights.conv_bias, weights.a, weights.time_step_bias, extra),
        *state_arguments(state),
        (batch.decodes, batch.num_logged),
        weights.time_step_limit,
        weights.norm_eps,
        int(batch.prefills is not None),
        inputs.x.stride(0),
        weights.head_sizes,
        shape.num_taps,
        state.conv.shape[1],
        **({"maxnreg": linear_replay_decode.MAX_REGISTERS} if is_usual else {}),
        **early_launch(out.device),
    )
