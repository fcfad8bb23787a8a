"""The base of the operations that generate text, with the request fields that they all take.

A new field of that kind needs a line in `GenerationBody`, and its use in `_base_request`.
"""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.exchange import Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import Operation
from octavo.gateway.operations.schemas import Body, Int32, Items, Json, Strings
from octavo_api.v1 import kv_pb2
from octavo_api.v1 import request_pb2 as pb

_MAX_BIASES = 1 << 16
_MAX_ALLOWED_IDS = 1 << 18

Milliseconds = Annotated[int, Field(ge=0, lt=1 << 32)]


class Retention(Body):
    kind = "constraint"

    priority: Int32 | None = None
    duration_ms: Milliseconds = 0

    def message(self) -> kv_pb2.Retention:
        return kv_pb2.Retention(priority=self.priority, duration_ms=self.duration_ms)


class RangeRetention(Retention):
    start: Int32 = 0
    end: Int32 | None = None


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
    no_repeat_ngram_size: Int32 = 0
    bad_words: Strings = []
    allowed_token_ids: (
        Annotated[list[Int32], Field(min_length=1, max_length=_MAX_ALLOWED_IDS, fail_fast=True)]
        | None
    ) = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    add_special_tokens: bool | None = None
    # As in vLLM, -1 means as many as leave room for the output.
    truncate_prompt_tokens: Annotated[Int32, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    retention_ranges: Items[RangeRetention] = []
    decode_retention: Retention | None = None
    conversation_id: str | int = ""


class Usage(NamedTuple):
    num_prompt_tokens: int
    # This many of the prompt's tokens came from the prefix cache.
    num_cached_tokens: int
    num_output_tokens: int


class TextOperation(Operation):
    """An operation that generates text. A subclass adds its prompt to `request`."""

    model_kind: ClassVar[ModelKind | None] = ModelKind.TEXT

    def __init__(self, body: GenerationBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self.is_streamed = body.stream
        self.request = _base_request(body, model)
        self._given_fields = body.model_fields_set | ({"top_k"} if body.top_p == 0 else set())
        self._bad_words = body.bad_words
        self.params["words"] = "bad_words"
        for name in ("truncate_prompt_tokens", "add_special_tokens"):
            self.params[f"prompt.{name}"] = name

    async def fill_in(self) -> None:
        request, model = self.request, self.model
        model.defaults.apply(request, self._given_fields)
        if request.prompt.truncate_prompt_tokens == -1:
            request.prompt.truncate_prompt_tokens = _room_for_prompt(request, model)
        if self._bad_words:
            words = await self.services.scheduler.tokenize_words(self._bad_words, self.tenant)
            request.sampling.bad_words.extend(words)

    async def settle(self, requests: list[pb.GenerateRequest]) -> None:
        """Spells the banned words again with the adapter's tokenizer, now that it can be chosen."""
        scheduler, adapter = self.services.scheduler, requests[0].lora.name
        if self._bad_words and adapter:
            digest = await scheduler.adapter_version(requests[0])
            words = await scheduler.tokenize_words(self._bad_words, self.tenant, adapter, digest)
            for request in requests:
                request.lora.digest = digest
                request.sampling.ClearField("bad_words")
                request.sampling.bad_words.extend(words)

    def usage(self, exchange: Exchange) -> Usage:
        counts = [prompt.usage or prompt.early_usage for prompt in exchange.prompts]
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
        no_repeat_ngram_size=body.no_repeat_ngram_size,
        allowed_token_ids=body.allowed_token_ids,
    )
    request = pb.GenerateRequest(
        max_tokens=body.max_tokens,
        sampling=sampling,
        stop=[stop for stop in body.stop if stop],
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        output=pb.OutputConfig(
            acknowledge=body.stream,
            keep_special_tokens=not body.skip_special_tokens,
            include_stop=body.include_stop_str_in_output,
        ),
        priority=priority_of(body.priority),
    )
    if body.add_special_tokens is not None:
        request.prompt.add_special_tokens = body.add_special_tokens
    if body.truncate_prompt_tokens == 0:
        raise ApiError.invalid("truncate_prompt_tokens", "must be at least 1, or -1")
    if body.truncate_prompt_tokens:
        request.prompt.truncate_prompt_tokens = body.truncate_prompt_tokens
        request.prompt.truncate_end = body.truncation_side == "right"
    for it in body.retention_ranges:
        request.kv_cache.retention_ranges.add(start=it.start, end=it.end, retention=it.message())
    if body.decode_retention:
        request.kv_cache.decode_retention.CopyFrom(body.decode_retention.message())
    if body.cache_salt:
        request.kv_cache.cache_salt = body.cache_salt
    if body.prompt_cache_retention == "24h":
        request.kv_cache.retention_hint = True
    if adapter := model.adapter(body.model):
        request.lora.name, request.lora.conversation_id = adapter, str(body.conversation_id)
    return request


def _room_for_prompt(request: pb.GenerateRequest, model: ServedModel) -> int:
    if model.has_encoder:
        return model.info.model_config.encoder.max_tokens
    room = model.info.max_model_len - max(request.max_tokens, 1)
    if room < 1:
        raise ApiError.invalid("truncate_prompt_tokens", "max_tokens leaves no room for a prompt")
    return room


def _logit_bias(biases: Json) -> pb.LogitBias | None:
    if len(biases) > _MAX_BIASES:
        raise ApiError.invalid("logit_bias", f"has over {_MAX_BIASES} entries")
    try:
        message = pb.LogitBias(token_ids=map(int, biases), values=biases.values())
    except (TypeError, ValueError, OverflowError):
        raise ApiError.invalid("logit_bias", "must map token ids to numbers") from None
    return message if biases else None
