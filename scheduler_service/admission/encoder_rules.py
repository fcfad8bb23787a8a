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
from scheduler_service.admission import bounds
from scheduler_service.admission.embedding_batches import map_prompts, pack_encodings
from scheduler_service.model.served_model import RequestLimits, ServedModel

# Only these fields of a request mean anything to a model that generates no tokens.
_ENCODER_ONLY_FIELDS = {
    *("prompt", "encoder", "output", "tenant", "request_id", "model", "lora", "priority"),
    *("allotted_time_ms", "client_id", "traceparent", "resume", "is_relayed", "batch_id"),
    "stream_id",
}
_ENCODER_ONLY_OUTPUTS = {"encoder_output", "embedding", "metrics", "acknowledge"}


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
    own, output, config = request.encoder, request.output, model.encoder
    if config is None:
        asked = [
            ("encoder", own.ByteSize()),
            ("output.encoder_output", output.encoder_output),
            ("output.embedding", output.embedding),
        ]
        return bounds.refuse_any(asked, f"{model.architecture} has no encoder")
    if not config.has_decoder:
        _check_encoder_only(request, model)
    elif output.embedding:
        raise OctavoError.invalid("output.embedding", "needs an encoder-only model")
    if own.HasField("features"):
        _check_features(own.features, config, model)
    elif config.feature_size:
        raise OctavoError.invalid("encoder.features", "must be set: this encoder takes no tokens")
    inputs = prompts_in(split_prompts(request, model)[0] or pb.Prompt())
    if own.truncate and not all(prompt.HasField("text") for prompt in inputs):
        raise OctavoError.invalid("encoder.truncate", "needs the encoder's input as text")
    _language(own, config)
    return None


def _check_encoder_only(request: pb.GenerateRequest, model: ServedModel) -> None:
    own, output = request.encoder, request.output
    unused: list[tuple[str, object]] = [
        *(
            (field.name, not field.message_type or field.is_repeated or value.ByteSize())
            for field, value in request.ListFields()
            if field.name not in _ENCODER_ONLY_FIELDS
        ),
        *(
            (f"output.{field.name}", field.name not in _ENCODER_ONLY_OUTPUTS)
            for field, _ in output.ListFields()
        ),
        ("prompt", own.WhichOneof("kind") and request.prompt.WhichOneof("kind")),
        ("encoder.features", own.HasField("features")),
        ("encoder.cross_attention_mask", own.cross_attention_mask),
        ("encoder.skip_cross_attention", own.skip_cross_attention),
    ]
    if not (output.encoder_output or output.embedding):
        problem = f"{model.architecture} generates nothing; ask for an embedding or encoder_output"
        raise OctavoError.invalid("output", problem)
    bounds.refuse_any(unused, f"has no use, since {model.architecture} has no decoder")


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
    if own.truncate:
        # The last token is the tokenizer's closing token.
        inputs = [it if len(it) <= limit else it[: limit - 1] + it[-1:] for it in inputs]
    # As unsigned values, negative ids are too large as well.
    if np.frombuffer(b"".join(inputs), np.uint32).max(initial=0) >= model.vocab_size:
        map_prompts(lambda token_ids: bounds.ids_below(field, token_ids, model.vocab_size), inputs)
    map_prompts(lambda token_ids: _check_length(own, field, len(token_ids), limit), inputs)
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
