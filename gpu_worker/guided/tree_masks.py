"""Token masks for the nodes of trees of drafts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.guided.matchers import Matcher, fill_masks


class Draft(NamedTuple):
    row: int  # of the masks
    parent: int  # an earlier row
    token_id: int
    end_ids: Sequence[int]


def fill_draft_masks(
    roots: dict[int, Matcher], drafts: list[Draft], masks: NDArray[np.int32]
) -> None:
    """The roots' rows are filled, and the rest are zero. A draft that is not allowed stays so."""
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
        # One that fails gets an empty mask, and so is not accepted.
        fill_masks(list(level.values()), new_ids, end_ids, own)
        masks[list(level)] = own
