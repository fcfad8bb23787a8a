"""The options of a request, under TensorRT-LLM's names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.client.request import Options
from octavo.executor.config import LookaheadDecodingConfig

# These have the same name and meaning among the client's options.
_SHARED = (
    *("max_tokens", "end_id", "stop", "stop_token_ids", "ignore_eos", "seed", "temperature"),
    *("top_k", "min_p", "top_p_min", "top_p_decay", "min_tokens", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "length_penalty"),
    *("early_stopping", "truncate_prompt_tokens"),
)
_RENAMED = {
    "top_p_reset_ids": "top_p_reset_id",
    "beam_search_diversity_rate": "diversity_rate",
    "beam_width_array": "beam_widths",
    "return_context_logits": "context_logits",
    "return_generation_logits": "generation_logits",
    "include_stop_str_in_output": "include_stop",
}


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    """A constraint on the output (structured output). At most one field may be set."""

    # This is a JSON schema, as text, as a dict or as a pydantic model.
    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None


@dataclass(slots=True)
class LoRARequest:
    """Names an adapter. With a path, it is registered under that name when it is first used."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str = ""


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """How to generate. With no temperature, `top_k` or `top_p`, decoding is greedy."""

    max_tokens: int | None = 32
    end_id: int | None = None
    # Octavo pads nothing, so this has no effect.
    pad_id: int | None = None
    bad: str | Sequence[str] | None = None
    bad_token_ids: Sequence[int] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    # `best_of` sequences or beams are generated, and the `n` likeliest are returned.
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    beam_width_array: Sequence[int] | None = None
    beam_search_diversity_rate: float | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | None = None
    top_p_decay: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    guided_decoding: GuidedDecodingParams | None = None
    lookahead_config: LookaheadDecodingConfig | None = None

    # Each of these two is how many of the likeliest tokens to return beside the actual one.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.best_of is not None and self.best_of < self.n:
            raise ValueError(f"best_of ({self.best_of}) must be at least n ({self.n})")
        if self.truncate_prompt_tokens is not None and self.truncate_prompt_tokens < 1:
            raise ValueError("truncate_prompt_tokens must be at least 1")

    @property
    def ranks_samples(self) -> bool:
        """Whether more sequences are sampled than are returned."""
        return not self.use_beam_search and (self.best_of or self.n) > self.n


def client_options(
    params: SamplingParams, tokenize_words: Callable[[tuple[str, ...]], list[list[int]]]
) -> Options:
    options: Any = {name: getattr(params, name) for name in _SHARED}
    options |= {ours: getattr(params, theirs) for theirs, ours in _RENAMED.items()}
    width, bad = params.best_of or params.n, params.bad or ()
    bad_words = tokenize_words((bad,) if isinstance(bad, str) else tuple(bad)) if bad else []
    options |= {
        # TensorRT-LLM takes a top_p of 0 for none.
        "top_p": params.top_p or None,
        "bad_words": bad_words + [[token_id] for token_id in params.bad_token_ids or ()],
        "num_sequences": width,
        "logprobs": params.logprobs is not None or params.ranks_samples,
        "prompt_logprobs": params.prompt_logprobs is not None,
        "top_logprobs": int(max(params.logprobs or 0, params.prompt_logprobs or 0)),
        "prompt_token_ids": True,
        "keep_special_tokens": not params.skip_special_tokens,
        "add_special_tokens": None if params.add_special_tokens else False,
        "lookahead": params.lookahead_config and params.lookahead_config.get(),
    }
    if params.use_beam_search:
        options |= {"mode": "beam_search", "beam_width": width, "num_sequences": params.n}
    if guide := params.guided_decoding:
        schema = guide.json
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        options |= {"json_schema": schema, "any_json": guide.json_object, "regex": guide.regex}
        options |= {"ebnf": guide.grammar, "structural_tag": guide.structural_tag}
    result: Options = options
    return result
