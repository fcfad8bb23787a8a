"""Serves Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field
from pydantic_core import from_json, to_json

from octavo.client.media import content_fields
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.blocks import Block, BlockOperation
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.conversation import (
    Conversation,
    ConversationBody,
    count_prompt_tokens,
    join_assistant_turns,
    read_image,
)
from octavo.gateway.operations.operation import encode_named_event
from octavo.gateway.operations.reply_plan import Tool
from octavo.gateway.operations.schemas import (
    BY_TYPE,
    OR_TEXT,
    Body,
    Int32,
    Items,
    Json,
    Strings,
    ToolName,
)
from octavo_api.v1 import request_pb2 as pb

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_dumps = partial(json.dumps, ensure_ascii=False)
# These are the type of a block's deltas, and the field that holds their text.
_DELTAS = {
    "text": (b"text_delta", b"text"),
    "reasoning": (b"thinking_delta", b"thinking"),
    "call": (b"input_json_delta", b"partial_json"),
}


class Cacheable(Body):
    kind = "part"

    cache_control: Json | None = None


class TextBlock(Cacheable):
    type: Literal["text"] = "text"
    text: str


class Base64Source(Body):
    type: Literal["base64"]
    media_type: str = ""
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]


class TextSource(Body):
    type: Literal["text"]
    media_type: str = ""
    data: str


class DocumentBlock(Cacheable):
    kind = "document"

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""


class ThinkingBlock(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


Content = TextBlock | ImageBlock | DocumentBlock


class ToolReference(Cacheable):
    """A client's search for tools answers with these, to show deferred tools to the model."""

    type: Literal["tool_reference"]
    tool_name: ToolName


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[Content | ToolReference, BY_TYPE]], OR_TEXT] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


AnyBlock = Content | ThinkingBlock | ToolUseBlock | ToolResultBlock


class OutputFormat(Body):
    kind = "constraint"

    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    kind = "output_config"

    effort: str | None = None
    format: OutputFormat | None = None


class Message(Body):
    kind = "message"

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[AnyBlock, BY_TYPE]], OR_TEXT] = []
    # Only system messages have these two.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()


class ClientTool(Cacheable):
    kind = "tool"

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = []
    strict: bool | None = None
    defer_loading: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[Int32, Field(ge=0)] | None = None


class ThinkingEdit(Body):
    """Claude Code always sends this edit. The chat template decides what earlier thinking stays."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Body):
    edits: Items[ThinkingEdit] = []


class MessagesBody(ConversationBody):
    kind = "messages"

    messages: Items[Message]
    system: Annotated[Items[TextBlock], OR_TEXT] = []
    stop: Strings = Field([], alias="stop_sequences")
    tools: Items[ClientTool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    # This is the earlier name of `output_config.format`, which LiteLLM and others still send.
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    cache_control: Json | None = None


class Messages(BlockOperation):
    schema, id_prefix = MessagesBody, "msg_"

    def __init__(self, body: MessagesBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self.params |= {"stop": "stop_sequences", "guide": "output_config.format"}
        if wanted := body.output_config.format or body.output_format:
            self.request.guide.json_schema = json.dumps(wanted.definition)
        if _has_cache_control(body):
            self.request.kv_cache.retention_hint = True
        conversation = _conversation(body)
        # Programs that did not ask for thinking expect their first block to be text.
        self.shows_reasoning = bool(
            conversation.enables_reasoning or body.chat_template_kwargs.get("enable_thinking")
        )
        self.set_conversation(conversation, body)

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        self.read_whole(deltas)
        content = [self._block(block, block.text) for block in self.blocks]
        return to_json(self._message(content, self._usage(exchange)) | self._stop(exchange))

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> Iterator[bytes]:
        # The first event has the prompt's counts, which come with the first output.
        return super().events(deltas, exchange) if deltas else iter(())

    def first_events(self, exchange: Exchange) -> bytes:
        # Some clients add the last event's count of output tokens to this one.
        usage = self._usage(exchange) | {"output_tokens": 0}
        message = self._message([], usage)
        return encode_named_event({"type": "message_start", "message": message})

    def start_events(self, block: Block) -> bytes:
        content = self._block(block, "") | ({"signature": ""} if block.kind == "reasoning" else {})
        event = {"type": "content_block_start", "index": block.index, "content_block": content}
        return encode_named_event(event)

    def delta_events(self, block: Block, text: str) -> bytes:
        return _delta_event(block, *_DELTAS[block.kind], text)

    def end_events(self, block: Block) -> bytes:
        stop = encode_named_event({"type": "content_block_stop", "index": block.index})
        if block.kind == "reasoning":
            return _delta_event(block, b"signature_delta", b"signature", self.id) + stop
        return stop

    async def last_events(self, exchange: Exchange) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(exchange)}
        delta_event = encode_named_event(delta | {"usage": self._usage(exchange)})
        return delta_event + encode_named_event({"type": "message_stop"})

    def error_events(self, error: ApiError) -> bytes:
        return encode_named_event(error_body(error))

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _block(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            # Some clients drop thinking that has no signature. Nothing checks its value.
            return {"type": "thinking", "thinking": text, "signature": self.id}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text)}

    def _stop(self, exchange: Exchange) -> Json:
        reason = "end_turn"
        if self.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        elif self.finish_reason == "abort":
            # The turn is unfinished, and the client may send it back to be continued.
            reason = "pause_turn"
        elif self.finish_reason == "length":
            is_at_limit = exchange.num_output_tokens == self.request.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, exchange: Exchange) -> Json:
        usage = self.usage(exchange)
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": self.plan.num_reasoning_tokens},
        }


async def count_tokens(call: Call) -> web.Response:
    return web.json_response({"input_tokens": await count_prompt_tokens(Messages, call)})


def error_body(error: ApiError) -> Json:
    message = error.message
    if error.code == "context_length_exceeded":
        # Claude Code compacts its conversation when it reads these words.
        message = f"prompt is too long: {message}"
    default = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"type": _ERROR_TYPES.get(error.status, default), "message": message}
    return {"type": "error", "error": details}


def _delta_event(block: Block, kind: bytes, field: bytes, text: str) -> bytes:
    return (
        b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
        b'"delta":{"type":"%s","%s":%s}}\n\n' % (block.index, kind, field, to_json(text))
    )


def _input(arguments: str) -> Json:
    """Parses a call's arguments. If the call was cut short, returns the members that are whole."""
    with suppress(ValueError):
        if isinstance(value := from_json(arguments, allow_inf_nan=False, allow_partial=True), dict):
            return value
    return {}


