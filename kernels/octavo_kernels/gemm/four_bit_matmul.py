"""The matmul of a 4-bit weight with 16-bit tokens on Hopper: a persistent Gluon kernel.

A piece of *work* is a tile of tokens, a block of outputs and one split of the inputs. Three warps
copy its codes, scales and tokens into a ring in shared memory, by TMA. The first codes are copied
while the previous kernel still runs. Each consumer unpacks its slabs into registers and multiplies
them (see `four_bit_sums`).

With a gated activation, each 16 rows of a slab are eight gates and then their eight ups, so that a
thread has both.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.elementwise.activation import apply_activation
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm.four_bit_plans import Plan
from octavo_kernels.gemm.four_bit_sums import PANEL_INPUTS, sum_codes
from octavo_kernels.gemm.hopper_sums import SLAB_ROWS, Stages, sums_layout
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, QuantizedWeight
from octavo_kernels.gemm.tiles import add_splits
from octavo_kernels.runtime.hardware import count_sms, is_hopper
from octavo_kernels.runtime.overlap import await_inputs, await_inputs_alone, early_launch
from octavo_kernels.runtime.pipeline import make_ring, reinterpret, tma_load, wait_until_empty

# An SM has this many registers for each thread of a warpgroup.
_REGISTERS = 512
_LOADER_REGISTERS = gl.constexpr(32)
# This much shared memory is free once the barriers have theirs, and each consumer needs this much
# of it for its results on their way out.
_SHARED_BYTES, _RESULT_BYTES = 227 * 1024 - 512, 2048
# Work goes through this many tiles of tokens before it moves on to the next outputs.
_BAND = gl.constexpr(16)
# This many weights are asked for before the previous kernel ends. The first tokens would have to
# queue behind any more.
_EARLY_WEIGHTS = 1 << 16


@dataclass(frozen=True)
class _Constants:
    """The kernel's compile-time constants. `Stages` explains those that size its buffers."""

    format: gl.constexpr
    kind: gl.constexpr  # of the activation, or "" if there is none
    tile_tokens: gl.constexpr
    slabs: gl.constexpr
    own_slabs: gl.constexpr  # of each consumer
    stages: gl.constexpr
    panels: gl.constexpr
    scale_words: gl.constexpr
    word_inputs: gl.constexpr  # the inputs that one stored word of scales serves
    consumer_registers: gl.constexpr
    early_stages: gl.constexpr


@gluon.constexpr_function
def _constants(values: Any) -> _Constants:
    return _Constants(*map(gl.constexpr, values))


class _Shape(NamedTuple):
    num_tokens: gl.tensor
    width: gl.tensor  # of the result
    blocks: gl.tensor  # of outputs
    steps: gl.tensor  # the stages that a whole row passes through
    splits: gl.tensor


class _Work(NamedTuple):
    half_tiles: gl.tuple  # the first token of each half of the tile
    first_slab: gl.tensor
    split: gl.tensor
    start: gl.tensor  # the first step
    steps: gl.tensor


@gluon.jit
def _count_work(shape: _Shape, S: gl.constexpr) -> gl.tensor:
    return gl.cdiv(shape.num_tokens, S.tile_tokens) * shape.blocks * shape.splits


