"""The main loops of a warp-specialised Gluon matmul on Hopper, one for each format of weights.

A *consumer* is a warpgroup that multiplies two *slabs* of 64 weight rows by a tile of tokens. The
weights are the left operand, so that codes are unpacked straight into registers and the number of
tokens can be any power of two from 8 up. Whoever fills the ring decides what the rows and tokens
are, and the caller finishes and stores the sums.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from octavo_kernels.gemm.dequantize import split_group
from octavo_kernels.gemm.dequantizing_matmul import interleave, unpack_int4
from octavo_kernels.gemm.fp4 import decode_scales, unpack_fp4, unpacking_factors
from octavo_kernels.gemm.quantized_weight import RUN_INPUTS
from octavo_kernels.runtime.pipeline import Ring, release_together, wait_until_full

SLAB_ROWS = gl.constexpr(64)
# A stage's inputs are cut into *panels*, each this wide in shared memory.
PANEL_BYTES = 128
_RUN = gl.constexpr(RUN_INPUTS)


class Stages(NamedTuple):
    """The operands in shared memory. Each buffer's first index counts through all the stages.

    The kernel's constants say how many `panels`, `slabs`, `weight_panels` and `scale_words` a stage
    has, and how many `tile_tokens` a panel has room for. They also give the weights' `format`, the
    number of `stages`, the `steps` that a sum takes, and the `lag` of `_sum_plain`.
    """

    ring: Ring  # its stages are the tokens, [panels * tokens, inputs of a panel]
    weights: gl.shared_memory_descriptor  # by stage, panel and slab: [SLAB_ROWS, stored values]
    scales: gl.shared_memory_descriptor  # by stage, word and slab: int32 [SLAB_ROWS]
    token_scales: gl.shared_memory_descriptor  # by stage and panel: float32 [tokens], for FP8


@gluon.constexpr_function
def sums_layout(tokens: int, depth: int = 16) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, depth])


@gluon.jit
def _tokens(
    stage: gl.shared_memory_descriptor, PANEL: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    return stage.slice(PANEL * S.tile_tokens, TOKENS).permute((1, 0))


@gluon.jit
def slab_of(
    buffer: gl.shared_memory_descriptor,
    item: gl.tensor,
    part: gl.constexpr,
    slab: gl.constexpr,
    PARTS: gl.constexpr,
    S: gl.constexpr,
) -> Any:
    """Returns a slab's share of one of an item's panels of weights, or words of scales."""
    return buffer.index((item % S.stages * PARTS + part) * S.slabs + slab)


@gluon.jit
def _sum_plain(
    stages: Stages, first: gl.tensor, slab: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    zeros = gl.zeros([SLAB_ROWS, TOKENS], gl.float32, sums_layout(TOKENS))
    low, high = warpgroup_mma_init(zeros), warpgroup_mma_init(zeros)
    for item in range(first, first + S.steps):
        stage = wait_until_full(stages.ring, item)
        for panel in gl.static_range(S.panels):
            tokens = _tokens(stage, panel, TOKENS, S)
            weights = slab_of(stages.weights, item, panel, slab, S.panels, S)
            low = warpgroup_mma(weights, tokens, low, is_async=True)
            weights = slab_of(stages.weights, item, panel, slab + 1, S.panels, S)
            high = warpgroup_mma(weights, tokens, high, is_async=True)
        # With a lag, a stage's matmuls keep the tensor cores busy while the next are started.
        sums = warpgroup_mma_wait(S.lag * 2 * S.panels, (low, high))
        low, high = warpgroup_mma_init(sums[0]), warpgroup_mma_init(sums[1])
        if item - S.lag >= first:
            release_together(stages.ring, item - S.lag)
    sums = warpgroup_mma_wait(0, (low, high))
    if S.lag:
        release_together(stages.ring, first + S.steps - 1)
    return sums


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
            tokens = _tokens(stage, panel, TOKENS, S)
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
            tokens = _tokens(stage, panel, TOKENS, S).load(gl.DotOperandLayout(1, LAYOUT, 2))
            low = mma_v2(_unpack_panel(stages, item, slab, panel, OPERAND, S), tokens, low)
            high = mma_v2(_unpack_panel(stages, item, slab + 1, panel, OPERAND, S), tokens, high)
        release_together(stages.ring, item)
    SUMS: gl.constexpr = sums_layout(TOKENS)
    return gl.convert_layout(low, SUMS), gl.convert_layout(high, SUMS)


@gluon.jit
def _sum_fp8_blocks(
    stages: Stages, first: gl.tensor, slab: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    """A panel is one block of inputs, whose sums are scaled and then added in float32."""
    LAYOUT: gl.constexpr = sums_layout(TOKENS, 32)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    zeros = gl.zeros([SLAB_ROWS, TOKENS], gl.float32, LAYOUT)
    sums = (zeros, zeros)
    for item in range(first, first + S.steps):
        stage = wait_until_full(stages.ring, item)
        for panel in gl.static_range(S.panels):
            tokens = _tokens(stage, panel, TOKENS, S)
            token_scales = stages.token_scales.index(item % S.stages * S.panels + panel)
            added: gl.tuple = ()
            for half in gl.static_range(2):
                weights = slab_of(stages.weights, item, panel, slab + half, S.panels, S)
                pending = warpgroup_mma(weights, tokens, zeros, use_acc=False, is_async=True)
                # All the rows of a slab lie in one block.
                words = slab_of(stages.scales, item, panel, slab + half, S.panels, S)
                scale = words.slice(0, 1).load(COLUMNS).to(gl.float32, bitcast=True)
                scales = token_scales.slice(0, TOKENS).load(COLUMNS) * scale
                added += (sums[half] + warpgroup_mma_wait(0, (pending,)) * scales[None, :],)
            sums = added
        release_together(stages.ring, item)
    return sums


@gluon.jit
def sum_slabs(
    stages: Stages, first: gl.tensor, slab: gl.constexpr, TOKENS: gl.constexpr, S: gl.constexpr
) -> Any:
    """Consumes `S.steps` items from `first` on. Returns the sums of this slab and the next.

    Each is float32 [SLAB_ROWS, TOKENS], without the rows' own scales.
    """
    if S.format == "plain":
        low, high = _sum_plain(stages, first, slab, TOKENS, S)
    elif S.format == "fp8":
        low, high = _sum_fp8_blocks(stages, first, slab, TOKENS, S)
    elif S.tile_tokens <= 16:
        low, high = _sum_four_bit_narrow(stages, first, slab, TOKENS, S)
    else:
        low, high = _sum_four_bit(stages, first, slab, TOKENS, S)
    return low, high
