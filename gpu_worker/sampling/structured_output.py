"""Applies structured output, by masking the tokens that a sequence's grammar does not allow."""

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.device.transfer import upload
from gpu_worker.guided.matchers import fill_masks
from gpu_worker.guided.tree_masks import Draft, fill_draft_masks
from gpu_worker.sampling.logits_op import LogitsOp, SamplingStep
from octavo_kernels.sampling import apply_masks


class StructuredOutput(LogitsOp):
    """The host computes the token bitmasks while the device runs the forward pass."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.attachment and options.attachment.grammar)

    def start(self, options: SlotOptions, num_valid_ids: int) -> None:
        assert options.attachment and options.attachment.grammar
        output = options.first_token_ids[options.num_prompt_tokens :].tolist()
        options.matcher = options.attachment.grammar.start(output)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        matrix, masks = step.edit().matrix, _bitmasks(step, rows)
        row_ids = upload(np.array([row.row for row in rows], np.int32), step.device)
        apply_masks(matrix, row_ids, upload(masks, step.device))


def _bitmasks(step: SamplingStep, rows: list[OptionRow]) -> NDArray[np.int32]:
    """Returns a mask for each of the rows, and fails those whose grammar could not go on."""
    roots = {i: m for i, row in enumerate(rows) if not row.node and (m := row.options.matcher)}
    root_rows = [rows[i] for i in roots]
    root_masks = np.empty((len(roots), -(-step.logits.shape[1] // 32)), np.int32)
    errors = fill_masks(
        list(roots.values()),
        [step.new_token_ids[row.row] for row in root_rows],
        [row.options.end_ids for row in root_rows],
        root_masks,
    )
    step.outputs.add_errors({root_rows[i].row: f"guide: {cause}" for i, cause in errors.items()})
    if not step.read_drafts:
        return root_masks

    masks, trees = np.zeros((len(rows), root_masks.shape[1]), np.int32), step.read_drafts()
    masks[list(roots)] = root_masks
    drafts = [
        Draft(i, i - row.node + trees[row.row][1], trees[row.row][0], row.options.end_ids)
        for i, row in enumerate(rows)
        if row.node
    ]
    fill_draft_masks(roots, drafts, masks)
    return masks
