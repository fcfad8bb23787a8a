"""What a request may ask of a model's encoder, and what that comes to."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1 import worker_pb2
from octavo_api.v1.executor_pb2 import EncoderConfig
from octavo_api.wire.columns import pack_ints
from octavo_api.wire.prompt_batches import prompts_in
from octavo_api.wire.scoring import is_pooled
from scheduler_service.admission import bounds
from scheduler_service.admission.embedding_batches import pack_encodings
from scheduler_service.model.served_model import RequestLimits, ServedModel


def split_prompts(
    request: pb.GenerateRequest, model: ServedModel
) -> tuple[pb.Prompt | None, pb.Prompt | None]:
    """Returns the encoder's and the decoder's prompts. A lone one goes to the encoder, if any."""
    if not model.encoder:
        return None, request.prompt
    if not request.encoder.WhichOneof("kind"):
        return request.prompt, None
    own = request.encoder.prompt if request.encoder.HasField("prompt") else None
    return own, request.prompt if request.prompt.WhichOneof("kind") else None


def check_encoder_request(request: pb.GenerateRequest, model: ServedModel) -> None:
    """Checks what can be checked of a request's encoder fields without tokenising."""
    own, config = request.encoder, model.encoder
    if own.truncate and (config or is_pooled(request)):
        inputs = prompts_in(split_prompts(request, model)[0] or request.prompt)
        if own.HasField("features") or any(prompt.HasField("token_ids") for prompt in inputs):
            raise OctavoError.invalid("encoder.truncate", "needs the input as text")
    if config is None:
        given = {field.name for field, value in own.ListFields() if value is not False}
        asked = [
            ("encoder", given - {"truncate"} if is_pooled(request) else given),
            ("output.encoder_output", request.output.encoder_output),
        ]
        return bounds.refuse_any(asked, f"{model.architecture} has no encoder")
    if own.HasField("features"):
        _check_features(own.features, config, model)
    elif config.feature_size:
        raise OctavoError.invalid("encoder.features", "must be set: this encoder takes no tokens")
    _language(own, config)
    return None


def _check_features(data: bytes, config: EncoderConfig, model: ServedModel) -> None:
    field, width = "encoder.features", config.feature_size or model.config.hidden_size
    if config.feature_size and len(data) != 4 * width * config.num_frames:
        problem = f"must be {config.num_frames} rows of {width} float32 values"
        raise OctavoError.invalid(field, f"{problem}, and has {len(data)} bytes")
    bounds.finite_rows(field, data, width)


def _language(own: pb.EncoderInput, config: EncoderConfig) -> int:
    kind, names = own.WhichOneof("language"), config.languages[:]
    field = f"encoder.{kind or 'language_adapter'}"
    if not names:
        bounds.refuse_any([(field, kind)], "the model has no language adapters")
        return 0
    if kind == "language_adapter_uid":
        bounds.ids_below(field, [own.language_adapter_uid], len(names))
        return own.language_adapter_uid
    if (name := own.language_adapter or config.default_language) not in names:
        raise OctavoError.invalid(field, f"must be one of: {', '.join(names)}")
    return names.index(name)


def make_encodings(
    request: pb.GenerateRequest,
    inputs: Sequence["array[int]"],
    model: ServedModel,
    limits: RequestLimits,
) -> list[worker_pb2.Encoding]:
    """Returns the encoder's work, in one part unless the request has a batch of prompts."""
    own, config, limit = request.encoder, model.encoder, limits.max_encoder_tokens
    assert config
    field = f"encoder.{kind}" if (kind := own.WhichOneof("kind")) else "prompt"
    language = _language(own, config)
    if not inputs:
        num_rows = len(own.features) // (4 * model.config.hidden_size)
        length = config.max_tokens if config.feature_size else num_rows
        _check_length(own, field, length, limit)
        return [worker_pb2.Encoding(num_tokens=length, language=language)]
    _check_length(own, field, len(inputs[0]), limit)
    return pack_encodings(inputs, language, limits.max_batch_tokens)


def _check_length(own: pb.EncoderInput, field: str, length: int, limit: int) -> None:
    """Checks all that depends on the length of the encoder's output."""
    if not 0 < length <= limit:
        problem = f"must have 1 to {limit} tokens for the encoder, and has {length}"
        raise (OctavoError.too_long if length else OctavoError.invalid)(field, problem)
    if own.HasField("output_len") and own.output_len != length:
        raise OctavoError.invalid("encoder.output_len", f"this input's is {length}")
    if mask := own.cross_attention_mask:
        field = "encoder.cross_attention_mask"
        if len(mask) % length:
            raise OctavoError.invalid(field, f"must be rows of {length} bytes")
        if not np.frombuffer(mask, np.uint8).reshape(-1, length).any(axis=1).all():
            raise OctavoError.invalid(field, "each row must attend to something")
        bounds.refuse_any([(field, own.skip_cross_attention)], "cannot join skip_cross_attention")


def encoder_digests(own: pb.EncoderInput, encoding: worker_pb2.Encoding) -> tuple[bytes, bytes]:
    """Returns digests of all that decides the encoder's output, and then the decoder's KV."""
    sizes = pack_ints([encoding.num_tokens, len(encoding.token_ids), encoding.language])
    # Features are a megabyte, and most processors have instructions for this hash.
    digest = sha256(sizes + encoding.token_ids + sha256(own.features).digest()).digest()
    use = bytes([own.skip_cross_attention]) + own.cross_attention_mask
    return digest, sha256(digest + use).digest()
