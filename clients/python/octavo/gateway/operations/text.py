"""The base of the operations that generate text, with the request fields that they all take.

A new field of that kind needs a line in `GenerationBody`, and its use in `_base_request`.
"""

from typing import Annotated, NamedTuple

from pydantic import Field

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.exchange import Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import Operation
from octavo.gateway.operations.schemas import Body, Int32, Items, Json, Strings
from octavo_api.v1 import request_pb2 as pb

_MAX_BIASES = 1 << 16


class GenerationBody(Body):
    """A protocol that has another name for one of these fields declares it again, with an alias."""

    model: str = ""
    stream: bool = False
    max_tokens: Int32 | None = None
    stop: Strings = []
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Json = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    prompt_cache_retention: str = "in_memory"

    top_k: Int32 = 0
    min_p: float = 0.0
    min_tokens: Int32 = 0
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    stop_token_ids: Items[Int32] = []
    priority: Int32 = 0
    cache_salt: str = ""
    conversation_id: str | int = ""


class Usage(NamedTuple):
    num_prompt_tokens: int
    # This many of the prompt's tokens came from the prefix cache.
    num_cached_tokens: int
    num_output_tokens: int


class TextOperation(Operation):
    """An operation that generates text. A subclass adds its prompt to `request`."""

    model_kind = ModelKind.TEXT

    def __init__(self, body: GenerationBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self.is_streamed = body.stream
        self.request = _base_request(body, model)

    def usage(self, exchange: Exchange) -> Usage:
        counts = [prompt.usage or (len(prompt.tokens.ids), 0) for prompt in exchange.prompts]
        num_prompt, num_cached = map(sum, zip(*counts, strict=True))
        return Usage(num_prompt, num_cached, exchange.num_output_tokens)


def priority_of(priority: int) -> float:
    """Maps vLLM's priority, where lower goes first, into (0, 1), where higher goes first."""
    return 0.5 - priority / (2 + 2 * abs(priority))


def _base_request(body: GenerationBody, model: ServedModel) -> pb.GenerateRequest:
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
    )
    request = pb.GenerateRequest(
        max_tokens=body.max_tokens,
        sampling=sampling,
        stop=[stop for stop in body.stop if stop],
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        output=pb.OutputConfig(acknowledge=body.stream),
        priority=priority_of(body.priority),
    )
    if body.cache_salt:
        request.kv_cache.cache_salt = body.cache_salt
    if body.prompt_cache_retention == "24h":
        request.kv_cache.retention_hint = True
    if adapter := model.adapter(body.model):
        request.lora.name, request.lora.conversation_id = adapter, str(body.conversation_id)
    return request


def _logit_bias(biases: Json) -> pb.LogitBias | None:
    if len(biases) > _MAX_BIASES:
        raise ApiError.invalid("logit_bias", f"has over {_MAX_BIASES} entries")
    try:
        message = pb.LogitBias(token_ids=map(int, biases), values=biases.values())
    except (TypeError, ValueError, OverflowError):
        raise ApiError.invalid("logit_bias", "must map token ids to numbers") from None
    return message if biases else None
