"""Greedy and seeded sampling, without a softmax or a host sync."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.tensors import SamplingTables
from octavo_kernels.sampling.reference.sampling import MIX_FIRST, MIX_SECOND

_TILE = 4096

_MIX_FIRST = tl.constexpr(MIX_FIRST)
_MIX_SECOND = tl.constexpr(MIX_SECOND)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MIX_FIRST
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _MIX_SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def _gumbel_noise(seed_ptr: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    low, high = tl.load(seed_ptr), tl.load(seed_ptr + 1)
    first_key = _mix(_mix(low + 1) + position)
    second_key = _mix(_mix(high + 2) + _mix(low + 3) - position)
    bits = _mix(_mix(ids ^ first_key) + second_key) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # This is -log(1 - u), computed by its series where the subtraction would lose u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 0.03, series, -tl.log(1 - u)))


@triton.jit
def _tile_kernel(
    logits_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    num_valid_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # [rows, tiles, 4]: peak, sum of exponentials, best score, its index
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(1).to(tl.int64), tl.program_id(0)
    slot = tl.load(slots_ptr + row)
    if slot < 0:
        return
    ids = tile * TILE + tl.arange(0, TILE)
    x = tl.load(logits_ptr + row * VOCAB + ids, mask=ids < VOCAB, other=float("-inf"))
    x = x.to(tl.float32)
    scores = x
    if scores_ptr is not None:
        scores = tl.load(scores_ptr + row * VOCAB + ids, mask=ids < VOCAB, other=float("-inf"))
    scores = tl.where(ids < tl.load(num_valid_ptr + slot), scores, float("-inf"))
    temperature = tl.load(temperature_ptr + slot)
    if temperature > 0:
        position = tl.load(positions_ptr + slot)
        if depths_ptr is not None:
            position += tl.load(depths_ptr + row)
        noise = _gumbel_noise(seed_ptr + 2 * slot, position, ids)
        is_kept = scores >= tl.load(thresholds_ptr + row)
        scores = tl.where(is_kept, scores + temperature * noise, float("-inf"))
    best, index = tl.max(scores, axis=0, return_indices=True)
    # The floor keeps a tile of -inf from making NaN.
    peak = tl.maximum(tl.max(x), -1e30)
    out_ptr = partials_ptr + (row * tl.num_programs(0) + tile) * 4
    tl.store(out_ptr, peak)
    tl.store(out_ptr + 1, tl.sum(tl.exp(x - peak)))
    tl.store(out_ptr + 2, best)
    tl.store(out_ptr + 3, index.to(tl.float32))


@triton.jit
def _pick_kernel(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if tl.load(slots_ptr + row) < 0:
        return
    tiles = tl.arange(0, LANES)
    inside = tiles < TILES
    row_ptr = partials_ptr + row * TILES * 4
    peaks = tl.load(row_ptr + tiles * 4, mask=inside, other=float("-inf"))
    sums = tl.load(row_ptr + tiles * 4 + 1, mask=inside, other=0.0)
    scores = tl.load(row_ptr + tiles * 4 + 2, mask=inside, other=float("-inf"))
    peak = tl.max(peaks)
    lse = peak + tl.log(tl.sum(sums * tl.exp(peaks - peak)))
    # NaN scores can make any lane the winner, so the indices are clamped.
    tile = tl.minimum(tl.argmax(scores, axis=0), TILES - 1)
    token_id = tl.minimum(tile * TILE + tl.load(row_ptr + tile * 4 + 3).to(tl.int32), VOCAB - 1)
    logprob = tl.load(logits_ptr + row * VOCAB + token_id).to(tl.float32) - lse
    logprob = tl.where(tl.abs(logprob) < float("inf"), logprob, float("nan"))
    is_stuck = (tl.max(scores) == float("-inf")) & (tl.abs(lse) < float("inf"))
    logprob = tl.where(is_stuck, float("inf"), logprob)
    tl.store(token_ids_ptr + row, tl.where(logprob < float("inf"), token_id, 0))
    tl.store(logprobs_ptr + row, logprob)


def sample(
    logits: Tensor,
    scores: Tensor | None,
    thresholds: Tensor,
    slots: Tensor,
    positions: Tensor,
    tables: SamplingTables,
    depths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    num_rows, vocab = logits.shape
    tile = min(_TILE, 1 << (vocab - 1).bit_length())
    num_tiles = -(-vocab // tile)
    token_ids = slots.new_empty(num_rows)
    partials = logits.new_empty(num_rows, num_tiles, 4, dtype=torch.float32)
    logprobs = partials.new_empty(num_rows)
    _tile_kernel[(num_tiles, num_rows)](
        logits,
        scores,
        slots,
        positions,
        depths,
        tables.temperature,
        tables.seed,
        tables.num_valid_ids,
        thresholds,
        partials,
        vocab,
        tile,
    )
    lanes = 1 << (num_tiles - 1).bit_length()
    _pick_kernel[(num_rows,)](
        logits, slots, partials, token_ids, logprobs, vocab, tile, num_tiles, lanes, num_warps=1
    )
    return token_ids, logprobs
