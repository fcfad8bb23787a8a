"""Runs the vision encoder for a step's image tokens, and sets how they rotate and attend."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep, Overlay
from gpu_worker.models.base import ModelSpec
from gpu_worker.runner.model_states.base import Forward, ModelState, Prepared
from gpu_worker.runner.model_states.plain import PlacedRows, empty_overlay, upload_placed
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
        self,
        spec: ModelSpec,
        encoder: VisionEncoder | None,
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Only the first pipeline stage has an encoder. The others still rotate and attend."""
        vision = spec.vision
        assert vision
        self._device = device
        self._images = vision.describe().images
        self._embedder = embeddings = rotations = None
        if encoder:
            row_size = spec.hidden_size * (1 + len(vision.deepstack_blocks))
            sizes = (limits.max_batch_tokens, limits.max_model_len, limits.tokens_per_block)
            self._embedder = ImageEmbedder(encoder, row_size, *sizes)
            embeddings = empty_overlay(limits.max_batch_tokens, row_size, dtype, device)
        if vision.mrope_axes:
            rotations = empty_overlay(
                limits.max_batch_tokens, 2 * len(vision.mrope_axes), torch.float32, device
            )
        self._overlays = _ImageOverlays(embeddings, rotations, spec.hidden_size)
        # Without images only a caller's own rotations need the edit, which is too rare for graphs.
        self.graph_edit = self._overlays if vision.is_loaded else None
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
        embeddings = None
        if needs and self._embedder:
            places = upload(np.concatenate(spans, dtype=np.int64), self._device)
            embeddings = PlacedRows(places, self._embedder.embed(needs))
        has_overlays = self._overlays.write(embeddings, upload_placed(rotations, self._device))
        if self._embedder and step.HasField("vision_work"):
            _run_ahead(self._embedder, step.vision_work, batch)
        if spans and self._bidirectional_layers:
            return Prepared(rows, partial(self._widen, ImageSpans.of(spans, self._device)))
        return Prepared(rows, self._overlays if has_overlays else None)

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        if self._embedder:
            self._embedder.warm_up()
        forward(shapes[0], [self._overlays])
        for shape in shapes if self._bidirectional_layers else ():
            # These are as many of the largest images as the shape's patches allow.
            length = min(max_piece_tokens(self._images), shape.tokens)
            num_patches = VISION_PATCHES_PER_TOKEN * shape.tokens
            count = -(-num_patches // (length * self._images.merge_size**2))
            spans = ImageSpans.of([range(length)] * count, self._device)
            forward(shape, [partial(self._widen, spans)])

    def _widen(self, spans: ImageSpans, step: ForwardStep) -> ForwardStep:
        """Edit a step whose images' tokens attend to one another in both directions."""
        layers = self._bidirectional_layers
        caches = [spans.widen(it) if n in layers else it for n, it in enumerate(step.caches)]
        return replace(self._overlays(step), caches=caches)


def _run_ahead(
    embedder: ImageEmbedder, work: worker_pb2.VisionWork, batch: PersistentBatch
) -> None:
    """The work changes no answer, so it is passed over if its piece is gone."""
    attachment = batch.attachments.get(work.attachment_id)
    for piece in attachment.pieces if attachment else ():
        if piece.start == work.piece_start and 0 < work.share <= 1:
            embedder.run_ahead(piece, work.share)


class _ImageOverlays:
    """Holds a step's image embeddings and rotations in fixed tensors, and applies them."""

    def __init__(
        self, embeddings: Overlay | None, rotations: Overlay | None, hidden_size: int
    ) -> None:
        """Each row of `embeddings` has the token's own, and then any of DeepStack."""
        self._embeddings = embeddings
        self._rotations = rotations
        self._hidden_size = hidden_size
        self._written: list[Overlay] = []

    def write(self, embeddings: PlacedRows | None, rotations: PlacedRows | None) -> bool:
        """Replace the last step's values, and say whether this one has any."""
        for overlay in self._written:
            overlay.is_set.zero_()
        pairs = ((embeddings, self._embeddings), (rotations, self._rotations))
        self._written = [
            placed.write_to(overlay) for placed, overlay in pairs if placed and overlay
        ]
        return bool(self._written)

    def __call__(self, step: ForwardStep) -> ForwardStep:
        positions = step.inputs.positions
        count = len(positions)
        if self._embeddings:
            is_set, values = (it[:count] for it in self._embeddings)
            own, *deepstack = (Overlay(is_set, it) for it in values.split(self._hidden_size, dim=1))
            step = replace(step.with_embeddings(own), deepstack=tuple(deepstack))
        if not self._rotations:
            return step
        # The RoPE table is rebuilt with a row for each token, and positions become row numbers.
        (table,), given = {*step.cos_sins}, Overlay(*(it[:count] for it in self._rotations))
        assert table is not None
        # The slot's position offset may have put these tokens outside the model's table.
        by_token = table.index_select(0, positions.masked_fill_(given.is_set, 0))
        table = given.over(by_token.flatten(1)).view_as(by_token)
        torch.arange(count, out=positions)
        return replace(step, cos_sins=[table] * len(step.cos_sins))
