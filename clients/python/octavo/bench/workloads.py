"""The workloads, and the figures that they are compared with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Literal, NamedTuple

import numpy as np

from octavo.client.request import Options, Prompt

MAX_REQUESTS = 100_000
STANDARD_VOCAB_SIZE = 128256

# Llama 3.1 8B's shape. It runs on random weights, with a tokenizer only if one is needed.
STANDARD_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": STANDARD_VOCAB_SIZE,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
STANDARD_KV_BYTES_PER_TOKEN = 128 << 10
STANDARD_NAME = "Llama 3.1 8B's shape"
_LARGE_NAME = "Llama 3.1 70B's shape"
_LARGE_CONFIG = STANDARD_CONFIG | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
SHAPES = {STANDARD_NAME: STANDARD_CONFIG, _LARGE_NAME: _LARGE_CONFIG}
STANDARD_SETTINGS = {
    "random_weights": True,
    "device": "cuda",
    "dtype": "bfloat16",
    "max_model_len": 8192,
}
SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

H100 = "NVIDIA H100 80GB HBM3"
H200 = "NVIDIA H200"


class BenchError(Exception):
    """A run cannot be made, or cannot be counted."""


class Reference(NamedTuple):
    """Tokens a second on the standard model."""

    vllm: int
    floor: int
    vllm_fp8: int = 0  # with FP8 weights and an FP8 KV cache


class Job(NamedTuple):
    prompt: Prompt
    num_output_tokens: int
    adapter: str | int | None = None
    source: str = ""  # its file and line, for errors
    # What each later turn adds to the prompt and the output of the turn before.
    later_turns: Sequence[list[int]] = ()


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: list[tuple[int, int]]  # of each request's own prompt tokens, and of its output
    references: Mapping[str, Reference] = field(default_factory=dict)  # by card
    is_shortened: bool = False
    counts_prompt_tokens: bool = False
    # Request i starts with shared prefix i mod num_prefixes.
    num_prefixes: int = 1
    prefix_tokens: int = 0
    model: str | None = None  # if not the standard one
    is_compared_with_transformers: bool = False
    adapter_ranks: tuple[int, ...] = ()  # of the adapters to register
    adapter_choices: tuple[int, ...] = ()  # by request, if they use any
    # Where every adapter must be before the clock starts.
    adapter_tier: Literal["device", "host"] = "device"
    is_compared_with_chat: bool = False
    capacities: Mapping[str, int | str] = field(default_factory=dict)  # settings
    options: Options = field(default_factory=Options)  # of every request
    is_multiplexed: bool = True
    is_over_http: bool = False
    # If not 0, it is run again at so many times its peak request rate, where 429 is no failure.
    overload: int = 0
    needs_tokenizer: bool = False
    has_event_reader: bool = False
    # With later turns, a request is a conversation. Each has the first turn's output length.
    num_later_turns: int = 0
    turn_tokens: int = 0
    file_jobs: list[Job] = field(default_factory=list)  # in place of `lengths`
    # Poisson arrivals: in requests a second, and as shares of the rate with all sent at once.
    rates: tuple[float, ...] = ()
    loads: tuple[float, ...] = ()

    @property
    def num_requests(self) -> int:
        return len(self.file_jobs or self.lengths)

    @property
    def max_length(self) -> int:
        return self.prefix_tokens + max(
            own + output + self.num_later_turns * (self.turn_tokens + output)
            for own, output in self.lengths
        )

    @property
    def needs_grpc(self) -> bool:
        is_of_the_call = self.has_event_reader or not self.is_multiplexed
        return bool(self.adapter_ranks or self.num_later_turns or is_of_the_call)

    def require_context(self, limit: int | None) -> None:
        if self.lengths and limit and self.max_length > limit:
            raise BenchError(
                f"{self.name} needs a context of {self.max_length}; the limit is {limit}"
            )

    def shortened(self, num_requests: int) -> "Workload":
        """Its first requests. The references hold only for the whole."""
        if num_requests >= self.num_requests:
            return self
        return replace(
            self,
            lengths=self.lengths[:num_requests],
            file_jobs=self.file_jobs[:num_requests],
            adapter_choices=self.adapter_choices[:num_requests],
            references={},
            is_shortened=True,
        )

    @property
    def adapters(self) -> dict[str, int]:
        """The ranks of those to register, by name. A shortened one needs only those it uses."""
        indices: Iterable[int] = range(len(self.adapter_ranks))
        if self.is_shortened and self.adapter_choices:
            indices = sorted(set(self.adapter_choices))
        return {self.adapter_name(index): self.adapter_ranks[index] for index in indices}

    def adapter_name(self, index: int) -> str:
        return f"octavo-bench-{index}-rank-{self.adapter_ranks[index]}"

    def jobs(self, vocab_size: int) -> list[Job]:
        """Random prompts are fresh each time."""
        if self.file_jobs:
            return self.file_jobs
        random = np.random.default_rng()
        prefixes = random.integers(
            vocab_size, size=(self.num_prefixes, self.prefix_tokens)
        ).tolist()
        adapters = [self.adapter_name(choice) for choice in self.adapter_choices]
        turns_shape = (self.num_later_turns, self.turn_tokens)
        return [
            Job(
                prefixes[i % self.num_prefixes] + random.integers(vocab_size, size=own).tolist(),
                num_output_tokens,
                adapters[i] if adapters else None,
                later_turns=random.integers(vocab_size, size=turns_shape).tolist(),
            )
            for i, (own, num_output_tokens) in enumerate(self.lengths)
        ]


def _zipf_choices(num_choices: int, num_adapters: int) -> tuple[int, ...]:
    """Adapter k is chosen in proportion to 1 / (k + 1), by the same draws in every run."""
    weights = [1 / (index + 1) for index in range(num_adapters)]
    return tuple(Random(0).choices(range(num_adapters), weights, k=num_choices))


_SINGLE = [(128, 512)]
_CHAT = [(128 + 389 * i % 897, 64 + 211 * i % 449) for i in range(512)]
_MIXED_RANKS = (8, 16, 32, 64) * 8
# No output is long enough to finish it, so every request runs to its length.
_RECORDS = {
    "type": "array",
    "minItems": 64,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["author", "printer", "binder"]},
            "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
            "is_active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "tags", "is_active"],
        "additionalProperties": False,
    },
}

_ALL = [
    Workload("single", _SINGLE, {H100: Reference(153, 200, 230), H200: Reference(204, 283, 279)}),
    Workload(
        "chat",
        _CHAT,
        {H100: Reference(7924, 10500, 10752), H200: Reference(8381, 11600, 11252)},
    ),
    Workload("chat256", _CHAT[:256]),
    Workload("chat-streams", _CHAT, is_multiplexed=False, is_compared_with_chat=True),
    Workload("chat-http", _CHAT, is_over_http=True, is_compared_with_chat=True),
    Workload("overload", _CHAT, is_over_http=True, overload=5),
    Workload("chat-events", _CHAT, has_event_reader=True, is_compared_with_chat=True),
    Workload(
        "chat-sampled",
        _CHAT,
        options={"temperature": 0.8, "top_k": 50, "top_p": 0.95},
        is_compared_with_chat=True,
    ),
    Workload(
        "chat-penalties",
        _CHAT,
        options={
            "repetition_penalty": 1.1,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.5,
            "logprobs": True,
            "top_logprobs": 5,
        },
        is_compared_with_chat=True,
    ),
    Workload(
        "chat-json",
        _CHAT,
        options={"json_schema": _RECORDS},
        needs_tokenizer=True,
        is_compared_with_chat=True,
    ),
    Workload(
        "prefill",
        [(4096, 8)] * 48,
        {H100: Reference(40081, 44900), H200: Reference(39977, 44200)},
        counts_prompt_tokens=True,
    ),
    Workload(
        "prefix",
        [(64, 128)] * 512,
        {H100: Reference(5629, 18300), H200: Reference(5679, 18600)},
        num_prefixes=8,
        prefix_tokens=4096,
    ),
    Workload("turns", [(4096 + 64, 32)] * 64, num_later_turns=5, turn_tokens=64),
    Workload(
        "adapters",
        _CHAT,
        {H100: Reference(3645, 9900), H200: Reference(3854, 11000)},
        adapter_ranks=_MIXED_RANKS,
        adapter_choices=tuple(i % 32 for i in range(512)),
        is_compared_with_chat=True,
    ),
    Workload(
        "adapter-single",
        _SINGLE,
        {H100: Reference(98, 200), H200: Reference(117, 283)},
        adapter_ranks=_MIXED_RANKS[:1],
        adapter_choices=(0,),
    ),
    Workload("adapters-unused", _CHAT, adapter_ranks=_MIXED_RANKS, is_compared_with_chat=True),
    Workload(
        "churn",
        _CHAT,
        adapter_ranks=(16,) * 512,
        adapter_choices=_zipf_choices(512, 512),
        adapter_tier="host",
        is_compared_with_chat=True,
        capacities={"max_device_adapters": 64, "peft_host_cache_size": 42 << 30},
    ),
    Workload("single-70b", _SINGLE, model=_LARGE_NAME, capacities={"quantization": "int4"}),
    Workload("chat-70b", _CHAT[:64], model=_LARGE_NAME, capacities={"quantization": "int4"}),
    Workload(
        "mixed",
        [(16 + 389 * i % 113, 16 + 211 * i % 57) for i in range(32)],
        model=SMALL_CHAT_MODEL,
        is_compared_with_transformers=True,
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
