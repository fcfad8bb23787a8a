"""What OpenAI's completions and chats share: a list of choices, its envelope and its usage."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, ClassVar

from pydantic import Field
from pydantic_core import to_json

from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.operations.guides import Constraints, format_guide, guide_param, tag_markers
from octavo.gateway.operations.operation import END_OF_STREAM, encode_event, encode_with_list
from octavo.gateway.operations.schemas import Body, Json
from octavo.gateway.operations.text import GenerationBody, TextOperation
from octavo_api.v1 import request_pb2 as pb

MAX_CHOICES = 2048


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody, Constraints):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class ChoicesOperation(TextOperation):
    """A subclass builds the requests, and formats each choice."""

    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: ChoicesBody, model: ServedModel) -> None:
        super().__init__(body, model)
        request, options = self.request, body.stream_options
        self.n = request.sampling.num_sequences = body.n
        self._ends_with_usage = body.stream and options.include_usage
        self._has_running_usage = self._ends_with_usage and options.continuous_usage_stats
        self._returns_ids = body.return_token_ids
        self._created = int(time.time())
        request.output.prompt_token_ids = body.return_token_ids or self._has_running_usage
        if guide := format_guide(body):
            request.guide.CopyFrom(guide)
            request.output.shown_token_ids.extend(model.special_ids(tag_markers(body)))
        self.params["guide"] = guide_param(body)

    async def settle(self, requests: list[pb.GenerateRequest]) -> None:
        if self.model.has_encoder and self.request.output.prompt_token_ids:
            # The scheduler would report the decoder's prompt, so tokenize the encoder's here.
            for request in requests:
                if not request.prompt.HasField("token_ids"):
                    token_ids = await self.services.scheduler.tokenize(request.prompt, self.tenant)
                    request.prompt.token_ids.CopyFrom(pb.TokenIds(ids=token_ids))

    @abstractmethod
    def choice(self, delta: ChoiceDelta) -> Json | None:
        """Formats a choice's new output, or returns None if there is nothing to show.

        If the answer is not streamed, this is called once for each choice, with all its output.
        """

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        choices = filter(None, map(self.choice, deltas))
        first = next(choices)
        answer = encode_with_list(
            self._envelope([first], exchange), "choices", chain([first], choices)
        )
        # The usage comes last, because reasoning tokens are counted as the choices are read.
        return b'%s,"usage":%s}' % (answer[:-1], to_json(self._usage_json(exchange)))

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> Iterator[bytes]:
        for choice in filter(None, map(self.choice, deltas)):
            chunk = self._envelope([choice], exchange)
            if self._has_running_usage:
                chunk["usage"] = self._usage_json(exchange)
            elif self._ends_with_usage:
                chunk["usage"] = None
            yield encode_event(chunk)

    async def last_events(self, exchange: Exchange) -> bytes:
        if not self._ends_with_usage:
            return END_OF_STREAM
        return (
            encode_event(self._envelope([], exchange) | {"usage": self._usage_json(exchange)})
            + END_OF_STREAM
        )

    def _envelope(self, choices: list[Json], exchange: Exchange) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_kind if self.is_streamed else self.whole_kind,
            "created": self._created,
            "model": self.model_name,
            "system_fingerprint": exchange.version,
            "choices": choices,
        }

    def _usage_json(self, exchange: Exchange) -> Json:
        num_prompt, num_cached, num_output = self.usage(exchange)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }
