"""The grouped matmul on Hopper: a persistent, warp-specialised Gluon kernel.

A piece of *work* is a tile of one expert's pairs and a block of its outputs. A program's warps have
these roles:

- The scheduler takes the next piece from a counter, since pieces differ in cost.
- The weight loader copies the weights into a ring in shared memory, by TMA.
- The gatherer copies the pairs' inputs, and all scales, into the same ring.
- Each consumer multiplies two slabs of weight rows (see `gemm.hopper_sums`), and stores the result.
  For a gated activation one slab has the gates and the other their ups.

No sum crosses programs, so results do not depend on which program takes which piece.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.gemm.hopper_sums import (
    PANEL_BYTES,
    SLAB_ROWS,
    Stages,
    slab_of,
    sum_slabs,
    sums_layout,
)
from octavo_kernels.gemm.quantize_tokens import quantize_token_groups
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, FP8_BLOCK
from octavo_kernels.moe.activation import apply_activation, is_gated, operand_row
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.operand import Operand
from octavo_kernels.moe.portable_grouped import place_work
from octavo_kernels.moe.tiles import SortedRouting
from octavo_kernels.runtime.hardware import count_sms, is_hopper
from octavo_kernels.runtime.overlap import await_inputs, await_inputs_alone, early_launch
from octavo_kernels.runtime.pipeline import (
    Ring,
    async_load,
    make_ring,
    release_together,
    tma_load,
    wait_until_empty,
    wait_until_full,
)

_GATHER_WARPS = gl.constexpr(2)
_QUEUED = gl.constexpr(2)
_BLOCK = gl.constexpr(BLOCK_INPUTS)
_FP8_BLOCK = gl.constexpr(FP8_BLOCK)
_SHARED_BYTES_PER_SM = 228 << 10
# An SM has this many registers for each thread of a warpgroup.
_REGISTERS = 512


class _Plan(NamedTuple):
    programs_per_sm: int
    consumers: int
    panels: int
    stages: int
    min_tokens: int  # A tile with few pairs is multiplied at half its size, down to this.
    lag: int = 0
    mode: int = 0


@dataclass(frozen=True)
class _Constants:
    format: gl.constexpr  # "plain", "fp8" (in blocks), "mxfp4", "nvfp4" or "int4"
    rows: gl.constexpr  # of all the experts together
    outputs: gl.constexpr  # of one expert
    width: gl.constexpr  # of the result
    inputs: gl.constexpr
    group: gl.constexpr
    pairs_per_input: gl.constexpr
    kind: gl.constexpr
    slope: gl.constexpr
    limit: gl.constexpr
    is_routing_ready: gl.constexpr
    tile_tokens: gl.constexpr
    min_tokens: gl.constexpr
    consumers: gl.constexpr
    slabs: gl.constexpr  # of a piece of work
    blocks: gl.constexpr  # the pieces of work that each tile makes
    steps: gl.constexpr  # the stages that a piece of work passes through
    stages: gl.constexpr
    panels: gl.constexpr
    weight_panels: gl.constexpr
    scale_words: gl.constexpr
    lag: gl.constexpr
    mode: gl.constexpr
    consumer_registers: gl.constexpr
    loader_registers: gl.constexpr


@gluon.constexpr_function
def _constants(values: Any) -> _Constants:
    return _Constants(*map(gl.constexpr, values))


class _Work(NamedTuple):
    expert: gl.tensor
    first: gl.tensor  # member
    count: gl.tensor  # of members, which is 0 once there is no more work
    block: gl.tensor


class _Sources(NamedTuple):
    x_ptr: gl.tensor
    x_scales_ptr: gl.tensor
    x_scales_stride: gl.tensor
    words_ptr: gl.tensor  # the weight's groups or block scales
    members_ptr: gl.tensor


@gluon.jit
def _publish(queue: Ring, turn: gl.tensor, work: _Work) -> None:
    fields = gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
    words = gl.where(fields == 0, work.expert, work.first)
    words = gl.where(fields < 2, words, gl.where(fields == 2, work.count, work.block))
    stage = wait_until_empty(queue, turn)
    queue.stages.index(stage).store(words)
    mbarrier.arrive(queue.full.index(stage))


@gluon.jit
def _receive(queue: Ring, turn: gl.tensor) -> _Work:
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    stage = wait_until_full(queue, turn)
    fields = [gl.sum(stage.slice(i, 1).load(LAYOUT), 0) for i in (0, 1, 2, 3)]
    return _Work(fields[0], fields[1], fields[2], fields[3])


@gluon.jit
def _schedule(tiles_ptr: gl.tensor, counters_ptr: gl.tensor, queue: Ring, S: gl.constexpr) -> None:
    if not S.is_routing_ready:
        # The next kernel starts only after this wait, so it finds the routing complete.
        await_inputs_alone()
    num_tiles = gl.load(counters_ptr)
    turn, number = 0, gl.program_id(0)
    while number < num_tiles * S.blocks:
        tile, block = place_work(number, num_tiles, S.blocks)
        ptr = tiles_ptr + tile * 4
        _publish(queue, turn, _Work(gl.load(ptr), gl.load(ptr + 1), gl.load(ptr + 2), block))
        turn += 1
        await_inputs()
        # Taking a piece only when there is room for it leaves it to other programs for longer.
        wait_until_empty(queue, turn)
        taken = gl.atomic_add(counters_ptr + 1, 1, sem="relaxed")
        # Each piece of work leads to one addition, so the last can reset the counter.
        gl.store(counters_ptr + 1, 0, mask=taken == num_tiles * S.blocks - 1)
        number = gl.num_programs(0) + taken
    await_inputs()
    nothing = gl.to_tensor(0)
    _publish(queue, turn, _Work(nothing, nothing, nothing, nothing))


@gluon.jit
def _first_column(work: _Work, slab: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Returns the first column of the result that a slab contributes to."""
    index = work.block * S.slabs + slab
    return (index // 2 if is_gated(S.kind) else index) * SLAB_ROWS


@gluon.jit
def _slab_rows(work: _Work, slab: gl.constexpr, LAYOUT: gl.constexpr, S: gl.constexpr) -> Any:
    """Returns a slab's rows of the weight. Those past the expert's last repeat it."""
    columns = _first_column(work, slab, S) + gl.arange(0, SLAB_ROWS, LAYOUT)
    rows = gl.minimum(columns, S.width - 1)
    if is_gated(S.kind):
        rows = operand_row(rows, slab % 2, S.width, S.kind)
    return work.expert * S.outputs + rows


@gluon.jit
def _load_weights(
    evens: tma.tensor_descriptor,
    odds: tma.tensor_descriptor,
    stages: Stages,
    queue: Ring,
    S: gl.constexpr,
) -> None:
    """The two descriptors serve alternate slabs."""
    COLUMNS: gl.constexpr = evens.block_shape[1]
    EXPERT_ROWS: gl.constexpr = S.width if S.kind == "clamped_swiglu" else S.outputs
    turn = 0
    work = _receive(queue, turn)
    while work.count > 0:
        release_together(queue, turn)
        for step in range(S.steps):
            item = turn * S.steps + step
            full = stages.ring.full.index(wait_until_empty(stages.ring, item))
            mbarrier.expect(full, S.weight_panels * S.slabs * evens.block_type.nbytes)
            for slab in gl.static_range(S.slabs):
                # A slab that is wholly past the end is read from where TMA supplies zeros.
                column = _first_column(work, slab, S)
                row = gl.where(column < S.width, work.expert * EXPERT_ROWS + column, S.rows)
                for panel in gl.static_range(S.weight_panels):
                    place = [row, (step * S.weight_panels + panel) * COLUMNS]
                    target = slab_of(stages.weights, item, panel, slab, S.weight_panels, S)
                    tma_load(odds if slab % 2 else evens, place, full, target)
        turn += 1
        work = _receive(queue, turn)


@gluon.jit
def _scale_word(rows: gl.tensor, word: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns where these rows' n-th word of scales is. Past the last input it repeats."""
    if S.format == "fp8":
        BLOCKS: gl.constexpr = S.inputs // _FP8_BLOCK
        places = rows // _FP8_BLOCK * BLOCKS + gl.minimum(word, BLOCKS - 1)
    elif S.format == "int4":
        first_input = gl.minimum(word * (S.panels * 64 // S.scale_words), S.inputs - 1)
        places = first_input // S.group * S.rows + rows
    else:
        WORDS: gl.constexpr = 1 if S.format == "mxfp4" else 2
        block = gl.minimum(word // WORDS, (S.inputs - 1) // _BLOCK)
        places = (block * S.rows + rows) * WORDS + word % WORDS
    return places


@gluon.jit
def _gather_tile(
    sources: _Sources,
    stages: Stages,
    work: _Work,
    first_item: gl.tensor,
    TOKENS: gl.constexpr,
    S: gl.constexpr,
) -> None:
    PANEL: gl.constexpr = stages.ring.stages.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, PANEL // 8], [4, 8], [_GATHER_WARPS, 1], [1, 0])
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [_GATHER_WARPS], [0])
    lanes = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))
    # Idle rows repeat the first pair, and store nothing.
    members = work.first + gl.where(lanes < work.count, lanes, 0)
    x_rows = gl.load(sources.members_ptr + members).to(gl.uint32) // S.pairs_per_input
    columns = gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))[None, :]
    x_ptrs = sources.x_ptr + x_rows.to(gl.int64)[:, None] * S.inputs + columns
    if S.format == "fp8":
        tokens = gl.arange(0, TOKENS, FLAT)
        pairs = gl.load(sources.members_ptr + work.first + gl.where(tokens < work.count, tokens, 0))
    await_inputs_alone()
    for step in range(S.steps):
        item = first_item + step
        stage = wait_until_empty(stages.ring, item)
        for panel in gl.static_range(S.panels):
            first = (step * S.panels + panel) * PANEL
            target = stages.ring.stages.index(stage).slice(panel * S.tile_tokens, TOKENS)
            if S.inputs % (S.panels * PANEL) == 0:
                async_load(target, x_ptrs + first)
            else:
                async_load(target, x_ptrs + first, mask=first + columns < S.inputs)
            if S.format == "fp8":
                group = gl.minimum(step * S.panels + panel, S.inputs // _FP8_BLOCK - 1)
                async_load(
                    stages.token_scales.index(stage * S.panels + panel).slice(0, TOKENS),
                    sources.x_scales_ptr
                    + group * sources.x_scales_stride
                    + pairs // S.pairs_per_input,
                )
        for slab in gl.static_range(S.slabs):
            for word in gl.static_range(S.scale_words):
                places = _scale_word(
                    _slab_rows(work, slab, FLAT, S), step * S.scale_words + word, S
                )
                words = slab_of(stages.scales, item, word, slab, S.scale_words, S)
                async_load(words, sources.words_ptr + places)
        async_copy.mbarrier_arrive(stages.ring.full.index(stage), increment_count=False)


@gluon.jit
def _is_best_size(count: gl.tensor, TOKENS: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return (count <= TOKENS) & (count > (0 if S.min_tokens == TOKENS else TOKENS // 2))


@gluon.jit
def _gather(sources: _Sources, stages: Stages, queue: Ring, S: gl.constexpr) -> None:
    turn = 0
    work = _receive(queue, turn)
    while work.count > 0:
        release_together(queue, turn)
        for halvings in gl.static_range((S.tile_tokens // S.min_tokens).bit_length()):
            if _is_best_size(work.count, S.tile_tokens >> halvings, S):
                _gather_tile(sources, stages, work, turn * S.steps, S.tile_tokens >> halvings, S)
        turn += 1
        work = _receive(queue, turn)


@gluon.jit
def _compute_tile(
    y_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    members_ptr: gl.tensor,
    stages: Stages,
    staging: gl.shared_memory_descriptor,
    work: _Work,
    first_item: gl.tensor,
    SLAB: gl.constexpr,
    TOKENS: gl.constexpr,
    S: gl.constexpr,
) -> None:
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(1, sums_layout(TOKENS, 32 if S.format == "fp8" else 16))
    lanes = gl.arange(0, TOKENS, gl.SliceLayout(1, STORED))
    pairs = gl.load(members_ptr + work.first + lanes, mask=lanes < work.count, other=-1)
    rows = [_slab_rows(work, SLAB + half, ROWS, S) for half in (0, 1)]
    if scales_ptr is not None:
        scales = [gl.load(scales_ptr + own) for own in rows]
    if bias_ptr is not None:
        biases = [gl.load(bias_ptr + own) for own in rows]
    sums = sum_slabs(stages, first_item, SLAB, TOKENS, S)
    if scales_ptr is not None:
        sums = [sums[half] * scales[half][:, None] for half in (0, 1)]
    if bias_ptr is not None:
        sums = [sums[half] + biases[half].to(gl.float32)[:, None] for half in (0, 1)]
    for half in gl.static_range(1 if is_gated(S.kind) else 0, 2):
        y = apply_activation(sums[0], sums[half], S.kind, S.slope, S.limit)
        y = y.to(y_ptr.dtype.element_ty).permute(1, 0)
        if S.mode == 3:
            own = staging.index(SLAB // 2).slice(0, TOKENS)
            own.store(y)
            y = own.load(STORED)
        else:
            y = gl.convert_layout(y, STORED)
        columns = gl.arange(0, SLAB_ROWS, gl.SliceLayout(0, STORED))[None, :]
        columns += _first_column(work, SLAB + half, S)
        y_ptrs = y_ptr + pairs.to(gl.int64)[:, None] * S.width + columns
        gl.store(y_ptrs, y, mask=(pairs >= 0)[:, None] & (columns < S.width))


@gluon.jit
def _consume(
    y_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    members_ptr: gl.tensor,
    stages: Stages,
    queue: Ring,
    staging: gl.shared_memory_descriptor,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
) -> None:
    turn = 0
    work = _receive(queue, turn)
    while work.count > 0:
        release_together(queue, turn)
        for halvings in gl.static_range((S.tile_tokens // S.min_tokens).bit_length()):
            if _is_best_size(work.count, S.tile_tokens >> halvings, S):
                _compute_tile(
                    y_ptr, scales_ptr, bias_ptr, members_ptr, stages, staging, work, turn * S.steps,
                    2 * CONSUMER, S.tile_tokens >> halvings, S,
                )  # fmt: skip
        turn += 1
        work = _receive(queue, turn)


@gluon.jit
def _allocate(DTYPE: gl.constexpr, weights: tma.tensor_descriptor, S: gl.constexpr) -> Stages:
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    TOKENS: gl.constexpr = [S.stages, S.panels * S.tile_tokens, 1024 // BITS]
    tokens = gl.allocate_shared_memory(DTYPE, TOKENS, gl.NVMMASharedLayout(128, BITS))
    SLABS: gl.constexpr = [S.stages * S.weight_panels * S.slabs, SLAB_ROWS, weights.block_shape[1]]
    slabs = gl.allocate_shared_memory(weights.dtype, SLABS, weights.layout)
    # A buffer that this format does not use is just another name for the slabs.
    scales, token_scales = slabs, slabs
    if S.scale_words > 0:
        WORDS: gl.constexpr = [S.stages * S.scale_words * S.slabs, SLAB_ROWS]
        scales = gl.allocate_shared_memory(gl.int32, WORDS, FLAT)
    if S.format == "fp8":
        GROUPS: gl.constexpr = [S.stages * S.panels, S.tile_tokens]
        token_scales = gl.allocate_shared_memory(gl.float32, GROUPS, FLAT)
    ring = make_ring(tokens, 1 + 32 * _GATHER_WARPS, S.slabs // 2)
    return Stages(ring, slabs, scales, token_scales)


@gluon.jit(do_not_specialize=["x_scales_stride"])
def _grouped_kernel(
    x_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    x_scales_stride: gl.tensor,
    evens: tma.tensor_descriptor,
    odds: tma.tensor_descriptor,
    words_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    y_ptr: gl.tensor,
    members_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    CONSTANTS: gl.constexpr,
) -> None:
    S: gl.constexpr = _constants(CONSTANTS)
    stages = _allocate(x_ptr.dtype.element_ty, evens, S)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    queue = gl.allocate_shared_memory(gl.int32, [_QUEUED, 4], FLAT)
    queue = make_ring(queue, 1, 2 + S.slabs // 2)
    staging = queue.stages
    if S.mode == 3:
        SHAPE: gl.constexpr = [S.consumers, S.tile_tokens, SLAB_ROWS]
        WIDE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
        staging = gl.allocate_shared_memory(y_ptr.dtype.element_ty, SHAPE, WIDE)
    words_ptr = words_ptr.to(gl.pointer_type(gl.int32))
    sources = _Sources(x_ptr, x_scales_ptr, x_scales_stride, words_ptr, members_ptr)
    # The first role runs on the launch's own four warps, with the registers that the others leave.
    if S.consumers == 1:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (y_ptr, scales_ptr, bias_ptr, members_ptr, stages, queue, staging, 0, S),
                ),
                (_gather, (sources, stages, queue, S)),
                (_load_weights, (evens, odds, stages, queue, S)),
                (_schedule, (tiles_ptr, counters_ptr, queue, S)),
            ],
            [_GATHER_WARPS, 1, 1],
            [S.loader_registers, S.loader_registers, S.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (y_ptr, scales_ptr, bias_ptr, members_ptr, stages, queue, staging, 0, S),
                ),
                (
                    _consume,
                    (y_ptr, scales_ptr, bias_ptr, members_ptr, stages, queue, staging, 1, S),
                ),
                (_gather, (sources, stages, queue, S)),
                (_load_weights, (evens, odds, stages, queue, S)),
                (_schedule, (tiles_ptr, counters_ptr, queue, S)),
            ],
            [4, _GATHER_WARPS, 1, 1],
            [S.consumer_registers, S.loader_registers, S.loader_registers, S.loader_registers],
        )


def _format_of(weight: Operand) -> str | None:
    if weight.scales is None:
        return "plain"
    if weight.block_scales is not None:
        return "fp8"
    if weight.is_fp4:
        return "mxfp4" if weight.group_inputs == 32 else "nvfp4"
    is_whole = weight.group_inputs in (32, 64) or weight.group_inputs % BLOCK_INPUTS == 0
    return "int4" if weight.packing == 4 and is_whole else None


def supports(x: Tensor, weight: Operand) -> bool:
    """Returns whether the card and format are this kernel's, and every row can be copied whole."""
    return (
        is_hopper(x.device)
        and x.dtype != torch.float32
        and _format_of(weight) is not None
        and x.shape[1] % 16 == 0
        and weight.num_outputs % 32 == 0
    )


def _choose_plan(form: str, tile_pairs: int) -> _Plan:
    if form in ("plain", "fp8"):
        if tile_pairs <= 32:
            return _Plan(1, 1, 2, 5, tile_pairs)
        return _Plan(1, 2, 1, 4, tile_pairs // 2, lag=1)
    if tile_pairs <= 32:
        return _Plan(3, 1, 2, 4, 16)
    return _Plan(2, 1, 2, 4, 16) if tile_pairs == 64 else _Plan(1, 2, 2, 4, 32)


def _slab_descriptors(
    values: Tensor, epilogue: Epilogue, width: int, columns: int
) -> list[TensorDescriptor]:
    """Returns descriptors for the even slabs and the odd ones, which take the same coordinates."""
    activation = epilogue.activation
    if activation and activation.is_interleaved:
        views = values[0::2], values[1::2]
    else:
        views = values, values[width if activation and activation.num_operands == 2 else 0 :]
    layout = gl.NVMMASharedLayout(columns * values.itemsize, 8 * values.itemsize)
    return [TensorDescriptor.from_tensor(it, [SLAB_ROWS.value, columns], layout) for it in views]


def hopper_grouped_matmul(
    x: Tensor,
    weight: Operand,
    routing: SortedRouting,
    epilogue: Epilogue,
    y: Tensor,
    is_routing_ready: bool,
) -> None:
    """`is_routing_ready` says that an earlier kernel has already waited for the routing."""
    form, num_inputs, width = _format_of(weight), x.shape[1], y.shape[1]
    assert form
    plan, pairs_per_input, x_scales = _choose_plan(form, routing.tile_pairs), len(y) // len(x), x
    if form == "fp8":
        x, x_scales = quantize_token_groups(x)
    panel_inputs = PANEL_BYTES // x.itemsize
    step_inputs, slabs = plan.panels * panel_inputs, 2 * plan.consumers
    # A stage's 4-bit codes are copied as one panel.
    weight_panels = 1 if weight.packing > 1 else plan.panels
    word_inputs = {"nvfp4": 64, "int4": min(weight.group_inputs, BLOCK_INPUTS)}.get(form, 128)
    words = weight.groups if weight.block_scales is None else weight.block_scales
    slabs_per_operand = -(-width // SLAB_ROWS.value)
    blocks = -(-slabs_per_operand * (weight.num_outputs // width) // slabs)
    warpgroups = plan.consumers + 1
    registers = min(_REGISTERS // (plan.programs_per_sm * warpgroups), 248) // 8 * 8
    loader_registers = 40 if routing.tile_pairs <= 32 else 56 if routing.tile_pairs == 64 else 72
    consumer_registers = (registers * warpgroups - loader_registers) // plan.consumers // 8 * 8
    if plan.consumers == 1 and plan.programs_per_sm == 1:
        registers = 128
    constants = (
        form, len(weight.values), weight.num_outputs, width, num_inputs, weight.group_inputs,
        pairs_per_input, *(epilogue.activation or ("", 1.0, 0.0)), is_routing_ready,
        routing.tile_pairs, plan.min_tokens, plan.consumers, slabs, blocks,
        -(-num_inputs // step_inputs), plan.stages, plan.panels, weight_panels,
        0 if words is None else step_inputs // word_inputs, plan.lag, plan.mode,
        consumer_registers, loader_registers,
    )  # fmt: skip
    columns = step_inputs // weight_panels // weight.packing
    descriptors = _slab_descriptors(weight.values, epilogue, width, columns)
    num_programs = min(len(routing.tiles) * blocks, plan.programs_per_sm * count_sms(x.device))
    _grouped_kernel[(num_programs,)](
        x, x_scales, x_scales.stride(0), *descriptors,
        weight.values if words is None else words, None if form == "fp8" else weight.scales,
        epilogue.bias, y, routing.members, routing.tiles, routing.counters, constants,
        maxnreg=registers, num_warps=4, **early_launch(x.device),
    )  # fmt: skip
