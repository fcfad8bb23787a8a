"""Decodes MXFP4 and NVFP4 weights inside the kernels. Only Blackwell has instructions for them.

`groups_ptr` is a weight's `groups`, whose type tells the two formats apart.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# `fp4_bytes` returns twice a value plus this, so that no byte is negative.
FP4_BYTE_OFFSET = tl.constexpr(12)


@triton.constexpr_function
def is_fp4(groups_ptr_type: object) -> bool:
    return isinstance(groups_ptr_type, tl.pointer_type) and groups_ptr_type.element_ty.is_int()


@triton.jit
def load_run_scales(
    groups_ptr: tl.tensor, runs: tl.tensor, rows: tl.tensor, num_rows: int
) -> tl.tensor:
    """Returns an int32 whose low byte is a run's MXFP4 scale, or whose low two are its NVFP4 ones.

    Whole words are loaded, since a loop cannot prefetch fewer than four bytes.
    """
    WORD_RUNS: tl.constexpr = 4 if groups_ptr.dtype.element_ty == tl.uint8 else 2
    words_ptr = groups_ptr.to(tl.pointer_type(tl.int32))
    words = tl.load(words_ptr + (runs // WORD_RUNS * num_rows + rows))
    return words >> runs % WORD_RUNS * (32 // WORD_RUNS)


@triton.jit
def load_block_scales(
    groups_ptr: tl.tensor, block: int, rows: tl.tensor, num_rows: int
) -> tl.tuple:
    """Returns what `load_run_scales` would for each of a block's four runs."""
    words_ptr = groups_ptr.to(tl.pointer_type(tl.int32))
    if groups_ptr.dtype.element_ty == tl.uint8:
        first = tl.load(words_ptr + (block * num_rows + rows))
        return first, first >> 8, first >> 16, first >> 24
    else:
        first = tl.load(words_ptr + (2 * block * num_rows + rows))
        third = tl.load(words_ptr + ((2 * block + 1) * num_rows + rows))
        return first, first >> 16, third, third >> 16


@triton.jit
def decode_scales(bits: tl.tensor, half: int, KIND: tl.constexpr) -> tl.tensor:
    """Returns the float32 scale of one half of a run. `KIND` is the element type of `groups`."""
    if KIND.is_uint8():
        scales = ((bits & 255) << 23).to(tl.float32, bitcast=True)
    else:
        # A float16 with an FP8 number's exponent and fraction bits is 1/256 of that number.
        as_half = ((bits >> 8 * half & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        scales = as_half.to(tl.float32)
    return scales


@triton.jit
def decode_fp4(codes: tl.tensor) -> tl.tensor:
    """Returns the float32 value of the low four bits of each integer."""
    bits = (codes & 8) << 12 | (codes & 7) << 9
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.constexpr_function
def _spreading_ptx(nibble: int, is_bfloat16: bool) -> str:
    """Returns PTX that makes floats of two codes at once, with no conversion instruction.

    A code's sign becomes the float's, and its other bits straddle the float's exponent and
    fraction. That gives its value times 2 ** -126 in bfloat16, or 2 ** -14 in float16.
    """
    if is_bfloat16:
        # Both codes of a byte are spread out together, and ptxas does that only once. The upper one
        # is then in place, and the lower one is four bits short of it.
        is_high_byte, is_upper = divmod(nibble, 2)
        spread = f"""{"shr.b32 pair, $1, 6" if is_high_byte else "shl.b32 pair, $1, 2"};
            shl.b32 sign, $1, {0 if is_high_byte else 8};
            lop3.b32 pair, sign, 0x88008800, pair, 0xe2;
            shl.b32 pair, pair, {0 if is_upper else 4};
            and.b32 pair, pair, 0x81c081c0;"""
    else:
        spread = f"""shl.b32 sign, $1, {12 - 4 * nibble}; shr.b32 pair, sign, 3;
            and.b32 pair, pair, 0x0e000e00; lop3.b32 pair, sign, 0x80008000, pair, 0xea;"""
    return f"{{.reg .b32 pair, sign; {spread} mov.b32 $0, pair;}}"


@triton.constexpr_function
def _multiplying_ptx(is_bfloat16: bool) -> str:
    kind = "bf16x2" if is_bfloat16 else "f16x2"
    return f"{{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.{kind} $0, $1, $2, zero;}}"


@triton.jit
def multiply_in_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies 16-bit floats two to an instruction, from Ampere on."""
    PTX: tl.constexpr = _multiplying_ptx(a.dtype.is_bf16())
    return tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], a.dtype, is_pure=True, pack=2)


@triton.jit
def spread_fp4(words: tl.tensor, DTYPE: tl.constexpr, NIBBLE: tl.constexpr) -> tl.tensor:
    """Returns one nibble of each int16 word as its value over `unpacking_factors` of 1."""
    PTX: tl.constexpr = _spreading_ptx(NIBBLE, DTYPE.is_bf16())
    bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def unpacking_factors(scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Turns float32 scales into the 16-bit factors that `unpack_fp4` takes."""
    return (scales * (2.0**126 if DTYPE.is_bf16() else 2.0**14)).to(DTYPE)


@triton.jit
def unpack_fp4(words: tl.tensor, factors: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """Returns one nibble of each int16 word as a scaled weight, in the type of `factors`."""
    IS_BFLOAT16: tl.constexpr = factors.dtype == tl.bfloat16
    if cuda_capability_geq(8):
        weights = multiply_in_pairs(spread_fp4(words, factors.dtype, NIBBLE), factors)
    else:
        scales = factors.to(tl.float32) * (2.0**-126 if IS_BFLOAT16 else 2.0**-14)
        weights = (decode_fp4(words.to(tl.int32) >> 4 * NIBBLE) * scales).to(factors.dtype)
    return weights


@triton.jit
def fp4_bytes(codes: tl.tensor) -> tl.tensor:
    """Turns the four low nibbles of each int32 into bytes of twice their value plus the offset."""
    if cuda_capability_geq(7):
        # `prmt` looks each nibble up in a table of bytes, and gives 0 if its top bit is set. So one
        # look-up finds the positive values, and another the negative ones. Half of each table is
        # multiplied by a 1 that ptxas cannot foresee, or it would load that half for every use.
        one = tl.inline_asm_elementwise(
            "{mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;}", "=r", [], tl.int32, is_pure=True, pack=1
        )
        offset = tl.inline_asm_elementwise(
            """{
            .reg .b32 positive, negative;
            prmt.b32 positive, $2, 0x18141210, $1;
            xor.b32 negative, $1, 0x8888;
            prmt.b32 negative, $3, 0x00040608, negative;
            add.u32 $0, positive, negative;
            }""",
            "=r,r,r,r",
            [codes, one * 0x0F0E0D0C, one * 0x090A0B0C],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        offset = tl.full(codes.shape, FP4_BYTE_OFFSET * 0x01010101, tl.int32)
        for nibble in tl.static_range(4):
            offset += (2 * decode_fp4(codes >> 4 * nibble)).to(tl.int32) << 8 * nibble
    return offset
