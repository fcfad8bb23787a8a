"""What a request asks for, in TensorRT-LLM's names and argument order.

Keyword-only fields come from its later releases, which did not add them at the end.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from octavo.executor.config import LookaheadDecodingConfig
from octavo.executor.enums import GuideType, RequestType
from octavo.executor.errors import ExecutorError
from octavo_api.v1 import request_pb2

# A tensor may be given as a torch tensor, a NumPy array or nested lists.
Tensor = Any
T = TypeVar("T")

# The server checks these again, with its own upper limits.
_AT_LEAST_ZERO = (
    *("top_k", "top_p", "top_p_reset_ids", "temperature", "min_length", "min_p"),
    *("beam_search_diversity_rate", "early_stopping", "no_repeat_ngram_size"),
)
_ABOVE_ZERO = (
    *("beam_width", "top_p_min", "top_p_decay", "repetition_penalty", "num_return_sequences"),
)
_AT_MOST_ONE = ("top_p", "top_p_min", "top_p_decay", "min_p")
# The opaque state holds the first token's log-probability.
# The opaque state is the first token's log-probability, and then the adapter's digest if any.
# An opaque state has the first token's log-probability, any adapter's digest, and the stream's id.
_LOGPROB = struct.Struct("<f")
_DIGEST_BYTES = 32


def _also_named(**aliases: str) -> Callable[[type[T]], type[T]]:
    """Gives fields the names that later releases use, as keywords and as properties."""

    def decorate(cls: Any) -> Any:
        initialise = cls.__init__

        @functools.wraps(initialise)
        def with_aliases(self: object, *arguments: Any, **keywords: Any) -> None:
            for alias, name in aliases.items():
                if (value := keywords.pop(alias, None)) is not None:
                    if keywords.get(name) is not None:
                        raise TypeError(f"{alias} and {name} are one option, given twice")
                    keywords[name] = value
            initialise(self, *arguments, **keywords)

        cls.__init__ = with_aliases
        for alias, name in aliases.items():
            slot = getattr(cls, name)
            setattr(cls, alias, property(slot.__get__, slot.__set__))
        return cls

    return decorate


@_also_named(seed="random_seed", min_tokens="min_length")
@dataclass(slots=True)
class SamplingConfig:
    """How a request's tokens are chosen. None leaves an option to the server's default."""

    beam_width: int = 1
    top_k: int | None = None
    top_p: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | None = None
    top_p_decay: float | None = None
    random_seed: int | None = None
    temperature: float | None = None
    min_length: int | None = None
    beam_search_diversity_rate: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    no_repeat_ngram_size: int | None = None
    _: KW_ONLY
    num_return_sequences: int | None = None
    min_p: float | None = None
    beam_width_array: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._require(_AT_LEAST_ZERO, lambda value: value >= 0, "at least 0")
        self._require(_ABOVE_ZERO, lambda value: value > 0, "above 0")
        self._require(_AT_MOST_ONE, lambda value: value <= 1, "at most 1")
        self.beam_width = max([self.beam_width, *(self.beam_width_array or ())])

    def _require(self, names: Sequence[str], holds: Callable[[float], bool], rule: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not holds(value):
                raise ExecutorError.invalid(name, f"must be {rule}, not {value}")


@dataclass(slots=True)
class OutputConfig:
    """What a Result holds besides the generated tokens."""

    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False
    return_encoder_output: bool = False
    return_perf_metrics: bool = False


@dataclass(slots=True)
class ExternalDraftTokensConfig:
    """Draft tokens from the caller, for the server to verify (speculative decoding)."""

    tokens: Sequence[int]
    logits: Tensor | None = None  # [tokens, vocabulary]
    acceptance_threshold: float | None = None

    def __post_init__(self) -> None:
        if not len(self.tokens):
            raise ExecutorError.invalid("tokens", "must not be empty")
        if self.logits is not None and (
            np.ndim(self.logits) != 2 or len(self.logits) != len(self.tokens)
        ):
            shape = f"[{len(self.tokens)}, vocabulary], not {list(np.shape(self.logits))}"
            raise ExecutorError.invalid("logits", f"must have the shape {shape}")
        if (threshold := self.acceptance_threshold) is not None and not 0 < threshold <= 1:
            problem = f"must be above 0 and at most 1, not {threshold}"
            raise ExecutorError.invalid("acceptance_threshold", problem)


@dataclass(slots=True)
class PromptTuningConfig:
    embedding_table: Tensor  # [virtual tokens, hidden size]
    input_token_extra_ids: Sequence[int] | None = None


@dataclass(slots=True)
class MultimodalInput:
    """The position in the prompt of each item in a Request's `multimodal_embedding`."""

    # Each hash is eight int32 values.
    multimodal_hashes: Sequence[Sequence[int]]
    multimodal_positions: Sequence[int]
    multimodal_lengths: Sequence[int]


@dataclass(slots=True)
class MropeConfig:
    mrope_rotary_cos_sin: Tensor  # [positions, head size / 2, 2], or flattened
    mrope_position_deltas: int


@dataclass(slots=True)
class LoraConfig:
    """A LoRA adapter. Once its weights have been sent, `task_id` alone selects it."""

    task_id: int
    weights: Tensor | None = None  # [rows, values]
    config: Tensor | None = None  # [rows, 3 or 4]

    def __post_init__(self) -> None:
        if (self.weights is None) != (self.config is None):
            raise ExecutorError.invalid("lora_config", "takes both weights and config, or neither")


