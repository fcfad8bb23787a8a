"""Greedy and seeded sampling with top-k and top-p, without a sort or a host sync."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.reference.sampling import MIX_FIRST, MIX_SECOND
from octavo_kernels.tensors import SamplingTables

_TILE = 4096
_SEARCH_TILE = 16384
# How many leading bits of a float32 tell apart the values of each type.
_KEY_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}

_MIX_FIRST = tl.constexpr(MIX_FIRST)
_MIX_SECOND = tl.constexpr(MIX_SECOND)
_LOWEST_KEY = tl.constexpr(-(1 << 31))


@triton.jit
def _order_key(x: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _weight_from(
    row_ptr: tl.tensor,
    width: tl.tensor,
    key: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    IS_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The count, or the unnormalised probability, of the logits from `key` up."""
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(row_ptr + ids, mask=ids < VOCAB, other=0.0).to(tl.float32)
        is_kept = (ids < width) & (_order_key(x) >= key)
        if IS_MASS:
            total += tl.where(is_kept, tl.exp((x - peak) * (1 / temperature)), 0.0)
        else:
            total += is_kept.to(tl.float32)
    return tl.sum(total)


@triton.jit
def _highest_key(
    row_ptr: tl.tensor,
    width: tl.tensor,
    target: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    IS_MASS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest key whose weight reaches the target, settled one bit at a time."""
    key = tl.full((), _LOWEST_KEY, tl.int32)
    for bit in range(KEY_BITS):
        trial = key ^ (tl.full((), 1, tl.int32) << (31 - bit))
        weight = _weight_from(row_ptr, width, trial, peak, temperature, IS_MASS, VOCAB, TILE)
        key = tl.where((weight >= target) & (weight > 0), trial, key)
    return key


@triton.jit
def _cutoff_kernel(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    num_valid_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    KEY_BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    if slot < 0:
        return
    temperature = tl.load(temperature_ptr + slot)
    if temperature == 0:
        return
    row_ptr = logits_ptr + row * VOCAB
    width = tl.load(num_valid_ptr)
    top_k = tl.load(top_k_ptr + slot).to(tl.float32)
    top_p = tl.load(top_p_ptr + slot)
    key = tl.full((), _LOWEST_KEY, tl.int32)
    if top_k > 0:
        key = _highest_key(row_ptr, width, top_k, 0.0, 1.0, False, KEY_BITS, VOCAB, TILE)
    if top_p < 1:
        peaks = tl.full((TILE,), float("-inf"), tl.float32)
        for start in range(0, VOCAB, TILE):
            ids = start + tl.arange(0, TILE)
            x = tl.load(row_ptr + ids, mask=ids < VOCAB, other=0.0).to(tl.float32)
            peaks = tl.maximum(peaks, tl.where(ids < width, x, float("-inf")))
        peak = tl.max(peaks)
        mass = top_p * _weight_from(row_ptr, width, key, peak, temperature, True, VOCAB, TILE)
        nucleus = _highest_key(row_ptr, width, mass, peak, temperature, True, KEY_BITS, VOCAB, TILE)
        key = tl.maximum(key, nucleus)
    tl.store(cutoffs_ptr + row, key)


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
    # -log(1 - u), by its series where the subtraction would lose u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 0.03, series, -tl.log(1 - u)))


@triton.jit
def _tile_kernel(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    num_valid_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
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
    scores = tl.where(ids < tl.load(num_valid_ptr), x, float("-inf"))
    temperature = tl.load(temperature_ptr + slot)
    if temperature > 0:
        noise = _gumbel_noise(seed_ptr + 2 * slot, tl.load(positions_ptr + slot), ids)
        is_kept = _order_key(x) >= tl.load(cutoffs_ptr + row)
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
    is_finite = tl.abs(logprob) < float("inf")
    tl.store(token_ids_ptr + row, tl.where(is_finite, token_id, 0))
    tl.store(logprobs_ptr + row, tl.where(is_finite, logprob, float("nan")))


def sample(
    logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables
) -> tuple[Tensor, Tensor]:
    num_rows, vocab = logits.shape
    padded_vocab = 1 << (vocab - 1).bit_length()
    tile = min(_TILE, padded_vocab)
    num_tiles = -(-vocab // tile)
    cutoffs, token_ids = slots.new_empty(num_rows), slots.new_empty(num_rows)
    partials = logits.new_empty(num_rows, num_tiles, 4, dtype=torch.float32)
    logprobs = partials.new_empty(num_rows)
    _cutoff_kernel[(num_rows,)](
        logits,
        slots,
        tables.temperature,
        tables.top_k,
        tables.top_p,
        tables.num_valid_ids,
        cutoffs,
        _KEY_BITS[logits.dtype],
        vocab,
        min(_SEARCH_TILE, padded_vocab),
        num_warps=16,
    )
    _tile_kernel[(num_tiles, num_rows)](
        logits,
        slots,
        positions,
        tables.temperature,
        tables.seed,
        tables.num_valid_ids,
        cutoffs,
        partials,
        vocab,
        tile,
    )
    lanes = 1 << (num_tiles - 1).bit_length()
    _pick_kernel[(num_rows,)](
        logits, slots, partials, token_ids, logprobs, vocab, tile, num_tiles, lanes, num_warps=1
    )
    return token_ids, logprobs
