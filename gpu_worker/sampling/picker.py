"""The sampling half of a step that has rows with options. The forward pass is running meanwhile."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.device.transfer import upload
from gpu_worker.guided.matchers import fill_masks
from gpu_worker.guided.tree_masks import Draft, fill_draft_masks
from gpu_worker.sampling.contexts import Contexts
from gpu_worker.sampling.edits import Scores, decay_top_p
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.rejection import force_ratio_picks
from octavo_kernels.runtime.tensors import Branches
from octavo_kernels.sampling import apply_masks, find_cutoffs, sample

# Far above any logit, and safe to divide by a repetition penalty.
_MAX_SCORE = 1e30
# Waits for the step's drafts. By row: its token, and its parent's node.
ReadDrafts = Callable[[], list[list[int]]]


class Picker:
    def __init__(self, tables: DeviceTables, processors: Processors) -> None:
        self._tables = tables
        self._processors = processors

    def warm_up(self, logits: Tensor, padding_slots: Tensor) -> None:
        """Compiles the kernels that `pick` adds, and takes the memory of its largest step."""
        scores = Scores(logits, Contexts(self._tables.sequences, None)).matrix
        masks = padding_slots.new_zeros(1, -(-scores.shape[1] // 32))
        apply_masks(scores, padding_slots.new_zeros(1), masks)
        cutoffs = find_cutoffs(scores, padding_slots, self._tables.sampling)
        for depths in (None, padding_slots):
            self._sample(logits, scores, cutoffs, padding_slots, depths)

    def pick(
        self,
        logits: Tensor,
        slots: Tensor,
        rows: list[OptionRow],
        outputs: StepOutputs,
        branches: Branches | None = None,
        read_drafts: ReadDrafts | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `sample`. `rows` are those with options that may yield a token."""
        sampling, contexts = self._tables.sampling, Contexts(self._tables.sequences, branches)
        edited = [
            row
            for row in rows
            if row.options.edits_scores
            or row.options.edited_logits.size
            or row.may_be_below_min_tokens
        ]
        scores = None
        if edited:
            scores = self._edit(Scores(logits, contexts), edited, outputs, read_drafts)
        decay_top_p(rows, contexts, sampling)
        cutoffs = find_cutoffs(logits if scores is None else scores, slots, sampling)
        if branches and scores is not None:
            force_ratio_picks(scores, cutoffs, edited, outputs.num_valid_ids)
        depths = branches.depths if branches else None
        token_ids, logprobs = self._sample(logits, scores, cutoffs, slots, depths)
        scores = logits if scores is None else scores
        outputs.add_logits(rows, logits)
        outputs.add_top_tokens(rows, logits, token_ids, logprobs)
        outputs.add_candidates(edited, logits, scores)
        outputs.add_normalized(rows, scores, cutoffs, token_ids, sampling)
        return token_ids, logprobs

    def _sample(
        self,
        logits: Tensor,
        scores: Tensor | None,
        cutoffs: Tensor,
        slots: Tensor,
        depths: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        sampling, positions = self._tables.sampling, self._tables.sequences.num_known
        return sample(logits, scores, cutoffs, slots, positions, sampling, depths)

    def _edit(
        self,
        scores: Scores,
        rows: list[OptionRow],
        outputs: StepOutputs,
        read_drafts: ReadDrafts | None,
    ) -> Tensor:
        matrix = scores.matrix
        # This waits for the step before, which the device finishes ahead of this one's forward.
        new_ids = {row.row: row.options.catch_up() for row in rows if row.options.follows_tokens}
        outputs.add_errors(self._processors.run(matrix, rows))
        for number, options, *_ in rows:
            if is_foreign := bool(options.edited_logits.size):
                matrix[number] = upload(options.edited_logits, matrix.device)
                options.edited_logits = options.edited_logits[:0].copy()
            if is_foreign or options.token_ids:
                matrix[number].nan_to_num_(-torch.inf, neginf=-torch.inf).clamp_(max=_MAX_SCORE)
            if options.asked.num_candidates:
                # As in transformers, a beam's log-probabilities are edited, and not its logits.
                matrix[number] = (
                    matrix[number].log_softmax(0).nan_to_num(-torch.inf, None, -torch.inf)
                )
        scores.add_biases(rows)
        scores.penalize(rows)
        scores.ban_repeats(rows)
        scores.ban_words(rows)
        scores.ban_early_ends(rows)
        if guided := [row for row in rows if row.options.matcher]:
            masks, errors = _guide_masks(guided, new_ids, read_drafts, matrix.shape[1])
            outputs.add_errors(errors)
            numbers = upload(np.array([row.row for row in guided], np.int32), matrix.device)
            apply_masks(matrix, numbers, upload(masks, matrix.device))
        scores.keep_typical(rows, outputs.num_valid_ids)
        return matrix


def _guide_masks(
    rows: list[OptionRow],
    new_ids: dict[int, list[int]],
    read_drafts: ReadDrafts | None,
    vocab_size: int,
) -> tuple[NDArray[np.int32], dict[int, str]]:
    """A mask for each of the rows, and the cause for each row whose guide failed."""
    roots = {i: m for i, row in enumerate(rows) if not row.node and (m := row.options.matcher)}
    places = list(roots)
    masks = np.empty((len(roots), -(-vocab_size // 32)), np.int32)
    errors = fill_masks(
        list(roots.values()),
        [new_ids[rows[i].row] for i in places],
        [rows[i].options.end_ids for i in places],
        masks,
    )
    if read_drafts:
        own, masks = masks, np.zeros((len(rows), masks.shape[1]), np.int32)
        masks[places], trees = own, read_drafts()
        drafts = [
            Draft(i, i - row.node + trees[row.row][1], trees[row.row][0], row.options.end_ids)
            for i, row in enumerate(rows)
            if row.node
        ]
        fill_draft_masks(roots, drafts, masks)
    return masks, {rows[places[i]].row: f"guide: {cause}" for i, cause in errors.items()}
