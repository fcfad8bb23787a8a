"""Runs the vision encoder for a step's image tokens, and applies multimodal RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep, PlacedRows
from gpu_worker.runner.model_states.base import Forward, ModelState, Prepared
from gpu_worker.runner.model_states.plain import upload_placed
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.vision.embedder import ImageEmbedder, Need
from octavo_api.v1 import worker_pb2


class VisionState(ModelState):
    def __init__(self, embedder: ImageEmbedder | None, device: torch.device) -> None:
        """Only the first pipeline stage has an embedder. Later ones still apply the rotations."""
        self._embedder = embedder
        self._device = device

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        needs, places, rotations = [], [], []
        for row in rows.prefills_with_options:
            if not (attachment := row.options.attachment):
                continue
            stop = row.prompt_part.stop
            for piece in attachment.pieces:
                start, end = max(row.start, piece.start), min(stop, piece.end)
                if start < end:
                    needs.append(Need(piece, start, end, row.options.num_prompt_tokens))
                    offset = row.first_token - row.start
                    places.append(np.arange(start + offset, end + offset, dtype=np.int64))
            given = attachment.rotations
            if given and len(own := given.cos_sin[row.start : stop]):
                rotations.append((row.step_places()[: len(own)], own))
        embeddings = None
        if needs and self._embedder:
            values = self._embedder.embed(needs)
            embeddings = PlacedRows(upload(np.concatenate(places), self._device), values)
        if not (embeddings or rotations):
            return Prepared(rows)
        return Prepared(rows, _ImageEdit(embeddings, upload_placed(rotations, self._device)))

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        if self._embedder:
            self._embedder.warm_up()


@dataclass(frozen=True)
class _ImageEdit:
    embeddings: PlacedRows | None
    rotations: PlacedRows | None  # the cosines and sines of each place

    def __call__(self, step: ForwardStep) -> ForwardStep:
        if self.embeddings:
            step = step.with_embeddings(self.embeddings)
        if not self.rotations:
            return step
        # The RoPE table is rebuilt with a row for each token, and positions become row numbers.
        (table,), positions = {*step.cos_sins}, step.inputs.positions
        assert table is not None
        # The slot's position offset may have put these tokens outside the model's table.
        positions.index_fill_(0, self.rotations.places, 0)
        table = table.index_select(0, positions).index_copy_(0, *self.rotations)
        torch.arange(len(positions), out=positions)
        return replace(step, cos_sins=[table] * len(step.cos_sins))
