"""Decides whether a request field that Octavo does not read may be ignored.

A field is refused if it would change the answer on OpenAI, vLLM, SGLang, LoRAX or llama.cpp, or in
Octavo's Python client, or if its name is a near miss of one that would. Any other is ignored, since
clients and proxies add their own.
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

IGNORED_FIELDS_HEADER = "X-Octavo-Ignored-Fields"
_MAX_NAME_CHARS = 64
# A form sends every value as text, such as "false" or "1.0".
_MAX_FORM_VALUE_CHARS = 16


class Effect(NamedTuple):
    """How a field changes the answer on a server that supports it."""

    neutral_values: tuple[Any, ...] = ()
    # The field that does the same job on Octavo.
    replacement: str = ""
    # The field also changes nothing when its value equals that of this sibling.
    neutral_like: str = ""


def _fields(names: str, *neutral_values: Any, use: str = "") -> dict[str, Effect]:
    return dict.fromkeys(names.split(), Effect(neutral_values, use))


_ON_EVERY_ROUTE = {
    **_fields("lora_path lora_request adapter_id adapter adapter_name", "", use="model"),
    **_fields("merged_adapters adapter_parameters"),
    # These wrap other fields. An SDK is meant to merge `extra_body` into the body.
    **_fields("extra_body parameters sampling_params generation_config vllm_xargs", {}),
    # SGLang keeps cached prompts apart by it.
    **_fields("extra_key", "", use="cache_salt"),
    **_fields("cache_salt", ""),
    # Ignoring it would put the prompt in the cache of all callers that name no tenant.
    **_fields("tenant", "", use="the header X-Octavo-Tenant"),
    **_fields("adapter_files language_adapter"),
}
_SAMPLING = {
    **_fields("seed max_tokens max_completion_tokens repetition_detection"),
    **_fields("temperature n top_p typical_p repetition_penalty length_penalty num_beams", 1),
    **_fields("beam_width", 1),
    **_fields("frequency_penalty presence_penalty min_p top_a min_tokens no_repeat_ngram_size", 0),
    **_fields("top_k", 0, -1),
    **_fields("use_beam_search ignore_eos watermark watermarking", False),
    **_fields("stop stop_regex stop_token_ids bad_words logits_processors", [], ""),
    **_fields("logit_bias custom_params", {}),
    **_fields("allowed_token_ids custom_logit_processor"),
    **_fields("max_new_tokens max_output_tokens", use="max_tokens"),
    **_fields("min_new_tokens", 0, use="min_tokens"),
    **_fields("stop_sequences", [], use="stop"),
    **_fields("ignore_eos_token", False, use="ignore_eos"),
    **_fields("do_sample", True, use="temperature"),
    **_fields("num_sequences num_return_sequences", 1, use="n"),
    **_fields("random_seed", use="seed"),
    **_fields("min_length", 0, use="min_tokens"),
    **_fields("max_length n_predict", -1, use="max_tokens"),
    **_fields("repeat_penalty", 1, use="repetition_penalty"),
    **_fields("mirostat dry_multiplier xtc_probability dynatemp_range", 0),
    **_fields("top_n_sigma", 0, -1),
    "best_of": Effect((1,), neutral_like="n"),
}
# The options of Octavo's Python client that have no field in HTTP.
_PYTHON_ONLY = {
    **_fields("beam_widths top_p_decay end_id allotted_time_ms logits_processor_name"),
    **_fields("posterior_threshold acceptance_threshold"),
    **_fields("stop_words", [], use="stop"),
    **_fields("keep_special_tokens", False, use="skip_special_tokens"),
    **_fields("include_stop", False, use="include_stop_str_in_output"),
    **_fields("any_json", False, use="response_format"),
    **_fields("choices", use="structured_outputs.choice"),
    **_fields("prompt_token_ids", False, use="return_token_ids"),
    **_fields("context_logits generation_logits encoder_output embedding scores", False),
    **_fields("normalize_logprobs shown_token_ids embedding_table position_ids request_type"),
    **_fields("multimodal_embedding mrope_rotary_cos_sin mrope_position_deltas"),
    **_fields("encoder_prompt encoder_features cross_attention_mask skip_cross_attention"),
}
_GENERATION = {
    **_ON_EVERY_ROUTE,
    **_SAMPLING,
    **_PYTHON_ONLY,
    # What goes into the prompt.
    **_fields("model messages prompt input_ids prompt_embeds chat_template task"),
    **_fields("suffix tool_prompt guideline", ""),
    **_fields("system instructions", "", use="a system message"),
    **_fields("documents", [], use="chat_template_kwargs"),
    **_fields("chat_template_kwargs session_params", {}),
    **_fields("continue_final_message apply_chat_template truncate", False),
    **_fields("add_generation_prompt", True),
    **_fields("truncate_prompt_tokens add_special_tokens"),
    **_fields("mm_processor_kwargs media_io_kwargs images_config video_config", {}),
    **_fields("max_dynamic_patch min_dynamic_patch"),
    **_fields("kv_transfer_params ec_transfer_params", {}),
    # Tools and reasoning.
    **_fields("tools", []),
    **_fields("tool_choice", "none", "auto"),
    **_fields("functions", [], use="tools"),
    **_fields("function_call", "none", "auto", use="tool_choice"),
    **_fields("web_search_options moderation reasoning_effort"),
    **_fields("reasoning thinking", {}, use="reasoning_effort"),
    **_fields("enable_thinking", use="chat_template_kwargs"),
    **_fields("thinking_token_budget", -1),
    **_fields("include_reasoning separate_reasoning stream_reasoning", True),
    # Structured output.
    **_fields("response_format structured_outputs guided_whitespace_pattern"),
    **_fields("guided_json json_schema", use="response_format"),
    **_fields("guided_regex regex", use="structured_outputs.regex"),
    **_fields("guided_choice", use="structured_outputs.choice"),
    **_fields("guided_grammar ebnf grammar", use="structured_outputs.grammar"),
    **_fields("structural_tag", use="structured_outputs.structural_tag"),
    # What the answer holds.
    **_fields("audio logprob_token_ids"),
    **_fields("modalities", ["text"], []),
    **_fields("stream echo return_full_text include_stop_str_in_output no_stop_trim", False),
    **_fields("skip_special_tokens", True),
    **_fields("logprobs top_logprobs", 0),
    **_fields("prompt_logprobs"),
    **_fields("return_k_alternatives", 0, use="logprobs"),
    **_fields("return_prompt_token_ids return_tokens_as_token_ids", False, use="return_token_ids"),
    **_fields("return_hidden_states return_routed_experts return_sampling_mask", False),
    **_fields("return_token_ids return_prompt_text return_meta_info", False),
}

# The answer-changing fields of each kind of object, whether or not Octavo supports them.
ANSWER_CHANGING_FIELDS: dict[str, dict[str, Effect]] = {
    "chat": _GENERATION | _fields("add_special_tokens", False),
    "completion": _GENERATION | _fields("add_special_tokens", True),
    "responses": {
        **_GENERATION,
        **_fields("add_special_tokens", False),
        **_fields("max_tokens max_completion_tokens max_new_tokens", use="max_output_tokens"),
        **_fields("messages", use="input"),
        **_fields("system", "", use="instructions"),
        **_fields("conversation", use="previous_response_id"),
        **_fields("context_management", []),
        **_fields("response_format structured_outputs guided_json json_schema", use="text.format"),
        **_fields("reasoning_effort thinking", use="reasoning.effort"),
    },
    "messages": {
        **_GENERATION,
        **_fields("add_special_tokens", False),
        **_fields("stop stop_words", [], use="stop_sequences"),
        **_fields("instructions", "", use="system"),
        **_fields("mcp_servers fallbacks", []),
        **_fields("container compaction thread resumption"),
        **_fields("parallel_tool_calls", True, use="tool_choice.disable_parallel_tool_use"),
        **_fields("response_format structured_outputs guided_json", use="output_config.format"),
        **_fields("reasoning reasoning_effort", use="thinking"),
    },
    "output_config": _fields("task_budget"),
    "document": _fields("citations", {"enabled": False}, {}),
    "embedding": {
        **_ON_EVERY_ROUTE,
        **_fields("model input dimensions encoding_format messages chat_template"),
        **_fields("normalize use_activation add_special_tokens", True),
        **_fields("embed_dtype", "float32"),
        **_fields("endianness", "native", "little"),
        **_fields("truncation_side", "right"),
    },
    "scoring": {
        **_ON_EVERY_ROUTE,
        **_fields("model input messages query documents queries text_1 text_2 chat_template"),
        **_fields("data_1 data_2 items texts", use="documents"),
        **_fields("top_k", use="top_n"),
        **_fields("max_chunks_per_doc", 1),
        **_fields("max_tokens_per_query", 0),
        **_fields("relevant_spans chat_template_kwargs", {}),
        **_fields("return_embeddings", False),
        **_fields("raw_scores", False, use="use_activation"),
        **_fields("activation softmax normalize", True, use="use_activation"),
        **_fields("add_special_tokens", True),
        **_fields("truncation_side", "right"),
    },
    "speech": {
        **_ON_EVERY_ROUTE,
        **_SAMPLING,
        **_fields("include keywords hotwords known_speaker_names known_speaker_references", []),
        **_fields("languages", [], use="language"),
        **_fields("to_language", "en"),
        **_fields("chunking_strategy", "auto"),
    },
    "message": {
        **_fields("function_call", use="tool_calls"),
        **_fields("images", [], use="parts of the type image_url"),
        **_fields("parts", [], use="content"),
        **_fields("thinking", "", use="reasoning"),
        **_fields("prefix partial", False, use="continue_final_message"),
        **_fields("tools", []),
        **_fields("audio"),
    },
    "part": _fields("max_dynamic_patch min_dynamic_patch"),
    "tool": {
        **_fields("input_schema properties", use="parameters"),
        **_fields("defer_loading", False),
        **_fields("allowed_callers", ["direct"]),
    },
    "constraint": {
        **_fields("at_least_one disable_any_whitespace disable_additional_properties", False),
        **_fields("whitespace_pattern"),
    },
    "other": {},
}

# These are never taken for a misspelling, and may appear even inside a constraint.
HINTS = frozenset(
    """
    user metadata store prediction verbosity service_tier safety_identifier speed step
    prompt_cache_key prompt_cache_retention prompt_cache_options prompt_cache_breakpoint
    cache_control provider_specific_fields id name description strict disable_fallback
    """.split()  # noqa: SIM905
)


class FieldPolicy:
    """Judges the unread fields of one kind of object."""

    def __init__(self, effects: Mapping[str, Effect], read: Collection[str], is_closed: bool):
        """Set `is_closed` for an object in which every field narrows the answer."""
        self._effects = effects
        self._read = read
        self._is_closed = is_closed
        self._names = {_folded(name): name for name in (*effects, *read)}

    def intended_name(self, name: str) -> str | None:
        """Returns the answer-changing field that a name spells or nearly spells."""
        folded = _folded(name)
        if folded in self._names or folded in _FOLDED_HINTS:
            return self._names.get(folded)
        candidates = [other for other in self._names if _is_within_reach(folded, other)]
        close = difflib.get_close_matches(folded, candidates, 1, 0.75 if len(folded) < 6 else 0.82)
        return self._names[close[0]] if close else None

    def objection(self, intended: str | None, name: str, siblings: Mapping[str, Any]) -> str:
        """Returns why the field `name` cannot be ignored, or nothing if it can be."""
        if intended is None:
            is_refused = self._is_closed and _folded(name) not in _FOLDED_HINTS
            return "is not supported" if is_refused else ""
        if intended in self._read:
            return f"is not a field; did you mean {intended}?"
        effect = self._effects[intended]
        if _is_neutral(siblings[name], [*effect.neutral_values, siblings.get(effect.neutral_like)]):
            return ""
        problem = "would change the answer, and is not supported"
        if name != intended:
            problem = f"looks like {intended}, which {problem}"
        return f"{problem}; use {effect.replacement}" if effect.replacement else problem


def safe_name(name: str) -> str:
    """Shortens and escapes a name that a client chose, for a header, a log or a terminal."""
    return quote(name[:_MAX_NAME_CHARS], safe="$", errors="replace") or '""'


def _folded(name: str) -> str:
    return re.sub(r"[-_\s]", "", name[:_MAX_NAME_CHARS].lower())


def _is_within_reach(name: str, other: str) -> bool:
    """A short name may be one slip away from another, and a long name two."""
    if len(name) == len(other) < 6:
        return sorted(name) == sorted(other) or sum(map(str.__ne__, name, other)) == 1
    return abs(len(name) - len(other)) <= (1 if len(name) < 10 else 2)


def _is_neutral(value: Any, neutral_values: list[Any]) -> bool:
    if isinstance(value, str) and len(value) <= _MAX_FORM_VALUE_CHARS:
        with suppress(ValueError):
            value = json.loads(value.lower())
    return value is not None and value in neutral_values


_FOLDED_HINTS = frozenset(map(_folded, HINTS))
