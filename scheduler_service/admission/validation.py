"""Validates a request before it is queued, so that a bad one fails alone."""

from array import array
from math import isfinite
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.speculation_pb2 import ExternalDrafts
from octavo_api.wire.limits import MAX_MARKER_BYTES, MAX_TOP_LOGPROBS
from octavo_api.wire.lookahead import lookahead_problem
from octavo_api.wire.options import (
    OptionValues,
    RequestFeature,
    first_conflict,
    given_options,
    without_neutral,
)
from octavo_api.wire.scoring import is_pooled
from scheduler_service.admission import bounds
from scheduler_service.admission.chat_images import check_parts
from scheduler_service.admission.embedding_batches import check_batch, map_prompts
from scheduler_service.admission.encoder_rules import check_encoder_request, split_prompts
from scheduler_service.admission.kv_rules import check_kv_options
from scheduler_service.admission.multimodal_rules import check_multimodal, length_under_delta
from scheduler_service.admission.pooling_rules import check_pooling
from scheduler_service.admission.sampling_rules import check_sampling, resolve_sampling
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.output.beam_search import beam_width
from scheduler_service.output.sequence_output import bytes_per_token

MAX_NAME_CHARS = 256
MAX_STOPS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_CHAT_MESSAGES = 4096
MAX_TOOLS = 4096
MAX_SHOWN_TOKEN_IDS = 16
MAX_GUIDE_BYTES = 1 << 20
# Each resumed token is detokenised again, on the planner's thread.
MAX_RESUMED_TOKENS = 1 << 17
# A beam is sent whole in one response, so its size needs a bound.
MAX_BEAM_BYTES = 2 << 20
# A text with more characters than the larger of these limits is refused before it is tokenised.
MAX_TEXT_CHARS = 1 << 20
MAX_TEXT_CHARS_PER_CONTEXT_TOKEN = 16


def check_request(request: pb.GenerateRequest, model: ServedModel, limits: RequestLimits) -> None:
    """Makes every check that does not need the prompt's tokens."""
    for field in ("tenant", "request_id", "traceparent"):
        bounds.at_most(field, len(getattr(request, field)), MAX_NAME_CHARS, "characters")
    if request.model and request.model not in (model.name, *model.served_names):
        message = f"model: this server serves {model.name}, not {request.model!r}"
        raise OctavoError(grpc.StatusCode.NOT_FOUND, message, "model")
    check_pooling(request, model)
    check_encoder_request(request, model)
    if request.prompt.HasField("batch"):
        check_batch(request)
        prompts = request.prompt.batch.prompts
        map_prompts(lambda it: check_prompt(it, model, limits.max_model_len), prompts)
    else:
        for prompt in split_prompts(request, model):
            if prompt is not None:
                check_prompt(prompt, model, limits.max_model_len)
    given = given_options(request)
    for option, value in given.items():
        if option.range:
            bounds.in_range(option.path, value, option.range)
    active = without_neutral(given)
    if request.HasField("lora") and not request.lora.WhichOneof("key"):
        raise OctavoError.invalid("lora", "one of name and task_id must be set")
    check_sampling(request.sampling, model.vocab_size, limits.max_beam_width)
    _check_endings(request, model)
    _check_output(request, model)
    if request.HasField("guide"):
        _check_guide(request.guide, model)
    if request.HasField("reasoning"):
        _check_reasoning(request, model)
    if request.HasField("prompt_tuning"):
        _check_prompt_tuning(request, model)
    check_multimodal(request, model)
    name, known = request.logits_processor_name, model.logits_processors
    if request.HasField("logits_processor_name") and name not in known:
        message = f"logits_processor_name: {name!r} is not among the workers' {list(known)}"
        raise OctavoError(grpc.StatusCode.NOT_FOUND, message, "logits_processor_name")
    if request.HasField("kv_cache"):
        check_kv_options(request, limits)
    if request.HasField("resume"):
        _check_resume(request, active, model)
    if request.request_type or request.HasField("context_phase_params"):
        _check_request_type(request, model)
    for feature in _required_features(request, model, limits):
        bounds.refuse_conflicts(active, feature)
    if request.HasField("speculation"):
        _check_speculation(request, active, model, limits)


