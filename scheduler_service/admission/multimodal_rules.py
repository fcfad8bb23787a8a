"""Validates a caller's own multimodal embeddings and M-RoPE tables, and hashes them."""

from array import array
from collections import defaultdict
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from scheduler_service.admission import bounds
from scheduler_service.admission.chat_images import count_images
from scheduler_service.admission.media import Media
from scheduler_service.model.served_model import ServedModel

_HASH_BYTES = 32


def has_multimodal(request: pb.GenerateRequest) -> bool:
    return request.HasField("multimodal") and request.multimodal != pb.MultimodalInput()


def check_multimodal(request: pb.GenerateRequest, model: ServedModel) -> None:
    """Refuses options that cannot be combined. `read_multimodal` checks the values."""
    own, config = request.multimodal, model.config
    has_images, has_delta = count_images(request.prompt.chat), own.HasField("mrope_position_deltas")
    if request.position_ids and (has_delta or (has_images and config.has_mrope)):
        raise OctavoError.invalid("position_ids", "cannot be used with multimodal RoPE")
    if has_images and config.images.is_bidirectional:
        # Scoring takes a prompt in small chunks, and such an image cannot be cut.
        output = request.output
        scores = [
            (f"output.{it}", getattr(output, it)) for it in ("prompt_logprobs", "context_logits")
        ]
        bounds.refuse_any(scores, f"cannot be used with images on {model.architecture}")
    if not has_multimodal(request):
        return
    if model.encoder:
        raise OctavoError.invalid("multimodal", "needs a decoder-only model")
    if has_images:
        raise OctavoError.invalid("multimodal", "cannot be used with a chat that has images")
    unable = [
        ("prompt_tuning.embedding_table", own.embedding and request.prompt_tuning.embedding_table),
        ("output.prompt_logprobs", own.embedding and request.output.prompt_logprobs),
    ]
    bounds.refuse_any(unable, "cannot be used with multimodal.embedding")
    field = "multimodal.mrope_rotary_cos_sin"
    if (has_delta or own.mrope_rotary_cos_sin) and not config.has_mrope:
        raise OctavoError.invalid(field, f"{model.architecture} has no multimodal RoPE")
    if has_delta != bool(own.mrope_rotary_cos_sin):
        raise OctavoError.invalid(field, "must be set just if mrope_position_deltas is")


def read_multimodal(own: pb.MultimodalInput, token_ids: "array[int]", model: ServedModel) -> Media:
    """Replaces the items' ids in `token_ids` with virtual tokens for the embedding's rows."""
    config, ids = model.config, np.frombuffer(token_ids, np.int32)
    # The length is checked first, because each row is hashed below.
    if len(ids) > config.max_positions:
        problem = f"has {len(ids)} tokens, and the context limit is {config.max_positions}"
        raise OctavoError.too_long("prompt", problem)
    starts, lengths = _items(own, ids >= config.vocab_size_padded)
    places = np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    bounds.ids_below("prompt", np.delete(ids, places), model.vocab_size)
    table, extra_keys = own.embedding, defaultdict[int, bytes](bytes)
    if len(table) != 4 * config.hidden_size * len(places):
        problem = f"must be {len(places)} rows, one for each token of the items, of"
        problem += f" {config.hidden_size} float32 values, and has {len(table)} bytes"
        raise OctavoError.invalid("multimodal.embedding", problem)
    ids[places] = config.vocab_size_padded + np.arange(len(places))
    digests = _row_digests("multimodal.embedding", table, config.hidden_size)
    for place, digest in zip(places.tolist(), digests, strict=True):
        extra_keys[place] += b"m" + digest
    if len(own.hashes) not in (0, len(starts)) or {*map(len, own.hashes)} - {_HASH_BYTES}:
        problem = f"must be none, or {_HASH_BYTES} bytes for each of the {len(starts)} items"
        raise OctavoError.invalid("multimodal.hashes", problem)
    for place, given in zip(starts.tolist(), own.hashes, strict=False):
        extra_keys[place] += b"h" + given
    attachment = worker_pb2.AttachRequest(embedding_table=table)
    if own.HasField("mrope_position_deltas"):
        attachment.mrope_position_deltas = delta = own.mrope_position_deltas
        attachment.mrope_rotary_cos_sin = table = _rotations(own, len(ids), config.head_size)
        digests = _row_digests("multimodal.mrope_rotary_cos_sin", table, config.head_size)
        for place, digest in enumerate(digests):
            extra_keys[place] += b"r" + digest
        extra_keys[len(ids)] += b"d" + pack_ints([delta])
    return Media(dict(extra_keys), attachment)


def _items(
    own: pb.MultimodalInput, is_virtual: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the start and the length of each multimodal item."""
    if len(own.lengths) != len(own.positions):
        problem = f"has {len(own.lengths)} entries for {len(own.positions)} positions"
        raise OctavoError.invalid("multimodal.lengths", problem)
    if not own.positions:
        edges = np.flatnonzero(np.diff(is_virtual, prepend=False, append=False))
        return edges[::2], edges[1::2] - edges[::2]
    starts, lengths = np.array(own.positions, np.int64), np.array(own.lengths, np.int64)
    ends = starts + lengths
    if lengths.min() < 1:
        raise OctavoError.invalid("multimodal.lengths", "each must be at least 1")
    if (starts[1:] < ends[:-1]).any():
        raise OctavoError.invalid("multimodal.positions", "items must be in order, and not overlap")
    if starts[0] < 0 or ends[-1] > len(is_virtual):
        problem = f"items must lie within the prompt's {len(is_virtual)} tokens"
        raise OctavoError.invalid("multimodal.positions", problem)
    return starts, lengths


def _rotations(own: pb.MultimodalInput, num_tokens: int, head_size: int) -> bytes:
    table, num_bytes = own.mrope_rotary_cos_sin, 4 * num_tokens * head_size
    if len(table) < num_bytes:
        problem = f"must have {head_size} float32 values for each of {num_tokens} prompt tokens"
        raise OctavoError.invalid("multimodal.mrope_rotary_cos_sin", problem)
    return table[:num_bytes]


def _row_digests(field: str, table: bytes, width: int) -> list[bytes]:
    bounds.finite_rows(field, table, width)
    view, size = memoryview(table), 4 * width
    return [blake2b(view[i : i + size], digest_size=16).digest() for i in range(0, len(view), size)]


def length_under_delta(request: pb.GenerateRequest, num_tokens: int, max_model_len: int) -> int:
    """Returns the longest sequence whose positions, shifted by the delta, fit the context."""
    field, delta = "multimodal.mrope_position_deltas", request.multimodal.mrope_position_deltas
    bounds.within(field, delta, -num_tokens, max_model_len - num_tokens - (request.max_tokens or 1))
    return max_model_len - delta
