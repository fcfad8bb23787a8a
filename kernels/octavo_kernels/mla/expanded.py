"""MLA for long prefills on Hopper: expands the contexts' latents, then runs plain attention."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.attention.hopper_prefill import attend_prefill
from octavo_kernels.mla.latent_rows import paging, row_offsets
from octavo_kernels.runtime.hardware import count_sms
from octavo_kernels.runtime.overlap import await_inputs, early_launch
from octavo_kernels.runtime.tensors import AttentionBatch, AttentionTiles

_TILE_LATENT = 64


@triton.jit
def _expand_kernel(
    cache_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    value_weight_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    num_runs_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    context_lens_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    RUN_TOKENS: tl.constexpr,
    TILE_LATENT: tl.constexpr,
) -> None:
    tokens, dims = tl.arange(0, RUN_TOKENS), tl.arange(0, HEAD_DIM)[None, :]
    await_inputs()
    for work in range(tl.program_id(0), tl.load(num_runs_ptr) * HEADS, tl.num_programs(0)):
        run, head = work // HEADS, work % HEADS
        row, first = tl.load(runs_ptr + 2 * run), tl.load(runs_ptr + 2 * run + 1)
        # Tokens past the end repeat the last one, since stale blocks may hold NaN.
        positions = tl.minimum(first + tokens, tl.load(context_lens_ptr + row) - 1)
        table_ptr = block_ids_ptr + tl.load(slots_ptr + row).to(tl.int64) * TABLE_STRIDE
        blocks = tl.load(table_ptr + positions // TOKENS_PER_BLOCK)
        places = blocks * TOKENS_PER_BLOCK + positions % TOKENS_PER_BLOCK
        rows = row_offsets(places, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK)
        row_ptrs = cache_ptr + rows[:, None]
        keys = tl.zeros((RUN_TOKENS, HEAD_DIM), tl.float32)
        values = tl.zeros((RUN_TOKENS, HEAD_DIM), tl.float32)
        for start in range(0, LATENT, TILE_LATENT):
            inputs = start + tl.arange(0, TILE_LATENT)
            latents = tl.load(row_ptrs + inputs[None, :])
            weight = tl.load(key_weight_ptr + (head * LATENT + inputs[:, None]) * HEAD_DIM + dims)
            keys = tl.dot(latents, weight, keys)
            weight = tl.load(value_weight_ptr + (head * HEAD_DIM + dims) * LATENT + inputs[:, None])
            values = tl.dot(latents, weight, values)
        HEAD_SIZE: tl.constexpr = RUN_TOKENS * HEAD_DIM
        out_ptrs = scratch_ptr + run.to(tl.int64) * ((2 * HEADS + 1) * HEAD_SIZE)
        out_ptrs += tokens[:, None] * HEAD_DIM
        tl.store(out_ptrs + head * HEAD_SIZE + dims, keys)
        tl.store(out_ptrs + (HEADS + head) * HEAD_SIZE + dims, values)
        if head == 0:
            turning = tl.arange(0, ROTARY)[None, :]
            tl.store(
                out_ptrs + 2 * HEADS * HEAD_SIZE + turning, tl.load(row_ptrs + LATENT + turning)
            )


def attend_expanded(
    plain: Tensor,
    rotary: Tensor,
    cache: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    batch: AttentionBatch,
    scale: float,
    out: Tensor,
) -> None:
    rows = batch.tiles.expanded
    assert rows
    (num_heads, latent_size, head_dim), device = key_weight.shape, cache.device
    run_tokens = rows.scratch.shape[2]
    _expand_kernel[(count_sms(device),)](
        cache, key_weight, value_weight, rows.scratch, rows.num_runs, rows.runs, batch.slots,
        batch.context_lens, batch.block_ids, batch.block_ids.stride(0), *paging(cache), num_heads,
        latent_size, head_dim, rotary.shape[2], run_tokens, _TILE_LATENT,
        num_warps=8, num_stages=3, **early_launch(device),
    )  # fmt: skip
    # A row's runs lie together, so its block table is the count from its first run on.
    none = rows.tiles[:0]
    in_scratch = AttentionBatch(
        rows.first_runs,
        batch.query_starts,
        batch.context_lens,
        rows.run_ids[:, None],
        AttentionTiles(rows.tiles, none, none, None, run_tokens),
        window_tokens=0,
    )
    heads = rows.scratch[:, :-1].unflatten(1, (2, num_heads))
    attend_prefill(in_scratch, plain, heads, scale, out, None, rotary=rotary)
