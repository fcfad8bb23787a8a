"""The main loops for 4-bit weights on Hopper. `hopper_sums` explains the terms.

A panel is 64 inputs, which is two runs of codes. A stage has one copy of codes for each slab.
"""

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
PANEL_INPUTS = gl.constexpr(2 * RUN_INPUTS)
# `_unpack_int4_bfloat16` gives weights that are this many times too small.
_INT4_SHORTFALL = gl.constexpr(64.0)


@gluon.jit
def _unpack_int4_bfloat16(codes: gl.tensor, groups: gl.tensor) -> Any:
    """Returns what `unpack_int4` does for each nibble, with half of its 16-bit arithmetic.

    Integer additions make each code a byte of 128 + code - zero. As a bfloat16 that byte is its
    value times 2 ** -133, so one multiply-add scales it and takes the 128 away, with one rounding.
    """
    scales, zeros = split_group(groups, gl.bfloat16)
    offsets = (2.0**23 + 128 - zeros.to(gl.float32)).to(gl.int32, bitcast=True).to(gl.int16) * 0x101
    factors, addends = (scales * 2.0**127).to(gl.bfloat16), (scales * -2.0).to(gl.bfloat16)
    return gl.inline_asm_elementwise(
        """{
        .reg .b32 even, odd, high;
        and.b32 even, $4, 0x0f0f0f0f; add.u32 even, even, $5;
        and.b32 odd, $4, 0xf0f0f0f0; shr.u32 odd, odd, 4; add.u32 odd, odd, $5;
        prmt.b32 high, even, 0, 0x4341; mad.lo.s32 even, high, -256, even;
        fma.rn.bf16x2 $0, even, $6, $7; fma.rn.bf16x2 $2, high, $6, $7;
        prmt.b32 high, odd, 0, 0x4341; mad.lo.s32 odd, high, -256, odd;
        fma.rn.bf16x2 $1, odd, $6, $7; fma.rn.bf16x2 $3, high, $6, $7;
        }""",
        "=&r,=&r,=&r,=&r,r,r,r,r",
        [codes, offsets, factors, addends],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
        is_pure=True,
        pack=2,
    )


@gluon.jit
def _read_slab(
    stages: Stages, item: gl.tensor, slab: gl.constexpr, LAYOUT: gl.constexpr, S: gl.constexpr
) -> Any:
    """Returns a slab's codes for each panel of an item, and its words of scales."""
    codes: gl.tuple = ()
    words: gl.tuple = ()
    for word in gl.static_range(S.scale_words):
        own = slab_of(stages.scales, item, word, slab, S.scale_words, S)
        words += (own.load(gl.SliceLayout(1, LAYOUT))[:, None],)
    for panel in gl.static_range(S.panels):
        own = slab_of(stages.weights, item, 0, slab, 1, S)
        codes += (own.slice(panel * 16, 16, dim=1).load(LAYOUT),)
    return codes, words


@gluon.jit
def _unpack(read: gl.tuple, PANEL: gl.constexpr, DTYPE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Returns one panel's 16-bit weights, from what `_read_slab` returns."""
    WORD_INPUTS: gl.constexpr = S.panels * PANEL_INPUTS // S.scale_words
    IS_DIRECT: gl.constexpr = S.format == "mxfp4" and DTYPE.is_bf16()
    codes = read[0][PANEL]
    LAYOUT: gl.constexpr = codes.type.layout
    bits: gl.tuple = ()
    for first in gl.static_range(PANEL * PANEL_INPUTS, (PANEL + 1) * PANEL_INPUTS, _RUN):
        own = read[1][first // WORD_INPUTS]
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
    if S.format == "int4" and DTYPE.is_bf16():
        nibbles = _unpack_int4_bfloat16(codes, scale_bits)
    elif S.format == "int4":
        scales, zeros = split_group(scale_bits, DTYPE)
        nibbles = [unpack_int4(codes, scales, zeros, nibble) for nibble in (0, 1, 2, 3)]
    else:
        if IS_DIRECT:
            factors = [scale_bits.to(gl.int16).to(DTYPE, bitcast=True) for _ in (0, 1)]
        else:
            KIND: gl.constexpr = gl.uint8 if S.format == "mxfp4" else gl.int8
            factors = [unpacking_factors(decode_scales(scale_bits, i, KIND), DTYPE) for i in (0, 1)]
        nibbles = [unpack_fp4(codes, factors[nibble // 2], nibble) for nibble in (0, 1, 2, 3)]
    return gl.convert_layout(interleave(nibbles, 8), LAYOUT, assert_trivial=True)


@gluon.jit
def sum_codes(
    stages: Stages,
    first: gl.tensor,
    steps: gl.tensor,
    SLAB: gl.constexpr,
    SLABS: gl.constexpr,
    TOKENS: gl.constexpr,
    IS_NARROW: gl.constexpr,
    S: gl.constexpr,
) -> Any:
    """Consumes `steps` items from `first` on, and returns the sums of one or two slabs.

    Each is float32 [SLAB_ROWS, TOKENS], without the rows' own scales. A panel is unpacked while the
    one before it is being multiplied. `IS_NARROW` takes the older instruction, which is as fast for
    few tokens, and for which warps need not wait for one another.
    """
    NARROW: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    LAYOUT: gl.constexpr = NARROW if IS_NARROW else sums_layout(TOKENS)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    DTYPE: gl.constexpr = stages.ring.stages.dtype
    sums = [gl.zeros([SLAB_ROWS, TOKENS], gl.float32, LAYOUT) for _ in (0, 1)[:SLABS]]
    # If `first` were only a bound of this loop, Triton 3.6 would never advance it in the caller's.
    for step in range(steps):
        stage = wait_until_full(stages.ring, first + step)
        read = [_read_slab(stages, first + step, SLAB + i, OPERAND, S) for i in (0, 1)[:SLABS]]
        # The slabs take turns: each matmul takes the first sums, and puts its result last.
        pending = sums
        in_use: gl.tuple = ()
        for panel in gl.static_range(S.panels):
            tokens = tokens_of(stage, panel, TOKENS, S)
            if IS_NARROW:
                tokens = tokens.load(gl.DotOperandLayout(1, LAYOUT, 2))
            for i in gl.static_range(SLABS):
                weights = _unpack(read[i], panel, DTYPE, S)
                if IS_NARROW:
                    added = mma_v2(weights, tokens, pending[0])
                else:
                    added = warpgroup_mma(weights, tokens, pending[0], is_async=True)
                    if panel + i > 0:
                        # This frees the registers of the weights before these.
                        warpgroup_mma_wait(1, in_use)
                    in_use = (weights,)
                pending = pending[1:]
                pending += (added,)
        # ptxas would run every matmul alone if one were still running when the loop repeats.
        sums = pending if IS_NARROW else warpgroup_mma_wait(0, pending + in_use)[:-1]
        release_together(stages.ring, first + step)
    if S.format == "int4" and DTYPE.is_bf16():
        sums = [own * _INT4_SHORTFALL for own in sums]
    return [gl.convert_layout(own, sums_layout(TOKENS)) for own in sums]
