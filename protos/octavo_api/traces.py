"""Reads traces of real traffic, which hold each request's lengths and block ids but no text.

A line is either one request, as Mooncake publishes them, or an agent's whole conversation.
docs/benchmarking.md describes both formats.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from octavo_api.json_lines import parse_line, read_lines

_MOONCAKE_BLOCK_TOKENS = 512
_MAX_TOKENS = 1 << 24

_Length = Annotated[int, Field(ge=0, le=_MAX_TOKENS)]
_PositiveLength = Annotated[int, Field(ge=1, le=_MAX_TOKENS)]
_BlockId = Annotated[int, Field(ge=0, lt=1 << 62)]
_Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class TraceRequest:
    line: int
    # The time is counted from the trace's first request, and all agents start together.
    arrival_seconds: float
    # This is the client's pause after the answer to the conversation's previous turn.
    think_seconds: float
    num_prompt_tokens: int
    # A turn that the trace gives no output counts as one token, the least that can be asked for.
    num_output_tokens: int
    tokens_per_block: int
    # These are the prompt's block ids in order. Equal ids in one scope stand for equal tokens.
    block_runs: tuple[range, ...]
    scope: int
    turn: int = 0

    def prompt(self, vocab_size: int, seed: int = 0) -> list[int]:
        """Make token ids that two requests share exactly where they share blocks."""
        offsets = np.arange(self.tokens_per_block, dtype=np.uint64)
        blocks = _mix(self._block_keys() + np.uint64(seed))
        hashes = _mix(blocks[:, None] + offsets).ravel()[: self.num_prompt_tokens]
        token_ids: list[int] = (hashes % np.uint64(vocab_size)).tolist()
        return token_ids

    def _block_keys(self) -> NDArray[np.uint64]:
        """Return a hash for each block that stands for its contents throughout the trace."""
        runs = [np.arange(run.start, run.stop, dtype=np.uint64) for run in self.block_runs]
        scope, own = _mix(np.array([self.scope, self.line << 32 | self.turn], np.uint64))
        # A last, partial block that has no id is shared with no other request.
        ids = np.concatenate([*runs, [own]])[: -(-self.num_prompt_tokens // self.tokens_per_block)]
        keys = _mix(ids + scope)
        keys[-1:] += np.uint64(self.num_prompt_tokens % self.tokens_per_block)
        return keys


Conversation = tuple[TraceRequest, ...]


def read_trace(path: Path) -> list[Conversation]:
    """Return the conversations in order of arrival, or raise ValueError that names the line.

    Mooncake does not say which requests belong together, so each is a conversation of one turn.
    """
    conversations = []
    for number, text in read_lines(path):
        try:
            entry = parse_line(text)
            kind = _AgentLine if "requests" in entry else _MooncakeLine
            conversations.append(kind.model_validate(entry).conversation(number))
        except ValidationError as error:
            raise ValueError(f"{path}, line {number}: {describe_first_error(error)}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not conversations:
        raise ValueError(f"{path} holds no requests")
    conversations.sort(key=lambda turns: turns[0].arrival_seconds)
    start = conversations[0][0].arrival_seconds
    return [
        tuple(replace(it, arrival_seconds=it.arrival_seconds - start) for it in turns)
        for turns in conversations
    ]


def cacheable_tokens(requests: Iterable[TraceRequest]) -> Iterator[int]:
    """Yield how many of each request's prompt tokens a prefix cache of no limit would hold."""
    seen: set[int] = set()
    for request in requests:
        # Each sum stands for a whole prefix, so those that were seen all come before the others.
        keys = request._block_keys()
        prefixes = _mix(keys + _mix(np.arange(len(keys), dtype=np.uint64))).cumsum().tolist()
        num_blocks = bisect_left(prefixes, True, key=lambda prefix: prefix not in seen)
        seen.update(prefixes[num_blocks:])
        # The last token is always computed, since its logits give the first output token.
        yield min(num_blocks * request.tokens_per_block, request.num_prompt_tokens - 1)


def describe_first_error(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


class _MooncakeLine(BaseModel, defer_build=True):
    timestamp: _Time
    input_length: _PositiveLength
    output_length: _Length
    hash_ids: list[_BlockId]

    def conversation(self, line: int) -> Conversation:
        request = TraceRequest(
            line=line,
            arrival_seconds=self.timestamp / 1000,
            think_seconds=0.0,
            num_prompt_tokens=self.input_length,
            num_output_tokens=max(self.output_length, 1),
            tokens_per_block=_MOONCAKE_BLOCK_TOKENS,
            block_runs=tuple(range(block, block + 1) for block in self.hash_ids),
            scope=0,
        )
        return (_checked(request, "hash_ids"),)


class _AgentTurn(BaseModel, defer_build=True):
    t: _Time
    think_time: _Time | None = None
    num_prompt_tokens: _PositiveLength = Field(alias="in")
    out: _Length
    hash_runs: list[tuple[_BlockId, _Length]]


class _AgentLine(BaseModel, defer_build=True):
    block_size: _PositiveLength
    hash_id_scope: Literal["local", "global"] | None = None
    requests: list[_AgentTurn] = Field(min_length=1)

    def conversation(self, line: int) -> Conversation:
        turns = []
        for index, turn in enumerate(self.requests):
            since_previous = max(turn.t - self.requests[index - 1].t, 0.0) if index else 0.0
            request = TraceRequest(
                line=line,
                arrival_seconds=turn.t,
                think_seconds=since_previous if turn.think_time is None else turn.think_time,
                num_prompt_tokens=turn.num_prompt_tokens,
                num_output_tokens=max(turn.out, 1),
                tokens_per_block=self.block_size,
                block_runs=tuple(range(first, first + count) for first, count in turn.hash_runs),
                scope=0 if self.hash_id_scope == "global" else line,
                turn=index,
            )
            turns.append(_checked(request, f"requests.{index}.hash_runs"))
        return tuple(turns)


def _checked(request: TraceRequest, field: str) -> TraceRequest:
    """A trace of another block size would otherwise replay with the wrong amount of sharing."""
    count, size = sum(map(len, request.block_runs)), request.tokens_per_block
    if abs(count * size - request.num_prompt_tokens) >= size:
        raise ValueError(
            f"{field} names {count} blocks of {size} tokens, "
            f"and the prompt has {request.num_prompt_tokens} tokens"
        )
    return request


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value with SplitMix64, so that no block's tokens have to be stored."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