def _required_features(
    request: pb.GenerateRequest, model: ServedModel, limits: RequestLimits
) -> list[RequestFeature]:
    """Lists the features that the request cannot do without, and which its options must allow."""
    is_beam_search, mode = beam_width(request.sampling), request.sampling.mode
    conditions = (
        (RequestFeature.ENCODER_MODEL, model.encoder),
        (RequestFeature.RECURRENT_MODEL, model.config.num_rnn_layers),
        (RequestFeature.BEAM_SEARCH, is_beam_search),
        (RequestFeature.SAMPLING, not is_beam_search),
        (RequestFeature.TOP_K_MODE, mode == pb.DECODING_MODE_TOP_K),
        (RequestFeature.TOP_P_MODE, mode == pb.DECODING_MODE_TOP_P),
        (RequestFeature.NO_PREFIX_CACHING, not limits.has_block_reuse),
        (RequestFeature.CLIENT_DISAGGREGATION, request.request_type),
    )
    return [feature for feature, is_required in conditions if is_required]


def _check_endings(request: pb.GenerateRequest, model: ServedModel) -> None:
    bounds.at_most("stop", len(request.stop), MAX_STOPS, "strings")
    for stop in request.stop:
        if not 0 < len(stop) <= MAX_STOP_CHARS:
            raise OctavoError.invalid("stop", f"each must have 1 to {MAX_STOP_CHARS} characters")
    if request.stop and not model.tokenizer:
        raise OctavoError.invalid("stop", "the model has no tokenizer; use stop_token_ids")
    bounds.at_most("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKEN_IDS, "ids")
    if request.stop_token_ids:
        bounds.ids_below("stop_token_ids", request.stop_token_ids, model.vocab_size)
    if request.stop_words:
        bounds.words("stop_words", request.stop_words, model.vocab_size)
    if request.HasField("end_id"):
        bounds.ids_below("end_id", [request.end_id], model.vocab_size)
        if request.ignore_eos:
            raise OctavoError.invalid("end_id", "cannot be used with ignore_eos")


def _check_output(request: pb.GenerateRequest, model: ServedModel) -> None:
    config = request.output
    if shown := config.shown_token_ids:
        bounds.at_most("output.shown_token_ids", len(shown), MAX_SHOWN_TOKEN_IDS, "ids")
        bounds.ids_below("output.shown_token_ids", shown, model.vocab_size)
    most = min(MAX_TOP_LOGPROBS, model.vocab_size)
    bounds.within("output.top_logprobs", config.top_logprobs, 0, most)
    if config.top_logprobs and not (config.logprobs or config.prompt_logprobs):
        raise OctavoError.invalid("output.top_logprobs", "needs logprobs or prompt_logprobs")
    if config.normalize_logprobs and not config.logprobs:
        raise OctavoError.invalid("output.normalize_logprobs", "needs logprobs")


def _check_guide(guide: pb.Guide, model: ServedModel) -> None:
    """Checks the form and size of a structured output. The worker checks its grammar."""
    kind = guide.WhichOneof("kind") or ("tool_calls" if guide.tool_calls.tools else None)
    if kind is None or (kind == "any_json" and not guide.any_json):
        raise OctavoError.invalid("guide", "one of its kinds must be set")
    if not model.tokenizer:
        raise OctavoError.invalid(f"guide.{kind}", "the model has no tokenizer")
    bounds.at_most(f"guide.{kind}", guide.ByteSize(), MAX_GUIDE_BYTES, "bytes")
    if guide.tool_calls.is_required and not guide.tool_calls.tools:
        raise OctavoError.invalid("guide.tool_calls", "is_required needs a tool")
    if guide.HasField("preamble"):
        if not guide.preamble.closing:
            raise OctavoError.invalid("guide.preamble", "needs a closing")
        for marker in (guide.preamble.opening, guide.preamble.closing):
            bounds.at_most("guide.preamble", len(marker.encode()), MAX_MARKER_BYTES, "bytes")


def _check_reasoning(request: pb.GenerateRequest, model: ServedModel) -> None:
    config = request.reasoning
    if not model.tokenizer:
        raise OctavoError.invalid("reasoning", "the model has no tokenizer")
    if not (config.opening.strip() and config.closing.strip()):
        raise OctavoError.invalid("reasoning", "needs an opening and a closing")
    for text in (config.opening, config.closing, config.forced_start):
        bounds.at_most("reasoning", len(text.encode()), MAX_MARKER_BYTES, "bytes")
    if config.HasField("max_tokens") and (
        request.output.generation_logits
        or request.logits_callback
        or request.speculation.drafts.token_ids
    ):
        problem = "cannot be used with generation_logits, logits_callback or drafts"
        raise OctavoError.invalid("reasoning.max_tokens", problem)


def _check_prompt_tuning(request: pb.GenerateRequest, model: ServedModel) -> None:
    table, width = request.prompt_tuning.embedding_table, model.config.hidden_size
    field = "prompt_tuning.embedding_table"
    bounds.finite_rows(field, table, width)
    if table and not request.prompt.HasField("token_ids"):
        raise OctavoError.invalid(field, "needs a prompt of token_ids")
    if table and request.output.prompt_logprobs:
        problem = "cannot be used with prompt_tuning: a virtual token has no probability"
        raise OctavoError.invalid("output.prompt_logprobs", problem)


def _check_resume(request: pb.GenerateRequest, active: OptionValues, model: ServedModel) -> None:
    """Checks what a client says that it has already received."""
    resume, sampling = request.resume, request.sampling
    if not resume.HasField("origin"):
        if resume.ByteSize():
            raise OctavoError.invalid("resume.origin", "must be the first response's")
        return
    if path := first_conflict(active, RequestFeature.RESUME):
        raise OctavoError.invalid("resume", f"cannot be used with {path}")
    if resume.origin.model_digest != model.digest:
        message = "resume.origin: the stream began on other weights than this server's"
        raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, "resume.origin")
    if bool(resume.origin.adapter_digest) != request.HasField("lora"):
        problem = "must have an adapter if, and only if, the request has one"
        raise OctavoError.invalid("resume.origin", problem)
    field, indices = "resume.sequences", [sequence.index for sequence in resume.sequences]
    if indices and beam_width(sampling):
        raise OctavoError.invalid(field, "must be empty, since a beam search starts again")
    count = sampling.num_sequences or 1
    if len(set(indices).intersection(range(count))) < len(indices):
        raise OctavoError.invalid(field, f"each needs an index of its own, below {count}")
    num_tokens = sum(len(sequence.token_ids) for sequence in resume.sequences)
    bounds.at_most(field, num_tokens, MAX_RESUMED_TOKENS, "tokens")
    for sequence in resume.sequences:
        bounds.ids_below(field, sequence.token_ids, model.vocab_size)


