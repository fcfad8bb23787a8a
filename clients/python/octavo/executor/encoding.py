"""Turns a Request into the wire's GenerateRequest."""

import math
import warnings
from datetime import timedelta
from typing import Any, cast

import numpy as np

from octavo.client.request import Options, build_request
from octavo.client.transport.multiplex_call import check_size
from octavo.executor import tensors
from octavo.executor.config import ExecutorConfig
from octavo.executor.enums import GuideType, ModelType, RequestType
from octavo.executor.errors import ExecutorError
from octavo.executor.model import model_type_of
from octavo.executor.request import KvCacheRetentionConfig, Request, SamplingConfig, Tensor
from octavo.executor.settings import decoding_mode
from octavo_api.errors import OctavoError
from octavo_api.v1.executor_pb2 import GetModelInfoResponse
from octavo_api.v1.request_pb2 import GenerateRequest

# This maps SamplingConfig's fields to the client's options.
_SAMPLING = {
    "beam_width": "beam_width",
    "top_k": "top_k",
    "top_p": "top_p",
    "top_p_min": "top_p_min",
    "top_p_reset_ids": "top_p_reset_id",
    "top_p_decay": "top_p_decay",
    "random_seed": "seed",
    "temperature": "temperature",
    "min_length": "min_tokens",
    "beam_search_diversity_rate": "diversity_rate",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_p": "min_p",
    "beam_width_array": "beam_widths",
}
# To TensorRT-LLM these values mean "not set". To the server, either would be a filter.
_UNSET = {"top_p": 0, "top_p_decay": 1}
_REQUEST_TYPES = {
    RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION: None,
    RequestType.REQUEST_TYPE_CONTEXT_ONLY: "context_only",
    RequestType.REQUEST_TYPE_GENERATION_ONLY: "generation_only",
}
_GUIDES = {
    GuideType.JSON: "any_json",
    GuideType.JSON_SCHEMA: "json_schema",
    GuideType.REGEX: "regex",
    GuideType.EBNF_GRAMMAR: "ebnf",
    GuideType.STRUCTURAL_TAG: "structural_tag",
}
_ENCODER_FIELDS = (
    *("encoder_input_token_ids", "encoder_input_features", "encoder_output_length"),
    *("cross_attention_mask", "skip_cross_attn_blocks", "language_adapter_uid"),
)


def encode(
    request: Request, config: ExecutorConfig, info: GetModelInfoResponse, tenant: str
) -> GenerateRequest:
    """Builds the message for a request, apart from its post-processor and its adapter's weights."""
    prompt = tensors.to_list(request.input_token_ids)
    options = {
        **_sampling(request.sampling_config, config),
        **_output(request, config),
        **_ending(request),
        **_prompt_tuning(request, info),
        **_kv_cache(request),
        **_speculation(request, info),
        **_encoder(request, info),
        **_multimodal(request, info),
        "num_sequences": _either(request, request.sampling_config, "num_return_sequences"),
        "bad_words": tensors.word_list("bad_words", request.bad_words),
        "position_ids": tensors.to_list(request.position_ids),
        "priority": request.priority,
        "client_id": request.client_id,
        "adapter": request.lora_config.task_id if request.lora_config else None,
        "request_type": _REQUEST_TYPES[request.request_type],
    }
    if params := request.context_phase_params:
        options["context_phase_params"] = params.to_proto()
    if request.embedding_bias is not None:
        options["logit_bias"] = tensors.sparse_bias(request.embedding_bias, info) or None
    if guided := request.guided_decoding_params:
        options[_GUIDES[guided.guide_type]] = True if guided.guide is None else guided.guide
    has_decoder = model_type_of(info) is not ModelType.ENCODER_ONLY
    if has_decoder:
        room = info.max_model_len - len(prompt)
        options["max_tokens"] = _max_tokens(request.max_new_tokens, room)
    else:
        # Every Request has these, but an encoder-only model refuses options for generation.
        del options["ignore_eos"]
        if options["beam_width"] == 1:
            del options["beam_width"]
    try:
        message = build_request(prompt if has_decoder else None, cast(Options, options), tenant)
        check_size(message)
    except OctavoError as error:
        raise ExecutorError(error.code, error.message, error.field) from None
    return message


