"""The tokens that come before each row's pick: the known ones, and then a draft's own branch."""

import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import MAX_NODES, Branches, SequenceTables


class Contexts:
    """`numbers` are rows, and `slots` are theirs. Both are [n, 1]."""

    def __init__(self, tables: SequenceTables, branches: Branches | None) -> None:
        self.device = tables.token_ids.device
        self._tables = tables
        self._branches = branches

    def lengths(self, numbers: Tensor, slots: Tensor) -> Tensor:
        num_known = self._tables.num_known[slots]
        return num_known + self._branches.depths[numbers] if self._branches else num_known

    def first(self, numbers: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        """As `at`, where `places` is 0, 1, 2 and so on."""
        known = self._tables.token_ids[:, : len(places)][slots[:, 0]]
        return self._with_drafts(numbers, slots, places, known)

    def at(self, numbers: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        """Outside a context, any id at all."""
        known = self._tables.token_ids[slots, places.clamp(min=0)]
        return self._with_drafts(numbers, slots, places, known)

    def _with_drafts(self, numbers: Tensor, slots: Tensor, places: Tensor, known: Tensor) -> Tensor:
        if not (branches := self._branches):
            return known
        assert branches.ancestors is not None
        backs = self.lengths(numbers, slots) - 1 - places
        is_draft = (backs >= 0) & (backs < branches.depths[numbers])
        nodes = branches.ancestors[numbers, backs.clamp(0, MAX_NODES - 1)] * is_draft
        return torch.where(is_draft, branches.trees.token_ids[slots, nodes], known)