def _check_request_type(request: pb.GenerateRequest, model: ServedModel) -> None:
    if request.request_type not in pb.RequestType.values():
        raise OctavoError.invalid("request_type", f"{request.request_type} is not a type")
    field, params = "context_phase_params", request.context_phase_params
    if request.HasField("context_phase_params") != (
        request.request_type == pb.REQUEST_TYPE_GENERATION_ONLY
    ):
        raise OctavoError.invalid(field, "must be set in a generation-only request, and no other")
    bounds.ids_below(f"{field}.first_token_id", [params.first_token_id], model.vocab_size)
    if not isfinite(params.first_logprob):
        raise OctavoError.invalid(f"{field}.first_logprob", "must be finite")


def _check_speculation(
    request: pb.GenerateRequest, active: OptionValues, model: ServedModel, limits: RequestLimits
) -> None:
    config, info = request.speculation, limits.speculation
    if config.HasField("lookahead"):
        problem = "needs a server with --speculation lookahead"
        if info.method == "lookahead":
            problem = lookahead_problem(config.lookahead, info.lookahead)
        if problem:
            raise OctavoError.invalid("speculation.lookahead", problem)
    if config.HasField("drafts"):
        _check_drafts(config.drafts, model, info.max_external_drafts)
    if config.HasField("posterior_threshold"):
        temperature = resolve_sampling(request.sampling, model.vocab_size).temperature
        if not temperature:
            field = "speculation.posterior_threshold"
            raise OctavoError.invalid(field, "needs a temperature above 0")
    _check_draft_conflicts(request, active)


