"""Runs the gRPC requests behind one HTTP request, and buffers their output until it is sent."""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import grpc

from octavo.client.transport.failover import FailoverTransport
from octavo.client.transport.multiplex_call import Outcome
from octavo_api.errors import OctavoError
from octavo_api.v1 import kv_pb2, request_pb2, usage_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.scoring import is_pooled

# This limits the buffered token ids and log-probabilities together, and so both the memory of an
# answer and the time to encode it.
MAX_UNSENT_VALUES = 1 << 21

_FINISH_REASONS = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_CANCELLED: "abort"}


class Tokens:
    """A run of token ids. The other three arrays are laid out as in the message Logprobs."""

    __slots__ = ("ids", "logprobs", "top_ids", "top_logprobs")

    def __init__(self) -> None:
        self.ids, self.logprobs = array("i"), array("f")
        self.top_ids, self.top_logprobs = array("i"), array("f")

    def add_logprobs(self, message: pb.Logprobs) -> int:
        self.logprobs.extend(message.values)
        self.top_ids.extend(message.top_ids)
        self.top_logprobs.extend(message.top_values)
        return len(message.values) + len(message.top_values)

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.logprobs) + len(self.top_logprobs)


@dataclass(slots=True)
class Prompt:
    """One gRPC request, and what the scheduler has reported about its prompt."""

    request: request_pb2.GenerateRequest
    is_beam_search: bool = False
    # The prompt's ids and log-probabilities are here only if the request asked for them.
    tokens: Tokens = field(default_factory=Tokens)
    is_accepted: bool = False
    # This is the digest of the adapter that serves the request, or else of the model.
    version: str = ""
    # Once the request has ended, this is its number of prompt tokens and of cached ones.
    usage: tuple[int, int] | None = None
    # A streamed request has those two numbers here from its first output on.
    early_usage: tuple[int, int] = (0, 0)
    pooled: bytes = b""  # its inputs' embeddings or scores
    labels: Sequence[str] = ()
    reasoning_state: pb.ReasoningState.ValueType = pb.REASONING_STATE_UNSPECIFIED
    num_reasoning_tokens: int = 0
    kv_cache: kv_pb2.KvCacheResult | None = None

    @property
    def is_scored(self) -> bool:
        """Whether all the prompt log-probabilities that were asked for have arrived."""
        is_due = self.request.output.prompt_logprobs and not self.usage
        return not is_due or len(self.tokens.logprobs) == len(self.tokens.ids) - 1


