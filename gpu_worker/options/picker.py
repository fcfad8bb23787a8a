"""The sampling half of a step that has rows with options. The forward pass is running meanwhile."""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.guided.matchers import fill_masks
from gpu_worker.options.edits import Scores, decay_top_p
from gpu_worker.options.outputs import StepOutputs
from gpu_worker.options.processors import Processors
from gpu_worker.options.slot import OptionRow
from gpu_worker.runner.tables import DeviceTables
from gpu_worker.runner.transfer import upload
from octavo_kernels.backend import Kernels

# Far above any logit, and safe to divide by a repetition penalty.
_MAX_SCORE = 1e30


class Picker:
    def __init__(self, kernels: Kernels, tables: DeviceTables, processors: Processors) -> None:
        self._kernels = kernels
        self._tables = tables
        self._processors = processors

    def rehearse(self, logits: Tensor, padding_slots: Tensor) -> None:
        """Compiles the kernels that `pick` adds, and takes the memory of its largest step."""
        scores = Scores(logits, self._tables.sequences).matrix
        masks = padding_slots.new_zeros(1, -(-scores.shape[1] // 32))
        self._kernels.apply_masks(scores, padding_slots.new_zeros(1), masks)
        self._sample(logits, scores, padding_slots)

    def pick(
        self, logits: Tensor, slots: Tensor, rows: list[OptionRow], outputs: StepOutputs
    ) -> tuple[Tensor, Tensor]:
        """As `Kernels.sample`. `rows` are those with options that yield a token."""
        sampling = self._tables.sampling
        edited = [
            row
            for row in rows
            if row.options.edits_scores or row.options.edited_logits.size or row.is_below_min_tokens
        ]
        scores = self._edit(logits, edited, outputs) if edited else None
        decay_top_p(rows, self._tables.sequences, sampling)
        token_ids, logprobs, cutoffs = self._sample(logits, scores, slots)
        scores = logits if scores is None else scores
        outputs.add_logits(rows, logits)
        outputs.add_top_tokens(rows, logits, token_ids, logprobs)
        outputs.add_candidates(edited, logits, scores)
        outputs.add_normalized(rows, scores, cutoffs, token_ids, sampling)
        return token_ids, logprobs

    def _sample(
        self, logits: Tensor, scores: Tensor | None, slots: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        sampling, positions = self._tables.sampling, self._tables.sequences.num_known
        cutoffs = self._kernels.find_cutoffs(logits if scores is None else scores, slots, sampling)
        return *self._kernels.sample(logits, scores, cutoffs, slots, positions, sampling), cutoffs

    def _edit(self, logits: Tensor, rows: list[OptionRow], outputs: StepOutputs) -> Tensor:
        scores = Scores(logits, self._tables.sequences)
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
        if guided := {row.row: (m, row.options) for row in rows if (m := row.options.matcher)}:
            numbers = list(guided)
            masks = np.empty((len(guided), -(-matrix.shape[1] // 32)), np.int32)
            errors = fill_masks(
                [matcher for matcher, _ in guided.values()],
                [new_ids[number] for number in numbers],
                [options.end_ids for _, options in guided.values()],
                masks,
            )
            outputs.add_errors({numbers[i]: f"guide: {cause}" for i, cause in errors.items()})
            on_device = upload(np.array(numbers, np.int32), matrix.device)
            self._kernels.apply_masks(matrix, on_device, upload(masks, matrix.device))
        return matrix
