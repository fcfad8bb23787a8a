"""The workloads: which requests each one sends, and how."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Literal, NamedTuple, Self

import numpy as np

from octavo.bench.shapes import SHAPES, Shape
from octavo.client.request import Options, Prompt

MAX_REQUESTS = 100_000
# Activated adapters start at these tokens, which random ids all but never repeat.
INVOCATION_TOKENS = [11, 7, 5, 3]
SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class BenchError(Exception):
    """A run cannot be made, or cannot be counted."""


class Job(NamedTuple):
    """One request, which may be the first turn of a conversation."""

    prompt: Prompt
    # A request with no output tokens asks for an embedding.
    num_output_tokens: int
    adapter: str | int | None = None
    # Errors name the file and line that the request came from.
    source: str = ""
    # A first turn waits this long from the run's start, and a later one from the answer before it.
    delay_seconds: float = 0.0
    # This makes the conversation's next request from this one's output.
    next_turn: "Callable[[list[int]], Job] | None" = None


@dataclass(frozen=True)
class Workload:
    name: str
    # Each request has this many prompt tokens after its shared prefix, and this many outputs.
    lengths: list[tuple[int, int]]
    # A workload that was shortened or given another pace is not compared with a peer.
    is_altered: bool = False
    counts_prompt_tokens: bool = False
    # Request i starts with shared prefix i mod num_prefixes.
    num_prefixes: int = 1
    prefix_tokens: int = 0
    # If this is set, the prefixes are computed before the clock starts.
    has_cached_prefixes: bool = False
    # The default is the standard shape.
    model: str | Shape | None = None
    is_compared_with_transformers: bool = False
    # An adapter is registered for each rank, and request i uses adapter `adapter_choices[i]`.
    adapter_ranks: tuple[int, ...] = ()
    adapter_choices: tuple[int, ...] = ()
    # If this is set, the adapters are activated ones, and each request's own tokens invoke them.
    has_activated_adapters: bool = False
    # Every adapter must be in this cache before the clock starts.
    adapter_tier: Literal["device", "host"] = "device"
    is_compared_with_chat: bool = False
    # The workload's server gets these settings, unless the command gives others.
    settings: Mapping[str, int | str] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    is_multiplexed: bool = True
    is_over_http: bool = False
    # If this is not 0, a second run has so many times the peak request rate, and may get 429s.
    overload: int = 0
    needs_tokenizer: bool = False
    has_event_reader: bool = False
    # Each later turn adds `turn_tokens` to the history, and has the first turn's output length.
    num_later_turns: int = 0
    turn_tokens: int = 0
    # Streams of these lengths decode throughout the run, and the gaps are theirs alone.
    background_lengths: tuple[tuple[int, int], ...] = ()
    # A prompt file's requests take the place of `lengths`.
    file_jobs: list[Job] = field(default_factory=list)
    # If this is not 0, the load is closed-loop: only so many conversations are open at a time.
    concurrency: int = 0
    # Poisson arrivals are given in requests a second, or as shares of the peak request rate.
    rates: tuple[float, ...] = ()
    loads: tuple[float, ...] = ()
    # This counts a trace's requests that were left out because they exceed the context limit.
    num_skipped: int = 0

    @property
    def num_requests(self) -> int:
        """A conversation counts as one request."""
        return len(self.file_jobs or self.lengths)

    @property
    def max_length(self) -> int:
        return self.prefix_tokens + max(
            own + output + self.num_later_turns * (self.turn_tokens + output)
            for own, output in self.lengths
        )

    @property
    def num_cacheable_tokens(self) -> int | None:
        """The prompt tokens that a prefix cache of no limit would supply, if that is known."""
        if self.file_jobs:
            return None
        num_cold = 0 if self.has_cached_prefixes else min(self.num_prefixes, self.num_requests)
        # A turn finds all of its history cached except the last output token.
        histories = (
            self.prefix_tokens + own + turn * self.turn_tokens + (turn + 1) * output - 1
            for own, output in self.lengths
            for turn in range(self.num_later_turns)
        )
        return (self.num_requests - num_cold) * self.prefix_tokens + sum(histories)

    @property
    def has_arrival_times(self) -> bool:
        return False

    @property
    def needs_grpc(self) -> bool:
        is_about_grpc = self.has_event_reader or not self.is_multiplexed
        is_embedding = self.options.get("embedding")
        return bool(self.adapter_ranks or self.num_later_turns or is_about_grpc or is_embedding)

    def within_context(self, limit: int | None) -> Self:
        """Return the workload as it runs under a context limit, or raise if it cannot."""
        if self.lengths and limit and self.max_length > limit:
            raise BenchError(
                f"{self.name} needs a context of {self.max_length}; the limit is {limit}"
            )
        return self

    def shortened(self, num_requests: int) -> Self:
        if num_requests >= self.num_requests:
            return self
        return replace(
            self,
            lengths=self.lengths[:num_requests],
            file_jobs=self.file_jobs[:num_requests],
            adapter_choices=self.adapter_choices[:num_requests],
            is_altered=True,
        )

    @property
    def adapters(self) -> dict[str, int]:
        """The rank of each adapter by name. A shortened workload has only those that it uses."""
        indices: Iterable[int] = range(len(self.adapter_ranks))
        if self.is_altered and self.adapter_choices:
            indices = sorted(set(self.adapter_choices))
        return {self.adapter_name(index): self.adapter_ranks[index] for index in indices}

    def adapter_name(self, index: int) -> str:
        kind = "-activated" * self.has_activated_adapters
        return f"octavo-bench-{index}-rank-{self.adapter_ranks[index]}{kind}"

    def jobs(self, vocab_size: int) -> Iterable[Job]:
        """Return one run's requests. Random prompts are drawn again for each run."""
        if self.file_jobs:
            return self.file_jobs
        prefixes = [random_ids(self.prefix_tokens, vocab_size) for _ in range(self.num_prefixes)]
        adapters = [self.adapter_name(choice) for choice in self.adapter_choices]

        def job(prompt: list[int], i: int, num_later_turns: int) -> Job:
            def next_turn(output: list[int]) -> Job:
                added = random_ids(self.turn_tokens, vocab_size)
                return job(prompt + output + added, i, num_later_turns - 1)

            first = Job(prompt, self.lengths[i][1], adapters[i] if adapters else None)
            return first._replace(next_turn=next_turn) if num_later_turns else first

        def own_tokens(count: int) -> list[int]:
            start = INVOCATION_TOKENS if self.has_activated_adapters else []
            return start + random_ids(count - len(start), vocab_size)

        return [
            job(prefixes[i % len(prefixes)] + own_tokens(own), i, self.num_later_turns)
            for i, (own, _) in enumerate(self.lengths)
        ]


