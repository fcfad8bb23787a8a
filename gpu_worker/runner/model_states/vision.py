"""Runs the vision encoder for a step's image tokens, and sets how they rotate and attend."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep, PlacedRows
from gpu_worker.models.base import ModelSpec
from gpu_worker.runner.model_states.base import Forward, ModelState, Prepared
from gpu_worker.runner.model_states.plain import upload_placed
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.vision.bidirectional import ImageSpans
from gpu_worker.vision.embedder import ImageEmbedder, Need
from gpu_worker.vision.encoder import VisionEncoder
from octavo_api.media.image_layout import max_piece_tokens
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import worker_pb2
from octavo_api.v1.executor_pb2 import ImageConfig
from octavo_api.wire.limits import VISION_PATCHES_PER_TOKEN


def check_room_for_images(images: ImageConfig, limits: Limits) -> None:
    """Raise StartupError if an image that must be computed in one step never could be."""
    if not images.is_bidirectional:
        return
    count = min(max_piece_tokens(images), limits.max_model_len)
    problem = f"this model computes an image's {count} tokens in one step"
    if count > limits.max_batch_tokens:
        raise StartupError(f"{problem}; raise --max-batch-tokens, or give --language-model-only")
    size = limits.tokens_per_block
    for group in limits.groups:
        # The image and the window before it may each begin inside a block.
        needed = min(group.num_seen_blocks + -(-count // size) + 2, limits.max_model_len // size)
        if group.window_tokens and group.num_blocks < needed:
            raise StartupError(f"{problem}, which needs {needed} KV blocks, not {group.num_blocks}")


class VisionState(ModelState):
    def __init__(
        self, spec: ModelSpec, encoder: VisionEncoder | None, limits: Limits, device: torch.device
    ) -> None:
        """Only the first pipeline stage has an encoder. The others still rotate and attend."""
        vision = spec.vision
        assert vision
        self._device = device
        self._hidden_size = spec.hidden_size
        self._images = vision.describe().images
        self._embedder = None
        if encoder:
            row_size = spec.hidden_size * (1 + len(vision.deepstack_blocks))
            sizes = (limits.max_batch_tokens, limits.max_model_len, limits.tokens_per_block)
            self._embedder = ImageEmbedder(encoder, row_size, *sizes)
        self._bidirectional_layers = {
            layer
            for layer, window in enumerate(spec.layer_windows)
            if self._images.is_bidirectional and (window or not vision.is_causal_without_window)
        }

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        needs, spans, rotations = [], [], []
        for row in rows.prefills_with_options:
            if not (attachment := row.options.attachment):
                continue
            stop = row.prompt_part.stop
            for piece in attachment.pieces:
                start, end = max(row.start, piece.start), min(stop, piece.end)
                if start < end:
                    needs.append(Need(piece, start, end, row.options.num_prompt_tokens))
                    offset = row.first_token - row.start
                    spans.append(range(start + offset, end + offset))
            given = attachment.rotations
            if given and len(own := given.cos_sin[row.start : stop]):
                rotations.append((row.step_places()[: len(own)], own))
        edit = _ImageEdit(rotations=upload_placed(rotations, self._device))
        if needs and self._embedder:
            places = upload(np.concatenate(spans, dtype=np.int64), self._device)
            parts = self._embedder.embed(needs).split(self._hidden_size, dim=1)
            edit.embeddings = tuple(PlacedRows(places, values) for values in parts)
        if self._embedder and step.HasField("vision_work"):
            _run_ahead(self._embedder, step.vision_work, batch)
        if spans and self._bidirectional_layers:
            edit.spans, edit.layers = ImageSpans.of(spans, self._device), self._bidirectional_layers
        return Prepared(rows, edit if edit.embeddings or edit.rotations or edit.spans else None)

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        if self._embedder:
            self._embedder.warm_up()
        for shape in shapes if self._bidirectional_layers else ():
            # These are as many of the largest images as the shape's patches allow.
            length = min(max_piece_tokens(self._images), shape.tokens)
            num_patches = VISION_PATCHES_PER_TOKEN * shape.tokens
            count = -(-num_patches // (length * self._images.merge_size**2))
            spans = ImageSpans.of([range(length)] * count, self._device)
            forward(shape, [_ImageEdit(spans=spans, layers=self._bidirectional_layers)])


def _run_ahead(
    embedder: ImageEmbedder, work: worker_pb2.VisionWork, batch: PersistentBatch
) -> None:
    """The work changes no answer, so it is passed over if its piece is gone."""
    attachment = batch.attachments.get(work.attachment_id)
    for piece in attachment.pieces if attachment else ():
        if piece.start == work.piece_start and 0 < work.share <= 1:
            embedder.run_ahead(piece, work.share)


@dataclass
class _ImageEdit:
    embeddings: tuple[PlacedRows, ...] = ()  # the tokens' own, and then any of DeepStack
    rotations: PlacedRows | None = None  # the cosines and sines of each place
    spans: ImageSpans | None = None
    layers: Container[int] = ()  # whose attention is bidirectional within the spans

    def __call__(self, step: ForwardStep) -> ForwardStep:
        if self.embeddings:
            step = replace(step.with_embeddings(self.embeddings[0]), deepstack=self.embeddings[1:])
        if spans := self.spans:
            caches = [
                spans.widen(it) if n in self.layers else it for n, it in enumerate(step.caches)
            ]
            step = replace(step, caches=caches)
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
