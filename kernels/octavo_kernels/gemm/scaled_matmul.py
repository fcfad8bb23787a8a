"""The matmul of an FP8 or INT8 weight with tokens of the same type, tiled like `thin_matmul`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gemm.quantized_weight import QuantizedWeight
from octavo_kernels.gemm.tiles import Tile, load_tile, store_sums, tile_source
from octavo_kernels.runtime.overlap import await_inputs_alone, early_launch, launch_dependents_if

# Later kernels may start once a program has only this many tiles left to load.
_LEAD_TILES = tl.constexpr(6)
# This many tokens pass over the whole weight together, and stay in the L2 cache meanwhile.
_BAND_TOKENS = 2048


@triton.jit(do_not_specialize=["num_tokens"])
def _scaled_matmul_kernel(
    code_tiles: tl.tensor,
    value_tiles: tl.tensor,
    token_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    num_inputs: int,
    IS_INT8: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    SUM: tl.constexpr = tl.int32 if IS_INT8 else tl.float32
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE_TOKENS
    first_output = tl.program_id(1) * TILE_OUTPUTS
    if first_token >= num_tokens:
        return
    await_inputs_alone()
    acc = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), SUM)
    for first in range(0, num_inputs, TILE_INPUTS):
        values = load_tile(
            value_tiles, first_output, first, num_outputs, num_inputs, TILE_OUTPUTS, TILE_INPUTS
        )
        codes = load_tile(
            code_tiles, first_token, first, num_tokens, num_inputs, TILE_TOKENS, TILE_INPUTS
        )
        acc = tl.dot(values, codes.T, acc, out_dtype=SUM)
        launch_dependents_if(num_inputs - first <= _LEAD_TILES * TILE_INPUTS)
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
    tokens = first_token + tl.arange(0, TILE_TOKENS)[None, :]
    y = acc.to(tl.float32) * tl.load(scales_ptr + outputs, outputs < num_outputs, 0.0)
    y *= tl.load(token_scales_ptr + tokens, tokens < num_tokens, 0.0)
    store_sums(y, bias_ptr, out_ptr, 0, outputs, tokens, num_outputs, num_tokens)


def scaled_matmul(
    codes: Tensor,
    token_scales: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tile: Tile,
) -> None:
    num_tokens, (num_outputs, row_size) = len(out), weight.values.shape
    band_tiles = -(-min(num_tokens, _BAND_TOKENS) // tile.tokens)
    grid = band_tiles, -(-num_outputs // tile.outputs), -(-num_tokens // _BAND_TOKENS)
    _scaled_matmul_kernel[grid](
        tile_source(codes, tile.tokens, tile.inputs),
        tile_source(weight.values, tile.outputs, tile.inputs),
        token_scales,
        weight.scales,
        bias,
        out,
        num_tokens,
        num_outputs,
        row_size,
        codes.dtype == torch.int8,
        tile.tokens,
        tile.outputs,
        tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **early_launch(codes.device),
    )