_RANDOM = np.random.default_rng()


def random_ids(count: int, vocab_size: int) -> list[int]:
    token_ids: list[int] = _RANDOM.integers(vocab_size, size=count).tolist()
    return token_ids


def _zipf_choices(num_choices: int, num_adapters: int) -> tuple[int, ...]:
    """Adapter k is chosen in proportion to 1 / (k + 1), by the same draws in every run."""
    weights = [1 / (index + 1) for index in range(num_adapters)]
    return tuple(Random(0).choices(range(num_adapters), weights, k=num_choices))


_SINGLE = [(128, 512)]
_C32 = [(1000, 256)] * 32
_CHAT = [(128 + 389 * i % 897, 64 + 211 * i % 449) for i in range(512)]
_MIXED_RANKS = (8, 16, 32, 64) * 8
_IN_TURN = tuple(i % 32 for i in range(512))
# No output is long enough to finish this schema, so every request runs to its length.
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
    Workload("single", _SINGLE),
    Workload("c8", _C32[:8]),
    Workload("c32", _C32),
    Workload("short", [(128, 128)] * 1536),
    Workload("chat", _CHAT),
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
    Workload("prefill", [(4096, 8)] * 48, counts_prompt_tokens=True),
    Workload("prefix", [(64, 128)] * 512, num_prefixes=8, prefix_tokens=4096),
    Workload(
        "prefix-activated",
        [(64, 128)] * 512,
        num_prefixes=8,
        prefix_tokens=4096,
        adapter_ranks=_MIXED_RANKS,
        # Each prefix is used by every adapter.
        adapter_choices=tuple(i // 8 % 32 for i in range(512)),
        has_activated_adapters=True,
    ),
    Workload("long", [(32_000, 128)] * 6),
    Workload("deep", [(20_000, 512)] * 16),
    Workload(
        "turn", [(700, 216)] * 16, num_prefixes=16, prefix_tokens=20_000, has_cached_prefixes=True
    ),
    Workload(
        "interference",
        [(32_000, 1)] * 6,
        counts_prompt_tokens=True,
        background_lengths=((1000, 4096),) * 16,
        concurrency=1,
    ),
    Workload("turns", [(4096 + 64, 32)] * 64, num_later_turns=5, turn_tokens=64),
    Workload(
        "embed",
        [(32 + 389 * i % 449, 0) for i in range(4096)],
        counts_prompt_tokens=True,
        model=SHAPES["bert-base"],
        options={"embedding": True},
    ),
    Workload(
        "adapters",
        _CHAT,
        adapter_ranks=_MIXED_RANKS,
        adapter_choices=_IN_TURN,
        is_compared_with_chat=True,
    ),
    Workload("adapter-single", _SINGLE, adapter_ranks=_MIXED_RANKS[:1], adapter_choices=(0,)),
    Workload("adapters-c32", _C32, adapter_ranks=_MIXED_RANKS, adapter_choices=_IN_TURN[:32]),
    Workload(
        "tenants",
        [(128, 128)] * 512,
        num_prefixes=32,
        prefix_tokens=2048,
        adapter_ranks=_MIXED_RANKS,
        adapter_choices=_IN_TURN,
    ),
    Workload("adapters-unused", _CHAT, adapter_ranks=_MIXED_RANKS, is_compared_with_chat=True),
    Workload(
        "churn",
        _CHAT,
        adapter_ranks=(16,) * 512,
        adapter_choices=_zipf_choices(512, 512),
        adapter_tier="host",
        is_compared_with_chat=True,
        settings={"max_device_adapters": 64, "peft_host_cache_size": 42 << 30},
    ),
    Workload("single-70b", _SINGLE, model=SHAPES["llama-70b"], settings={"quantization": "int4"}),
    Workload("chat-70b", _CHAT[:64], model=SHAPES["llama-70b"], settings={"quantization": "int4"}),
    Workload(
        "mixed",
        [(16 + 389 * i % 113, 16 + 211 * i % 57) for i in range(32)],
        model=SMALL_CHAT_MODEL,
        is_compared_with_transformers=True,
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
