"""Picks the matmul for a quantised weight, by its shape and the step's class of token counts.

No choice may depend on the count within its class, because warm-up runs each class only once.
"""

import torch
from torch import Tensor

from octavo_kernels.elementwise.activation import activate
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm import four_bit_matmul
from octavo_kernels.gemm.block_scaled_matmul import block_scaled_matmul
from octavo_kernels.gemm.dequantize import dequantize
from octavo_kernels.gemm.dequantizing_matmul import dequantizing_matmul
from octavo_kernels.gemm.four_bit_plans import Plan, plan_class, plan_splits
from octavo_kernels.gemm.hopper_matmul import hopper_matmul, suits_hopper_matmul
from octavo_kernels.gemm.quantize_tokens import quantize_activation, quantize_inputs
from octavo_kernels.gemm.quantized_matvec import quantized_matvec
from octavo_kernels.gemm.quantized_weight import (
    FP8_BLOCK,
    MAX_W4A16_TOKENS,
    QuantizedTokens,
    QuantizedWeight,
    Tokens,
)
from octavo_kernels.gemm.reference.dense import linear
from octavo_kernels.gemm.round_to_fp8 import round_to_fp8
from octavo_kernels.gemm.scaled_matmul import scaled_matmul
from octavo_kernels.gemm.tiles import MAX_SPLITS, Tile
from octavo_kernels.runtime.hardware import (
    QUANTIZED_TOKEN_COUNTS,
    THIN_TOKEN_COUNTS,
    count_sms,
    is_hopper,
)

# Cards other than Hopper get this tile, which fits their shared memory and has not been tuned.
_MODEST_TILE = Tile(64, 64, 128, 4, 3)
# Each class of token counts has a tile, and a number of programs that each SM should be given.
_DEQUANTIZING_TILES = {
    16: (Tile(16, 64, 256, 4, 3), 7),
    64: (Tile(64, 128, 128, 4, 4), 2),
    128: (Tile(128, 64, 128, 4, 3), 2),
    256: (Tile(128, 64, 128, 4, 3), 2),
    512: (Tile(128, 64, 128, 4, 3), 2),
}
_MIN_SPLIT_INPUTS = 512
_FOUR_BIT_TOKEN_COUNTS = sorted({*THIN_TOKEN_COUNTS, *QUANTIZED_TOKEN_COUNTS})
# While each program can have an SM to itself, the smallest tile is the fastest, and its stages
# fill that SM's shared memory.
_LONE_TILES = (
    Tile(16, 64, 512, 4, 4),
    Tile(64, 64, 256, 4, 6),
    Tile(128, 64, 256, 4, 4),
    Tile(128, 128, 128, 8, 6),
)
# With more programs than SMs, each class has a tile small enough that two programs share an SM. One
# then loads weights while the other starts or ends.
_SHARING_TILES = {
    16: Tile(16, 64, 256, 4, 4),
    64: Tile(64, 64, 256, 4, 3),
    128: Tile(128, 128, 128, 4, 3),
}
_LARGE_TILE = Tile(256, 128, 128, 8, 4)
# These are for block-scaled FP8, in the form of `_DEQUANTIZING_TILES`.
_BLOCK_SCALED_TILES = {
    16: (Tile(16, 64, 256, 4, 4), 2),
    32: (Tile(32, 64, 256, 4, 4), 2),
    64: (Tile(64, 64, 256, 4, 3), 2),
    **dict.fromkeys((128, 256, 512), (Tile(128, 64, 128, 4, 4), 2)),
}
# cuBLAS has block scales from CUDA 12.9, and needs each row of them to be a multiple of 16 bytes.
_HAS_CUBLAS_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
_CUBLAS_BLOCK_INPUTS = 4 * FP8_BLOCK
# It does not split along the inputs, so it is faster only with this many tokens and results.
_CUBLAS_BLOCK_TOKENS, _CUBLAS_BLOCK_RESULTS = 64, 640_000


