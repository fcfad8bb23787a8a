"""Gathers the tokens before each row's next one: its sequence's, and then a draft's ancestors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from octavo_kernels.runtime.tensors import MAX_NODES, Branches, SequenceTables

# This bounds the temporary memory of one chunk of histories.
_MAX_CHUNK_TOKENS = 1 << 21


class History(NamedTuple):
    """Holds all the tokens so far of some rows, padded to one length."""

    rows: list[OptionRow]
    row_ids: Tensor  # [rows, 1]
    slots: Tensor  # [rows]
    token_ids: Tensor  # [rows, length]
    indices: Tensor  # [length], counting from 0
    lengths: Tensor  # [rows, 1]
    is_known: Tensor  # [rows, length], false for padding
    is_output: Tensor  # [rows, length]


class Histories:
    """Works wholly on the device. `row_ids` and their `slots` both have the shape [n, 1]."""

    def __init__(self, tables: SequenceTables, branches: Branches | None) -> None:
        self._device = tables.token_ids.device
        self._tables = tables
        self._branches = branches

    def chunks(self, rows: list[OptionRow]) -> Iterator[History]:
        """Yields the rows' histories grouped by length, so that short ones get little padding."""
        rows = sorted(rows, key=lambda row: -row.end)
        while rows:
            length = rows[0].end
            count = max(_MAX_CHUNK_TOKENS // length, 1)
            some, rows = rows[:count], rows[count:]
            columns = [(row.row, row.options.slot, row.options.num_prompt_tokens) for row in some]
            uploaded = upload(np.array(columns, np.int64), self._device)
            row_ids, slots, num_prompt_tokens = uploaded.split(1, dim=1)
            indices = torch.arange(length, device=self._device)
            lengths = self.lengths(row_ids, slots)
            is_known = indices < lengths
            is_output = is_known & (indices >= num_prompt_tokens)
            known = self._tables.token_ids[:, :length][slots[:, 0]]
            ids = self._with_drafts(row_ids, slots, indices, known)
            yield History(some, row_ids, slots[:, 0], ids, indices, lengths, is_known, is_output)

    def lengths(self, row_ids: Tensor, slots: Tensor) -> Tensor:
        num_known = self._tables.num_known[slots]
        return num_known + self._branches.depths[row_ids] if self._branches else num_known

    def tokens_at(self, row_ids: Tensor, slots: Tensor, indices: Tensor) -> Tensor:
        """Returns each row's tokens at these indices. One outside its history gives any id."""
        known = self._tables.token_ids[slots, indices.clamp(min=0)]
        return self._with_drafts(row_ids, slots, indices, known)

    def _with_drafts(
        self, row_ids: Tensor, slots: Tensor, indices: Tensor, known: Tensor
    ) -> Tensor:
        if not (branches := self._branches):
            return known
        assert branches.ancestors is not None
        steps_back = self.lengths(row_ids, slots) - 1 - indices
        is_draft = (steps_back >= 0) & (steps_back < branches.depths[row_ids])
        nodes = branches.ancestors[row_ids, steps_back.clamp(0, MAX_NODES - 1)] * is_draft
        return torch.where(is_draft, branches.trees.token_ids[slots, nodes], known)
