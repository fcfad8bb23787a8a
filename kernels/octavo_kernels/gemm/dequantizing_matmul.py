"""The matmul of a quantised weight with up to a few hundred 16-bit tokens, on the tensor cores.

The weight is the left operand, which the tensor cores take from registers. It is dequantised on
its way there from shared memory, and is never written out.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.gemm.dequantize import RUN, load_group
from octavo_kernels.gemm.fp4 import (
    decode_scales,
    is_fp4,
    load_block_scales,
    multiply_in_pairs,
    unpack_fp4,
    unpacking_factors,
)
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, QuantizedWeight
from octavo_kernels.gemm.tiles import (
    Tile,
    add_splits,
    load_tile,
    room_for_sums,
    store_sums,
    tile_source,
)
from octavo_kernels.runtime.overlap import (
    await_inputs_alone,
    compiles_for_hopper,
    early_launch,
    launch_dependents_if,
)

# One `tl.dot` takes a block of four runs of inputs.
_BLOCK = tl.constexpr(BLOCK_INPUTS)
# Later kernels may start once a program has only this many inputs left to load.
_LEAD_INPUTS = tl.constexpr(768)


@triton.constexpr_function
def _centring_ptx(nibble: int, is_bfloat16: bool) -> str:
    """Returns PTX that makes floats of two 4-bit values at once, with no conversion instruction.

    A nibble placed in the low bits of the bfloat16 128 or the float16 1024 is added to that number.
    """
    kind, base, one = ("bf16x2", "4300", "3f80") if is_bfloat16 else ("f16x2", "6400", "3c00")
    return f"""{{
        .reg .b32 pair, one;
        mov.b32 one, 0x{one}{one};
        shr.b32 pair, $1, {4 * nibble};
        lop3.b32 pair, pair, 0x000f000f, 0x{base}{base}, 0xea;
        fma.rn.{kind} $0, pair, one, $2;
    }}"""


@triton.jit
def centre_int4(words: tl.tensor, zeros: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """Returns one nibble of each int16 word less its zero, from Ampere on."""
    offsets = ((-128.0 if zeros.dtype.is_bf16() else -1024.0) - zeros).to(zeros.dtype)
    PTX: tl.constexpr = _centring_ptx(NIBBLE, zeros.dtype.is_bf16())
    operands = [words, offsets]
    return tl.inline_asm_elementwise(PTX, "=r,r,r", operands, zeros.dtype, is_pure=True, pack=2)


@triton.jit
def unpack_int4(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, NIBBLE: tl.constexpr
) -> tl.tensor:
    if cuda_capability_geq(8):
        values = multiply_in_pairs(centre_int4(words, zeros, NIBBLE), scales)
    else:
        values = ((words >> 4 * NIBBLE & 15).to(scales.dtype) - zeros) * scales
    return values


@triton.jit
def interleave(parts: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """Takes `WIDTH` columns from each of four tiles in turn. From 8 up, this moves no data."""
    ROWS: tl.constexpr = parts[0].shape[0]
    COLUMNS: tl.constexpr = parts[0].shape[1]
    joined = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    joined = joined.reshape(ROWS, COLUMNS // WIDTH, WIDTH, 4)
    return joined.permute(0, 1, 3, 2).reshape(ROWS, 4 * COLUMNS)


@triton.jit
def _load_groups(
    groups_ptr: tl.tensor,
    rows: tl.tensor,
    first: int,
    num_outputs: int,
    num_inputs: int,
    GROUP: tl.constexpr,
    RUN_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads a block's scales and zeros, shaped to go with its values as they are stored."""
    if GROUP % _BLOCK.value == 0:
        group = tl.minimum(first, num_inputs - 1) // GROUP
        scales, zeros = load_group(groups_ptr, group * num_outputs + rows)
    else:
        groups = [tl.minimum(first + run * RUN, num_inputs - 1) // GROUP for run in (0, 1, 2, 3)]
        pairs = [load_group(groups_ptr, group * num_outputs + rows) for group in groups]
        SHAPE: tl.constexpr = (rows.shape[0], RUN_COLUMNS)
        scales = interleave([pair[0].broadcast_to(SHAPE) for pair in pairs], RUN_COLUMNS)
        zeros = interleave([pair[1].broadcast_to(SHAPE) for pair in pairs], RUN_COLUMNS)
    return scales, zeros


@triton.jit
def _fp4_factors(
    run_scales: tl.tuple, HALF: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the factors for one half of each run, shaped like the block's words."""
    runs = [unpacking_factors(decode_scales(bits, HALF, KIND), DTYPE) for bits in run_scales]
    return interleave([run.broadcast_to(run.shape[0], 8) for run in runs], 8)


@triton.jit
def _dequantize_fp4(
    words: tl.tensor, run_scales: tl.tuple, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Dequantises a block of FP4 `words`, given what `load_block_scales` returns."""
    halves = [_fp4_factors(run_scales, half, KIND, DTYPE) for half in (0, 1)]
    return interleave([unpack_fp4(words, halves[n // 2], n) for n in (0, 1, 2, 3)], 8)


@triton.jit
def _dequantize_bytes(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype != tl.int8:
        values = values.to(tl.float32)  # The direct way from FP8 to bfloat16 is slower.
    return values.to(DTYPE)


@triton.jit
def dequantize_block(
    values: tl.tensor,
    groups_ptr: tl.tensor,
    rows: tl.tensor,
    first: int,
    num_outputs: int,
    num_inputs: int,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Turns stored values into 16-bit weights, [rows, BLOCK_INPUTS], without the rows' own scales.

    `first` is the block's first input. The weight's `dequantizes_by_block` must be true.
    """
    if groups_ptr is None:
        weights = _dequantize_bytes(values, DTYPE)
    elif is_fp4(groups_ptr.dtype):
        block = tl.minimum(first, num_inputs - 1) // _BLOCK
        run_scales = load_block_scales(groups_ptr, block, rows, num_outputs)
        weights = _dequantize_fp4(values, run_scales, groups_ptr.dtype.element_ty, DTYPE)
    else:
        scales, zeros = _load_groups(
            groups_ptr, rows, first, num_outputs, num_inputs, GROUP, values.shape[1] // 4
        )
        if values.dtype == tl.int16:
            weights = interleave([unpack_int4(values, scales, zeros, n) for n in (0, 1, 2, 3)], 8)
        else:
            weights = (_dequantize_bytes(values, DTYPE) - zeros) * scales
    return weights


@triton.jit
def finish_dot(y: tl.tensor) -> tl.tensor:
    """Waits for a `tl.dot` whose left operand is in registers, by using its result.

    On Hopper, Triton 3.6 would let it run into the next iteration, which overwrites that operand.
    """
    if compiles_for_hopper():
        y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [y], y.dtype, is_pure=True, pack=1)
    return y


@triton.jit(do_not_specialize=["num_tokens"])
def _dequantizing_matmul_kernel(
    x_tiles: tl.tensor,
    value_tiles: tl.tensor,
    groups_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    num_inputs: int,
    split_inputs: int,
    GROUP: tl.constexpr,
    PACKING: tl.constexpr,  # inputs in each stored value
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = _BLOCK // PACKING
    DTYPE: tl.constexpr = x_tiles.dtype.element_ty if x_tiles.dtype.is_ptr() else x_tiles.dtype
    num_columns = tl.cdiv(num_inputs, PACKING)
    first_token, first_output = tl.program_id(0) * TILE_TOKENS, tl.program_id(1) * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
    rows = tl.minimum(outputs, num_outputs - 1)
    split = tl.program_id(2)
    start, end = split * split_inputs // _BLOCK, (split + 1) * split_inputs // _BLOCK
    await_inputs_alone()
    y = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    for first_block in range(start, end, TILE_BLOCKS):
        for block in tl.static_range(TILE_BLOCKS):
            first = (first_block + block) * _BLOCK
            column = (first_block + block) * COLUMNS
            values = load_tile(
                value_tiles, first_output, column, num_outputs, num_columns, TILE_OUTPUTS, COLUMNS
            )
            weight = dequantize_block(
                values, groups_ptr, rows, first, num_outputs, num_inputs, GROUP, DTYPE
            )
            x = load_tile(x_tiles, first_token, first, num_tokens, num_inputs, TILE_TOKENS, _BLOCK)
            y = finish_dot(tl.dot(weight, x.T, y))
        launch_dependents_if((end - first_block) * _BLOCK <= _LEAD_INPUTS)
    y *= tl.load(scales_ptr + rows)
    tokens = first_token + tl.arange(0, TILE_TOKENS)[None, :]
    store_sums(y, bias_ptr, sums_ptr, split, outputs, tokens, num_outputs, num_tokens)


def dequantizing_matmul(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, tile: Tile, splits: int
) -> None:
    """The weight must dequantise by block, and each row of `x` be a multiple of 16 bytes."""
    num_tokens, num_outputs = out.shape
    sums = room_for_sums(out, splits)
    grid = -(-num_tokens // tile.tokens), -(-num_outputs // tile.outputs), splits
    _dequantizing_matmul_kernel[grid](
        tile_source(x, tile.tokens, BLOCK_INPUTS),
        tile_source(weight.values, tile.outputs, BLOCK_INPUTS // weight.packing),
        weight.groups,
        weight.scales,
        bias,
        sums,
        num_tokens,
        num_outputs,
        weight.num_inputs,
        -(-weight.num_inputs // (splits * tile.inputs)) * tile.inputs,
        weight.group_inputs,
        weight.packing,
        tile.tokens,
        tile.outputs,
        tile.inputs // BLOCK_INPUTS,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **early_launch(x.device),
    )
    add_splits(sums, out)
