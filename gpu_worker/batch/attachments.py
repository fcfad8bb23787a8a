"""A request's large inputs, such as its grammar and images, which arrive apart from the steps."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import grpc
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.guided.errors import GuideError
from gpu_worker.guided.grammars import Grammars
from gpu_worker.guided.matchers import Grammar
from gpu_worker.models.base import ModelSpec
from gpu_worker.vision.mrope import Rotations
from gpu_worker.vision.pieces import ImagePreprocessor, Piece
from gpu_worker.vision.spec import VisionSpec
from octavo_api.errors import OctavoError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_floats, unpack_ints
from octavo_api.wire.limits import MAX_WORD_TOKENS

ANY_TOKEN = -1
_MAX_EARLY_RELEASES = 1024


@dataclass
class Attachment:
    """The inputs, on the host. Those that every step needs are uploaded at their first use."""

    device: torch.device
    bias_ids: NDArray[np.int64]
    bias_values: NDArray[np.float32]
    bad_words: NDArray[np.int32]  # [words, MAX_WORD_TOKENS], padded on the left with ANY_TOKEN
    embedding_table: NDArray[np.float32]  # [virtual tokens, hidden size]
    position_ids: NDArray[np.int32]
    draft_logits: NDArray[np.float32]  # [external drafts, vocabulary]
    # These two are flat, because only the runner knows their widths.
    encoder_features: NDArray[np.float32]
    cross_attention_mask: NDArray[np.uint8]
    rotations: Rotations | None
    pieces: list[Piece] = field(default_factory=list)
    grammar: Grammar | None = None
    allowed_ids: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @cached_property
    def device_bias(self) -> tuple[Tensor, Tensor]:
        return upload(self.bias_ids, self.device), upload(self.bias_values, self.device)

    @cached_property
    def device_allowed_ids(self) -> Tensor:
        return upload(self.allowed_ids, self.device)

    @cached_property
    def device_bad_words(self) -> Tensor:
        return upload(self.bad_words, self.device)


class AttachmentReader:
    """Prepares attachments away from the step path. Use it on the worker's event loop."""

    def __init__(
        self, spec: ModelSpec, max_model_len: int, grammars: Grammars, device: torch.device
    ) -> None:
        self._spec = spec
        self._max_model_len = max_model_len
        self._grammars = grammars
        self._images = ImagePreprocessor(max_model_len)
        self._device = device
        self._fencing_token = 0
        # Closing an attachment's stack stops the work on it and frees what it has reserved.
        self._lifetimes: dict[int, ExitStack] = {}
        # A release travels on the step stream, and so may overtake the attachment itself.
        self._early_releases = deque[int](maxlen=_MAX_EARLY_RELEASES)

    async def read(self, request: worker_pb2.AttachRequest) -> Attachment:
        """Checks and converts the inputs. It fails with CANCELLED once they are released."""
        self._follow_lease(request.fencing_token)
        if request.attachment_id not in self._early_releases:
            lifetime = self._lifetimes.setdefault(request.attachment_id, ExitStack())
            reading = asyncio.create_task(self._read(request, lifetime))
            lifetime.callback(reading.cancel)
            try:
                await asyncio.wait([reading])
            finally:
                if not reading.done() or reading.cancelled() or reading.exception():
                    lifetime.close()
            if not reading.cancelled():
                return reading.result()
        raise OctavoError(grpc.StatusCode.CANCELLED, "the attachment was released")

    def release(self, fencing_token: int, attachment_ids: Iterable[int]) -> None:
        """Stops the compiling and decoding for these attachments, and frees their shares."""
        self._follow_lease(fencing_token)
        for attachment_id in attachment_ids:
            if lifetime := self._lifetimes.pop(attachment_id, None):
                lifetime.close()
            else:
                self._early_releases.append(attachment_id)

    def _follow_lease(self, fencing_token: int) -> None:
        """A new lease voids all attachments of the last one, and may use their ids again."""
        if fencing_token != self._fencing_token:
            self.release(self._fencing_token, list(self._lifetimes))
            self._early_releases.clear()
            self._fencing_token = fencing_token

    async def _read(self, request: worker_pb2.AttachRequest, lifetime: ExitStack) -> Attachment:
        attachment = await asyncio.to_thread(self._read_arrays, request)
        if request.images:
            await self._read_images(request, attachment)
        if request.HasField("guide"):
            try:
                attachment.grammar = await self._grammars.compile(
                    request.guide, request.max_compile_seconds, request.tenant, lifetime
                )
            except GuideError as error:
                kind = request.guide.WhichOneof("kind")
                raise OctavoError.invalid(f"guide.{kind}", str(error)) from None
        return attachment

    def _read_arrays(self, request: worker_pb2.AttachRequest) -> Attachment:
        """Checks every value that will become an index on the device."""
        vocab_size, hidden_size = self._spec.vocab_size, self._spec.hidden_size
        bias_ids = np.array(request.logit_bias.token_ids, np.int64)
        _require(len(bias_ids) == len(request.logit_bias.values), "logit_bias")
        _require(((bias_ids >= 0) & (bias_ids < vocab_size)).all(), "logit_bias")
        allowed_ids = np.array(request.allowed_token_ids, np.int64)
        _require(((allowed_ids >= 0) & (allowed_ids < vocab_size)).all(), "allowed_token_ids")
        bad_words = np.full((len(request.bad_words), MAX_WORD_TOKENS), ANY_TOKEN, np.int32)
        for row, word in zip(bad_words, request.bad_words, strict=True):
            _require(0 < len(word.ids) <= len(row) and 0 <= word.ids[-1] < vocab_size, "bad_words")
            row[-len(word.ids) :] = word.ids
        _require(len(request.embedding_table) % (4 * hidden_size) == 0, "embedding_table")
        _require(len(request.position_ids) % 4 == 0, "position_ids")
        position_ids = unpack_ints(request.position_ids)
        _require((position_ids.view(np.uint32) < self._max_model_len).all(), "position_ids")
        _require(len(request.draft_logits) % (4 * vocab_size) == 0, "speculation.drafts.logits")
        _require(len(request.encoder_features) % 4 == 0, "encoder.features")
        return Attachment(
            self._device,
            bias_ids,
            np.array(request.logit_bias.values, np.float32),
            bad_words,
            unpack_floats(request.embedding_table).reshape(-1, hidden_size),
            position_ids,
            unpack_floats(request.draft_logits).reshape(-1, vocab_size),
            unpack_floats(request.encoder_features),
            np.frombuffer(request.cross_attention_mask, np.uint8),
            self._read_rotations(request),
            allowed_ids=allowed_ids,
        )

    def _read_rotations(self, request: worker_pb2.AttachRequest) -> Rotations | None:
        if not (table := request.mrope_rotary_cos_sin):
            return None
        spec = self._spec
        _require(2 * len(self._vision_spec().mrope_axes) == spec.head_dim, "multimodal")
        _require(not request.images, "multimodal")
        _require(len(table) % (4 * spec.head_dim) == 0, "multimodal")
        pairs = unpack_floats(table).reshape(-1, spec.head_dim // 2, 2)
        return Rotations.given(pairs, request.mrope_position_deltas)

    async def _read_images(self, request: worker_pb2.AttachRequest, attachment: Attachment) -> None:
        spec = self._vision_spec()
        _require(spec.is_loaded, "prompt.chat")
        attachment.pieces = await self._images.read(request, spec.images)
        if spec.mrope_axes and (rope := self._spec.layer_ropes[0]):
            attachment.rotations = await asyncio.to_thread(
                Rotations.of, attachment.pieces, rope, spec.mrope_axes
            )

    def _vision_spec(self) -> VisionSpec:
        _require(self._spec.vision, "multimodal")
        return cast(VisionSpec, self._spec.vision)


def _require(condition: object, name: str) -> None:
    if not condition:
        raise OctavoError.invalid(name, "does not fit this worker's model")