@dataclass(slots=True)
class ChoiceDelta:
    """The output that a choice has gained since it was last taken."""

    index: int
    prompt: Prompt
    texts: list[str] = field(default_factory=list)
    tokens: Tokens = field(default_factory=Tokens)
    finish_reason: str | None = None
    # This is the stop string that ended the choice, if one did.
    stop_string: str = ""

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Exchange:
    """The gRPC requests of one HTTP request.

    Entering its `with` block sends them, and leaving it cancels those that are still running.
    """

    def __init__(
        self,
        transport: FailoverTransport,
        requests: list[request_pb2.GenerateRequest],
        n: int,
        has_encoder: bool,
        rate_limits: usage_pb2.RateLimits,
    ) -> None:
        """Each request has `n` choices. With an encoder, the prompt is the encoder's input.

        `rate_limits` is overwritten with what the scheduler reports of the tenant's.
        """
        self.prompts = [
            Prompt(it, it.sampling.mode == request_pb2.DECODING_MODE_BEAM_SEARCH) for it in requests
        ]
        self.changed = asyncio.Event()
        self.error: OctavoError | None = None
        # This is the index of the prompt that `error` belongs to.
        self.failed_index: int | None = None
        self.num_output_tokens = self.num_unsent_values = self.num_embedded_values = 0
        self._rate_limits = rate_limits
        self._has_encoder = has_encoder
        self._is_pooled = is_pooled(requests[0])
        self._num_open = len(requests)
        self._transport = transport
        self._n = n
        self._deltas: dict[int, ChoiceDelta] = {}
        # These are the choices from which some output has been taken.
        self._opened: set[int] = set()
        self._tags: list[int] = []
        # The handler of a request that is not streamed is woken only at the end.
        self._is_streamed = requests[0].output.acknowledge
        for prompt in self.prompts:
            prompt.request.output.in_bulk = prompt.is_beam_search or not self._is_streamed

    def __enter__(self) -> Self:
        try:
            for index, prompt in enumerate(self.prompts):
                self._tags.append(
                    self._transport.start(prompt.request, partial(self._receive, index))
                )
        except OctavoError as error:
            self.error = error
        return self

    def __exit__(self, *exception: object) -> None:
        for tag, prompt in zip(self._tags, self.prompts, strict=False):
            self._transport.end(tag, cancels=not prompt.usage)

    @property
    def has_ended(self) -> bool:
        return not self._num_open

    @property
    def version(self) -> str:
        return self.prompts[0].version

    async def wait_until_accepted(self) -> None:
        await self._wait_until(lambda: all(prompt.is_accepted for prompt in self.prompts))

    async def wait_until_ended(self) -> None:
        await self._wait_until(lambda: self.has_ended)

    async def _wait_until(self, holds: Callable[[], bool]) -> None:
        while not (self.error or holds()):
            self.changed.clear()
            await self.changed.wait()
        if self.error:
            raise self.error

    def take(self) -> list[ChoiceDelta]:
        """Removes and returns the new output of each choice.

        A choice that echoes its prompt is held back until that prompt's log-probabilities arrive.
        """
        deltas = [delta for delta in self._deltas.values() if delta.prompt.is_scored]
        for delta in deltas:
            del self._deltas[delta.index]
            self.num_unsent_values -= delta.tokens.size
            if delta.index not in self._opened:
                self._opened.add(delta.index)
                self.num_unsent_values -= delta.prompt.tokens.size
        return deltas

    def _receive(self, number: int, outcome: Outcome) -> None:
        prompt = self.prompts[number]
        if self.error or prompt.usage:
            return
        if isinstance(outcome, tuple):
            self._add_tokens(number * self._n, prompt, *outcome)
        elif isinstance(outcome, OctavoError):
            self.error, self.failed_index = outcome, number
            if outcome.rate_limits:
                self._rate_limits.CopyFrom(outcome.rate_limits)
        else:
            self._gather(number, prompt, outcome.response)
        if self.num_unsent_values > MAX_UNSENT_VALUES and not self.error:
            problem = f"over {MAX_UNSENT_VALUES} tokens and log-probabilities are unsent"
            message = f"{problem}; ask for fewer, or read them as a stream"
            self.error = OctavoError(grpc.StatusCode.INVALID_ARGUMENT, message)
        if self._is_streamed or self.error or self.has_ended:
            self.changed.set()

    def _prompt_counts(self, usage: pb.Usage) -> tuple[int, int]:
        if self._has_encoder:
            return usage.num_encoder_tokens, usage.num_cached_encoder_tokens
        return usage.num_prompt_tokens, usage.num_cached_tokens

    def _gather(self, number: int, prompt: Prompt, response: pb.GenerateResponse) -> None:
        if not prompt.is_accepted:
            prompt.is_accepted, origin = True, response.origin
            self._rate_limits.CopyFrom(response.rate_limits)
            prompt.version = origin.adapter_digest or origin.model_digest.hex()
            prompt.reasoning_state = response.reasoning_state
        if response.prompt_token_ids or response.HasField("prompt_logprobs"):
            ids = response.prompt_token_ids[:]
            if self._has_encoder:
                ids = prompt.request.prompt.token_ids.ids[len(prompt.tokens.ids) :]
            prompt.tokens.ids.extend(ids)
            size = prompt.tokens.add_logprobs(response.prompt_logprobs)
            # Each of the prompt's choices repeats these values in the answer.
            self.num_unsent_values += self._n * (size + len(ids))
        if self._is_pooled and (values := response.embedding or response.scores):
            prompt.pooled, prompt.labels = values, response.labels[:]
            self.num_embedded_values += len(values) // 4
        if not prompt.early_usage[0] and response.HasField("prompt_usage"):
            prompt.early_usage = self._prompt_counts(response.prompt_usage)
        for output in response.outputs:
            # Each output of a beam replaces the one before it, so only the last is of use.
            if prompt.is_beam_search and not output.finish_reason:
                continue
            index = number * self._n + output.index
            delta = self._add_tokens(index, prompt, output.token_ids[:], output.text)
            if output.HasField("logprobs"):
                self.num_unsent_values += delta.tokens.add_logprobs(output.logprobs)
            if output.finish_reason:
                delta.finish_reason = _FINISH_REASONS.get(output.finish_reason, "stop")
                delta.stop_string = output.stop_string
        if response.HasField("usage"):
            usage = response.usage
            prompt.num_reasoning_tokens = usage.num_reasoning_tokens
            prompt.kv_cache = response.kv_cache if response.HasField("kv_cache") else None
            prompt.usage = self._prompt_counts(usage)
            self._num_open -= 1

    def _add_tokens(self, index: int, prompt: Prompt, ids: list[int], text: str) -> ChoiceDelta:
        if not (delta := self._deltas.get(index)):
            delta = self._deltas[index] = ChoiceDelta(index, prompt)
        delta.texts.append(text)
        delta.tokens.ids.fromlist(ids)
        self.num_output_tokens += len(ids)
        self.num_unsent_values += len(ids)
        return delta
