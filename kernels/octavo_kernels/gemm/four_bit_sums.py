"""The main loops for 4-bit weights on Hopper. `hopper_sums` explains the terms."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from octavo_kernels.gemm.dequantize import split_group
from octavo_kernels.gemm.dequantizing_matmul import interleave, unpack_int4
from octavo_kernels.gemm.fp4 import decode_scales, unpack_fp4, unpacking_factors
from octavo_kernels.gemm.hopper_sums import SLAB_ROWS, Stages, slab_of, sums_layout, tokens_of
from octavo_kernels.gemm.quantized_weight import RUN_INPUTS
from octavo_kernels.runtime.pipeline import release_together, wait_until_full

_RUN = gl.constexpr(RUN_INPUTS)


@gluon.jit
def _unpack_panel(
    stages: Stages,
    item: gl.tensor,
    slab: gl.constexpr,
    PANEL: gl.constexpr,
    LAYOUT: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    """Returns a slab's 16-bit weights for one panel, which is two runs of 4-bit codes."""
    DTYPE: gl.constexpr = stages.ring.stages.dtype
    WORD_INPUTS: gl.constexpr = S.panels * 2 * _RUN // S.scale_words
    IS_DIRECT: gl.constexpr = S.format == "mxfp4" and DTYPE.is_bf16()
    codes = slab_of(stages.weights, item, 0, slab, 1, S).slice(PANEL * 16, 16, dim=1).load(LAYOUT)
    bits: gl.tuple = ()
    for first in gl.static_range(PANEL * 2 * _RUN, (PANEL + 1) * 2 * _RUN, _RUN):
        words = slab_of(stages.scales, item, first // WORD_INPUTS, slab, S.scale_words, S)
        own = words.load(gl.SliceLayout(1, LAYOUT))[:, None]
        if IS_DIRECT:
            # Adding 126 to each exponent, and moving two at a time into place, makes the factors.
            own += 0x7E7E7E7E
            own = (own >> 1 if first // _RUN % 2 else own << 7) & 0x7F807F80
            own >>= first // _RUN // 2 % 2 * 16
        elif S.format != "int4":
            own >>= first % WORD_INPUTS * 32 // WORD_INPUTS
        bits += (own,)
    is_first_run = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :] % 16 < 8
    scale_bits = gl.where(is_first_run, bits[0], bits[1])
    nibbles: gl.tuple = ()
    for nibble in gl.static_range(4):
        if S.format == "int4":
            scales, zeros = split_group(scale_bits, DTYPE)
            nibbles += (unpack_int4(codes, scales, zeros, nibble),)
        elif IS_DIRECT:
            nibbles += (unpack_fp4(codes, scale_bits.to(gl.int16).to(DTYPE, bitcast=True), nibble),)
        else:
            scales = decode_scales(
                scale_bits, nibble // 2, gl.uint8 if S.format == "mxfp4" else gl.int8
            )
            nibbles += (unpack_fp4(codes, unpacking_factors(scales, DTYPE), nibble),)
    return gl.convert_layout(interleave(nibbles, 8), LAYOUT, assert_trivial=True)


@gluon.jit
def _sum_four_bit(
    stages: Stages, first: gl.tensor, slab: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    """Each slab's codes are unpacked while the other slab is being multiplied."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums_layout(TOKENS), 2)
    low = gl.zeros([SLAB_ROWS, TOKENS], gl.float32, sums_layout(TOKENS))
    high = low
    for item in range(first, first + S.steps):
        stage = wait_until_full(stages.ring, item)
        # An operand is waited for with its sums, so that its registers stay untouched until then.
        pending: gl.tuple = ()
        for panel in gl.static_range(S.panels):
            tokens = tokens_of(stage, panel, TOKENS, S)
            low_weights = _unpack_panel(stages, item, slab, panel, OPERAND, S)
            next_low = warpgroup_mma(low_weights, tokens, low, is_async=True)
            if panel > 0:
                high = warpgroup_mma_wait(1, pending)[0]
            high_weights = _unpack_panel(stages, item, slab + 1, panel, OPERAND, S)
            pending = (warpgroup_mma(high_weights, tokens, high, is_async=True), high_weights)
            low = warpgroup_mma_wait(1, (next_low, low_weights))[0]
        high = warpgroup_mma_wait(0, pending)[0]
        release_together(stages.ring, item)
    return low, high


@gluon.jit
def _sum_four_bit_narrow(
    stages: Stages, first: gl.tensor, slab: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    """With few tokens the older instruction is as fast, and warps need not wait for one another."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    low = gl.zeros([SLAB_ROWS, TOKENS], gl.float32, LAYOUT)
    high = low
    for item in range(first, first + S.steps):
        stage = wait_until_full(stages.ring, item)
        for panel in gl.static_range(S.panels):
            tokens = tokens_of(stage, panel, TOKENS, S).load(gl.DotOperandLayout(1, LAYOUT, 2))
            low = mma_v2(_unpack_panel(stages, item, slab, panel, OPERAND, S), tokens, low)
            high = mma_v2(_unpack_panel(stages, item, slab + 1, panel, OPERAND, S), tokens, high)
        release_together(stages.ring, item)
    SUMS: gl.constexpr = sums_layout(TOKENS)
    return gl.convert_layout(low, SUMS), gl.convert_layout(high, SUMS)


@gluon.jit
def sum_four_bit_slabs(
    stages: Stages, first: gl.tensor, slab: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    """Does as `sum_slabs` for 4-bit weights."""
    if S.tile_tokens <= 16:
        low, high = _sum_four_bit_narrow(stages, first, slab, TOKENS, S)
    else:
        low, high = _sum_four_bit(stages, first, slab, TOKENS, S)
    return low, high
