"""What OpenAI's completions and chats share: a list of choices, its envelope and its usage."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.guides import Constraints, format_guide, guide_param, tag_markers
from octavo.gateway.operations.operation import END_OF_STREAM, encode_event, encode_with_list
from octavo.gateway.operations.schemas import Body, Int32, Json
from octavo.gateway.operations.text import GenerationBody, Milliseconds, TextOperation
from octavo.gateway.protocols.logprobs import LogprobFormat
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.limits import MAX_TOP_LOGPROBS

MAX_CHOICES = 2048
# These are the values of SamplingConfig.early_stopping for those of transformers.
_EARLY_STOPPING = {False: 0, True: 1, "never": 2}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody, Constraints):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    pin_ms: Milliseconds = 0

    use_beam_search: bool = False
    # By default there are `n` beams.
    beam_width: Int32 | None = None
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = "never"
    diversity_rate: float = 0.0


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
        request.output.prompt_token_ids = body.return_token_ids
        _set_beam_search(request.sampling, body)
        self._pins = bool(body.pin_ms)
        if body.pin_ms:
            request.kv_cache.pin_ms = body.pin_ms
        if guide := format_guide(body):
            request.guide.CopyFrom(guide)
            request.output.shown_token_ids.extend(model.special_ids(tag_markers(body)))
        self.params["guide"] = guide_param(body)

    def ask_for_logprobs(self, body: ChoicesBody, num_top: int | None) -> None:
        """`num_top` is how many alternatives each generated token gets, or None for no scores."""
        output, num_prompt_top = self.request.output, body.prompt_logprobs
        if num_prompt_top and body.stream:
            raise ApiError.invalid("prompt_logprobs", "cannot be streamed")
        # A stream has no place for them, and vLLM passes over a 0 there.
        self._num_prompt_top = None if body.stream else num_prompt_top
        output.logprobs, output.top_logprobs = num_top is not None, num_top or 0
        if self._num_prompt_top is not None:
            if self.model.has_encoder:
                raise ApiError.invalid("prompt_logprobs", "an encoder scores no tokens")
            output.prompt_logprobs = output.prompt_token_ids = True
            if self._num_prompt_top > output.top_logprobs >= 0:
                output.top_logprobs = self._num_prompt_top
        self._format = LogprobFormat(
            num_top or 0, body.return_tokens_as_token_ids, output.keep_special_tokens
        )

    async def settle(self, requests: list[pb.GenerateRequest]) -> None:
        await super().settle(requests)
        if self.model.has_encoder and self.request.output.prompt_token_ids:
            # The scheduler would report the decoder's prompt, so tokenize the encoder's here.
            for request in requests:
                if not request.prompt.HasField("token_ids"):
                    found = await self.services.scheduler.tokenize(request.prompt, self.tenant)
                    request.prompt.token_ids.CopyFrom(pb.TokenIds(ids=found.token_ids))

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
        totals = {"usage": self._usage_json(exchange), **self._pins_json(exchange)}
        return b"%s,%s" % (answer[:-1], to_json(totals)[1:])

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> Iterator[bytes]:
        for choice in filter(None, map(self.choice, deltas)):
            chunk = self._envelope([choice], exchange)
            if self._has_running_usage:
                chunk["usage"] = self._usage_json(exchange)
            elif self._ends_with_usage:
                chunk["usage"] = None
            yield encode_event(chunk)

    async def last_events(self, exchange: Exchange) -> bytes:
        totals = self._pins_json(exchange)
        if self._ends_with_usage:
            totals["usage"] = self._usage_json(exchange)
        return (
            encode_event(self._envelope([], exchange) | totals) if totals else b""
        ) + END_OF_STREAM

    def _pins_json(self, exchange: Exchange) -> Json:
        """Lists each prompt's pin, or None where the tenant's share had no room for one."""
        if not self._pins:
            return {}
        results = (prompt.kv_cache for prompt in exchange.prompts)
        # An id is text, because JavaScript's numbers cannot hold 64 bits.
        return {
            "pins": [
                {"id": str(it.pin_id), "num_blocks": it.num_pinned_blocks}
                if it and it.pin_id
                else None
                for it in results
            ]
        }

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


def _set_beam_search(sampling: pb.SamplingConfig, body: ChoicesBody) -> None:
    """Without beams, the scheduler refuses a length penalty or a diversity rate by name."""
    is_beam_search = body.use_beam_search or body.beam_width not in (None, 1)
    if is_beam_search:
        sampling.mode = pb.DECODING_MODE_BEAM_SEARCH
        sampling.beam_width = body.n if body.beam_width is None else body.beam_width
        sampling.early_stopping = _EARLY_STOPPING[body.early_stopping]
    if is_beam_search or body.length_penalty != 1:
        sampling.length_penalty = body.length_penalty
    sampling.diversity_rate = body.diversity_rate
