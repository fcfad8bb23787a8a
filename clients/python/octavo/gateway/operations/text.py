"""The base of completions and chats: their sampling options, usage and response envelope."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import ClassVar

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.guides import format_guide, guide_param, tag_markers
from octavo.gateway.operations.operation import Operation, encode_with_list
from octavo.gateway.operations.schemas import Common, Json, StreamOptions
from octavo_api.v1 import request_pb2 as pb

_MAX_BIASES = 1 << 16


class TextOperation(Operation):
    """An operation that generates text. A subclass builds its requests and formats its choices."""

    model_kind = ModelKind.TEXT
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: Common, model: ServedModel) -> None:
        super().__init__(body, model)
        self.n, self.is_streamed = body.n, body.stream
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = body.stream and options.include_usage
        self._has_running_usage = self._ends_with_usage and options.continuous_usage_stats
        self.params["guide"] = guide_param(body)
        self._created = int(time.time())
        self._base = _base_request(body, model)
        self._base.output.prompt_token_ids = body.return_token_ids or self._has_running_usage

    async def settle(self, requests: list[pb.GenerateRequest], scheduler: SchedulerClient) -> None:
        if self.model.has_encoder and self._base.output.prompt_token_ids:
            # The scheduler would report the decoder's prompt, so tokenize the encoder's here.
            for request in requests:
                if not request.prompt.HasField("token_ids"):
                    token_ids = await scheduler.tokenize(request.prompt, self.tenant)
                    request.prompt.token_ids.CopyFrom(pb.TokenIds(ids=token_ids))

    @abstractmethod
    def choice(self, delta: ChoiceDelta) -> Json | None:
        """Formats a choice's new output, or returns None if there is nothing to show.

        If the answer is not streamed, this is called once for each choice, with all its output.
        """

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        choices = filter(None, map(self.choice, deltas))
        first = next(choices)
        answer = self._envelope([first]) | {"usage": self._usage(exchange)}
        return encode_with_list(answer, "choices", chain([first], choices))

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> Iterator[Json]:
        for choice in filter(None, map(self.choice, deltas)):
            chunk = self._envelope([choice])
            if self._has_running_usage:
                chunk["usage"] = self._usage(exchange)
            elif self._ends_with_usage:
                chunk["usage"] = None
            yield chunk

    def last_event(self, exchange: Exchange) -> Json | None:
        if not self._ends_with_usage:
            return None
        return self._envelope([]) | {"usage": self._usage(exchange)}

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_kind if self.is_streamed else self.whole_kind,
            "created": self._created,
            "model": self.model_name,
            "choices": choices,
        }

    def _usage(self, exchange: Exchange) -> Json:
        counts = [prompt.usage or (len(prompt.tokens.ids), 0) for prompt in exchange.prompts]
        num_prompt, num_cached = map(sum, zip(*counts, strict=True))
        num_output = self._num_output_tokens(exchange)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }

    def _num_output_tokens(self, exchange: Exchange) -> int:
        return exchange.num_output_tokens


def priority_of(priority: int) -> float:
    """Maps vLLM's priority, where lower goes first, into (0, 1), where higher goes first."""
    return 0.5 - priority / (2 + 2 * abs(priority))


def _base_request(body: Common, model: ServedModel) -> pb.GenerateRequest:
    sampling = pb.SamplingConfig(
        temperature=body.temperature,
        # OpenAI takes 0, which keeps the likeliest token alone.
        top_k=1 if body.top_p == 0 else 0 if body.top_k == -1 else body.top_k,
        top_p=body.top_p or 1,
        min_p=body.min_p,
        seed=None if body.seed is None else body.seed % (1 << 64),
        min_tokens=body.min_tokens,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=_logit_bias(body.logit_bias),
        num_sequences=body.n,
    )
    request = pb.GenerateRequest(
        max_tokens=body.max_tokens,
        sampling=sampling,
        stop=[stop for stop in body.stop if stop],
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        output=pb.OutputConfig(acknowledge=body.stream),
        guide=format_guide(body),
        priority=priority_of(body.priority),
    )
    request.output.shown_token_ids.extend(model.special_ids(tag_markers(body)))
    if body.cache_salt:
        request.kv_cache.cache_salt = body.cache_salt
    if adapter := model.adapter(body.model):
        request.lora.name = adapter
    return request


def _logit_bias(biases: Json) -> pb.LogitBias | None:
    if len(biases) > _MAX_BIASES:
        raise ApiError.invalid("logit_bias", f"has over {_MAX_BIASES} entries")
    try:
        message = pb.LogitBias(token_ids=map(int, biases), values=biases.values())
    except (TypeError, ValueError, OverflowError):
        raise ApiError.invalid("logit_bias", "must map token ids to numbers") from None
    return message if biases else None
