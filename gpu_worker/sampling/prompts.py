"""What a step's prompt tokens ask of the forward pass. Such a step cannot replay a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.vision.embedder import ImageEmbedder, Need
from octavo_kernels.runtime.tensors import StepInputs


@dataclass(frozen=True)
class PromptWork:
    """Places are indices among the step's tokens."""

    scoring_rows: list[OptionRow]
    scored_places: Tensor | None = None
    positions: tuple[Tensor, Tensor] | None = None  # places, and the position of each
    virtual_tokens: tuple[Tensor, Tensor] | None = None  # places, and the embedding of each
    rotations: tuple[Tensor, Tensor] | None = None  # places, and the cosines and sines of each

    @classmethod
    def of(
        cls,
        rows: list[OptionRow],
        vocab_size: int,
        images: ImageEmbedder | None,
        device: torch.device,
    ) -> "PromptWork | None":
        """It launches the vision tower, if these tokens need it."""
        rows = [row for row in rows if row.start < row.options.num_prompt_tokens]
        scoring_rows, positions, virtual_tokens, rotations = [], [], [], []
        for row in rows:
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
            given = attachment.rotations if attachment else None
            if given and len(own := given.cos_sin[part]):
                rotations.append((row.step_places()[: len(own)], own))
        needs = _image_needs(rows)
        if not (scoring_rows or positions or virtual_tokens or rotations or needs):
            return None
        embedded = _upload_pairs(virtual_tokens, device)
        if needs and images:
            embedded = _with_images(embedded, needs, images)
        scored = [row.step_places() for row in scoring_rows]
        return cls(
            scoring_rows,
            upload(np.concatenate(scored), device) if scored else None,
            _upload_pairs(positions, device),
            embedded,
            _upload_pairs(rotations, device),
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

    def apply(self, step: ForwardStep) -> ForwardStep:
        """With rotations, the table gets a row for each token, and a position names that row."""
        step = replace(step, virtual_tokens=self.virtual_tokens)
        if not self.rotations:
            return step
        (table,), positions = {*step.cos_sins}, step.inputs.positions
        assert table is not None
        # The slot's offset may have put these tokens' positions outside the table.
        positions.index_fill_(0, self.rotations[0], 0)
        table = table.index_select(0, positions).index_copy_(0, *self.rotations)
        torch.arange(len(positions), out=positions)
        return replace(step, cos_sins=[table] * len(step.cos_sins))


def _image_needs(rows: list[OptionRow]) -> list[tuple[int, Need]]:
    """Each with the place of its first token."""
    needs = []
    for row in rows:
        for piece in row.options.attachment.pieces if row.options.attachment else ():
            start, end = max(row.start, piece.start), min(row.prompt_part.stop, piece.end)
            if start < end:
                need = Need(piece, start, end, row.options.num_prompt_tokens)
                needs.append((row.first_token + start - row.start, need))
    return needs


def _with_images(
    others: tuple[Tensor, Tensor] | None, needs: list[tuple[int, Need]], images: ImageEmbedder
) -> tuple[Tensor, Tensor]:
    rows = images.embed([need for _, need in needs])
    runs = [first + np.arange(need.end - need.start, dtype=np.int64) for first, need in needs]
    places = upload(np.concatenate(runs), rows.device)
    if others is None:
        return places, rows
    return torch.cat((others[0], places)), torch.cat((others[1].to(rows.dtype), rows))


def _upload_pairs(
    pairs: Sequence[tuple[NDArray[np.int64], NDArray[np.generic]]], device: torch.device
) -> tuple[Tensor, Tensor] | None:
    if not pairs:
        return None
    places, values = (upload(np.concatenate(column), device) for column in zip(*pairs, strict=True))
    return places, values
