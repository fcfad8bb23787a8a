"""Defines `LogitsOp`, the seam behind which each request option acts on the sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.device.transfer import upload
from gpu_worker.sampling.history import Histories, History
from gpu_worker.sampling.outputs import StepOutputs
from octavo_kernels.runtime.tensors import Branches
from octavo_kernels.sampling import find_thresholds, sample

# This waits for the step's drafts, and returns each row's token and its parent's node.
ReadDrafts = Callable[[], list[list[int]]]

# This is far above any logit, and still safe to divide by a repetition penalty.
_MAX_SCORE = 1e30


class Sampled(NamedTuple):
    token_ids: Tensor
    logprobs: Tensor  # under the model's own logits


class Scores:
    """A float32 copy of a step's logits for ops to edit, as a `matrix` or as its flat `cells`."""

    def __init__(self, logits: Tensor) -> None:
        self.width = logits.shape[1]
        # Writes that are masked off go to a spare cell at the end, because selecting the others
        # would make the host wait for the device.
        self.cells = logits.new_empty(logits.numel() + 1, dtype=torch.float32)
        self.spare = logits.numel()
        self.matrix = self.cells[:-1].view(logits.shape).copy_(logits)

    def cells_of(self, history: History, is_chosen: Tensor) -> Tensor:
        """Returns the cell of each chosen token. Prompt tuning's virtual tokens have none."""
        has_cell = is_chosen & (history.token_ids < self.width)
        return torch.where(has_cell, history.row_ids * self.width + history.token_ids, self.spare)

    def ban(self, cells: Tensor) -> None:
        self.cells.index_fill_(0, cells.flatten(), -torch.inf)

    def sanitize(self, rows: list[int]) -> None:
        """Makes rows that other code wrote safe to sample from. A NaN bans its token."""
        # Neighbouring rows are edited together, so that a full batch takes only two kernels.
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            own = self.matrix[run[0] : run[-1] + 1]
            own.nan_to_num_(-torch.inf, neginf=-torch.inf).clamp_(max=_MAX_SCORE)


class SamplingStep:
    """Gives ops the tensors of one step. The forward pass may still be computing them."""

    def __init__(
        self,
        logits: Tensor,
        slots: Tensor,
        tables: DeviceTables,
        outputs: StepOutputs,
        new_token_ids: dict[int, list[int]],
        branches: Branches | None = None,
        read_drafts: ReadDrafts | None = None,
    ) -> None:
        """`new_token_ids` has the previous step's tokens for each row that follows its tokens."""
        self.logits = logits
        self.device = logits.device
        self.parameters = tables.sampling
        self.histories = Histories(tables.sequences, branches)
        self.outputs = outputs
        self.new_token_ids = new_token_ids
        self.branches = branches
        self.read_drafts = read_drafts
        self._slots = slots
        self._positions = tables.sequences.num_known
        self._scores: Scores | None = None

    def edit(self) -> Scores:
        """Returns the scores to edit. The logits are copied only in a step where an op asks."""
        if self._scores is None:
            self._scores = Scores(self.logits)
        return self._scores

    @property
    def scores(self) -> Tensor:
        """These are the logits after the edits so far, and are only for reading."""
        return self._scores.matrix if self._scores else self.logits

    @cached_property
    def thresholds(self) -> Tensor:
        """Each row's top-k, top-p and min-p come to one least score. The first read fixes it."""
        return find_thresholds(self.scores, self._slots, self.parameters)

    def sample(self) -> Sampled:
        scores = self._scores.matrix if self._scores else None
        depths = self.branches.depths if self.branches else None
        slots, positions = self._slots, self._positions
        return Sampled(
            *sample(self.logits, scores, self.thresholds, slots, positions, self.parameters, depths)
        )

    def valid_columns(self, matrix: Tensor, rows: list[OptionRow]) -> Tensor:
        """Drops the ids that none of the rows may pick, and bans those that only other rows may."""
        widths = [row.options.num_valid_ids for row in rows]
        matrix = matrix[:, : max(widths)]
        if min(widths) == max(widths):
            return matrix
        ids = torch.arange(max(widths), device=self.device)
        return matrix.masked_fill(ids >= self.ints(widths)[:, None], -torch.inf)

    def ints(self, values: ArrayLike) -> Tensor:
        return upload(np.array(values, np.int64), self.device)

    def float_column(self, values: list[float]) -> Tensor:
        return upload(np.array(values, np.float32), self.device)[:, None]


class LogitsOp(ABC):
    """Implements one request option, for all the rows of a step that have it.

    Ops run on the launch thread, so they must not read from the device. What an op needs for a
    sequence must follow from its tokens, so that preemption and forks have nothing to restore.
    """

    @abstractmethod
    def applies(self, options: SlotOptions) -> bool:
        """Says whether a sequence has this option. It is asked once, as the sequence joins."""

    def start(self, options: SlotOptions, num_valid_ids: int) -> None:
        """Checks any value that will be an index on the device, and sets up any host state."""
        return

    def is_due(self, row: OptionRow) -> bool:
        """Says whether the op has work in this step. A step with none replays a sampling graph."""
        return True

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        """Edits the rows' scores or sampling parameters, before their tokens are sampled."""
        return

    def report(self, step: SamplingStep, rows: list[OptionRow], sampled: Sampled) -> None:
        """Adds to the step's outputs, after the tokens are sampled."""
        return