def _sampling(sampling: SamplingConfig, config: ExecutorConfig) -> dict[str, Any]:
    mode = decoding_mode(config)
    options = {ours: getattr(sampling, theirs) for theirs, ours in _SAMPLING.items()}
    for name, unset in _UNSET.items():
        if options[name] == unset:
            options[name] = None
    if options["early_stopping"] is not None:
        options["early_stopping"] = min(options["early_stopping"], 2)
    # Medusa and lookahead are methods of speculation, and do not restrict sampling.
    options["mode"] = mode.name if mode.isTopKorTopP() or mode.isBeamSearch() else None
    return options


def _output(request: Request, config: ExecutorConfig) -> dict[str, Any]:
    output = request.output_config
    return {
        "logprobs": output.return_log_probs,
        "normalize_logprobs": output.return_log_probs and config.normalize_log_probs,
        "context_logits": output.return_context_logits,
        "generation_logits": output.return_generation_logits,
        "encoder_output": output.return_encoder_output,
        "metrics": output.return_perf_metrics,
        "in_bulk": not request.streaming,
    }


def _ending(request: Request) -> dict[str, Any]:
    end_id = None if request.end_id == -1 else request.end_id
    return {
        "end_id": end_id,
        # Structured output needs an end id to finish with.
        "ignore_eos": end_id is None and request.guided_decoding_params is None,
        "stop_words": tensors.word_list("stop_words", request.stop_words),
        "allotted_time_ms": _milliseconds(request.allotted_time_ms),
    }


def _kv_cache(request: Request) -> dict[str, Any]:
    retention = request.kv_cache_retention_config or KvCacheRetentionConfig()
    ranges = sorted(retention.token_range_retention_configs, key=lambda each: each.token_start)
    decode = retention.decode_retention_priority, _milliseconds(retention.decode_duration_ms) or 0
    is_default = decode == (KvCacheRetentionConfig().decode_retention_priority, 0)
    return {
        "retention_ranges": [
            (each.token_start, each.token_end, each.priority, _milliseconds(each.duration_ms) or 0)
            for each in ranges
        ]
        or None,
        "decode_retention": None if is_default else decode,
        "cache_salt": None if request.cache_salt is None else str(request.cache_salt),
        "pin_ms": _milliseconds(request.pin_ms),
        "return_block_ids": request.return_block_ids or None,
    }


def _speculation(request: Request, info: GetModelInfoResponse) -> dict[str, Any]:
    if (params := request.context_phase_params) and tensors.to_list(params.draft_tokens):
        problem = "must be None, since the generation worker makes its own drafts"
        raise ExecutorError.invalid("context_phase_params.draft_tokens", problem)
    options: dict[str, Any] = {
        "lookahead": request.lookahead_config and request.lookahead_config.get(),
        "max_draft_tokens": request.max_draft_tokens,
        "posterior_threshold": request.posterior_threshold,
    }
    if drafts := request.external_draft_tokens_config:
        options["draft_token_ids"] = tensors.to_list(drafts.tokens)
        options["acceptance_threshold"] = drafts.acceptance_threshold
        if drafts.logits is not None:
            options["draft_logits"] = tensors.draft_logits(drafts.logits, info)
    return options


def _milliseconds(duration: int | timedelta | None) -> int | None:
    if isinstance(duration, timedelta):
        return math.ceil(duration / timedelta(milliseconds=1))
    return duration


def _prompt_tuning(request: Request, info: GetModelInfoResponse) -> dict[str, Any]:
    tuning, name = request.prompt_tuning_config, "prompt_tuning_config.embedding_table"
    width = info.model_config.hidden_size
    return {
        "embedding_table": tuning and tensors.matrix(name, tuning.embedding_table, width),
        "extra_ids": _either(request, tuning, "input_token_extra_ids"),
    }


