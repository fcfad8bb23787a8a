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

from octavo_kernels.elementwise.activation import apply_activation, is_gated, operand_row
from octavo_kernels.gemm.four_bit_sums import sum_codes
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
# The scheduler runs this many pieces of work ahead of the slowest role.
_QUEUED = gl.constexpr(2)
_FP8_BLOCK = gl.constexpr(FP8_BLOCK)
# An SM has this many registers for each thread of a warpgroup.
_REGISTERS = 512


class _Plan(NamedTuple):
    programs_per_sm: int
    consumers: int
    panels: int
    stages: int
    min_tokens: int  # A tile with few pairs is multiplied at half its size, down to this.
    loader_registers: int = 40  # The gatherer holds a pointer for every eighth pair of a tile.
    lag: int = 0  # With 1, a stage's 16-bit matmuls start before the last stage's have ended.
    has_staging: bool = False  # whether the result has a buffer of its own on its way out


# These go by the size of a tile of pairs. With few pairs the kernel only streams weights.
_PLANS = {
    "plain": {
        16: _Plan(1, 1, panels=2, stages=5, min_tokens=16),
        32: _Plan(1, 1, panels=2, stages=5, min_tokens=32),
        64: _Plan(1, 2, panels=1, stages=5, min_tokens=32, loader_registers=56, lag=1),
        128: _Plan(1, 2, 1, 4, min_tokens=64, loader_registers=72, lag=1, has_staging=True),
    },
    "fp8": {
        16: _Plan(1, 1, panels=2, stages=5, min_tokens=16),
        32: _Plan(1, 1, panels=2, stages=5, min_tokens=32),
        64: _Plan(1, 2, panels=1, stages=5, min_tokens=32, loader_registers=56),
        128: _Plan(1, 2, panels=1, stages=4, min_tokens=64),
    },
}
# Unpacking codes takes as long as reading them, so an SM needs several consumers at any size.
_FOUR_BIT_PLANS = {
    16: _Plan(3, 1, panels=4, stages=2, min_tokens=8),
    32: _Plan(3, 1, panels=2, stages=4, min_tokens=16),
    64: _Plan(2, 1, panels=2, stages=4, min_tokens=16, loader_registers=56),
    128: _Plan(1, 2, panels=2, stages=4, min_tokens=64, loader_registers=72),
}


