"""Builds requests from Python values."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from octavo.client.media import MULTIMODAL_OPTIONS, chat_message, multimodal_input
from octavo_api.errors import OctavoError
from octavo_api.settings.core import DEFAULT_PORT
from octavo_api.v1 import kv_pb2, speculation_pb2
from octavo_api.v1 import request_pb2 as pb

DEFAULT_SERVER = f"127.0.0.1:{DEFAULT_PORT}"

# A prompt is text, token ids, or chat messages. A message has a "role" and a "content", which is
# text or a list of parts.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The options of a request.

    They are the fields of GenerateRequest and its configs, which request.proto explains.
    """

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    min_p: float
    top_p_decay: float | None
    top_p_min: float | None
    top_p_reset_id: int | None
    min_tokens: int
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    logit_bias: Mapping[int, float] | None
    bad_words: Sequence[Sequence[int]]
    allowed_token_ids: Sequence[int]
    num_sequences: int | None
    mode: Literal["top_k", "top_p", "top_k_top_p", "beam_search"] | None
    beam_width: int | None
    beam_widths: Sequence[int]
    length_penalty: float
    early_stopping: int | None
    diversity_rate: float
    stop_words: Sequence[Sequence[int]]
    end_id: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: bool
    normalize_logprobs: bool
    context_logits: bool
    generation_logits: bool
    prompt_token_ids: bool
    shown_token_ids: Sequence[int]
    keep_special_tokens: bool
    include_stop: bool
    in_bulk: bool
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    metrics: bool
    # These six ask for structured output. A request may have only one of them.
    any_json: bool
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    ebnf: str | None
    choices: Sequence[str] | None
    structural_tag: str | Mapping[str, Any] | None
    # This has the fields of ReasoningConfig, such as `opening`, `closing` and `max_tokens`.
    reasoning: Mapping[str, Any] | None
    logits_processor_name: str | None
    embedding_table: ArrayLike | None  # [virtual tokens, hidden size]
    extra_ids: Sequence[int]
    position_ids: Sequence[int]
    multimodal_embedding: ArrayLike | None  # [tokens of all the items, hidden size]
    multimodal_positions: Sequence[int] | None
    multimodal_lengths: Sequence[int] | None
    # Each hash is 8 int32 values or 32 bytes.
    multimodal_hashes: Sequence[Sequence[int] | bytes] | None
    mrope_rotary_cos_sin: ArrayLike | None  # [positions, head size / 2, 2], or flattened
    mrope_position_deltas: int | None
    priority: float | None
    allotted_time_ms: int | None
    client_id: int | None
    cache_salt: str
    # Each is (start, end or None, priority, duration in ms or 0).
    retention_ranges: Sequence[tuple[int, int | None, int, int]]
    # This is (priority, duration in ms or 0).
    decode_retention: tuple[int, int] | None
    pin_ms: int
    return_block_ids: bool
    request_type: Literal["context_only", "generation_only"] | None
    # This comes from the result of a context-only (prefill) request.
    context_phase_params: pb.ContextPhaseParams | None
    # A request with its own draft tokens ends once they have been verified.
    draft_token_ids: Sequence[int] | None
    draft_logits: ArrayLike | None  # [drafts, vocabulary]
    acceptance_threshold: float | None
    # This is (window size, n-gram size, verification set size).
    lookahead: tuple[int, int, int] | None
    max_draft_tokens: int | None
    min_draft_tokens: int
    posterior_threshold: float | None
    # With either of these two, the prompt is the decoder's, and may be None.
    encoder_prompt: Prompt | None
    encoder_features: ArrayLike | None  # [frames, width]
    encoder_output_len: int | None
    cross_attention_mask: ArrayLike | None  # [decoder positions, encoder outputs] of bools
    skip_cross_attention: bool
    # This is a name, or an index into the model's list of language adapters.
    language_adapter: str | int | None
    truncate: bool | None
    encoder_output: bool
    embedding: bool
    scores: bool
    # These three are for a request that asks for an embedding or scores.
    prompt_name: str | None
    instruction: str | None
    raw_scores: bool
    request_id: str
    tenant: str
    model: str
    # This is a registered name or task id. `adapter_files` maps file names to contents, which are
    # registered under that name before the request runs.
    adapter: str | int | None
    adapter_files: Mapping[str, bytes] | None
    # While an adapter splits its traffic, requests with the same id get the same version.
    conversation_id: str | None


