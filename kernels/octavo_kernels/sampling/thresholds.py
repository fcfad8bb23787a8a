"""Finds each row's top-k, top-p and min-p threshold, the least score that it keeps, with no sort.

One pass leaves each lane's three best scores in registers, where the threshold is then searched
for. The search reads memory again only if the threshold is so low that a lane's fourth score might
count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.tensors import SamplingTables

_LANES = 4096
_SEARCH_TILE = 16384
# This many leading bits of a float32 tell apart the values of each type.
_KEY_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}

_LOWEST_KEY = tl.constexpr(-(1 << 31))
_MINUS_INFINITY_KEY = tl.constexpr(0x807FFFFF - (1 << 32))


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Converts either way between a float's bits and a key, which is an integer of equal order."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _order_key(x: tl.tensor) -> tl.tensor:
    return _flip(tl.where(x == 0, 0, x.to(tl.int32, bitcast=True)))


@triton.jit
def _weights(
    x: tl.tensor, peak: tl.tensor, temperature: tl.tensor, IS_MASS: tl.constexpr
) -> tl.tensor:
    """Returns what each score counts for: its unnormalised probability, or 1."""
    if IS_MASS:
        weights = tl.exp((x - peak) * (1 / temperature))
    else:
        weights = (x > float("-inf")).to(tl.float32)
    return weights


@triton.jit
def _load(
    row_ptr: tl.tensor, start: tl.tensor, width: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    ids = start + tl.arange(0, TILE)
    # A mask by `width`, which the compiler does not know, would break up the wide loads.
    x = tl.load(row_ptr + ids, mask=ids < VOCAB, other=0.0).to(tl.float32)
    return tl.where(ids < width, x, float("-inf"))


@triton.jit
def _weight_in_memory(
    row_ptr: tl.tensor,
    width: tl.tensor,
    key: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    IS_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the total weight of the row's scores from `key` up."""
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB, TILE):
        x = _load(row_ptr, start, width, VOCAB, TILE)
        total += tl.where(_order_key(x) >= key, _weights(x, peak, temperature, IS_MASS), 0.0)
    return tl.sum(total)


@triton.jit
def _highest_key(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    floor: tl.tensor,  # all scores with a higher key are among those three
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
    """Returns the highest key whose weight reaches the target, finding one bit at a time."""
    key = tl.full((), _LOWEST_KEY, tl.int32)
    for bit in range(KEY_BITS):
        trial = key ^ (tl.full((), 1, tl.int32) << (31 - bit))
        held = tl.where(_order_key(first) >= trial, _weights(first, peak, temperature, IS_MASS), 0)
        held += tl.where(
            _order_key(second) >= trial, _weights(second, peak, temperature, IS_MASS), 0
        )
        held += tl.where(_order_key(third) >= trial, _weights(third, peak, temperature, IS_MASS), 0)
        weight = tl.sum(held)
        key = tl.where((weight >= target) & (weight > 0), trial, key)
    if (key <= floor) & (floor > _MINUS_INFINITY_KEY):
        key = tl.full((), _LOWEST_KEY, tl.int32)
        for bit in range(KEY_BITS):
            trial = key ^ (tl.full((), 1, tl.int32) << (31 - bit))
            found = _weight_in_memory(
                row_ptr, width, trial, peak, temperature, IS_MASS, VOCAB, TILE
            )
            key = tl.where((found >= target) & (found > 0), trial, key)
    return key


@triton.jit
def _threshold_kernel(
    scores_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    min_p_ptr: tl.tensor,
    num_valid_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    KEY_BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    if slot < 0:
        return
    temperature = tl.load(temperature_ptr + slot)
    top_k = tl.load(top_k_ptr + slot).to(tl.float32)
    top_p, min_p = tl.load(top_p_ptr + slot), tl.load(min_p_ptr + slot)
    if (temperature == 0) | ((top_k == 0) & (top_p == 1) & (min_p == 0)):
        tl.store(thresholds_ptr + row, float("-inf"))
        return
    row_ptr, width = scores_ptr + row * VOCAB, tl.load(num_valid_ptr + slot)
    first = tl.full((LANES,), float("-inf"), tl.float32)
    second, third, fourth = first, first, first
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x = _load(row_ptr, start, width, VOCAB, LANES)
        fourth = tl.maximum(fourth, tl.minimum(third, x))
        third = tl.maximum(third, tl.minimum(second, x))
        second = tl.maximum(second, tl.minimum(first, x))
        first = tl.maximum(first, x)
    peak, floor = tl.max(first), _order_key(tl.max(fourth))

    key = tl.full((), _MINUS_INFINITY_KEY, tl.int32)
    if top_k > 0:
        kth = _highest_key(
            first, second, third, floor, row_ptr, width, top_k, peak, temperature,
            False, KEY_BITS, VOCAB, TILE,
        )  # fmt: skip
        key = tl.maximum(key, kth)
    if top_p < 1:
        mass = top_p * _weight_in_memory(row_ptr, width, key, peak, temperature, True, VOCAB, TILE)
        nucleus = _highest_key(
            first, second, third, floor, row_ptr, width, mass, peak, temperature,
            True, KEY_BITS, VOCAB, TILE,
        )  # fmt: skip
        key = tl.maximum(key, nucleus)
    threshold = _flip(key).to(tl.float32, bitcast=True)
    if min_p > 0:
        threshold = tl.maximum(threshold, tl.minimum(peak + temperature * tl.log(min_p), peak))
    tl.store(thresholds_ptr + row, threshold)


def find_thresholds(scores: Tensor, slots: Tensor, tables: SamplingTables) -> Tensor:
    num_rows, vocab = scores.shape
    padded_vocab = 1 << (vocab - 1).bit_length()
    thresholds = scores.new_empty(num_rows, dtype=torch.float32)
    _threshold_kernel[(num_rows,)](
        scores,
        slots,
        tables.temperature,
        tables.top_k,
        tables.top_p,
        tables.min_p,
        tables.num_valid_ids,
        thresholds,
        _KEY_BITS[scores.dtype],
        vocab,
        min(_LANES, padded_vocab),
        min(_SEARCH_TILE, padded_vocab),
        num_warps=16,
    )
    return thresholds