@dataclass(frozen=True)
class _Constants:
    """The kernel's compile-time constants. `Stages` explains those that size its buffers."""

    format: gl.constexpr  # "plain", "fp8" (in blocks), "mxfp4", "nvfp4" or "int4"
    rows: gl.constexpr  # of all the experts together
    outputs: gl.constexpr  # of one expert
    width: gl.constexpr  # of the result
    inputs: gl.constexpr
    group: gl.constexpr
    pairs_per_input: gl.constexpr
    tile_tokens: gl.constexpr
    min_tokens: gl.constexpr
    slabs: gl.constexpr  # of a piece of work
    blocks: gl.constexpr  # the pieces of work that each tile makes
    steps: gl.constexpr  # the stages that a piece of work passes through
    stages: gl.constexpr
    panels: gl.constexpr
    weight_panels: gl.constexpr
    scale_words: gl.constexpr
    lag: gl.constexpr
    has_staging: gl.constexpr
    consumer_registers: gl.constexpr
    loader_registers: gl.constexpr
    kind: gl.constexpr = ""  # These three are the activation's.
    slope: gl.constexpr = 1.0
    limit: gl.constexpr = 0.0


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
def _read_routing(ptrs: gl.tensor) -> gl.tensor:
    """Passes over the L1 cache, which only a wait for the previous kernel is sure to refresh."""
    return gl.load(ptrs, cache_modifier=".cg")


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
def _schedule(
    tiles_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    is_routing_ready: gl.tensor,
    queue: Ring,
    S: gl.constexpr,
) -> None:
    if is_routing_ready == 0:
        # The next kernel starts only after this wait, so it finds the routing complete.
        await_inputs_alone()
    num_tiles = _read_routing(counters_ptr)
    turn, number = 0, gl.program_id(0)
    while number < num_tiles * S.blocks:
        tile, block = place_work(number, num_tiles, S.blocks)
        fields = [_read_routing(tiles_ptr + tile * 4 + i) for i in (0, 1, 2)]
        _publish(queue, turn, _Work(fields[0], fields[1], fields[2], block))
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
    else:
        WORD_INPUTS: gl.constexpr = S.group if S.format == "int4" else 4 * S.group
        first_input = gl.minimum(word * (S.panels * 64 // S.scale_words), S.inputs - 1)
        places = first_input // WORD_INPUTS * S.rows + rows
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
    x_rows = _read_routing(sources.members_ptr + members).to(gl.uint32) // S.pairs_per_input
    columns = gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))[None, :]
    x_ptrs = sources.x_ptr + x_rows.to(gl.int64)[:, None] * S.inputs + columns
    if S.format == "fp8":
        tokens = gl.arange(0, TOKENS, FLAT)
        own = work.first + gl.where(tokens < work.count, tokens, 0)
        pairs = _read_routing(sources.members_ptr + own)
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
    """Returns whether this is the least of the compiled sizes that holds `count` pairs."""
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
    pairs = _read_routing(members_ptr + work.first + gl.where(lanes < work.count, lanes, 0))
    rows = [_slab_rows(work, SLAB + half, ROWS, S) for half in (0, 1)]
    if scales_ptr is not None:
        scales = [gl.load(scales_ptr + own) for own in rows]
    if bias_ptr is not None:
        biases = [gl.load(bias_ptr + own) for own in rows]
    if S.format == "plain" or S.format == "fp8":
        sums = sum_slabs(stages, first_item, SLAB, TOKENS, S)
    else:
        IS_NARROW: gl.constexpr = S.tile_tokens <= 16
        sums = sum_codes(stages, first_item, S.steps, SLAB, 2, TOKENS, IS_NARROW, S)
    if scales_ptr is not None:
        sums = [sums[half] * scales[half][:, None] for half in (0, 1)]
    if bias_ptr is not None:
        sums = [sums[half] + biases[half].to(gl.float32)[:, None] for half in (0, 1)]
    for half in gl.static_range(1 if is_gated(S.kind) else 0, 2):
        y = apply_activation(sums[0], sums[half], S.kind, S.slope, S.limit)
        y = y.to(y_ptr.dtype.element_ty).permute(1, 0)
        if S.has_staging:
            own = staging.index(SLAB // 2).slice(0, TOKENS)
            own.store(y)
            y = own.load(STORED)
        else:
            y = gl.convert_layout(y, STORED)
        columns = gl.arange(0, SLAB_ROWS, gl.SliceLayout(0, STORED))[None, :]
        columns += _first_column(work, SLAB + half, S)
        y_ptrs = y_ptr + pairs.to(gl.int64)[:, None] * S.width + columns
        gl.store(y_ptrs, y, mask=(lanes < work.count)[:, None] & (columns < S.width))


@gluon.jit
def _consume(
    y_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    sources: _Sources,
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
                    y_ptr, scales_ptr, bias_ptr, sources.members_ptr, stages, staging, work,
                    turn * S.steps, 2 * CONSUMER, S.tile_tokens >> halvings, S,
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


@gluon.jit(do_not_specialize=["x_scales_stride", "is_routing_ready"])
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
    is_routing_ready: gl.tensor,
    CONSTANTS: gl.constexpr,
) -> None:
    S: gl.constexpr = _constants(CONSTANTS)
    stages = _allocate(x_ptr.dtype.element_ty, evens, S)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    queue = gl.allocate_shared_memory(gl.int32, [_QUEUED, 4], FLAT)
    queue = make_ring(queue, 1, 2 + S.slabs // 2)
    staging = queue.stages
    if S.has_staging:
        SHAPE: gl.constexpr = [S.slabs // 2, S.tile_tokens, SLAB_ROWS]
        WIDE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
        staging = gl.allocate_shared_memory(y_ptr.dtype.element_ty, SHAPE, WIDE)
    words_ptr = words_ptr.to(gl.pointer_type(gl.int32))
    sources = _Sources(x_ptr, x_scales_ptr, x_scales_stride, words_ptr, members_ptr)
    # The first role runs on the launch's own four warps, with the registers that the others leave.
    LOADER: gl.constexpr = S.loader_registers
    if S.slabs == 2:
        gl.warp_specialize(
            [
                (_consume, (y_ptr, scales_ptr, bias_ptr, sources, stages, queue, staging, 0, S)),
                (_gather, (sources, stages, queue, S)),
                (_load_weights, (evens, odds, stages, queue, S)),
                (_schedule, (tiles_ptr, counters_ptr, is_routing_ready, queue, S)),
            ],
            [_GATHER_WARPS, 1, 1],
            [LOADER, LOADER, LOADER],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (y_ptr, scales_ptr, bias_ptr, sources, stages, queue, staging, 0, S)),
                (_consume, (y_ptr, scales_ptr, bias_ptr, sources, stages, queue, staging, 1, S)),
                (_gather, (sources, stages, queue, S)),
                (_load_weights, (evens, odds, stages, queue, S)),
                (_schedule, (tiles_ptr, counters_ptr, is_routing_ready, queue, S)),
            ],
            [4, _GATHER_WARPS, 1, 1],
            [S.consumer_registers, LOADER, LOADER, LOADER],
        )


def _format_of(weight: Operand) -> str | None:
    if weight.scales is None:
        return "plain"
    if weight.block_scales is not None:
        return "fp8"
    return weight.four_bit_format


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
    return _PLANS.get(form, _FOUR_BIT_PLANS)[tile_pairs]


def _share_registers(plan: _Plan) -> tuple[int, int]:
    """Returns a thread's registers at the launch, and then as a consumer."""
    warpgroups = plan.consumers + 1  # The other roles make one.
    launch = _REGISTERS // (plan.programs_per_sm * warpgroups) // 8 * 8
    # A lone consumer could not use more, since a thread has at most 255.
    launch = min(launch, 128) if plan.consumers == 1 else launch
    return launch, (launch * warpgroups - plan.loader_registers) // plan.consumers // 8 * 8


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
    plan = _choose_plan(form, routing.tile_pairs)
    # A tuple inside a kernel cannot hold None, so other tensors stand in for unused ones.
    codes, x_scales = quantize_token_groups(x) if form == "fp8" else (x, x)
    words = weight.groups if weight.block_scales is None else weight.block_scales
    step_inputs = plan.panels * PANEL_BYTES // codes.itemsize
    word_inputs = 64 if form == "nvfp4" else BLOCK_INPUTS
    word_inputs = min(weight.group_inputs, word_inputs) if form == "int4" else word_inputs
    num_slabs = -(-width // SLAB_ROWS.value) * (weight.num_outputs // width)
    launch_registers, consumer_registers = _share_registers(plan)
    constants = _Constants(
        format=form,
        rows=len(weight.values),
        outputs=weight.num_outputs,
        width=width,
        inputs=num_inputs,
        group=weight.group_inputs,
        pairs_per_input=len(y) // len(x),
        tile_tokens=routing.tile_pairs,
        min_tokens=plan.min_tokens,
        slabs=2 * plan.consumers,
        blocks=-(-num_slabs // (2 * plan.consumers)),
        steps=-(-num_inputs // step_inputs),
        stages=plan.stages,
        panels=plan.panels,
        # A stage's 4-bit codes are copied as one panel.
        weight_panels=1 if weight.packing > 1 else plan.panels,
        scale_words=0 if words is None else step_inputs // word_inputs,
        lag=plan.lag,
        has_staging=plan.has_staging,
        consumer_registers=consumer_registers,
        loader_registers=plan.loader_registers,
        **(epilogue.activation._asdict() if epilogue.activation else {}),
    )
    columns = step_inputs // constants.weight_panels // weight.packing
    max_work = len(routing.tiles) * constants.blocks
    _grouped_kernel[(min(max_work, plan.programs_per_sm * count_sms(x.device)),)](
        codes,
        x_scales,
        x_scales.stride(0),
        *_slab_descriptors(weight.values, epilogue, width, columns),
        weight.values if words is None else words,
        None if form == "fp8" else weight.scales,
        epilogue.bias,
        y,
        routing.members,
        routing.tiles,
        routing.counters,
        int(is_routing_ready),
        tuple(vars(constants).values()),
        maxnreg=launch_registers,
        num_warps=4,
        **early_launch(x.device),
    )