@gluon.jit
def _locate(number: gl.tensor, shape: _Shape, S: gl.constexpr) -> _Work:
    HALF: gl.constexpr = S.tile_tokens // 2
    tile, split = number // shape.splits, number % shape.splits
    band_start = tile // (_BAND * shape.blocks) * _BAND
    height = gl.minimum(gl.cdiv(shape.num_tokens, S.tile_tokens) - band_start, _BAND)
    tile -= band_start * shape.blocks
    # TMA is slow to fill in rows past the end, so a half there moves back and repeats some tokens.
    first_token, last = (band_start + tile % height) * S.tile_tokens, shape.num_tokens - HALF
    halves = [gl.maximum(gl.minimum(first_token + half * HALF, last), 0) for half in (0, 1)]
    start, end = split * shape.steps // shape.splits, (split + 1) * shape.steps // shape.splits
    return _Work(halves, tile // height * S.slabs, split, start, end - start)


@gluon.jit
def _place_of(
    work: _Work, step: gl.tensor, BOX: gl.constexpr, OPERAND: gl.constexpr, S: gl.constexpr
) -> Any:
    """Returns the coordinates of one of the boxes that TMA copies for a step."""
    first, sixteens = step * S.panels * PANEL_INPUTS, (work.first_slab + BOX % S.slabs) * 4
    if OPERAND == "tokens":
        return [work.half_tiles[BOX % 2], first + BOX // 2 * PANEL_INPUTS]
    elif OPERAND == "codes":
        return [sixteens, 0, 0, first // 4]
    else:
        first += BOX // S.slabs * (S.panels * PANEL_INPUTS // S.scale_words)
        return [first // S.word_inputs, sixteens, 0, 0]


@gluon.jit
def _load(
    source: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    stages: Stages,
    shape: _Shape,
    OPERAND: gl.constexpr,
    BOXES: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Copies one operand of every stage, which is `BOXES` boxes, into its buffer."""
    SHAPE: gl.constexpr = [S.stages * BOXES] + source.block_shape  # noqa: RUF005
    boxes = reinterpret(buffer, source.dtype, SHAPE, source.layout)
    item = 0
    for number in range(gl.program_id(0), _count_work(shape, S), gl.num_programs(0)):
        work = _locate(number, shape, S)
        for step in range(work.steps):
            if OPERAND == "tokens":
                await_inputs()
            elif item == S.early_stages:
                await_inputs_alone()
            stage = wait_until_empty(stages.ring, item)
            full = stages.ring.full.index(stage)
            mbarrier.expect(full, BOXES * source.block_type.nbytes)
            for box in gl.static_range(BOXES):
                place = _place_of(work, work.start + step, box, OPERAND, S)
                tma_load(source, place, full, boxes.index(stage * BOXES + box))
            item += 1


@gluon.jit
def _slab_rows(slab: gl.tensor, width: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns a slab's rows of the weight. Those past the last one repeat it."""
    lanes = gl.arange(0, SLAB_ROWS, gl.SliceLayout(1, sums_layout(S.tile_tokens)))
    if S.kind == "":
        rows = gl.minimum(slab * SLAB_ROWS + lanes, width - 1)
    else:
        columns = slab * (SLAB_ROWS // 2) + lanes // 16 * 8 + lanes % 8
        rows = gl.minimum(columns, width - 1) + lanes // 8 % 2 * width
    return rows


@gluon.jit
def _halve(y: gl.tensor) -> Any:
    return gl.split(y.reshape([2, y.shape[0] // 2, y.shape[1]]).permute(1, 2, 0))


@gluon.jit
def _store_rows(
    y: gl.tensor, y_ptr: gl.tensor, tokens: gl.tensor, slab: gl.tensor, shape: _Shape
) -> None:
    """Stores a slab's results, [tokens, columns]. `tokens` are the first of each half."""
    TOKENS: gl.constexpr = y.shape[0]
    COLUMNS: gl.constexpr = y.shape[1]
    if TOKENS > 32:
        # Results go through shared memory in pieces, so that the ring can have nearly all of it.
        halves = _halve(y)
        for half in gl.static_range(2):
            quarters = (tokens[half], tokens[half] + TOKENS // 4)
            _store_rows(halves[half], y_ptr, quarters, slab, shape)
    else:
        if y.dtype != gl.float32:
            LANES: gl.constexpr = [256 // COLUMNS, COLUMNS // 8]
            y = gl.convert_layout(y, gl.BlockedLayout([1, 8], LANES, [4, 1], [1, 0]))
        lanes = gl.arange(0, TOKENS, gl.SliceLayout(1, y.type.layout))[:, None]
        rows = lanes + gl.where(lanes < TOKENS // 2, tokens[0], tokens[1] - TOKENS // 2)
        columns = slab * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, y.type.layout))[None, :]
        # The rounding tells the compiler that rows are aligned for its widest stores.
        width = shape.width // 8 * 8
        is_inside = (rows < shape.num_tokens) & (columns < width)
        gl.store(y_ptr + rows.to(gl.int64) * width + columns, y, mask=is_inside)


@gluon.jit
def _consume(
    y_ptr: gl.tensor,
    sums_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    stages: Stages,
    shape: _Shape,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
) -> None:
    SLAB: gl.constexpr = CONSUMER * S.own_slabs
    item = 0
    for number in range(gl.program_id(0), _count_work(shape, S), gl.num_programs(0)):
        work = _locate(number, shape, S)
        slabs = [work.first_slab + SLAB + i for i in (0, 1)[: S.own_slabs]]
        rows = [_slab_rows(slab, shape.width, S) for slab in slabs]
        scales = [gl.load(scales_ptr + own) for own in rows]
        if bias_ptr is not None:
            biases = [gl.load(bias_ptr + own, mask=work.split == 0, other=0.0) for own in rows]
        sums = sum_codes(stages, item, work.steps, SLAB, S.own_slabs, S.tile_tokens, False, S)
        item += work.steps
        for i in gl.static_range(S.own_slabs):
            y, slab = sums[i] * scales[i][:, None], slabs[i]
            if bias_ptr is not None:
                y += biases[i].to(gl.float32)[:, None]
            if S.kind != "":
                gate, up = gl.split(y.reshape([4, 2, 8, S.tile_tokens]).permute(0, 2, 3, 1))
                y = apply_activation(gate, up, S.kind, 1.0, 0.0).reshape([32, S.tile_tokens])
            y = y.permute(1, 0)
            if S.kind != "" or shape.splits == 1:
                _store_rows(y.to(y_ptr.dtype.element_ty), y_ptr, work.half_tiles, slab, shape)
            else:
                own_ptr = sums_ptr + work.split * shape.num_tokens * shape.width
                _store_rows(y, own_ptr, work.half_tiles, slab, shape)


@gluon.jit(do_not_specialize=["num_tokens", "width", "blocks", "steps", "splits"])
def _four_bit_matmul_kernel(
    tokens: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    words: tma.tensor_descriptor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    y_ptr: gl.tensor,
    sums_ptr: gl.tensor,
    num_tokens: gl.tensor,
    width: gl.tensor,
    blocks: gl.tensor,
    steps: gl.tensor,
    splits: gl.tensor,
    CONSTANTS: gl.constexpr,
) -> None:
    S: gl.constexpr = _constants(CONSTANTS)
    CONSUMERS: gl.constexpr = S.slabs // S.own_slabs
    TOKENS: gl.constexpr = [S.stages, S.panels * S.tile_tokens, PANEL_INPUTS]
    ring = make_ring(gl.allocate_shared_memory(tokens.dtype, TOKENS, tokens.layout), 3, CONSUMERS)
    SLABS: gl.constexpr = [S.stages * S.slabs, SLAB_ROWS, codes.block_shape[3]]
    slabs = gl.allocate_shared_memory(gl.int16, SLABS, gl.NVMMASharedLayout(2 * SLABS[2], 16))
    WORDS: gl.constexpr = [S.stages * S.scale_words * S.slabs, SLAB_ROWS]
    scales = gl.allocate_shared_memory(gl.int32, WORDS, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    stages = Stages(ring, slabs, scales, scales)
    shape = _Shape(num_tokens, width, blocks, steps, splits)
    # The first role runs on the launch's own four warps. Consumers that are not needed are cut off.
    gl.warp_specialize(
        (
            (_consume, (y_ptr, sums_ptr, scales_ptr, bias_ptr, stages, shape, 0, S)),
            (_load, (codes, slabs, stages, shape, "codes", S.slabs, S)),
            (_load, (words, scales, stages, shape, "scales", S.scale_words * S.slabs, S)),
            (_load, (tokens, ring.stages, stages, shape, "tokens", 2 * S.panels, S)),
            (_consume, (y_ptr, sums_ptr, scales_ptr, bias_ptr, stages, shape, 1, S)),
            (_consume, (y_ptr, sums_ptr, scales_ptr, bias_ptr, stages, shape, 2, S)),
            (_consume, (y_ptr, sums_ptr, scales_ptr, bias_ptr, stages, shape, 3, S)),
        )[: CONSUMERS + 3],
        [1, 1, 1] + [4] * (CONSUMERS - 1),
        [_LOADER_REGISTERS] * 3 + [S.consumer_registers] * (CONSUMERS - 1),
    )


def supports(x: Tensor, weight: QuantizedWeight) -> bool:
    """Returns whether the card and format are this kernel's, and TMA can copy every operand."""
    return (
        is_hopper(x.device)
        and x.dtype != torch.float32
        and weight.four_bit_format is not None
        and weight.num_inputs % 8 == 0
        and len(weight.values) % 16 == 0
    )


def _weight_descriptors(
    weight: QuantizedWeight, is_gated: bool, columns: int
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Returns descriptors whose boxes are a slab's codes, and one word of its scales.

    A row's coordinates are its sixteen, its half of those sixteen, and its place in that half.
    """
    assert weight.groups is not None
    num_outputs, row = weight.values.shape
    shape, strides = [num_outputs // 16, 2, 8], [8, num_outputs // 2, 1] if is_gated else [16, 8, 1]
    codes = TensorDescriptor(
        weight.values, [*shape, row], [*(it * row for it in strides), 1], [4, 2, 8, columns],
        gl.NVMMASharedLayout(2 * columns, 16, rank=4),
    )  # fmt: skip
    words = TensorDescriptor(
        weight.groups.view(torch.int32), [len(weight.groups), *shape], [num_outputs, *strides],
        [1, 4, 2, 8], gl.NVMMASharedLayout(0, 32, rank=4),
    )  # fmt: skip
    return codes, words


def four_bit_matmul(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    activation: Activation | None = None,
) -> None:
    """An activation is SwiGLU or GeGLU, and needs a plan with no splits."""
    tile, splits = plan
    word_inputs = weight.group_inputs * (4 if weight.is_fp4 else 1)
    scale_words = tile.inputs // min(word_inputs, BLOCK_INPUTS)
    row_bytes = tile.inputs // 2 + 4 * scale_words
    stage_bytes = tile.outputs * row_bytes + tile.tokens * tile.inputs * x.itemsize
    warpgroups = tile.consumers + 1  # The loaders make one.
    registers = _REGISTERS // warpgroups // 8 * 8
    spare_registers = registers * warpgroups - _LOADER_REGISTERS.value
    slabs = tile.outputs // SLAB_ROWS.value
    constants = _Constants(
        format=weight.four_bit_format,
        kind=activation.kind if activation else "",
        tile_tokens=tile.tokens,
        slabs=slabs,
        own_slabs=slabs // tile.consumers,
        stages=(_SHARED_BYTES - tile.consumers * _RESULT_BYTES) // stage_bytes,
        panels=tile.inputs // PANEL_INPUTS.value,
        scale_words=scale_words,
        word_inputs=word_inputs,
        consumer_registers=spare_registers // tile.consumers // 8 * 8,
        early_stages=_EARLY_WEIGHTS // (tile.inputs * tile.outputs),
    )
    box, layout = [tile.tokens // 2, PANEL_INPUTS.value], gl.NVMMASharedLayout(128, 16)
    blocks = -(-len(weight.values) // tile.outputs)
    # Without splits the kernel never writes the sums, so any float32 tensor stands in for them.
    sums = out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else weight.scales
    num_work = -(-len(x) // tile.tokens) * blocks * splits
    _four_bit_matmul_kernel[(min(num_work, count_sms(x.device)),)](
        TensorDescriptor.from_tensor(x, box, layout),
        *_weight_descriptors(weight, activation is not None, tile.inputs // weight.packing),
        weight.scales,
        bias,
        out,
        sums,
        *out.shape,
        blocks,
        -(-weight.num_inputs // tile.inputs),
        splits,
        tuple(vars(constants).values()),
        maxnreg=registers,
        num_warps=4,
        **early_launch(x.device),
    )
    if splits > 1:
        add_splits(sums, out)
