"""Workloads that replay a trace of real traffic."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Self

from octavo.bench.workloads import BenchError, Job, Workload
from octavo_api.traces import Conversation, cacheable_tokens, read_trace

AGENTS = "agents"
_AGENT_CONVERSATIONS = 16
_AGENT_TURNS = 8
_AGENT_PROMPT_TOKENS = 48 << 10
_AGENT_OUTPUT_TOKENS = 256
# The device pool then holds about half of what the conversations need.
_AGENT_POOL_TOKENS = 1 << 18


@dataclass(frozen=True, kw_only=True)
class TraceWorkload(Workload):
    path: Path
    conversations: list[Conversation]
    # Arrival times and think times are divided by this.
    speed: float = 1.0

    @property
    def num_requests(self) -> int:
        return len(self.conversations)

    @cached_property
    def num_cacheable_tokens(self) -> int:
        return sum(cacheable_tokens(chain.from_iterable(self.conversations)))

    @property
    def has_arrival_times(self) -> bool:
        return not self.concurrency

    def within_context(self, limit: int | None) -> Self:
        """End each conversation before its first turn that exceeds the limit."""
        if not limit:
            return self
        fitting = [
            tuple(takewhile(lambda it: it.num_prompt_tokens + it.num_output_tokens <= limit, turns))
            for turns in self.conversations
        ]
        if not any(fitting):
            raise BenchError(f"no request of {self.name} fits the context limit of {limit}")
        num_skipped = sum(map(len, self.conversations)) - sum(map(len, fitting))
        return replace(
            self,
            conversations=list(filter(None, fitting)),
            num_skipped=num_skipped,
            is_altered=self.is_altered or num_skipped > 0,
        )

    def shortened(self, num_requests: int) -> Self:
        if num_requests >= self.num_requests:
            return self
        return replace(self, conversations=self.conversations[:num_requests], is_altered=True)

    def jobs(self, vocab_size: int) -> Iterator[Job]:
        """Make each prompt only when it is due, since a whole trace has billions of tokens."""
        seed = secrets.randbits(63)

        def job(turns: Conversation, index: int) -> Job:
            turn = turns[index]
            seconds = turn.think_seconds if index else turn.arrival_seconds
            return Job(
                turn.prompt(vocab_size, seed),
                turn.num_output_tokens,
                source=f"{self.path}, line {turn.line}",
                delay_seconds=seconds / self.speed if self.has_arrival_times else 0.0,
                next_turn=(lambda _: job(turns, index + 1)) if index + 1 < len(turns) else None,
            )

        return (job(turns, 0) for turns in self.conversations)


def trace_workload(
    path: Path, speed: float | None, max_turns: int | None, output_tokens: int | None
) -> TraceWorkload:
    conversations = [
        tuple(
            replace(turn, num_output_tokens=output_tokens or turn.num_output_tokens)
            for turn in turns[:max_turns]
        )
        for turns in _read(path)
    ]
    return TraceWorkload(path.name, [], path=path, conversations=conversations, speed=speed or 1.0)


def agents_workload(path: Path) -> TraceWorkload:
    """Take the opening turns of the trace's first conversations that are long but not huge."""
    openings = (turns[:_AGENT_TURNS] for turns in _read(path) if len(turns) >= _AGENT_TURNS)
    chosen = [
        tuple(
            replace(turn, num_output_tokens=min(turn.num_output_tokens, _AGENT_OUTPUT_TOKENS))
            for turn in turns
        )
        for turns in openings
        if all(turn.num_prompt_tokens <= _AGENT_PROMPT_TOKENS for turn in turns)
    ][:_AGENT_CONVERSATIONS]
    if len(chosen) < _AGENT_CONVERSATIONS:
        raise BenchError(
            f"{AGENTS} needs {_AGENT_CONVERSATIONS} conversations whose first {_AGENT_TURNS} turns "
            f"have at most {_AGENT_PROMPT_TOKENS:,} prompt tokens, and {path} has {len(chosen)}"
        )
    return TraceWorkload(
        AGENTS,
        [],
        path=path,
        conversations=chosen,
        concurrency=_AGENT_CONVERSATIONS,
        settings={"kv_max_tokens": _AGENT_POOL_TOKENS},
    )


def _read(path: Path) -> list[Conversation]:
    try:
        return read_trace(path)
    except ValueError as error:
        raise BenchError(error) from None
