"""The gRPC requests behind one HTTP request. Their output gathers until it is taken."""

import asyncio
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import grpc

from octavo.client.transport.failover import FailoverTransport
from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2, request_pb2
from octavo_api.v1 import response_pb2 as pb

# Of token ids and log-probabilities together. It bounds an answer's memory, and its encoding.
MAX_UNSENT_VALUES = 1 << 21

_FINISH_REASONS = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_CANCELLED: "abort"}


class Tokens:
    """A run of tokens. The last three arrays are as in the message Logprobs."""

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
    request: request_pb2.GenerateRequest
    tokens: Tokens = field(default_factory=Tokens)  # as far as they were asked for
    is_accepted: bool = False
    usage: tuple[int, int] | None = None  # its tokens and the cached ones, once it has ended
    embedding: bytes = b""

    @property
    def is_scored(self) -> bool:
        """Whether all that was asked of it has come."""
        is_due = self.request.output.prompt_logprobs and not self.usage
        return not is_due or len(self.tokens.logprobs) == len(self.tokens.ids) - 1


@dataclass(slots=True)
class ChoiceDelta:
    """What is new in a choice."""

    index: int
    prompt: Prompt
    texts: list[str] = field(default_factory=list)
    tokens: Tokens = field(default_factory=Tokens)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Exchange:
    """Leaving its `with` block stops whatever still runs."""

    def __init__(
        self,
        transport: FailoverTransport,
        requests: list[request_pb2.GenerateRequest],
        n: int,
        has_encoder: bool,
    ) -> None:
        """With an encoder, a prompt's ids and counts are those of the encoder's input."""
        self.prompts = [Prompt(request) for request in requests]
        self.changed = asyncio.Event()
        self.error: OctavoError | None = None
        self.failed_index: int | None = None  # of the prompt that it came for
        self.num_output_tokens = self.num_unsent_values = self.num_embedded_values = 0
        self._has_encoder = has_encoder
        self._num_open = len(requests)
        self._transport = transport
        self._n = n
        self._pieces: dict[int, ChoiceDelta] = {}
        self._opened: set[int] = set()  # choices of which a piece was taken
        self._tags: list[int] = []
        # Otherwise its handler is woken only at the end.
        self._is_streamed = requests[0].output.acknowledge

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
        """A choice that echoes its prompt waits for that prompt's log-probabilities."""
        pieces = [piece for piece in self._pieces.values() if piece.prompt.is_scored]
        for piece in pieces:
            del self._pieces[piece.index]
            self.num_unsent_values -= piece.tokens.size
            if piece.index not in self._opened:
                self._opened.add(piece.index)
                self.num_unsent_values -= piece.prompt.tokens.size
        return pieces

    def _receive(self, number: int, outcome: executor_pb2.TaggedResponse | OctavoError) -> None:
        prompt = self.prompts[number]
        if self.error or prompt.usage:
            return
        if isinstance(outcome, OctavoError):
            self.error, self.failed_index = outcome, number
        else:
            self._gather(number, prompt, outcome.response)
        if self._is_streamed or self.error or self.has_ended:
            self.changed.set()

    def _gather(self, number: int, prompt: Prompt, response: pb.GenerateResponse) -> None:
        prompt.is_accepted = True
        if response.prompt_token_ids or response.HasField("prompt_logprobs"):
            ids = response.prompt_token_ids[:]
            if self._has_encoder:
                ids = prompt.request.prompt.token_ids.ids[len(prompt.tokens.ids) :]
            prompt.tokens.ids.extend(ids)
            size = prompt.tokens.add_logprobs(response.prompt_logprobs)
            # Each of its choices repeats them.
            self.num_unsent_values += self._n * (size + len(ids))
        if self._has_encoder and (embedding := response.embedding):
            prompt.embedding = embedding
            self.num_embedded_values += len(embedding) // 4
        for output in response.outputs:
            index, token_ids = number * self._n + output.index, output.token_ids
            if not (piece := self._pieces.get(index)):
                piece = self._pieces[index] = ChoiceDelta(index, prompt)
            piece.texts.append(output.text)
            piece.tokens.ids.extend(token_ids)
            self.num_output_tokens += len(token_ids)
            self.num_unsent_values += len(token_ids)
            if output.HasField("logprobs"):
                self.num_unsent_values += piece.tokens.add_logprobs(output.logprobs)
            if output.finish_reason:
                piece.finish_reason = _FINISH_REASONS.get(output.finish_reason, "stop")
        if response.HasField("usage"):
            usage = response.usage
            prompt.usage = usage.num_prompt_tokens, usage.num_cached_tokens
            if self._has_encoder:
                prompt.usage = usage.num_encoder_tokens, usage.num_cached_encoder_tokens
            self._num_open -= 1
        if self.num_unsent_values > MAX_UNSENT_VALUES:
            problem = f"over {MAX_UNSENT_VALUES} tokens and log-probabilities are unsent"
            message = f"{problem}; ask for fewer, or read them as a stream"
            self.error = OctavoError(grpc.StatusCode.INVALID_ARGUMENT, message)
