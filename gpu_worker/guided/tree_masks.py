"""Computes token masks for the nodes of draft trees in speculative decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.guided.matchers import Matcher, fill_masks


class Draft(NamedTuple):
    # These are rows of the masks, and the parent's comes first.
    row: int
    parent: int
    token_id: int
    end_ids: Sequence[int]


def fill_draft_masks(
    roots: dict[int, Matcher], drafts: list[Draft], masks: NDArray[np.int32]
) -> None:
    """Fills the drafts' rows, given the roots'. A draft that its parent forbids keeps zeros."""
    level = roots
    while drafts := [draft for draft in drafts if draft.row not in level] if level else []:
        allowed = [
            draft
            for draft in drafts
            if draft.parent in level
            and masks[draft.parent, draft.token_id // 32] >> draft.token_id % 32 & 1
        ]
        level = {draft.row: level[draft.parent].copy() for draft in allowed}
        own = np.empty((len(level), masks.shape[1]), np.int32)
        new_ids, end_ids = [[it.token_id] for it in allowed], [it.end_ids for it in allowed]
        # A draft whose parser fails gets an empty mask, so nothing after it is accepted.
        fill_masks(list(level.values()), new_ids, end_ids, own)
        masks[list(level)] = own
