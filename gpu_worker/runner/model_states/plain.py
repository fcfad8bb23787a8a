"""Handles what any decoder's prompt can ask for: scores, position ids and prompt embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.errors import require
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep, Overlay
from gpu_worker.runner.model_states.base import Forward, ModelState, Prepared
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2


class PlacedRows(NamedTuple):
    """Lists some of a step's tokens, with a value for each."""

    places: Tensor  # int64 indices among the step's tokens
    values: Tensor  # [places, ...]

    def write_to(self, overlay: Overlay) -> Overlay:
        overlay.is_set.index_fill_(0, self.places, True)
        overlay.values.index_copy_(0, self.places, self.values.flatten(1).to(overlay.values.dtype))
        return overlay


def empty_overlay(num_tokens: int, width: int, dtype: torch.dtype, device: torch.device) -> Overlay:
    is_set = torch.zeros(num_tokens, dtype=torch.bool, device=device)
    return Overlay(is_set, is_set.new_empty(num_tokens, width, dtype=dtype))


class PlainState(ModelState):
    def __init__(
        self, vocab_size: int, limits: Limits, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype = dtype
        self._vocab_size = vocab_size
        self._limits = limits
        self._device = device

    def check(self, step: worker_pb2.StepRequest, batch: PersistentBatch) -> None:
        if not self._limits.max_encoder_tokens:
            for sequence in step.new_sequences:
                require(not sequence.HasField("encoding"), "there is no encoder")

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        if not rows.with_options:
            return Prepared(rows)
        positions, embeddings = [], []
        for row in rows.prefills_with_options:
            attachment, part = row.options.attachment, slice(row.start, row.prompt_part.stop)
            if attachment and attachment.position_ids.size:
                positions.append((row.step_places(), attachment.position_ids[part]))
            if attachment and attachment.embedding_table.size:
                # A virtual token's id is the vocabulary's size plus its row in the table.
                table_rows = row.options.first_token_ids[part] - self._vocab_size
                if (is_virtual := table_rows >= 0).any():
                    values = attachment.embedding_table[table_rows[is_virtual]]
                    embeddings.append((row.step_places()[is_virtual], values))
        scored = [row.step_places() for row in rows.scored]
        if not (scored or positions or embeddings):
            return Prepared(rows)
        overlay = None
        if placed := upload_placed(embeddings, self._device):
            sizes = int(rows.query_lens.sum()), placed.values.shape[1]
            overlay = placed.write_to(empty_overlay(*sizes, self._dtype, self._device))
        edit = _PromptEdit(
            upload(np.concatenate(scored), self._device) if scored else None,
            upload_placed(positions, self._device),
            overlay,
        )
        return Prepared(rows, edit)

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        places = torch.zeros(self._limits.max_scored_tokens, dtype=torch.int64, device=self._device)
        forward(shapes[0], [_PromptEdit(places)]).log_softmax(dim=1, dtype=torch.float32)


@dataclass(frozen=True)
class _PromptEdit:
    scored_places: Tensor | None
    positions: PlacedRows | None = None
    embeddings: Overlay | None = None

    def __call__(self, step: ForwardStep) -> ForwardStep:
        inputs = step.inputs
        if self.positions:
            inputs.positions.index_copy_(0, *self.positions)
        if self.embeddings:
            step = step.with_embeddings(self.embeddings)
        if self.scored_places is None:
            return step
        # The scored tokens get logits too, which follow those of the rows' last tokens.
        last_tokens = torch.cat((inputs.last_tokens, self.scored_places.int()))
        return replace(step, inputs=replace(inputs, last_tokens=last_tokens))


def upload_placed(
    parts: Sequence[tuple[NDArray[np.int64], NDArray[np.generic]]], device: torch.device
) -> PlacedRows | None:
    """Join several pairs of places and values, and upload them. With no pairs, return None."""
    if not parts:
        return None
    places, values = (upload(np.concatenate(column), device) for column in zip(*parts, strict=True))
    return PlacedRows(places, values)
