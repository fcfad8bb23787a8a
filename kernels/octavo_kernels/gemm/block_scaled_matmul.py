"""The matmul of a block-scaled FP8 weight with tokens that have a scale for each group of inputs.

The tensor cores multiply one block of inputs at a time, and its sums are scaled and added in
float32. The weight is the left operand, as in `thin_matmul`.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gemm.quantized_weight import FP8_BLOCK, QuantizedWeight
from octavo_kernels.gemm.tiles import (
    Tile,
    add_splits,
    load_tile,
    room_for_sums,
    store_sums,
    tile_source,
)
from octavo_kernels.runtime.overlap import await_inputs_alone, early_launch, launch_dependents_if

_BLOCK = tl.constexpr(FP8_BLOCK)
# Later kernels may start once a program has only this many blocks left to load.
_LEAD_BLOCKS = tl.constexpr(8)


@triton.jit(do_not_specialize=["num_tokens", "padded_tokens"])
def _block_scaled_matmul_kernel(
    code_tiles: tl.tensor,
    value_tiles: tl.tensor,
    token_scales_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    num_tokens: int,
    padded_tokens: int,
    num_outputs: int,
    num_blocks: int,
    split_blocks: int,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_token, first_output = tl.program_id(0) * TILE_TOKENS, tl.program_id(1) * TILE_OUTPUTS
    tokens = first_token + tl.arange(0, TILE_TOKENS)[None, :]
    token_scales_ptr += tl.minimum(tokens, num_tokens - 1)
    block_scales_ptr += first_output // _BLOCK * num_blocks
    num_inputs, split = num_blocks * _BLOCK, tl.program_id(2)
    end = tl.minimum((split + 1) * split_blocks, num_blocks)
    await_inputs_alone()
    y = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    # Naming the stages here makes Triton prefetch the scales too, and not only the tiles.
    for first_block in tl.range(split * split_blocks, end, TILE_BLOCKS, num_stages=STAGES):
        for index in tl.static_range(TILE_BLOCKS):
            first = (first_block + index) * _BLOCK
            values = load_tile(
                value_tiles, first_output, first, num_outputs, num_inputs, TILE_OUTPUTS, _BLOCK
            )
            codes = load_tile(
                code_tiles, first_token, first, num_tokens, num_inputs, TILE_TOKENS, _BLOCK
            )
            # Past the last block the tiles are zero, so any finite scales will do.
            block = tl.minimum(first_block + index, end - 1)
            scales = tl.load(token_scales_ptr + block * padded_tokens)
            y += tl.dot(values, codes.T) * (scales * tl.load(block_scales_ptr + block))
        launch_dependents_if(end - first_block <= _LEAD_BLOCKS)
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
    store_sums(y, bias_ptr, sums_ptr, split, outputs, tokens, num_outputs, num_tokens)


def block_scaled_matmul(
    codes: Tensor,
    token_scales: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tile: Tile,
    splits: int,
) -> None:
    """Takes what `quantize_token_groups` returns. A tile's outputs must lie in one block."""
    (num_tokens, num_outputs), (num_blocks, padded_tokens) = out.shape, token_scales.shape
    tile_blocks, sums = tile.inputs // FP8_BLOCK, room_for_sums(out, splits)
    grid = -(-num_tokens // tile.tokens), -(-num_outputs // tile.outputs), splits
    _block_scaled_matmul_kernel[grid](
        tile_source(codes, tile.tokens, FP8_BLOCK),
        tile_source(weight.values, tile.outputs, FP8_BLOCK),
        token_scales,
        weight.block_scales,
        bias,
        sums,
        num_tokens,
        padded_tokens,
        num_outputs,
        num_blocks,
        -(-num_blocks // (splits * tile_blocks)) * tile_blocks,
        tile.tokens,
        tile.outputs,
        tile_blocks,
        tile.stages,
        num_warps=tile.warps,
        **early_launch(codes.device),
    )
    add_splits(sums, out)
