"""The main loops of a warp-specialised Gluon matmul on Hopper, for 16-bit and FP8 weights.

A *consumer* is a warpgroup that multiplies two *slabs* of 64 weight rows by a tile of tokens. The
weights are the left operand, so that codes are unpacked straight into registers and the number of
tokens can be any power of two from 8 up. Whoever fills the ring decides what the rows and tokens
are, and the caller finishes and stores the sums. `four_bit_sums`
has the loops for 4-bit weights.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from octavo_kernels.runtime.pipeline import Ring, release_together, wait_until_full

SLAB_ROWS = gl.constexpr(64)
# A stage's inputs are cut into *panels*, each this wide in shared memory.
PANEL_BYTES = 128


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
def tokens_of(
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
            tokens = tokens_of(stage, panel, TOKENS, S)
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
            tokens = tokens_of(stage, panel, TOKENS, S)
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
    else:
        low, high = _sum_fp8_blocks(stages, first, slab, TOKENS, S)
    return low, high