def _has_cache_control(body: MessagesBody) -> bool:
    blocks = (block for message in body.messages for block in message.content)
    marked: list[Cacheable | MessagesBody] = [body, *body.system, *body.tools, *blocks]
    return any(it.cache_control for it in marked)


def _conversation(body: MessagesBody) -> Conversation:
    choice, thinking = body.tool_choice, body.thinking
    if body.tools and all(tool.defer_loading for tool in body.tools):
        raise ApiError.invalid("tools", "one must be without defer_loading, to find the others")
    tools = [_tool(tool, choice) for tool in body.tools]
    messages = join_assistant_turns(
        _messages(body, {it.name: it for it in tools if it.is_deferred})
    )
    last = messages[-1] if messages else pb.ChatMessage()
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    efforts = [config.effort for config in configs if config.effort]
    return Conversation(
        messages,
        continues_last_message=last.role == "assistant" and not last.tool_calls,
        tools=tools,
        callable_names={"tool": [choice.name], "none": []}.get(choice.type),
        requires_call=choice.type in ("any", "tool"),
        allows_parallel_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
        enables_reasoning=thinking.type != "disabled",
        reasoning_effort=efforts[-1] if efforts else None,
        reasoning_budget=thinking.budget_tokens if thinking.type == "enabled" else None,
    )


def _tool(tool: ClientTool, choice: ToolChoice) -> Tool:
    description = tool.description
    if tool.input_examples:
        examples = f"Example inputs: {_dumps(tool.input_examples)}"
        description = f"{description}\n\n{examples}" if description else examples
    is_deferred = tool.defer_loading and tool.name != choice.name
    return Tool(tool.name, description, tool.input_schema, tool.strict, is_deferred)


def _messages(body: MessagesBody, unseen: dict[str, Tool]) -> Iterator[pb.ChatMessage]:
    """Yields a message for each call, each result, each thought and each run of other content.

    `unseen` has the deferred tools by name. Each leaves it when a reference shows it to the model.
    """
    if any(block.text for block in body.system):
        yield pb.ChatMessage(role="system", **content_fields(it.text for it in body.system))
    last_user = max((i for i, it in enumerate(body.messages) if it.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        if message.clear_at == "next_user_message" and index < last_user:
            continue
        param = f"messages[{index}].content"
        for is_content, run in groupby(message.content, lambda it: isinstance(it, Content)):
            blocks: list[Any] = list(run)
            if is_content:
                parts = [_part(block, param) for block in blocks]
                yield pb.ChatMessage(role=message.role, **content_fields(parts))
            else:
                yield from (_turn(block, message.role, param, unseen) for block in blocks)


def _turn(
    block: ThinkingBlock | ToolUseBlock | ToolResultBlock,
    role: str,
    param: str,
    unseen: dict[str, Tool],
) -> pb.ChatMessage:
    if role != (wanted := "user" if isinstance(block, ToolResultBlock) else "assistant"):
        raise ApiError.invalid(param, f"a block of type {block.type} needs the role {wanted}")
    if isinstance(block, ThinkingBlock):
        return pb.ChatMessage(role=role, reasoning=block.thinking)
    if isinstance(block, ToolUseBlock):
        call = pb.ToolCall(id=block.id, name=block.name, arguments=_dumps(block.input))
        return pb.ChatMessage(role=role, tool_calls=[call])
    parts = [
        _referred_tool(it.tool_name, unseen) if isinstance(it, ToolReference) else _part(it, param)
        for it in block.content
    ]
    if block.is_error or block.status == "failed":
        # Chat templates have no field for this.
        parts.insert(0, "Error:")
    return pb.ChatMessage(role="tool", tool_call_id=block.tool_use_id, **content_fields(parts))


def _referred_tool(name: str, unseen: dict[str, Tool]) -> str:
    """Describes a deferred tool where it is first found, so that the cached prefix stays."""
    tool = unseen.pop(name, None)
    return f"You can call this function: {_dumps(tool.describe()) if tool else name}"


def _part(block: Content, param: str) -> str | bytes:
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(block, DocumentBlock):
        return "\n".join(filter(None, (block.title, block.context, block.source.data)))
    source = block.source
    url = source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}"
    return read_image(url, param)
