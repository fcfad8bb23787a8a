"""Serves vLLM's /tokenize and /detokenize."""

from typing import Annotated

from aiohttp import web
from pydantic import Field
from pydantic_core import to_json

from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.conversation import tokenize_prompt
from octavo.gateway.operations.operation import RequestReader
from octavo.gateway.operations.runner import read_operation
from octavo.gateway.operations.schemas import Body, Int32, Items
from octavo.gateway.protocols.chat import Chat, ChatBody, Message
from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest


class TokenizeBody(ChatBody):
    """A prompt, or a chat with any of the fields of a chat completion."""

    prompt: str | None = None
    messages: Items[Message] = []
    return_token_strs: bool = False


class Tokenize(Chat):
    """Builds the prompt as a completion would, and is never run."""

    schema, model_kind = TokenizeBody, None

    def __init__(self, body: TokenizeBody, model: ServedModel) -> None:
        if (body.prompt is None) != bool(body.messages):
            raise ApiError.invalid("prompt", "give either a prompt or messages")
        super().__init__(body, model)
        self.returns_pieces = body.return_token_strs
        if body.prompt is not None:
            self.request.prompt.text, self.params["prompt"] = body.prompt, "prompt"

    async def prepare(self) -> list[GenerateRequest]:
        return [self.request] if self.request.prompt.HasField("text") else await super().prepare()


class DetokenizeBody(Body):
    model: str = ""
    tokens: Annotated[list[Int32], Field(fail_fast=True)]


class Detokenize(RequestReader):
    schema = DetokenizeBody

    def __init__(self, body: DetokenizeBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self.request = pb.DetokenizeRequest(token_ids=body.tokens)
        self.params["token_ids"] = "tokens"


async def tokenize(call: Call) -> web.Response:
    operation = await read_operation(Tokenize, call)
    found = await tokenize_prompt(operation, operation.returns_pieces)
    answer = {
        "count": len(found.token_ids),
        "max_model_len": operation.model.info.max_model_len,
        "tokens": found.token_ids[:],
        "token_strs": found.pieces[:] if operation.returns_pieces else None,
    }
    return web.json_response(body=to_json(answer))


async def detokenize(call: Call) -> web.Response:
    reader, scheduler = await read_operation(Detokenize, call), call.services.scheduler
    reader.request.tenant = call.tenant
    adapter = reader.model.adapter(reader.model_name)
    try:
        if adapter and not await scheduler.adapter_names(adapter, call.tenant):
            raise ApiError.no_model(adapter)
        reader.request.adapter = adapter or ""
        text = await scheduler.detokenize(reader.request)
    except OctavoError as error:
        raise ApiError.from_grpc(error, reader.params) from None
    return web.json_response(body=to_json({"prompt": text}))
