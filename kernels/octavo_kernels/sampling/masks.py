"""Applies structured output's token bitmasks, banning each token whose bit is clear."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


@triton.jit
def _mask_kernel(
    scores_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(1).to(tl.int64)
    ids = tl.program_id(0) * TILE + tl.arange(0, TILE)
    words = tl.load(masks_ptr + index * WORDS + ids // 32, mask=ids < VOCAB, other=-1)
    row_ptr = scores_ptr + tl.load(rows_ptr + index).to(tl.int64) * VOCAB
    scores = tl.load(row_ptr + ids, mask=ids < VOCAB)
    is_allowed = ((words >> (ids % 32)) & 1) != 0
    tl.store(row_ptr + ids, tl.where(is_allowed, scores, float("-inf")), mask=ids < VOCAB)


def apply_masks(scores: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab = scores.shape[1]
    _mask_kernel[(-(-vocab // _TILE), len(rows))](scores, rows, masks, vocab, masks.shape[1], _TILE)
