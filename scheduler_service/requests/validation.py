"""Every check that a request passes before it is queued."""

import secrets
from array import array

import grpc
import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from scheduler_service.batching.sequence import Sampling
from scheduler_service.requests.served_model import ServedModel

MAX_NAME_CHARS = 256
MAX_STOPS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_CHAT_MESSAGES = 4096
MAX_TEMPERATURE = 1000
GREEDY_BELOW_TEMPERATURE = 1e-5
# It keeps only the likeliest token, as any smaller one would, and is not 0 in float32.
_MIN_TOP_P = 1e-12
# Text is refused untokenised past the larger of these, which bounds the tokeniser's work.
MAX_TEXT_CHARS = 1 << 20
MAX_TEXT_CHARS_PER_CONTEXT_TOKEN = 16


def check_request(request: pb.GenerateRequest, model: ServedModel, max_model_len: int) -> None:
    """All that can be checked without tokenising."""
    for field in ("tenant", "request_id"):
        _at_most(field, len(getattr(request, field)), MAX_NAME_CHARS, "characters")
    if request.model and request.model not in (model.name, *model.served_names):
        message = f"model: this server serves {model.name}, not {request.model!r}"
        raise OctavoError(grpc.StatusCode.NOT_FOUND, message, "model")
    check_prompt(request.prompt, model, max_model_len)
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise OctavoError.invalid("max_tokens", f"must be at least 1, not {request.max_tokens}")
    if request.HasField("lora") and not request.lora.WhichOneof("key"):
        raise OctavoError.invalid("lora", "one of name and task_id must be set")
    _check_sampling(request.sampling)
    _at_most("stop", len(request.stop), MAX_STOPS, "strings")
    for stop in request.stop:
        if not 0 < len(stop) <= MAX_STOP_CHARS:
            raise OctavoError.invalid("stop", f"each must have 1 to {MAX_STOP_CHARS} characters")
    if request.stop and not model.tokenizer:
        raise OctavoError.invalid("stop", "the model has no tokenizer; use stop_token_ids")
    _at_most("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKEN_IDS, "ids")
    check_token_ids("stop_token_ids", array("i", request.stop_token_ids), model)


def check_prompt(prompt: pb.Prompt, model: ServedModel, max_model_len: int) -> None:
    kind = prompt.WhichOneof("kind")
    if kind is None:
        raise OctavoError.invalid("prompt", "one of text, chat and token_ids must be set")
    if kind == "token_ids":
        return
    field = f"prompt.{kind}"
    if not model.tokenizer:
        raise OctavoError.invalid(field, "the model has no tokenizer; send token_ids")
    num_chars = len(prompt.text)
    if kind == "chat":
        if not model.tokenizer.has_chat_template:
            raise OctavoError.invalid(field, "the model has no chat template; send text")
        if not 0 < len(prompt.chat.messages) <= MAX_CHAT_MESSAGES:
            raise OctavoError.invalid(field, f"must have 1 to {MAX_CHAT_MESSAGES} messages")
        if not all(message.role for message in prompt.chat.messages):
            raise OctavoError.invalid(field, "every message needs a role")
        num_chars = sum(len(m.role) + len(m.content) for m in prompt.chat.messages)
    limit = max(MAX_TEXT_CHARS, MAX_TEXT_CHARS_PER_CONTEXT_TOKEN * max_model_len)
    _at_most(field, num_chars, limit, "characters")


def check_token_ids(field: str, token_ids: "array[int]", model: ServedModel) -> None:
    ids = np.frombuffer(token_ids, np.int32)
    outside = ids[(ids < 0) | (ids >= model.vocab_size)]
    if len(outside):
        problem = f"ids must be from 0 to {model.vocab_size - 1}, not {outside[0]}"
        raise OctavoError.invalid(field, problem)


def total_length(request: pb.GenerateRequest, num_prompt_tokens: int, max_model_len: int) -> int:
    """The most tokens that the prompt and output may total. The pool holds any such length."""
    if not 0 < num_prompt_tokens < max_model_len:
        raise OctavoError.invalid(
            "prompt",
            f"must have 1 to {max_model_len - 1} tokens under the context limit of "
            f"{max_model_len}, and has {num_prompt_tokens}",
        )
    if not request.HasField("max_tokens"):
        return max_model_len
    if num_prompt_tokens + request.max_tokens > max_model_len:
        raise OctavoError.invalid(
            "max_tokens",
            f"{request.max_tokens} after a prompt of {num_prompt_tokens} exceeds the context "
            f"limit of {max_model_len}",
        )
    return num_prompt_tokens + request.max_tokens


def resolve_sampling(config: pb.SamplingConfig, model: ServedModel) -> Sampling:
    is_filtered = config.top_k > 0 or config.HasField("top_p")
    temperature = config.temperature if config.HasField("temperature") else float(is_filtered)
    if temperature < GREEDY_BELOW_TEMPERATURE or config.top_k == 1:
        return Sampling()
    return Sampling(
        temperature,
        config.top_k if config.top_k < model.vocab_size else 0,
        max(config.top_p, _MIN_TOP_P) if config.HasField("top_p") else 1.0,
        config.seed if config.HasField("seed") else secrets.randbits(64),
    )


def _check_sampling(config: pb.SamplingConfig) -> None:
    # Each test is of the range that passes, because NaN fails every comparison.
    if not 0 <= config.temperature <= MAX_TEMPERATURE:
        problem = f"must be from 0 to {MAX_TEMPERATURE}, not {config.temperature}"
        raise OctavoError.invalid("sampling.temperature", problem)
    if config.HasField("top_p") and not 0 < config.top_p <= 1:
        problem = f"must be above 0 and at most 1, not {config.top_p}"
        raise OctavoError.invalid("sampling.top_p", problem)
    if config.top_k < 0:
        raise OctavoError.invalid("sampling.top_k", f"must be at least 0, not {config.top_k}")


def _at_most(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise OctavoError.invalid(field, f"has {count} {unit}, and the limit is {limit}")