@dataclass(slots=True)
class GuidedDecodingParams:
    """A constraint on the output (structured output), such as a JSON schema or a regex."""

    guide_type: GuideType
    guide: str | None = None

    GuideType: ClassVar = GuideType

    def __post_init__(self) -> None:
        if (self.guide is None) != (self.guide_type is GuideType.JSON):
            raise ExecutorError.invalid("guide", "every type but JSON takes one, and JSON none")


@dataclass(slots=True)
class KvCacheRetentionConfig:
    """Eviction priorities for a request's KV blocks. Lower priorities are evicted first."""

    @dataclass(slots=True)
    class TokenRangeRetentionConfig:
        token_start: int
        token_end: int | None = None
        priority: int = 35
        duration_ms: int | timedelta | None = None

    token_range_retention_configs: Sequence[TokenRangeRetentionConfig] = ()
    decode_retention_priority: int = 35
    decode_duration_ms: int | timedelta | None = None


@dataclass(slots=True)
class ContextPhaseParams:
    """What a context-only (prefill) request hands to a generation-only (decode) request."""

    first_gen_tokens: Sequence[int]
    # This names the KV blocks that are held for the handover. It is not the Executor's request id.
    req_id: int
    opaque_state: bytes
    draft_tokens: Sequence[int] | None = None

    @classmethod
    def from_proto(cls, params: request_pb2.ContextPhaseParams) -> Self:
        state = _LOGPROB.pack(params.first_logprob) + bytes.fromhex(params.adapter_digest)
        return cls([params.first_token_id], params.hold_id, state + params.stream_id)

    def to_proto(self) -> request_pb2.ContextPhaseParams:
        try:
            (token_id,), (logprob,) = self.first_gen_tokens, _LOGPROB.unpack_from(self.opaque_state)
            rest = bytes(self.opaque_state[_LOGPROB.size :])
            digest = rest[:_DIGEST_BYTES] if len(rest) >= _DIGEST_BYTES else b""
            return request_pb2.ContextPhaseParams(
                first_token_id=token_id,
                first_logprob=logprob,
                hold_id=self.req_id,
                adapter_digest=digest.hex(),
                stream_id=rest[len(digest) :],
            )
        except (TypeError, ValueError, struct.error):
            problem = "must be as a context-only request's result had them"
            raise ExecutorError.invalid("context_phase_params", problem) from None


@_also_named(max_tokens="max_new_tokens", type="request_type", cache_salt_id="cache_salt")
@dataclass(slots=True)
class Request:
    """A prompt of token ids, and the options for generating from it."""

    BATCHED_POST_PROCESSOR_NAME: ClassVar[str] = "batched"

    input_token_ids: Sequence[int]
    max_new_tokens: int
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | None = None
    pad_id: int | None = None
    # Words are lists of token ids, or a tensor [2, L] of the joined ids and each word's end.
    bad_words: Sequence[Sequence[int]] | Tensor | None = None
    stop_words: Sequence[Sequence[int]] | Tensor | None = None
    embedding_bias: Tensor | None = None  # [vocabulary]
    external_draft_tokens_config: ExternalDraftTokensConfig | None = None
    prompt_tuning_config: PromptTuningConfig | None = None
    lora_config: LoraConfig | None = None
    logits_post_processor_name: str | None = None
    encoder_input_token_ids: Sequence[int] | None = None
    _: KW_ONLY
    client_id: int | None = None
    priority: float = 0.5
    allotted_time_ms: int | timedelta | None = None
    num_return_sequences: int | None = None
    position_ids: Sequence[int] | None = None
    input_token_extra_ids: Sequence[int] | None = None
    guided_decoding_params: GuidedDecodingParams | None = None
    return_all_generated_tokens: bool = False
    lookahead_config: LookaheadDecodingConfig | None = None
    kv_cache_retention_config: KvCacheRetentionConfig | None = None
    cache_salt: str | int | None = None
    request_type: RequestType = RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION
    context_phase_params: ContextPhaseParams | None = None
    encoder_input_features: Tensor | None = None  # [frames, width]
    encoder_output_length: int | None = None
    cross_attention_mask: Tensor | None = None  # [decoder's positions, encoder's tokens]
    skip_cross_attn_blocks: bool | Tensor | None = None
    language_adapter_uid: int | None = None
    multimodal_input: MultimodalInput | None = None
    multimodal_embedding: Tensor | None = None  # [tokens of all the items, hidden size]
    mrope_config: MropeConfig | None = None
    # TensorRT-LLM lacks these two. The final Result has their `pin_id` and `cache_block_ids`.
    pin_ms: int | timedelta | None = None
    return_block_ids: bool = False
    # It lacks these too. The second stands for an EagleConfig's, with greedy_sampling=False.
    max_draft_tokens: int | None = None
    posterior_threshold: float | None = None

    def __post_init__(self) -> None:
        if not len(self.input_token_ids):
            raise ExecutorError.invalid("input_token_ids", "must not be empty")
        if self.max_new_tokens < 1:
            problem = f"must be at least 1, not {self.max_new_tokens}"
            raise ExecutorError.invalid("max_new_tokens", problem)
        if self.embedding_bias is not None and np.ndim(self.embedding_bias) != 1:
            raise ExecutorError.invalid("embedding_bias", "must have one dimension")
