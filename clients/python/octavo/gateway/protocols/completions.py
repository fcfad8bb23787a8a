"""Serves /v1/completions."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from octavo.gateway.backend.exchange import ChoiceDelta, Exchange, Tokens
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.schemas import Int32, Json
from octavo.gateway.operations.text import Usage
from octavo.gateway.protocols.choices import MAX_CHOICES, ChoicesBody, ChoicesOperation
from octavo.gateway.protocols.logprobs import CompletionLogprobs, empty_columns, for_prompt
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.open_bytes import TOKEN_ID_BYTES

# Each prompt of a batch carries a copy of the options, which may hold a large guide.
_MAX_COPIED_BYTES = 64 << 20
# A prompt of fewer ids than this is cheap to send, even if the scheduler will refuse it.
_MANY_IDS = 1 << 16
# An id is held three times on its way to the scheduler.
_ID_BYTES = 3 * TOKEN_ID_BYTES
# Each prompt of a batch after the first counts for at least this much, however short it is.
_PROMPT_OVERHEAD_BYTES = 8 << 10


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(ChoicesBody):
    kind = "completion"

    prompt: Any
    echo: bool = False
    logprobs: Annotated[
        Int32 | None, BeforeValidator(_false_as_none, json_schema_input_type=int | bool)
    ] = None


class Completions(ChoicesOperation):
    schema, id_prefix = CompletionBody, "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        super().__init__(body, model)
        if body.echo and model.has_encoder:
            raise ApiError.invalid("echo", "the prompt is the encoder's, which scores no tokens")
        self.params["output"] = "logprobs"
        self._prompts = read_prompts(body.prompt, "prompt", model, body.n)
        self._echoes = body.echo
        self._has_logprobs = body.logprobs is not None
        # The scheduler cannot generate zero tokens, so it is asked for one, which is dropped.
        self._is_silent = body.max_tokens == 0
        self._started: dict[int, CompletionLogprobs] = {}
        output = self.request.output
        self.ask_for_logprobs(body, body.logprobs)
        output.prompt_logprobs |= body.echo and self._has_logprobs
        output.prompt_token_ids |= body.echo
        if self._is_silent:
            self.request.max_tokens = 1

    async def fill_in(self) -> None:
        await super().fill_in()
        num_option_bytes = self.request.ByteSize()
        if num_option_bytes * len(self._prompts) > _MAX_COPIED_BYTES:
            problem = f"the batch's options, once for each, exceed {_MAX_COPIED_BYTES} bytes"
            raise ApiError.invalid("prompt", problem)
        self.num_made_bytes = batch_bytes(self._prompts, num_option_bytes)

    async def prepare(self) -> list[pb.GenerateRequest]:
        return take_requests(self._prompts, self.request)

    def choice(self, delta: ChoiceDelta) -> Json | None:
        text, tokens, reason = delta.text, delta.tokens, delta.finish_reason
        if self._is_silent:
            text, tokens, reason = "", Tokens(), "length"
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": reason}
        if self._has_logprobs:
            choice["logprobs"] = empty_columns()
        if delta.index not in self._started:
            text = self._open(delta, choice) + text
        if self._has_logprobs:
            # A decoder's text starts afresh, where some tokenizers drop the first space.
            is_trimmed = self.model.has_encoder and not text.startswith(" ")
            self._started[delta.index].extend(choice["logprobs"], tokens, is_trimmed=is_trimmed)
        if self._returns_ids:
            choice["token_ids"] = tokens.ids.tolist()
        choice["text"] = text
        return choice

    def _open(self, delta: ChoiceDelta, choice: Json) -> str:
        """Adds what a choice says of its prompt, and returns the text to echo."""
        logprobs = self._started[delta.index] = CompletionLogprobs(self.model, self._format)
        given, tokens = delta.prompt.request.prompt, delta.prompt.tokens
        if self._returns_ids:
            choice["prompt_token_ids"] = tokens.ids.tolist()
        if self._num_prompt_top is not None:
            choice["prompt_logprobs"] = for_prompt(self.model, tokens, self._num_prompt_top)
        if not self._echoes:
            return ""
        source = "" if len(tokens.ids) == given.truncate_prompt_tokens else given.text
        text = source or self.model.text(tokens.ids)
        if self._has_logprobs:
            logprobs.extend(choice["logprobs"], tokens, source)
            logprobs.offset = len(text)
        return text

    def usage(self, exchange: Exchange) -> Usage:
        usage = super().usage(exchange)
        return usage._replace(num_output_tokens=0) if self._is_silent else usage


def read_prompts(value: Any, param: str, model: ServedModel, n: int = 1) -> list[pb.Prompt]:
    """Reads a text, a list of token ids, or a batch of either. Errors name `param`."""
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    if is_batch and len(value) * n > MAX_CHOICES:
        size = "size times n" if n > 1 else "size"
        raise ApiError.invalid(param, f"the batch's {size} exceeds {MAX_CHOICES}")
    values = value if is_batch else [value]
    _refuse_hopeless_ids(values, param, model)
    try:
        return list(map(_read_prompt, values))
    except (TypeError, ValueError, OverflowError):
        problem = "must be a string, a list of token ids, or a list of either"
        raise ApiError.invalid(param, problem) from None


def take_requests(prompts: list[pb.Prompt], base: pb.GenerateRequest) -> list[pb.GenerateRequest]:
    """Makes a request of each prompt. It empties the list, so that each is freed once copied."""
    requests = []
    while prompts:
        requests.append(request := pb.GenerateRequest())
        # Passing the prompt to the constructor would serialise and parse it, in twice the time.
        request.prompt.CopyFrom(prompts.pop())
        request.MergeFrom(base)
    return requests[::-1]


def batch_bytes(prompts: list[pb.Prompt], num_option_bytes: int) -> int:
    """Returns what the prompts' requests count for, beyond the size of the body."""
    num_ids = sum(len(prompt.token_ids.ids) for prompt in prompts)
    num_further = len(prompts) - 1
    return _ID_BYTES * num_ids + num_further * (num_option_bytes + _PROMPT_OVERHEAD_BYTES)


def _refuse_hopeless_ids(values: list[Any], param: str, model: ServedModel) -> None:
    """Refuses a prompt of token ids that is far longer than the context.

    Millions of ids would take hundreds of megabytes on their way to the scheduler's refusal. Its
    limit can change as workers come and go, so it decides the closer cases.
    """
    info = model.info
    limit = info.model_config.encoder.max_tokens if model.has_encoder else info.max_model_len
    for index, value in enumerate(values):
        if isinstance(value, list) and len(value) > max(2 * limit, _MANY_IDS):
            path = f"{param}[{index}]" if len(values) > 1 else param
            problem = f"has {len(value)} tokens, and the context limit is {limit}"
            raise ApiError(400, f"{path}: {problem}", path, "context_length_exceeded")


def _read_prompt(value: Any) -> pb.Prompt:
    if isinstance(value, str):
        return pb.Prompt(text=value)
    if not isinstance(value, list):
        raise TypeError
    return pb.Prompt(token_ids=pb.TokenIds(ids=value))