def _check_drafts(drafts: ExternalDrafts, model: ServedModel, max_drafts: int) -> None:
    count, width = len(drafts.token_ids), model.config.vocab_size_padded
    if not max_drafts:
        problem = "this server takes none, for its model or --max-batch-tokens 1"
        raise OctavoError.invalid("speculation.drafts", problem)
    if not 0 < count <= max_drafts:
        problem = f"must have 1 to {max_drafts} ids, and has {count}"
        raise OctavoError.invalid("speculation.drafts.token_ids", problem)
    bounds.ids_below("speculation.drafts.token_ids", drafts.token_ids, model.vocab_size)
    if data := drafts.logits:
        field = "speculation.drafts.logits"
        if len(data) != 4 * count * width:
            raise OctavoError.invalid(field, f"must be {count} rows of {width} float32 values")
        # The maximum of a row that holds a NaN is NaN, so this one test covers all three cases.
        if not np.isfinite(np.frombuffer(data, "<f4").reshape(count, width).max(axis=1)).all():
            raise OctavoError.invalid(field, "each row needs a finite value, and no NaN or +inf")
    if drafts.HasField("acceptance_threshold") and not data:
        raise OctavoError.invalid("speculation.drafts.acceptance_threshold", "needs logits")


def _check_draft_conflicts(request: pb.GenerateRequest, active: OptionValues) -> None:
    """Refuses drafts or a lookahead that a request gives and cannot use. Others just get none."""
    config, conflict = request.speculation, first_conflict(active, RequestFeature.SPECULATION)
    if beam_width(request.sampling):
        conflict = "beam search"
    if config.HasField("drafts"):
        field = "speculation.drafts"
        others = {
            "speculation.lookahead": config.HasField("lookahead"),
            "speculation.max_draft_tokens": config.HasField("max_draft_tokens"),
            "request_type": request.request_type,
        }
        conflict = conflict or next((name for name, is_set in others.items() if is_set), None)
    elif config.HasField("lookahead"):
        field = "speculation.lookahead"
    else:
        return
    if conflict:
        raise OctavoError.invalid(field, f"cannot be used with {conflict}")


def check_prompt(prompt: pb.Prompt, model: ServedModel, max_model_len: int) -> None:
    kind = prompt.WhichOneof("kind")
    if kind is None:
        raise OctavoError.invalid("prompt", "one of text, chat and token_ids must be set")
    if kind == "batch":
        raise OctavoError.invalid(
            "prompt.batch", "can only be the prompt of a request to embed or score"
        )
    if prompt.truncate_prompt_tokens < 0:
        raise OctavoError.invalid("prompt.truncate_prompt_tokens", "must not be negative")
    if kind == "token_ids":
        return
    field = f"prompt.{kind}"
    if not model.tokenizer:
        raise OctavoError.invalid(field, "the model has no tokenizer; send token_ids")
    num_chars = len(prompt.text)
    if kind == "pair":
        if prompt.truncate_prompt_tokens or prompt.HasField("add_special_tokens"):
            raise OctavoError.invalid(
                field, "always has its special tokens, and is cut by truncate"
            )
        num_chars = len(prompt.pair.first) + len(prompt.pair.second)
    if kind == "chat":
        if not 0 < len(prompt.chat.messages) <= MAX_CHAT_MESSAGES:
            raise OctavoError.invalid(field, f"must have 1 to {MAX_CHAT_MESSAGES} messages")
        if not all(message.role for message in prompt.chat.messages):
            raise OctavoError.invalid(field, "every message needs a role")
        num_calls = sum(len(message.tool_calls) for message in prompt.chat.messages)
        bounds.at_most(field, num_calls + len(prompt.chat.tools), MAX_TOOLS, "tools and calls")
        check_parts(prompt.chat, model)
        num_chars = _num_chars(prompt.chat)
    limit = max(MAX_TEXT_CHARS, MAX_TEXT_CHARS_PER_CONTEXT_TOKEN * max_model_len)
    bounds.at_most(field, num_chars, limit, "characters")


