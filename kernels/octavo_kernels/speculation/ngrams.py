"""Finds where a sequence's last tokens came before, and what followed them."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.tensors import MAX_NODES, SequenceTables, TreeTables
from octavo_kernels.speculation.reference.ngrams import (
    GUESS_HEADER_WORDS,
    MAX_GUESS_WORDS,
    MAX_MATCH_TOKENS,
)

_TILE = 2048
# A score is a match's length in these units, plus where its continuation starts.
_UNIT = tl.constexpr(1 << 25)


@triton.jit
def _continuation(
    ids_ptr: tl.tensor,
    num_known: tl.tensor,
    offsets: tl.tensor,
    MAX_MATCH: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tokens at these offsets after the longest match, and that match's length."""
    scores = tl.zeros((TILE,), tl.int32)
    for first in range(0, num_known, TILE):
        starts = first + tl.arange(0, TILE)
        is_inside = starts < num_known
        is_equal, lengths = is_inside, tl.zeros_like(starts)
        for back in tl.static_range(1, MAX_MATCH + 1):
            latest = tl.load(ids_ptr + tl.maximum(num_known - back, 0))
            earlier = tl.load(ids_ptr + starts - back, mask=is_inside & (starts >= back), other=-1)
            is_equal &= earlier == latest
            lengths += is_equal.to(tl.int32)
        scores = tl.maximum(scores, tl.where(is_inside, lengths * _UNIT + starts, 0))
    best = tl.max(scores)
    start = best % _UNIT
    following = tl.load(ids_ptr + start + offsets % (num_known - start))
    return following, best // _UNIT


@triton.jit
def _ngram_kernel(
    table_ids_ptr: tl.tensor,
    num_known_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    following_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    IDS_STRIDE: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    NODES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, offsets = tl.program_id(0), tl.arange(0, NODES)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    if slot < 0:
        tl.store(following_ptr + row * NODES + offsets, 0)
        tl.store(lengths_ptr + row, 0)
        return
    ids_ptr, num_known = table_ids_ptr + slot * IDS_STRIDE, tl.load(num_known_ptr + slot)
    following, length = _continuation(ids_ptr, num_known, offsets, MAX_MATCH, TILE)
    tl.store(following_ptr + row * NODES + offsets, following)
    tl.store(lengths_ptr + row, length)


@triton.jit(do_not_specialize=["width", "vocab_size"])
def _guess_kernel(
    table_ids_ptr: tl.tensor,
    num_known_ptr: tl.tensor,
    tree_ids_ptr: tl.tensor,
    guesses_ptr: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    IDS_STRIDE: tl.constexpr,
    HEADER: tl.constexpr,
    MAX_GUESS: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    NODES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row_ptr = guesses_ptr + tl.program_id(0) * (HEADER + width)
    slot = tl.load(row_ptr).to(tl.int64)
    if slot < 0:
        return
    start, guess_ptr = tl.load(row_ptr + 1), row_ptr + HEADER
    ids_ptr, num_known = table_ids_ptr + slot * IDS_STRIDE, tl.load(num_known_ptr + slot)
    num_newest, places, offsets = num_known - start, tl.arange(0, MAX_GUESS), tl.arange(0, NODES)
    is_reached = (num_newest >= 0) & (num_newest < width)
    is_compared = places < tl.where(is_reached, num_newest, 0)
    newest = tl.load(ids_ptr + start + places, mask=is_compared, other=0)
    expected = tl.load(guess_ptr + places, mask=is_compared, other=0)
    first = tl.load(guess_ptr + num_newest, mask=is_reached, other=-1)
    if (first >= 0) & (tl.sum((newest != expected).to(tl.int32)) == 0):
        drafts = tl.load(
            guess_ptr + num_newest + offsets, mask=num_newest + offsets < width, other=0
        )
    else:
        drafts, _ = _continuation(ids_ptr, num_known, offsets, MAX_MATCH, TILE)
    drafts = tl.minimum(tl.maximum(drafts, 0), vocab_size - 1)
    tl.store(tree_ids_ptr + slot * NODES + 1 + offsets, drafts, mask=offsets < NODES - 1)


def continue_ngrams(tables: SequenceTables, slots: Tensor) -> tuple[Tensor, Tensor]:
    following, lengths = slots.new_empty(len(slots), MAX_NODES), slots.new_empty(len(slots))
    _ngram_kernel[(len(slots),)](
        tables.token_ids,
        tables.num_known,
        slots,
        following,
        lengths,
        tables.token_ids.stride(0),
        MAX_MATCH_TOKENS,
        MAX_NODES,
        _TILE,
        num_warps=8,
    )
    return following, lengths


def place_guesses(
    tables: SequenceTables, trees: TreeTables, guesses: Tensor, vocab_size: int
) -> None:
    _guess_kernel[(len(guesses),)](
        tables.token_ids,
        tables.num_known,
        trees.token_ids,
        guesses,
        guesses.shape[1] - GUESS_HEADER_WORDS,
        vocab_size,
        tables.token_ids.stride(0),
        GUESS_HEADER_WORDS,
        MAX_GUESS_WORDS,
        MAX_MATCH_TOKENS,
        MAX_NODES,
        _TILE,
        num_warps=8,
    )