def quantized_linear(
    x: Tokens, weight: QuantizedWeight, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    x, weight = _quantize_if_needed(x, weight)
    if not isinstance(x, Tensor):
        matmul = _eight_bit_matmul if weight.block_scales is None else _block_scaled_matmul
        return matmul(x, weight, bias, out)
    if out is None:
        out = x.new_empty(len(x), len(weight.values))
    if not len(x):
        return out
    tokens = _token_class(len(x))
    can_fuse = x.dtype != torch.float32 and weight.dequantizes_by_block
    if can_fuse and len(x) == 1:
        quantized_matvec(x, weight, bias, out)
    elif plan := _four_bit_plan(x, weight):
        shape = len(weight.values), weight.num_inputs
        plan = plan_splits(plan.tile, len(x), shape, count_sms(x.device))
        four_bit_matmul.four_bit_matmul(x, weight, bias, out, plan)
    elif can_fuse and tokens and x.shape[1] % 8 == 0:
        dequantizing_matmul(x, weight, bias, out, *_plan(weight, tokens, _DEQUANTIZING_TILES))
    else:
        # This uses cuBLAS because our dense kernels start early, and would read the weight before
        # it has been written.
        linear(x, dequantize(weight, x.dtype), bias, out)
    return out


def quantized_gated_linear(
    x: Tokens,
    weight: QuantizedWeight,
    bias: Tensor | None,
    activation: Activation,
    next_weight: QuantizedWeight | None,
) -> Tokens:
    x, weight = _quantize_if_needed(x, weight)
    if isinstance(x, QuantizedTokens) and _suits_hopper(x, weight):
        out = x.codes.new_empty(len(x), len(weight.values) // 2, dtype=x.dtype)
        return hopper_matmul(
            x.codes, weight.values, (x.scales, weight.scales), bias, activation, out
        )
    if isinstance(x, Tensor) and (plan := _four_bit_plan(x, weight)) and plan.splits == 1:
        y = x.new_empty(len(x), len(weight.values) // 2)
        four_bit_matmul.four_bit_matmul(x, weight, bias, y, plan, activation)
        return y
    y = quantized_linear(x, weight, bias, None)
    if next_weight is None:
        return activate(y, activation)
    return quantize_activation(y, activation, next_weight)


def _four_bit_plan(x: Tensor, weight: QuantizedWeight) -> Plan | None:
    """Returns the plan for the step's class, if `four_bit_matmul` is the kernel to use."""
    if len(x) <= 1 or not four_bit_matmul.supports(x, weight):
        return None
    tokens = next((count for count in _FOUR_BIT_TOKEN_COUNTS if len(x) <= count), None)
    # NVFP4's many scales take long to decode, which the portable kernel hides better at this size.
    if weight.four_bit_format == "nvfp4" and tokens == _FOUR_BIT_TOKEN_COUNTS[0]:
        return None
    return plan_class(tokens, (len(weight.values), weight.num_inputs), count_sms(x.device))


def _quantize_if_needed(x: Tokens, weight: QuantizedWeight) -> tuple[Tokens, QuantizedWeight]:
    if not isinstance(x, Tensor):
        return x, weight
    if weight.is_w4a8 and len(x) > MAX_W4A16_TOKENS:
        weight = round_to_fp8(weight)
    # A single token is multiplied faster, and more accurately, if it is not rounded to FP8.
    is_lone = len(x) == 1 and x.dtype != torch.float32 and weight.values.dtype != torch.int8
    if weight.takes_quantized_tokens and len(x) and not is_lone:
        return quantize_inputs(x, weight), weight
    return x.contiguous(), weight


def _suits_hopper(x: QuantizedTokens, weight: QuantizedWeight) -> bool:
    is_by_row = weight.block_scales is None and x.dtype != torch.float32
    return is_by_row and suits_hopper_matmul(len(x), weight.values)


def _token_class(num_tokens: int) -> int | None:
    return next((count for count in QUANTIZED_TOKEN_COUNTS if num_tokens <= count), None)


def _eight_bit_matmul(
    x: QuantizedTokens, weight: QuantizedWeight, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    codes, scales = x.codes, x.scales
    out = codes.new_empty(len(x), len(weight.values), dtype=x.dtype) if out is None else out
    tile = _scaled_tile(weight, _token_class(len(x)))
    suits_torch = (
        codes.dtype == torch.float8_e4m3fn and x.dtype == torch.bfloat16 and out.shape[1] % 16 == 0
    )
    # PyTorch's FP8 matmul has no narrow tiles, but its wide ones are a little faster than ours.
    if suits_torch and tile.outputs == _LARGE_TILE.outputs:
        operands = codes[: len(x)], weight.values.T, scales, weight.scales[None]
        torch._scaled_mm(*operands, bias, out_dtype=out.dtype, use_fast_accum=True, out=out)
    else:
        scaled_matmul(codes, scales, weight, bias, out, tile)
    return out


def _block_scaled_matmul(
    x: QuantizedTokens, weight: QuantizedWeight, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    assert weight.block_scales is not None
    codes, scales = x.codes, x.scales
    num_outputs, largest = len(weight.values), max(_BLOCK_SCALED_TILES)
    tokens = next((count for count in _BLOCK_SCALED_TILES if len(x) <= count), None)
    suits_cublas = (
        _HAS_CUBLAS_BLOCKS
        and is_hopper(codes.device)
        and bias is None
        and weight.num_inputs % _CUBLAS_BLOCK_INPUTS == 0
        and num_outputs % FP8_BLOCK == 0
    )
    is_large = tokens is None or (
        tokens >= _CUBLAS_BLOCK_TOKENS and tokens * num_outputs >= _CUBLAS_BLOCK_RESULTS
    )
    if suits_cublas and is_large:
        operands = codes[: scales.shape[1]], weight.values.T, scales.T, weight.block_scales.T
        y = torch._scaled_mm(*operands, out_dtype=x.dtype)[: len(x)]
        return y if out is None else out.copy_(y)
    out = codes.new_empty(len(x), num_outputs, dtype=x.dtype) if out is None else out
    tile, splits = _plan(weight, tokens or largest, _BLOCK_SCALED_TILES)
    block_scaled_matmul(codes, scales, weight, bias, out, tile, splits if tokens else 1)
    return out


def _scaled_tile(weight: QuantizedWeight, tokens: int | None) -> Tile:
    device = weight.values.device
    if not is_hopper(device):
        return _MODEST_TILE
    if tokens is None:
        return _LARGE_TILE
    for tile in _LONE_TILES:
        # The thinnest tile would read the weight too often for more tokens than its own.
        is_apt = tile.tokens == tokens or 64 <= tile.tokens <= tokens
        if is_apt and _count_tiles(weight, tokens, tile) <= count_sms(device):
            return tile
    return _SHARING_TILES.get(tokens, _LARGE_TILE)


def _plan(
    weight: QuantizedWeight, tokens: int, tiles: dict[int, tuple[Tile, int]]
) -> tuple[Tile, int]:
    """Returns the tile, and the number of splits along the inputs."""
    device = weight.values.device
    tile, programs_per_sm = tiles[tokens]
    if not is_hopper(device) and tile.tokens >= _MODEST_TILE.tokens:
        tile = _MODEST_TILE
    room = programs_per_sm * count_sms(device) // _count_tiles(weight, tokens, tile)
    return tile, max(min(room, weight.num_inputs // _MIN_SPLIT_INPUTS, MAX_SPLITS), 1)


def _count_tiles(weight: QuantizedWeight, tokens: int, tile: Tile) -> int:
    return -(-tokens // tile.tokens) * -(-len(weight.values) // tile.outputs)