def _num_chars(value: Any) -> int:
    if isinstance(value, Message):
        return sum(_num_chars(inner) for _, inner in value.ListFields())
    if isinstance(value, str | int):
        return len(str(value))
    return 0 if isinstance(value, bytes) else sum(map(_num_chars, value))


def check_tokens(
    request: pb.GenerateRequest, token_ids: "array[int]", model: ServedModel, limits: RequestLimits
) -> int:
    """Makes the checks that need the prompt's tokens, and returns the sequence's most tokens."""
    count, config = len(token_ids), model.config
    max_len = total_length(request, count, limits.max_model_len)
    if is_pooled(request) or config.pooling.is_pooling_only:
        return count + 1
    if count > limits.max_prompt_tokens:
        problem = (
            f"has {count} tokens, and without chunking the limit is {limits.max_prompt_tokens}"
        )
        raise OctavoError.invalid("prompt", problem)
    ids = np.frombuffer(token_ids, np.int32)
    if table := request.prompt_tuning.embedding_table or request.multimodal.embedding:
        num_virtual = len(table) // (4 * config.hidden_size)
        bounds.ids_below("prompt", ids, config.vocab_size_padded + num_virtual)
        ids = ids[ids < config.vocab_size_padded]
    bounds.ids_below("prompt", ids, model.vocab_size)
    for field, values in (
        ("prompt_tuning.extra_ids", request.prompt_tuning.extra_ids),
        ("position_ids", request.position_ids),
    ):
        if len(values) not in (0, count):
            raise OctavoError.invalid(field, f"has {len(values)} entries for {count} prompt tokens")
    if positions := request.position_ids:
        bounds.ids_below("position_ids", positions, limits.max_model_len)
        room = limits.max_model_len - positions[-1]
        if request.max_tokens > room:
            raise OctavoError.invalid(
                "position_ids", f"the last leaves room for {room} tokens only"
            )
        max_len = min(max_len, count + room)
    if request.multimodal.mrope_position_deltas:
        max_len = min(max_len, length_under_delta(request, count, limits.max_model_len))
    if request.sampling.min_tokens > max_len - count:
        problem = (
            f"{request.sampling.min_tokens} exceeds the {max_len - count} that may be generated"
        )
        raise OctavoError.invalid("sampling.min_tokens", problem)
    if beam_width(request.sampling):
        most = MAX_BEAM_BYTES // bytes_per_token(request.output)
        bounds.at_most("max_tokens", max_len - count, most, "tokens a beam")
    return max_len


def total_length(request: pb.GenerateRequest, num_prompt_tokens: int, max_model_len: int) -> int:
    """Returns the most tokens that the prompt and output may total, which the KV pool can hold."""
    if not 0 < num_prompt_tokens < max_model_len:
        raise (OctavoError.too_long if num_prompt_tokens else OctavoError.invalid)(
            "prompt",
            f"must have 1 to {max_model_len - 1} tokens under the context limit of "
            f"{max_model_len}, and has {num_prompt_tokens}",
        )
    if not request.HasField("max_tokens"):
        return max_model_len
    if num_prompt_tokens + request.max_tokens > max_model_len:
        if request.clamp_max_tokens:
            return max_model_len
        raise OctavoError.too_long(
            "max_tokens",
            f"{request.max_tokens} after a prompt of {num_prompt_tokens} exceeds the context "
            f"limit of {max_model_len}",
        )
    return num_prompt_tokens + request.max_tokens