def is_many(prompts: Any) -> bool:
    """Returns whether this is a list of prompts. An empty list counts as one (invalid) prompt."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Sequence | np.ndarray):
        return False
    return len(prompts) > 0 and isinstance(prompts[0], Sequence | np.ndarray)


def build_prompt(prompt: Prompt | None) -> pb.Prompt:
    with invalid_as("prompt"):
        if prompt is None:
            return pb.Prompt()
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if isinstance(prompt, bytes | Mapping):
            raise TypeError("expected text, a list of token ids or a list of messages")
        if is_many(prompt):
            raise TypeError("this call takes one prompt; `Client.generate` takes a list of them")
        items: Any = prompt
        if len(items) and isinstance(items[0], Mapping):
            return pb.Prompt(chat=pb.Chat(messages=map(chat_message, items)))
        built = pb.Prompt()
        built.token_ids.SetInParent()
        built.token_ids.ids.extend(items)
        return built


def _words(words: Sequence[Sequence[int]]) -> list[pb.TokenIds]:
    return [pb.TokenIds(ids=word) for word in words]


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _retention(priority: int, duration_ms: int | None = None) -> kv_pb2.Retention:
    return kv_pb2.Retention(priority=priority, duration_ms=duration_ms or 0)


def _lookahead(sizes: Sequence[int]) -> speculation_pb2.LookaheadConfig:
    if len(sizes) != 3:
        raise ValueError("must be (window size, n-gram size, verification set size)")
    return speculation_pb2.LookaheadConfig(
        window_size=sizes[0], ngram_size=sizes[1], verification_set_size=sizes[2]
    )


def _add_drafts(drafts: speculation_pb2.ExternalDrafts, options: Options) -> None:
    if (token_ids := options.get("draft_token_ids")) is not None:
        with invalid_as("speculation.drafts.token_ids"):
            # Send the field even if it is empty, so that the server refuses the request instead of
            # generating without drafts.
            drafts.SetInParent()
            drafts.token_ids.extend(token_ids)
    if (logits := options.get("draft_logits")) is not None:
        with invalid_as("speculation.drafts.logits"):
            rows, num_drafts = np.asarray(logits, "<f4"), len(drafts.token_ids)
            # The message carries no shape, so logits of another shape would be read as the wrong
            # rows.
            if rows.ndim != 2 or len(rows) != num_drafts or not rows.size:
                problem = f"must have a row for each of the {num_drafts} draft_token_ids"
                raise ValueError(f"{problem}, not the shape {list(rows.shape)}")
            drafts.logits = rows.tobytes()
    if (threshold := options.get("acceptance_threshold")) is not None:
        with invalid_as("speculation.drafts.acceptance_threshold"):
            drafts.acceptance_threshold = threshold


def _rows(values: ArrayLike, dtype: str) -> bytes:
    """Packs a matrix. Any other shape is refused, because the wire carries only the values."""
    matrix = np.asarray(values, dtype)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"must be a matrix, not of the shape {list(matrix.shape)}")
    return matrix.tobytes()


# This maps each encoder option to the fields of EncoderInput that it sets.
_ENCODER_OPTIONS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "encoder_prompt": lambda prompt: {"prompt": build_prompt(prompt)},
    "encoder_features": lambda rows: {"features": _rows(rows, "<f4")},
    "encoder_output_len": lambda count: {"output_len": count},
    "cross_attention_mask": lambda rows: {"cross_attention_mask": _rows(rows, "?")},
    "skip_cross_attention": lambda skips: {"skip_cross_attention": skips},
    "truncate": lambda truncates: {"truncate": truncates},
    "language_adapter": lambda key: {
        "language_adapter" if isinstance(key, str) else "language_adapter_uid": key
    },
}
_DRAFT_OPTIONS = ("draft_token_ids", "draft_logits", "acceptance_threshold")
# These convert an option's value to its field's value, where the two differ.
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
    "stop_words": _words,
    "bad_words": _words,
    "logit_bias": lambda bias: pb.LogitBias(token_ids=dict(bias), values=dict(bias).values()),
    "mode": lambda mode: f"DECODING_MODE_{str(mode).upper()}",
    "request_type": lambda kind: f"REQUEST_TYPE_{str(kind).upper()}",
    "json_schema": _json_text,
    "structural_tag": _json_text,
    "choices": lambda choices: pb.Choices(
        values=[choices] if isinstance(choices, str) else choices
    ),
    "retention_ranges": lambda ranges: [
        kv_pb2.RangeRetention(start=start, end=end, retention=_retention(*rest))
        for start, end, *rest in ranges
    ],
    "decode_retention": lambda retention: _retention(*retention),
    "embedding_table": lambda table: np.asarray(table, "<f4").tobytes(),
    "lookahead": _lookahead,
}
# This maps each nested option to the field of GenerateRequest that holds it.
_PARTS = {
    name: part
    for part in (
        "sampling",
        "output",
        "guide",
        "prompt_tuning",
        "kv_cache",
        "speculation",
        "pooling",
    )
    for name in getattr(pb.GenerateRequest(), part).DESCRIPTOR.fields_by_name
} | dict.fromkeys(("add_special_tokens", "truncate_prompt_tokens"), "prompt")


def build_request(prompt: Prompt | None, options: Options, tenant: str) -> pb.GenerateRequest:
    """Builds a request. Raises OctavoError for a bad value, or TypeError for an unknown option."""
    request = pb.GenerateRequest(prompt=build_prompt(prompt), tenant=tenant)
    values: Mapping[str, Any] = options
    for name, value in values.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if value is None or name in _DRAFT_OPTIONS or (name == "any_json" and value is False):
            continue
        part = _PARTS.get(name)
        if part == "guide" and request.HasField("guide"):
            raise OctavoError.invalid("guide", f"{name} cannot join another guide")
        with invalid_as(f"{part}.{name}" if part else name):
            if name == "adapter":
                setattr(request.lora, "name" if isinstance(value, str) else "task_id", value)
            elif name == "adapter_files":
                for file_name, data in dict(value).items():
                    request.lora.files.add(name=file_name, data=data)
            elif name == "conversation_id":
                if values.get("adapter") is not None:
                    request.lora.conversation_id = value
            elif name in _ENCODER_OPTIONS:
                request.encoder.MergeFrom(pb.EncoderInput(**_ENCODER_OPTIONS[name](value)))
            elif name in MULTIMODAL_OPTIONS:
                request.multimodal.MergeFrom(multimodal_input(name, value, request.prompt))
            elif name == "tenant":
                request.tenant = value
            else:
                holder = getattr(request, part) if part else request
                converted = _CONVERSIONS[name](value) if name in _CONVERSIONS else value
                holder.MergeFrom(type(holder)(**{name: converted}))
    if all(values.get(name) is not None for name in ("encoder_prompt", "encoder_features")):
        raise OctavoError.invalid("encoder", "give encoder_prompt or encoder_features, not both")
    if any(values.get(name) is not None for name in _DRAFT_OPTIONS):
        _add_drafts(request.speculation.drafts, options)
    return request


def build_requests(prompts: Any, options: Options, tenant: str) -> list[pb.GenerateRequest]:
    """Builds a request for each prompt. Several that share a request id get numbered ones."""
    requests = [build_request(prompt, options, tenant) for prompt in prompts]
    if len(requests) > 1 and options.get("request_id"):
        for index, request in enumerate(requests):
            request.request_id += f"-{index}"
    return requests


def needs_streaming(request: pb.GenerateRequest) -> bool:
    """Returns whether the request's result may be too large for one gRPC message."""
    output = request.output
    return bool(
        output.context_logits
        or output.generation_logits
        or output.encoder_output
        or output.top_logprobs
        or request.sampling.num_sequences
    )


@contextmanager
def invalid_as(name: str) -> Iterator[None]:
    """Reports a value that protobuf cannot hold as an invalid field, as the server would."""
    try:
        yield
    except (OverflowError, TypeError, ValueError) as error:
        raise OctavoError.invalid(name, str(error)) from None
