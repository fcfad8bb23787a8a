"""Builds requests from Python values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import grpc

from octavo_api.errors import OctavoError
from octavo_api.settings import DEFAULT_PORT
from octavo_api.v1 import executor_pb2 as pb

DEFAULT_SERVER = f"127.0.0.1:{DEFAULT_PORT}"
# The group is the address and the cause.
_UNREACHABLE = re.compile(r"failed to connect to all addresses; last error: \w+: (?:ipv[46]:)?(.*)")

# Text, token ids, or chat messages with a "role" and a "content".
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class Options(TypedDict, total=False):
    """The fields of GenerateRequest and SamplingConfig, where executor.proto explains them."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: bool
    request_id: str
    tenant: str
    model: str
    # A registered name or task id. With files, by name, they are registered under it first.
    adapter: str | int | None
    adapter_files: Mapping[str, bytes] | None


def build_prompt(prompt: Prompt) -> pb.Prompt:
    with _field("prompt"):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if isinstance(prompt, bytes | Mapping):
            raise TypeError("expected text, a list of token ids or a list of messages")
        items: Any = prompt
        if len(items) and isinstance(items[0], Mapping):
            return pb.Prompt(chat=pb.Chat(messages=[pb.ChatMessage(**item) for item in items]))
        return pb.Prompt(token_ids=pb.TokenIds(ids=items))


def build_request(prompt: Prompt, options: Options, tenant: str) -> pb.GenerateRequest:
    request = pb.GenerateRequest(prompt=build_prompt(prompt), tenant=tenant)
    values: Mapping[str, Any] = options
    for name, value in values.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if value is None:
            continue
        is_sampling = name in pb.SamplingConfig.DESCRIPTOR.fields_by_name
        with _field(f"sampling.{name}" if is_sampling else name):
            if name == "adapter":
                setattr(request.lora, "name" if isinstance(value, str) else "task_id", value)
            elif name == "adapter_files":
                for file_name, data in dict(value).items():
                    request.lora.files.add(name=file_name, data=data)
            elif name in ("stop", "stop_token_ids"):
                getattr(request, name).extend([value] if isinstance(value, str) else value)
            else:
                setattr(request.sampling if is_sampling else request, name, value)
    return request


@contextmanager
def _field(name: str) -> Iterator[None]:
    """A value that the message cannot hold is refused as the server would refuse it."""
    try:
        yield
    except (OverflowError, TypeError, ValueError) as error:
        raise OctavoError.invalid(name, str(error)) from None


@contextmanager
def octavo_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        failure = OctavoError.from_rpc(error)
        if unreachable := _UNREACHABLE.match(failure.message):
            message = f"cannot reach a server at {unreachable[1]}. `octavo serve MODEL` starts one."
            failure = OctavoError(failure.code, message)
        elif failure.message == "Method not found!":
            message = "the server lacks this call; is the address a worker's, not a scheduler's?"
            failure = OctavoError(failure.code, message)
        raise failure from None
