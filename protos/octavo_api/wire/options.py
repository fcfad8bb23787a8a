"""Declares each field of a request once: its range, its conflicts, and how it reaches the worker.

Validation, the messages to the worker, and the decisions to speculate, resume or disaggregate all
derive from `OPTIONS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from google.protobuf.message import Message

from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.worker_pb2 import SequenceOptions
from octavo_api.wire.columns import pack_ints
from octavo_api.wire.limits import MAX_DRAFT_TOKENS, MAX_NGRAM_SIZE

# This keeps only the likeliest token, as any smaller value would, and is not 0 in float32.
MIN_TOP_P = 1e-12


class RequestFeature(Enum):
    """A way of running a request, which some options rule out."""

    BEAM_SEARCH = auto()
    SAMPLING = auto()  # any decoding that is not beam search
    TOP_K_MODE = auto()
    TOP_P_MODE = auto()
    SPECULATION = auto()
    RESUME = auto()  # continuing a stream that has begun, on another scheduler
    UNARY_CALL = auto()
    DISAGGREGATION = auto()
    CLIENT_DISAGGREGATION = auto()  # where the client sends each phase as a request of its own
    NO_PREFIX_CACHING = auto()
    RECURRENT_MODEL = auto()
    ENCODER_MODEL = auto()


class Range(NamedTuple):
    low: float
    high: float | None = None
    includes_low: bool = True


@dataclass(frozen=True, eq=False)
class Option:
    """One field of GenerateRequest. With no `sent_as` or `attached_as`, only the scheduler uses it.

    A range that depends on the model or on a setting is checked in the scheduler's validation.
    """

    path: str
    range: Range | None = None
    _: KW_ONLY
    # A neutral value, such as a penalty of 1, conflicts with nothing and is not sent.
    is_active: Callable[[Any], object] = bool
    conflicts: tuple[RequestFeature, ...] = ()
    # This field of SequenceOptions gets the value, each time that a sequence joins the batch.
    sent_as: str = ""
    # This field of AttachRequest gets a large value, once and apart from the steps.
    attached_as: str = ""
    convert: Callable[[Any], Any] = lambda value: value
    # The value is sent only while the option with this path is active.
    only_with: str = ""
    # The scheduler computes these fields of SequenceOptions from this option and others.
    derives: tuple[str, ...] = ()


def _always(value: object) -> bool:
    return True


def _at_least_min_top_p(value: float) -> float:
    return max(value, MIN_TOP_P)


_SHARE = Range(0, 1, includes_low=False)
# The worker takes thresholds as float32, where 0 means none.
_THRESHOLD = Range(1e-30, 1)
# Logits and the encoder's output come in chunks apart from the tokens, so no count of tokens says
# how much of them a client has received.
_CHUNKED = (RequestFeature.RESUME, RequestFeature.UNARY_CALL)
_ON_ONE_WORKER = (RequestFeature.DISAGGREGATION, RequestFeature.CLIENT_DISAGGREGATION)
# These need the host to see each token before the next is sampled.
_HOST_IN_LOOP = (RequestFeature.SPECULATION, *_ON_ONE_WORKER)
# A request for an embedding or scores has no decode.
_POOLED = (RequestFeature.SPECULATION, *_ON_ONE_WORKER)

_GENERAL = (
    *map(Option, ("prompt", "model", "lora", "tenant", "request_id", "batch_id", "traceparent")),
    *map(Option, ("stop", "stop_token_ids", "stop_words", "end_id", "ignore_eos")),
    *map(Option, ("allotted_time_ms", "resume", "is_relayed", "context_phase_params")),
    Option("stream_id"),
    Option("max_tokens", Range(1)),
    Option("clamp_max_tokens"),
    Option("priority", Range(0, 1)),
    Option("guide", attached_as="guide", derives=("end_ids",)),
    # A processor may keep state for the request in its worker's process.
    Option("logits_processor_name", conflicts=_HOST_IN_LOOP, sent_as="logits_processor"),
    Option("client_id", is_active=_always, sent_as="client_id", only_with="logits_processor_name"),
    # A callback has its token computed twice, which would advance a recurrent state twice.
    Option(
        "logits_callback",
        conflicts=(*_HOST_IN_LOOP, RequestFeature.RESUME, RequestFeature.RECURRENT_MODEL),
        sent_as="returns_logits",
    ),
    Option(
        "position_ids",
        conflicts=(RequestFeature.RECURRENT_MODEL, RequestFeature.ENCODER_MODEL),
        attached_as="position_ids",
        convert=lambda positions: pack_ints(positions[:]),
    ),
    Option(
        "request_type", conflicts=(RequestFeature.NO_PREFIX_CACHING, RequestFeature.ENCODER_MODEL)
    ),
)

_SAMPLING = (
    Option(
        "sampling.temperature",
        Range(0, 1000),
        is_active=lambda temperature: temperature not in (0, 1),
        conflicts=(RequestFeature.BEAM_SEARCH,),
    ),
    Option(
        "sampling.top_k",
        Range(0),
        is_active=lambda k: k > 1,
        conflicts=(RequestFeature.BEAM_SEARCH, RequestFeature.TOP_P_MODE),
    ),
    Option(
        "sampling.top_p",
        _SHARE,
        is_active=lambda p: p < 1,
        conflicts=(RequestFeature.BEAM_SEARCH, RequestFeature.TOP_K_MODE),
    ),
    Option("sampling.min_p", Range(0, 1), conflicts=(RequestFeature.BEAM_SEARCH,)),
    Option("sampling.seed"),
    Option(
        "sampling.top_p_decay",
        _SHARE,
        is_active=lambda decay: decay < 1,
        conflicts=(
            RequestFeature.BEAM_SEARCH,
            RequestFeature.TOP_K_MODE,
            RequestFeature.SPECULATION,
        ),
        sent_as="top_p_decay",
        convert=_at_least_min_top_p,
    ),
    Option(
        "sampling.top_p_min",
        _SHARE,
        sent_as="top_p_min",
        convert=_at_least_min_top_p,
        only_with="sampling.top_p_decay",
    ),
    Option(
        "sampling.top_p_reset_id",
        is_active=_always,
        sent_as="top_p_reset_id",
        only_with="sampling.top_p_decay",
    ),
    Option("sampling.min_tokens", Range(0), sent_as="min_tokens", derives=("end_ids",)),
    Option(
        "sampling.repetition_penalty",
        Range(0.001, 1000),
        is_active=lambda penalty: penalty != 1,
        sent_as="repetition_penalty",
    ),
    Option("sampling.presence_penalty", Range(-1000, 1000), sent_as="presence_penalty"),
    Option("sampling.frequency_penalty", Range(-1000, 1000), sent_as="frequency_penalty"),
    Option(
        "sampling.no_repeat_ngram_size", Range(0, MAX_NGRAM_SIZE), sent_as="no_repeat_ngram_size"
    ),
    Option("sampling.logit_bias", is_active=lambda bias: bias.token_ids, attached_as="logit_bias"),
    Option("sampling.bad_words", attached_as="bad_words"),
    Option("sampling.allowed_token_ids", attached_as="allowed_token_ids"),
    Option("sampling.num_sequences", is_active=lambda count: count > 1, conflicts=_ON_ONE_WORKER),
)

_BEAM_SEARCH = (
    Option(
        "sampling.mode",
        Range(0, max(pb.DecodingMode.values())),
        is_active=lambda mode: mode == pb.DECODING_MODE_BEAM_SEARCH,
        conflicts=_HOST_IN_LOOP,
        derives=("num_candidates",),
    ),
    Option(
        "sampling.beam_width",
        is_active=lambda width: width > 1,
        conflicts=_HOST_IN_LOOP,
        derives=("num_candidates",),
    ),
    Option("sampling.beam_widths", conflicts=_HOST_IN_LOOP, derives=("num_candidates",)),
    Option(
        "sampling.length_penalty",
        Range(-10, 10),
        is_active=lambda penalty: penalty != 1,
        conflicts=(RequestFeature.SAMPLING,),
    ),
    Option(
        "sampling.early_stopping",
        Range(0, 2),
        is_active=lambda rule: rule != 1,
        conflicts=(RequestFeature.SAMPLING,),
    ),
    Option("sampling.diversity_rate", Range(0, 1000), conflicts=(RequestFeature.SAMPLING,)),
)

_OUTPUT = (
    *map(Option, ("output.logprobs", "output.prompt_token_ids", "output.shown_token_ids")),
    *map(Option, ("output.metrics", "output.acknowledge", "output.in_bulk")),
    *map(Option, ("output.keep_special_tokens", "output.include_stop")),
    # ContextPhaseParams has no room for the first token's values of these two.
    Option(
        "output.top_logprobs",
        conflicts=(RequestFeature.CLIENT_DISAGGREGATION,),
        sent_as="top_logprobs",
    ),
    Option(
        "output.normalize_logprobs",
        conflicts=(
            RequestFeature.CLIENT_DISAGGREGATION,
            RequestFeature.BEAM_SEARCH,
            RequestFeature.SPECULATION,
        ),
        sent_as="normalize_logprobs",
    ),
    Option("output.prompt_logprobs", conflicts=_ON_ONE_WORKER, derives=("scores_prompt",)),
    Option(
        "output.context_logits",
        conflicts=(*_CHUNKED, *_ON_ONE_WORKER),
        sent_as="returns_context_logits",
        derives=("scores_prompt",),
    ),
    Option(
        "output.generation_logits", conflicts=(*_CHUNKED, *_HOST_IN_LOOP), sent_as="returns_logits"
    ),
    Option("output.encoder_output", conflicts=_CHUNKED, sent_as="returns_encoder_output"),
    Option("output.embedding", conflicts=_POOLED, sent_as="returns_embedding"),
    Option(
        "output.scores",
        conflicts=_POOLED,
        sent_as="returns_scores",
        derives=("returns_label_score",),
    ),
    *map(Option, ("pooling.prompt_name", "pooling.instruction")),
    *map(Option, ("pooling.raw_scores", "pooling.needs_one_label")),
)

_KV_CACHE = (
    Option("kv_cache.cache_salt"),
    Option("kv_cache.retention_hint"),
    Option("kv_cache.retention_ranges", conflicts=(RequestFeature.NO_PREFIX_CACHING,)),
    Option("kv_cache.decode_retention", conflicts=(RequestFeature.NO_PREFIX_CACHING,)),
    Option(
        "kv_cache.pin_ms",
        conflicts=(RequestFeature.BEAM_SEARCH, RequestFeature.NO_PREFIX_CACHING, *_ON_ONE_WORKER),
    ),
    Option("kv_cache.return_block_ids", conflicts=(RequestFeature.BEAM_SEARCH, *_ON_ONE_WORKER)),
)

_SPECULATION = (
    Option("speculation.lookahead"),
    Option("speculation.max_draft_tokens", Range(0, MAX_DRAFT_TOKENS)),
    Option("speculation.min_draft_tokens", Range(0, MAX_DRAFT_TOKENS)),
    Option("speculation.posterior_threshold", _THRESHOLD, sent_as="posterior_threshold"),
    Option("speculation.drafts.token_ids", sent_as="draft_token_ids"),
    Option("speculation.drafts.logits", attached_as="draft_logits"),
    Option("speculation.drafts.acceptance_threshold", _THRESHOLD, sent_as="acceptance_threshold"),
)

_REASONING = (
    *map(Option, ("reasoning.opening", "reasoning.closing")),
    *map(Option, ("reasoning.may_reopen", "reasoning.forced_start")),
    Option(
        "reasoning.max_tokens",
        Range(0),
        is_active=_always,
        conflicts=(RequestFeature.BEAM_SEARCH, RequestFeature.CLIENT_DISAGGREGATION),
    ),
)

_MODEL_INPUTS = (
    Option("prompt_tuning.embedding_table", attached_as="embedding_table"),
    Option("prompt_tuning.extra_ids"),
    # The scheduler checks and trims the tables in this one before it attaches them.
    Option("multimodal"),
    *map(Option, ("encoder.prompt", "encoder.output_len", "encoder.truncate")),
    *map(Option, ("encoder.language_adapter", "encoder.language_adapter_uid")),
    Option("encoder.features", attached_as="encoder_features"),
    Option("encoder.cross_attention_mask", attached_as="cross_attention_mask"),
    Option("encoder.skip_cross_attention", sent_as="skip_cross_attention"),
)

_GROUPS = (
    _GENERAL,
    _SAMPLING,
    _BEAM_SEARCH,
    _OUTPUT,
    _KV_CACHE,
    _SPECULATION,
    _REASONING,
    _MODEL_INPUTS,
)
OPTIONS = {option.path: option for group in _GROUPS for option in group}
_FIELDS_WITHOUT_DRAFTS = {
    field
    for option in OPTIONS.values()
    if RequestFeature.SPECULATION in option.conflicts
    for field in (option.sent_as, *option.derives)
}

OptionValues = Mapping[Option, Any]


def given_options(message: Message, prefix: str = "") -> OptionValues:
    """Returns the value of every option that a request sets. Unset fields cost nothing."""
    values = {}
    for field, value in message.ListFields():
        path = prefix + field.name
        if path in OPTIONS or not isinstance(value, Message):
            values[OPTIONS[path]] = value
        else:
            values.update(given_options(value, f"{path}."))
    return values


def active_options(request: pb.GenerateRequest) -> OptionValues:
    """Returns the options that a request sets to other than a neutral value."""
    return without_neutral(given_options(request))


def without_neutral(given: OptionValues) -> OptionValues:
    return {option: value for option, value in given.items() if option.is_active(value)}


def first_conflict(active: OptionValues, feature: RequestFeature) -> str | None:
    """Returns the path of the first of these options that rules the feature out, if any does."""
    return next((option.path for option in active if feature in option.conflicts), None)


def allows(request: pb.GenerateRequest, feature: RequestFeature) -> bool:
    return not first_conflict(active_options(request), feature)


def allows_drafts(options: SequenceOptions) -> bool:
    """Answers `allows` for speculation on the worker, which has only a sequence's options."""
    return not any(field.name in _FIELDS_WITHOUT_DRAFTS for field, _ in options.ListFields())
