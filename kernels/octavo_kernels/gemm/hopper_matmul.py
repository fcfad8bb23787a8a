"""The matmul and gated activation of a dense MLP on Hopper, for 16-bit and FP8 weights.

It is a persistent, warp-specialised Gluon kernel. A program's warps have these roles:

- The weight loader copies weights into a ring in shared memory. It does not wait for the previous
  kernel, so the ring is already full when the tokens are ready.
- The token loader copies tokens into the same ring.
- Each consumer multiplies a *slab* of 64 tokens by the tile's weights, applies the scales, the bias
  and the activation, and stores the result.

A *team* is a few programs that multiply the same weights by neighbouring tiles of tokens at the
same time, so that the weights are read from memory once. A *job* is a tile for each program of a
team. The teams take whole jobs in rounds, and then share the remaining jobs' steps along the inputs
(stream-K). The program that has a tile's first step adds the others' sums in a fixed order, so
results repeat.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.elementwise.activation import apply_activation
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm.hopper_sums import PANEL_BYTES, SLAB_ROWS, sums_layout
from octavo_kernels.runtime.hardware import count_sms, is_hopper
from octavo_kernels.runtime.overlap import await_inputs, await_inputs_alone, early_launch
from octavo_kernels.runtime.pipeline import (
    Ring,
    make_ring,
    release_together,
    sync_warps,
    tma_load,
    tma_store,
    wait_until_empty,
    wait_until_full,
)

# The result is finished and stored this many columns at a time.
_CHUNK = gl.constexpr(64)
# This many tokens pass over the whole weight together, and stay in the L2 cache meanwhile.
_BAND_TOKENS = 2048
_MAX_TEAM_SIZE = 8
# The last round's jobs are shared only if they would keep at most this share of the teams busy.
_MAX_SHARED_ROUND = 0.6
# A team's share has at least this many steps, and about this many teams at most share a job.
_MIN_SHARED_STEPS, _MAX_SHARERS = 4, 4
# With fewer tiles than this for each SM, a library's narrower tiles are faster.
_MIN_TILES_PER_SM = 0.6
_LOADER_REGISTERS, _CONSUMER_REGISTERS = gl.constexpr(32), gl.constexpr(232)
# A thread has this many registers at the launch, by the number of consumers.
_LAUNCH_REGISTERS = {1: 128, 2: 168}


class _Plan(NamedTuple):
    consumers: int
    rows: int  # of the weight in a tile: the gates, and then as many ups
    stages: int
    panels: int
    buffers: int  # that each consumer has for chunks on their way out


_NARROW = _Plan(1, 128, stages=4, panels=2, buffers=1)
_MEDIUM = _Plan(2, 128, stages=6, panels=1, buffers=1)
_WIDE = _Plan(2, 256, stages=4, panels=1, buffers=2)
# These are the token counts at which the kernel beat a plain matmul and a separate activation. Each
# range ends at the size of a warm-up step, so nothing is compiled later.
_16_BIT_PLANS = {
    range(33, 65): _NARROW,
    range(65, 129): _MEDIUM,
    range(225, 257): _MEDIUM,
    range(641, 1 << 31): _WIDE,
}
_FP8_PLANS = {
    range(17, 65): _NARROW,
    range(65, 129): _MEDIUM,
    range(129, 257): _MEDIUM,
    range(257, 513): _WIDE,
}
_PLANS = {
    torch.bfloat16: _16_BIT_PLANS,
    torch.float16: _16_BIT_PLANS,
    torch.float8_e4m3fn: _FP8_PLANS,
}


@dataclass(frozen=True)
class _Constants:
    """The kernel's compile-time constants. The first five are the plan's."""

    consumers: gl.constexpr
    rows: gl.constexpr
    stages: gl.constexpr
    panels: gl.constexpr
    buffers: gl.constexpr
    columns: gl.constexpr  # of the result in a tile
    kind: gl.constexpr  # of the activation
    has_bias: gl.constexpr


@gluon.constexpr_function
def _constants(values: Any) -> _Constants:
    return _Constants(*map(gl.constexpr, values))


class _Schedule(NamedTuple):
    num_tokens: gl.tensor
    width: gl.tensor  # of the result
    steps: gl.tensor  # the stages that a whole tile passes through
    team_size: gl.tensor
    token_jobs: gl.tensor  # the jobs that cover all the tokens, for one tile of weights
    band_jobs: gl.tensor  # those of them that lie in one band
    whole_jobs: gl.tensor  # the jobs that are not shared
    shared_steps: gl.tensor  # of all the other jobs together
    sharing_teams: gl.tensor


class _Piece(NamedTuple):
    """A run of one tile's steps."""

    token: gl.tensor
    column: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


