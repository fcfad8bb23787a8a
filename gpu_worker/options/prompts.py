"""What a step's prompt tokens ask of the forward pass. Such a step cannot replay a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.options.slot import OptionRow
from gpu_worker.runner.transfer import upload
from octavo_kernels.tensors import StepInputs


@dataclass(frozen=True)
class PromptWork:
    """Places are indices among the step's tokens."""

    scoring_rows: list[OptionRow]
    scored_places: Tensor | None = None
    positions: tuple[Tensor, Tensor] | None = None  # places, and the position of each
    virtual_tokens: tuple[Tensor, Tensor] | None = None  # places, and the embedding of each

    @classmethod
    def of(
        cls, rows: list[OptionRow], vocab_size: int, device: torch.device
    ) -> "PromptWork | None":
        scoring_rows, positions, virtual_tokens = [], [], []
        for row in rows:
            if row.start >= row.options.num_prompt_tokens:
                continue
            attachment, part = row.options.attachment, slice(row.start, row.prompt_part.stop)
            if row.options.asked.scores_prompt:
                scoring_rows.append(row)
            if attachment and attachment.position_ids.size:
                positions.append((row.step_places(), attachment.position_ids[part]))
            if attachment and attachment.embedding_table.size:
                table_rows = row.options.first_token_ids[part] - vocab_size
                if (is_virtual := table_rows >= 0).any():
                    embeddings = attachment.embedding_table[table_rows[is_virtual]]
                    virtual_tokens.append((row.step_places()[is_virtual], embeddings))
        if not (scoring_rows or positions or virtual_tokens):
            return None
        scored = [row.step_places() for row in scoring_rows]
        return cls(
            scoring_rows,
            upload(np.concatenate(scored), device) if scored else None,
            _upload_pairs(positions, device),
            _upload_pairs(virtual_tokens, device),
        )

    def edit(self, inputs: StepInputs) -> StepInputs:
        """The scored tokens join those whose logits are computed, after each row's last."""
        if self.positions:
            inputs.positions.index_copy_(0, *self.positions)
        if self.virtual_tokens:
            inputs.token_ids.index_fill_(0, self.virtual_tokens[0], 0)
        if self.scored_places is None:
            return inputs
        return replace(
            inputs, last_tokens=torch.cat((inputs.last_tokens, self.scored_places.int()))
        )


def _upload_pairs(
    pairs: Sequence[tuple[NDArray[np.int64], NDArray[np.generic]]], device: torch.device
) -> tuple[Tensor, Tensor] | None:
    if not pairs:
        return None
    places, values = (upload(np.concatenate(column), device) for column in zip(*pairs, strict=True))
    return places, values
