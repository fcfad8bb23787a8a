"""What completions and chats have in common, on the way in and on the way out."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from octavo.gateway.errors import ApiError
from octavo.gateway.exchange import Exchange, Piece
from octavo.gateway.guides import format_guide, guide_param, tag_markers
from octavo.gateway.link import Link
from octavo.gateway.schemas import Common, Json, StreamOptions
from octavo.gateway.served_model import ServedModel
from octavo_api.v1 import request_pb2 as pb

_MAX_BIASES = 1 << 16


class Endpoint(ABC):
    """One request. Making it, and `prepare`, raise ApiError for a bad one."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: Common, model: ServedModel) -> None:
        if body.stream_options and not body.stream:
            raise ApiError.invalid("stream_options", "needs stream")
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.n, self.is_streamed = body.n, body.stream
        self.model_name = body.model or model.names[0]
        self.stream_options = body.stream_options or StreamOptions()
        # For errors, as ApiError.from_grpc takes them.
        self.params = {"guide": guide_param(body)}
        self._model = model
        self._created = int(time.time())
        self._base = _base_request(body, model)
        self._base.output.prompt_token_ids = (
            body.return_token_ids or self.stream_options.continuous_usage_stats
        )

    @abstractmethod
    async def prepare(self, link: Link) -> list[pb.GenerateRequest]:
        """One for each prompt."""

    @abstractmethod
    def choice(self, piece: Piece) -> Json | None:
        """Unless streamed, a choice has one piece. None is a piece with nothing to show."""

    def envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_kind if self.is_streamed else self.whole_kind,
            "created": self._created,
            "model": self.model_name,
            "choices": choices,
        }

    def usage(self, exchange: Exchange) -> Json:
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
        # As in vLLM, lower goes first. Every whole number has its place between 0 and 1.
        priority=0.5 - body.priority / (2 + 2 * abs(body.priority)),
    )
    request.output.shown_token_ids.extend(model.special_ids(tag_markers(body)))
    if body.cache_salt:
        request.kv_cache.cache_salt = body.cache_salt
    if body.model and body.model not in model.names:
        request.lora.name = body.model
    return request


def _logit_bias(biases: Json) -> pb.LogitBias | None:
    if len(biases) > _MAX_BIASES:
        raise ApiError.invalid("logit_bias", f"has over {_MAX_BIASES} entries")
    try:
        message = pb.LogitBias(token_ids=map(int, biases), values=biases.values())
    except (TypeError, ValueError, OverflowError):
        raise ApiError.invalid("logit_bias", "must map token ids to numbers") from None
    return message if biases else None