class _Result(NamedTuple):
    out: tma.tensor_descriptor
    token_scales_ptr: gl.tensor
    scales_ptr: gl.tensor
    bias_ptr: gl.tensor
    partials_ptr: gl.tensor  # room for each consumer's sums of a tile that it does not finish
    arrivals_ptr: gl.tensor  # for each consumer, how many such sums are ready for it to add


class _Buffers(NamedTuple):
    ring: Ring  # its stages are the weights, [panels * rows, inputs of a panel]
    tokens: gl.shared_memory_descriptor  # by stage, panel and consumer
    staging: gl.shared_memory_descriptor  # by consumer and buffer: a chunk of the result


@gluon.jit
def _share_start(schedule: _Schedule, team: gl.tensor) -> gl.tensor:
    """Returns where a team's share begins among the shared steps."""
    teams = schedule.sharing_teams
    return gl.minimum(team, teams) * schedule.shared_steps // teams


@gluon.jit
def _team_with(schedule: _Schedule, shared_step: gl.tensor) -> gl.tensor:
    """Returns the team whose share holds this step."""
    return ((shared_step + 1) * schedule.sharing_teams - 1) // schedule.shared_steps


@gluon.jit
def _count_pieces(schedule: _Schedule) -> Any:
    """Returns how many whole tiles this program has, and how many pieces with those included."""
    team, teams = gl.program_id(0) // schedule.team_size, gl.num_programs(0) // schedule.team_size
    start, end = _share_start(schedule, team), _share_start(schedule, team + 1)
    whole = (schedule.whole_jobs - team + teams - 1) // teams
    shared = gl.where(start < end, (end - 1) // schedule.steps - start // schedule.steps + 1, 0)
    return whole, whole + shared


@gluon.jit
def _find_piece(schedule: _Schedule, turn: gl.tensor, whole: gl.tensor, S: gl.constexpr) -> _Piece:
    size, steps = schedule.team_size, schedule.steps
    team = gl.program_id(0) // size
    job, first_step, end_step = turn * (gl.num_programs(0) // size) + team, 0, steps
    if turn >= whole:
        start, end = _share_start(schedule, team), _share_start(schedule, team + 1)
        shared = start // steps + turn - whole
        job = schedule.whole_jobs + shared
        first_step = gl.maximum(start - shared * steps, 0)
        end_step = gl.minimum(end - shared * steps, steps)
    band_size = schedule.band_jobs * gl.cdiv(schedule.width, S.columns)
    first, place = job // band_size * schedule.band_jobs, job % band_size
    height = gl.minimum(schedule.token_jobs - first, schedule.band_jobs)
    tile = (first + place % height) * size + gl.program_id(0) % size
    return _Piece(
        tile * (S.consumers * SLAB_ROWS), place // height * S.columns, first_step, end_step
    )


@gluon.jit
def _slab_start(schedule: _Schedule, piece: _Piece, consumer: gl.constexpr) -> gl.tensor:
    """Returns a slab's first token. TMA is slow past the last token, so the slab moves back.

    It then computes some of the previous slab's results again, and stores the same values.
    """
    last = gl.maximum(schedule.num_tokens - SLAB_ROWS, 0)
    return gl.minimum(piece.token + consumer * SLAB_ROWS, last)


@gluon.jit
def _load(
    source: tma.tensor_descriptor,
    buffers: _Buffers,
    schedule: _Schedule,
    IS_WEIGHT: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Copies each panel in parts: the gates and the ups, or each consumer's tokens."""
    PARTS: gl.constexpr = 2 if IS_WEIGHT else S.consumers
    ROWS: gl.constexpr = source.block_shape[0]
    whole, count = _count_pieces(schedule)
    item = 0
    for turn in range(count):
        piece = _find_piece(schedule, turn, whole, S)
        if not IS_WEIGHT:
            await_inputs_alone()
        for step in range(piece.first_step, piece.end_step):
            stage = wait_until_empty(buffers.ring, item)
            full = buffers.ring.full.index(stage)
            mbarrier.expect(full, S.panels * PARTS * source.block_type.nbytes)
            for part in gl.static_range(PARTS):
                for panel in gl.static_range(S.panels):
                    if IS_WEIGHT:
                        row = piece.column + part * schedule.width
                        weights = buffers.ring.stages.index(stage)
                        target = weights.slice((2 * panel + part) * ROWS, ROWS)
                    else:
                        row = _slab_start(schedule, piece, part)
                        target = buffers.tokens.index((stage * S.panels + panel) * PARTS + part)
                    first_input = (step * S.panels + panel) * source.block_shape[1]
                    tma_load(source, [row, first_input], full, target)
            item += 1
    if not IS_WEIGHT:
        # The next kernel may start while the last stages are being multiplied.
        await_inputs()


@gluon.constexpr_function
def _sums_layout(columns: int, dtype: Any) -> Any:
    return sums_layout(columns, 256 // dtype.primitive_bitwidth)


@gluon.jit
def _sum_steps(
    buffers: _Buffers, first: gl.tensor, count: gl.tensor, CONSUMER: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Consumes these items of the ring, and returns the slab's sums, [tokens, weight rows]."""
    LAYOUT: gl.constexpr = _sums_layout(S.rows, buffers.tokens.dtype)
    sums = warpgroup_mma_init(gl.zeros([SLAB_ROWS, S.rows], gl.float32, LAYOUT))
    for step in range(count):
        item = first + step
        stage = wait_until_full(buffers.ring, item)
        for panel in gl.static_range(S.panels):
            index = (item % S.stages * S.panels + panel) * S.consumers + CONSUMER
            weights = stage.slice(panel * S.rows, S.rows).permute((1, 0))
            sums = warpgroup_mma(buffers.tokens.index(index), weights, sums, is_async=True)
        # This stage's matmuls keep the tensor cores busy while the one before it is released.
        sums = warpgroup_mma_init(warpgroup_mma_wait(S.panels, (sums,)))
        if step > 0:
            release_together(buffers.ring, item - 1)
    total = warpgroup_mma_wait(0, (sums,))
    release_together(buffers.ring, first + count - 1)
    return total


@gluon.jit
def _partial_ptrs(sums: gl.tensor, result: _Result, slot: gl.tensor) -> gl.tensor:
    """Returns where a consumer leaves its sums, laid out so that a warp's lie side by side."""
    rows = gl.arange(0, SLAB_ROWS, gl.SliceLayout(1, sums.type.layout))[:, None]
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    first_ptrs = result.partials_ptr + (slot * sums.numel + rows * 8)
    return first_ptrs + (columns // 8 * (8 * SLAB_ROWS) + columns % 8)


@gluon.jit
def _hand_over(
    sums: gl.tensor,
    piece: _Piece,
    result: _Result,
    slot: gl.tensor,
    schedule: _Schedule,
    S: gl.constexpr,
) -> None:
    """Leaves the sums for the team that has the tile's first step."""
    team = gl.program_id(0) // schedule.team_size
    # A piece that starts inside a tile is always the first of its team's share.
    distance = team - _team_with(schedule, _share_start(schedule, team) - piece.first_step)
    gl.store(_partial_ptrs(sums, result, slot), sums)
    sync_warps()
    owner = slot - distance * schedule.team_size * S.consumers
    gl.atomic_add(result.arrivals_ptr + owner, 1, sem="release")


@gluon.jit
def _collect(
    sums: gl.tensor,
    piece: _Piece,
    result: _Result,
    slot: gl.tensor,
    schedule: _Schedule,
    S: gl.constexpr,
) -> gl.tensor:
    """Waits for the next teams, which have the tile's other steps, and adds their sums."""
    team = gl.program_id(0) // schedule.team_size
    last_step = _share_start(schedule, team + 1) + schedule.steps - piece.end_step - 1
    count = _team_with(schedule, last_step) - team
    while gl.atomic_cas(result.arrivals_ptr + slot, count, 0, sem="acquire") != count:
        pass
    for _ in range(count):
        slot += schedule.team_size * S.consumers
        sums += gl.load(_partial_ptrs(sums, result, slot), cache_modifier=".cg")
    return sums


@gluon.jit
def _cut_columns(x: gl.tensor, WIDTH: gl.constexpr) -> Any:
    """Returns the runs of WIDTH columns in order. No value leaves its thread."""
    runs = (x,)
    if x.shape[1] > WIDTH:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        runs = _cut_columns(left, WIDTH) + _cut_columns(right, WIDTH)
    return runs


@gluon.jit
def _load_by_row(values_ptr: gl.tensor, piece: _Piece, width: gl.tensor, S: gl.constexpr) -> Any:
    """Returns the scales or biases of the tile's weight rows, in chunks."""
    CHUNKS: gl.constexpr = S.columns // _CHUNK
    columns = piece.column + gl.arange(0, _CHUNK, gl.BlockedLayout([1], [32], [4], [0]))
    chunks: gl.tuple = ()
    for n in gl.static_range(S.rows // _CHUNK):
        rows = gl.minimum(columns + n % CHUNKS * _CHUNK, width - 1) + n // CHUNKS * width
        chunks += (gl.load(values_ptr + rows),)
    return chunks


@gluon.jit
def _across(by_column: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns a chunk's scales or biases in a form that broadcasts over its tokens."""
    return gl.convert_layout(by_column.to(gl.float32), gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _store_chunk(
    y: gl.tensor,
    place: gl.tuple,
    buffer: gl.shared_memory_descriptor,
    result: _Result,
    S: gl.constexpr,
) -> None:
    rounded = y.to(buffer.dtype)
    tma.store_wait(S.buffers - 1)
    sync_warps()
    buffer.store(rounded)
    fence_async_shared()
    sync_warps()
    tma_store(result.out, place, buffer)


@gluon.jit
def _compute_piece(
    result: _Result,
    buffers: _Buffers,
    schedule: _Schedule,
    piece: _Piece,
    item: gl.tensor,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = _sums_layout(_CHUNK, buffers.tokens.dtype)
    CHUNKS: gl.constexpr = S.columns // _CHUNK
    gl.static_assert(CHUNKS % S.buffers == 0)
    slot = gl.program_id(0) * S.consumers + CONSUMER
    token = _slab_start(schedule, piece, CONSUMER)
    # These loads have the whole main loop in which to arrive.
    if S.has_bias:
        biases = _load_by_row(result.bias_ptr, piece, schedule.width, S)
    await_inputs_alone()
    if buffers.tokens.dtype.is_fp8():
        scales = _load_by_row(result.scales_ptr, piece, schedule.width, S)
        own = token + gl.arange(0, SLAB_ROWS, gl.SliceLayout(1, LAYOUT))
        token_scales = gl.load(result.token_scales_ptr + gl.minimum(own, schedule.num_tokens - 1))
    sums = _sum_steps(buffers, item, piece.end_step - piece.first_step, CONSUMER, S)
    if piece.first_step > 0:
        _hand_over(sums, piece, result, slot, schedule, S)
    else:
        if piece.end_step < schedule.steps:
            sums = _collect(sums, piece, result, slot, schedule, S)
        chunks = _cut_columns(sums, _CHUNK)
        for n in gl.static_range(CHUNKS):
            operands: gl.tuple = ()
            for index in gl.static_range(n, len(chunks), CHUNKS):
                y = gl.convert_layout(chunks[index], LAYOUT, assert_trivial=True)
                if buffers.tokens.dtype.is_fp8():
                    y = y * _across(scales[index], LAYOUT) * token_scales[:, None]
                if S.has_bias:
                    y += _across(biases[index], LAYOUT)
                operands += (y,)
            y = apply_activation(operands[0], operands[1], S.kind, 1.0, 0.0)
            buffer = buffers.staging.index(CONSUMER * S.buffers + n % S.buffers)
            _store_chunk(y, (token, piece.column + n * _CHUNK), buffer, result, S)


@gluon.jit
def _consume(
    result: _Result, buffers: _Buffers, schedule: _Schedule, CONSUMER: gl.constexpr, S: gl.constexpr
) -> None:
    whole, count = _count_pieces(schedule)
    item = 0
    for turn in range(count):
        piece = _find_piece(schedule, turn, whole, S)
        if piece.token + CONSUMER * SLAB_ROWS < schedule.num_tokens:
            _compute_piece(result, buffers, schedule, piece, item, CONSUMER, S)
        else:
            for step in range(piece.end_step - piece.first_step):
                wait_until_full(buffers.ring, item + step)
                release_together(buffers.ring, item + step)
        item += piece.end_step - piece.first_step
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        "num_tokens", "steps", "team_size", "token_jobs", "band_jobs", "whole_jobs", "shared_steps",
        "sharing_teams",
    ]
)  # fmt: skip
def _matmul_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    token_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    arrivals_ptr: gl.tensor,
    num_tokens: gl.tensor,
    width: gl.tensor,
    steps: gl.tensor,
    team_size: gl.tensor,
    token_jobs: gl.tensor,
    band_jobs: gl.tensor,
    whole_jobs: gl.tensor,
    shared_steps: gl.tensor,
    sharing_teams: gl.tensor,
    CONSTANTS: gl.constexpr,
) -> None:
    S: gl.constexpr = _constants(CONSTANTS)
    INPUTS: gl.constexpr = x.block_shape[1]
    weights = gl.allocate_shared_memory(x.dtype, [S.stages, S.panels * S.rows, INPUTS], x.layout)
    SLABS: gl.constexpr = S.stages * S.panels * S.consumers
    buffers = _Buffers(
        make_ring(weights, 2, S.consumers),
        gl.allocate_shared_memory(x.dtype, [SLABS, SLAB_ROWS, INPUTS], x.layout),
        gl.allocate_shared_memory(
            out.dtype, [S.consumers * S.buffers, SLAB_ROWS, _CHUNK], out.layout
        ),
    )
    schedule = _Schedule(
        num_tokens, width, steps, team_size, token_jobs, band_jobs, whole_jobs, shared_steps,
        sharing_teams,
    )  # fmt: skip
    result = _Result(out, token_scales_ptr, scales_ptr, bias_ptr, partials_ptr, arrivals_ptr)
    # The first role runs on the launch's own four warps, with the registers that the others leave.
    if S.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (result, buffers, schedule, 0, S)),
                (_load, (weight, buffers, schedule, True, S)),
                (_load, (x, buffers, schedule, False, S)),
            ],
            [1, 1],
            [_LOADER_REGISTERS, _LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (result, buffers, schedule, 0, S)),
                (_consume, (result, buffers, schedule, 1, S)),
                (_load, (weight, buffers, schedule, True, S)),
                (_load, (x, buffers, schedule, False, S)),
            ],
            [4, 1, 1],
            [_CONSUMER_REGISTERS, _LOADER_REGISTERS, _LOADER_REGISTERS],
        )


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Returns a counter for each consumer, which is 0 between kernels.

    Every launch on the device uses the same counters, so two launches must not run at once.
    """
    return torch.zeros(count_sms(device) * _WIDE.consumers, dtype=torch.int32, device=device)


def _descriptor(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(columns * tensor.itemsize, 8 * tensor.itemsize)
    return TensorDescriptor.from_tensor(tensor, [rows, columns], layout)


def _find_plan(num_tokens: int, weight: Tensor) -> tuple[range, _Plan] | None:
    return next((it for it in _PLANS.get(weight.dtype, {}).items() if num_tokens in it[0]), None)


def divide_work(
    num_tokens: int, tile_tokens: int, weight_tiles: int, steps: int, num_sms: int
) -> tuple[int, tuple[int, ...]]:
    """Returns the number of programs, and the fields of `_Schedule` from `team_size` on."""
    token_tiles = -(-num_tokens // tile_tokens)
    sizes = [it for it in range(1, _MAX_TEAM_SIZE + 1) if token_tiles % it == 0]
    size = max(sizes, key=lambda it: (it == token_tiles, num_sms // it * it, it))
    token_jobs, teams = token_tiles // size, num_sms // size
    jobs, band_jobs = token_jobs * weight_tiles, max(round(_BAND_TOKENS / tile_tokens / size), 1)
    shared_jobs = jobs % teams
    sharing_teams = min(teams, shared_jobs * min(steps // _MIN_SHARED_STEPS, _MAX_SHARERS))
    # A slab that moves back into another job would get other roundings than that job does.
    may_differ = size == 1 < token_tiles and num_tokens % SLAB_ROWS.value
    if may_differ or shared_jobs > _MAX_SHARED_ROUND * teams or sharing_teams <= shared_jobs:
        shared_jobs, sharing_teams = 0, 1
    fields = size, token_jobs, band_jobs, jobs - shared_jobs, shared_jobs * steps, sharing_teams
    return min(teams, max(jobs, sharing_teams)) * size, fields


def suits_hopper_matmul(num_tokens: int, weight: Tensor) -> bool:
    """Returns whether the kernel can take this weight, and is the fastest way to apply it."""
    found = _find_plan(num_tokens, weight)
    if not (found and is_hopper(weight.device) and len(weight) % 16 == weight.shape[1] % 16 == 0):
        return False
    counts, plan = found
    token_tiles = -(-counts.start // (plan.consumers * SLAB_ROWS.value))
    rounds = token_tiles * len(weight) / plan.rows / count_sms(weight.device)
    # With one tile of tokens, sharing the second round costs more than the activation's kernel.
    is_uneven = token_tiles == 1 and 1 < rounds <= 1 + _MAX_SHARED_ROUND
    return rounds >= _MIN_TILES_PER_SM and not is_uneven


def hopper_matmul(
    x: Tensor,
    weight: Tensor,
    scales: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    activation: Activation,
    out: Tensor,
) -> Tensor:
    """Fills and returns `out`. x may have spare rows after those of `out`.

    `scales` are the tokens' and the weight rows', for FP8. The activation is SwiGLU or GeGLU.
    """
    (num_tokens, width), inputs, slab = out.shape, PANEL_BYTES // x.itemsize, SLAB_ROWS.value
    found = _find_plan(num_tokens, weight)
    assert found
    plan = found[1]
    columns, steps = plan.rows // 2, -(-x.shape[1] // (plan.panels * inputs))
    programs, schedule = divide_work(
        num_tokens, plan.consumers * slab, -(-width // columns), steps, count_sms(x.device)
    )
    constants = _Constants(*plan, columns, activation.kind, bias is not None)
    _matmul_kernel[(programs,)](
        _descriptor(x, slab, inputs),
        _descriptor(weight, columns, inputs),
        _descriptor(out, slab, _CHUNK.value),
        # A tuple inside a kernel cannot hold None, so `out` stands in for unused tensors.
        *(scales or (out, out)),
        out if bias is None else bias,
        out.new_empty(programs * plan.consumers, slab, plan.rows, dtype=torch.float32),
        _arrivals(x.device),
        num_tokens,
        width,
        steps,
        *schedule,
        tuple(vars(constants).values()),
        maxnreg=_LAUNCH_REGISTERS[plan.consumers],
        num_warps=4,
        **early_launch(x.device),
    )
    return out