def _max_tokens(wanted: int, room: int) -> int:
    """Cuts the output length to fit the context. The server refuses a prompt that fills it."""
    if 0 < room < wanted:
        message = f"max_new_tokens is cut from {wanted} to the {room} that fit the context"
        warnings.warn(message, stacklevel=2)
        return room
    return wanted


def _either(request: Request, part: object, name: str) -> Any:
    """Reads an option that TensorRT-LLM has kept both on the Request and on `part` of it."""
    own, other = (getattr(holder, name, None) for holder in (request, part))
    if own is not None and other is not None and not np.array_equal(own, other):
        raise ExecutorError.invalid(name, f"differs from that of its {type(part).__name__}")
    return other if own is None else own


def _encoder(request: Request, info: GetModelInfoResponse) -> dict[str, Any]:
    if (model_type := model_type_of(info)) is ModelType.DECODER_ONLY:
        given = [name for name in _ENCODER_FIELDS if getattr(request, name) is not None]
        if request.output_config.return_encoder_output:
            given.append("output_config.return_encoder_output")
        if given:
            raise ExecutorError.invalid(given[0], f"{info.architecture} has no encoder")
        return {}
    token_ids, features = request.encoder_input_token_ids, request.encoder_input_features
    if token_ids is None and features is None:
        if model_type is ModelType.ENCODER_DECODER:
            problem = "give these or encoder_input_features; input_token_ids are the decoder's"
            raise ExecutorError.invalid("encoder_input_token_ids", problem)
        token_ids = request.input_token_ids
    options: dict[str, Any] = {
        "encoder_output_len": request.encoder_output_length,
        "language_adapter": request.language_adapter_uid,
    }
    if token_ids is not None:
        options["encoder_prompt"] = tensors.to_list(token_ids)
    if features is not None:
        width = info.model_config.encoder.feature_size or info.model_config.hidden_size
        options["encoder_features"] = tensors.matrix("encoder_input_features", features, width)
    if (mask := request.cross_attention_mask) is not None:
        width = encoder_length(request, info)
        options["cross_attention_mask"] = tensors.matrix("cross_attention_mask", mask, width)
    if (skips := request.skip_cross_attn_blocks) is not None:
        options["skip_cross_attention"] = bool(_scalar("skip_cross_attn_blocks", skips))
    return options


def encoder_length(request: Request, info: GetModelInfoResponse) -> int:
    """Returns how many rows the encoder's output will have, if the server accepts the request."""
    if (config := info.model_config.encoder).feature_size:
        return config.max_tokens
    inputs = (request.encoder_input_token_ids, request.encoder_input_features)
    return len(next((it for it in inputs if it is not None), request.input_token_ids))


def _multimodal(request: Request, info: GetModelInfoResponse) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if (rows := request.multimodal_embedding) is not None:
        width = info.model_config.hidden_size
        options["multimodal_embedding"] = tensors.matrix("multimodal_embedding", rows, width)
    if items := request.multimodal_input:
        options["multimodal_hashes"] = [tensors.to_list(it) for it in items.multimodal_hashes]
        options["multimodal_positions"] = tensors.to_list(items.multimodal_positions)
        options["multimodal_lengths"] = tensors.to_list(items.multimodal_lengths)
    if mrope := request.mrope_config:
        options["mrope_rotary_cos_sin"] = tensors.to_array(mrope.mrope_rotary_cos_sin)
        name = "mrope_position_deltas"
        options[name] = _scalar(f"mrope_config.{name}", mrope.mrope_position_deltas)
    return options


def _scalar(name: str, value: Tensor) -> Any:
    if (array := tensors.to_array(value)).size != 1:
        raise ExecutorError.invalid(name, f"must be one value, not {array.size}")
    return array.item()
