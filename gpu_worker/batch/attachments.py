"""A request's bulky inputs, which arrive beside the step stream."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.guided.grammars import Grammars, GuideError
from gpu_worker.guided.matchers import Grammar
from gpu_worker.models.base import ModelSpec
from gpu_worker.models.vision import VisionSpec
from gpu_worker.vision.mrope import Rotations
from gpu_worker.vision.pieces import Piece, read_pieces
from octavo_api.errors import OctavoError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_floats, unpack_ints
from octavo_api.wire.limits import MAX_WORD_TOKENS

ANY_TOKEN = -1
_COMPILE_THREADS = _IMAGE_THREADS = 8

_Media = tuple[list[Piece], Rotations | None]


@dataclass
class Attachment:
    """On the host. What every step needs goes to the device at its first use."""

    device: torch.device
    grammar: Grammar | None
    bias_ids: NDArray[np.int64]
    bias_values: NDArray[np.float32]
    bad_words: NDArray[np.int32]  # [words, MAX_WORD_TOKENS], padded on the left with ANY_TOKEN
    embedding_table: NDArray[np.float32]  # [virtual tokens, hidden size]
    position_ids: NDArray[np.int32]
    draft_logits: NDArray[np.float32]  # [external drafts, vocabulary]
    # These two are flat: the runner knows their widths.
    encoder_features: NDArray[np.float32]
    cross_attention_mask: NDArray[np.uint8]
    pieces: list[Piece]
    rotations: Rotations | None

    @cached_property
    def device_bias(self) -> tuple[Tensor, Tensor]:
        return upload(self.bias_ids, self.device), upload(self.bias_values, self.device)

    @cached_property
    def device_bad_words(self) -> Tensor:
        return upload(self.bad_words, self.device)


class AttachmentReader:
    def __init__(
        self, spec: ModelSpec, max_model_len: int, grammars: Grammars, device: torch.device
    ) -> None:
        self._spec = spec
        self._max_model_len = max_model_len
        self._grammars = grammars
        self._device = device
        self._compilers = ThreadPoolExecutor(_COMPILE_THREADS, "compile")
        self._decoders = ThreadPoolExecutor(_IMAGE_THREADS, "image")

    async def read_on_threads(self, request: worker_pb2.AttachRequest) -> Attachment:
        """Guides and images are slow, and neither holds up an attachment that has none."""
        run = asyncio.get_running_loop().run_in_executor
        media = await run(self._decoders, self._read_media, request) if request.images else None
        pool = self._compilers if request.HasField("guide") else None
        return await run(pool, self.read, request, media)

    def read(self, request: worker_pb2.AttachRequest, media: _Media | None = None) -> Attachment:
        """Checks all that will become an index on the device. It may take seconds."""
        vocab_size, hidden_size = self._spec.vocab_size, self._spec.hidden_size
        bias_ids = np.array(request.logit_bias.token_ids, np.int64)
        _require(len(bias_ids) == len(request.logit_bias.values), "logit_bias")
        _require(((bias_ids >= 0) & (bias_ids < vocab_size)).all(), "logit_bias")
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
        grammar = None
        if request.HasField("guide"):
            try:
                grammar = self._grammars.compile(request.guide, request.max_compile_seconds)
            except GuideError as error:
                field = f"guide.{request.guide.WhichOneof('kind')}"
                raise OctavoError.invalid(field, str(error)) from None
        return Attachment(
            self._device,
            grammar,
            bias_ids,
            np.array(request.logit_bias.values, np.float32),
            bad_words,
            unpack_floats(request.embedding_table).reshape(-1, hidden_size),
            position_ids,
            unpack_floats(request.draft_logits).reshape(-1, vocab_size),
            unpack_floats(request.encoder_features),
            np.frombuffer(request.cross_attention_mask, np.uint8),
            *(media or self._read_media(request)),
        )

    def _read_media(self, request: worker_pb2.AttachRequest) -> _Media:
        spec, table = self._spec, request.mrope_rotary_cos_sin
        if not (request.images or table):
            return [], None
        _require(isinstance(spec, VisionSpec) and not (request.images and table), "multimodal")
        assert isinstance(spec, VisionSpec)
        if table:
            _require(spec.mrope_sections and len(table) % (4 * spec.head_dim) == 0, "multimodal")
            pairs = unpack_floats(table).reshape(-1, spec.head_dim // 2, 2)
            return [], Rotations.given(pairs, request.mrope_position_deltas)
        pieces = read_pieces(request.images, request.piece_starts, spec.images, self._max_model_len)
        if spec.mrope_sections and (rope := spec.layer_ropes[0]):
            return pieces, Rotations.of(pieces, rope, spec.mrope_sections)
        return pieces, None


def _require(condition: object, field: str) -> None:
    if not condition:
        raise OctavoError.invalid(field, "does not fit this worker's model")
