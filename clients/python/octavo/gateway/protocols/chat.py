"""Serves /v1/chat/completions."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from octavo.client.media import content_fields
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.conversation import (
    Conversation,
    ConversationBody,
    ConversationOperation,
    read_image,
)
from octavo.gateway.operations.reply_plan import Tool
from octavo.gateway.operations.schemas import Body, Int32, Items, Json, ToolName
from octavo.gateway.parsers.events import Finish, Reasoning, Text, ToolCallArguments, ToolCallStart
from octavo.gateway.protocols import logprobs
from octavo.gateway.protocols.choices import ChoicesBody, ChoicesOperation
from octavo_api.v1 import request_pb2 as pb

_PART_TYPES = ("text", "image_url", "refusal")
_MAX_ECHOED_CHARS = 8 << 20


class ImageUrl(Body):
    kind = "part"

    url: str


class Part(Body):
    kind = "part"

    type: Literal["text", "image_url", "refusal"]
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> "Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type!r} takes just the field {self.type}")
        return self


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of parts")
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") not in _PART_TYPES:
            raise ValueError(f"parts must be of type 'text' or 'image_url', not {part['type']!r}")
    return content


class FunctionCall(Body):
    name: str
    arguments: str = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    kind = "message"

    role: str
    content: Annotated[Items[Part], BeforeValidator(_as_parts)] = []
    refusal: str = ""
    name: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""


class Function(Body):
    kind = "tool"

    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(Body):
    kind = "tool"

    type: Literal["function"]
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class ToolChoice(Body):
    type: Literal["function", "none", "auto", "required", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @property
    def is_required(self) -> bool:
        mode = self.allowed_tools.mode if self.allowed_tools else self.type
        return mode in ("function", "required")


def _as_tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class ChatBody(ChoicesBody, ConversationBody):
    kind = "chat"

    messages: Items[Message]
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: Items[FunctionTool] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: bool = False


class Chat(ChoicesOperation, ConversationOperation):
    schema: ClassVar[type[Body]] = ChatBody
    id_prefix = "chatcmpl-"
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self._has_logprobs = body.logprobs
        self._started: set[int] = set()
        request = self.request
        if body.top_logprobs and not body.logprobs:
            raise ApiError.invalid("top_logprobs", "needs logprobs")
        self.ask_for_logprobs(body, body.top_logprobs if body.logprobs else None)
        # As in vLLM, only a last message of the assistant's own is echoed.
        echoed = [it for it in body.messages[-1:] if body.echo and it.role == "assistant"]
        self._echo = "\n".join(part.text for it in echoed for part in it.content if part.text)
        if len(self._echo) * body.n > _MAX_ECHOED_CHARS:
            raise ApiError.invalid("echo", f"would repeat over {_MAX_ECHOED_CHARS} characters")
        if body.max_completion_tokens is not None:
            request.max_tokens = body.max_completion_tokens
            self.params["max_tokens"] = "max_completion_tokens"
        self.set_conversation(_conversation(body), body)

    def choice(self, delta: ChoiceDelta) -> Json | None:
        text, thought, reason = "", "", None
        calls: dict[int, Json] = defaultdict(lambda: {"function": {"arguments": ""}})
        for event in self.plan.read(delta):
            match event:
                case Text():
                    text += event.text
                case Reasoning():
                    thought += event.text
                case ToolCallStart():
                    calls[event.index] |= {"id": event.id, "type": "function"}
                    calls[event.index]["function"]["name"] = event.name
                case ToolCallArguments():
                    calls[event.index]["function"]["arguments"] += event.text
                case Finish():
                    reason = event.reason

        said: Json = {}
        if is_first := delta.index not in self._started:
            self._started.add(delta.index)
            said = {"role": "assistant", "content": None if calls else ""}
            text = self._echo + text
        if text:
            said["content"] = text
        if thought:
            # Some clients read one of these fields, and some the other.
            said["reasoning"] = said["reasoning_content"] = thought
        if calls:
            said["tool_calls"] = [
                call | {"index": index} if self.is_streamed else call
                for index, call in calls.items()
            ]

        key = "delta" if self.is_streamed else "message"
        choice: Json = {"index": delta.index, key: said, "logprobs": None, "finish_reason": reason}
        if self._has_logprobs:
            choice["logprobs"] = logprobs.for_chat(self.model, delta.tokens, self._format)
        if self._returns_ids:
            choice["token_ids"] = delta.tokens.ids.tolist()
            if is_first:
                choice["prompt_token_ids"] = delta.prompt.tokens.ids.tolist()
        return choice if said or reason or self._has_logprobs or self._returns_ids else None

    def _envelope(self, choices: list[Json], exchange: Exchange) -> Json:
        envelope = super()._envelope(choices, exchange)
        # vLLM's clients look for the prompt's ids here, and SGLang's look in the choice.
        if choices and "prompt_token_ids" in choices[0]:
            envelope["prompt_token_ids"] = choices[0]["prompt_token_ids"]
        if self._num_prompt_top is not None:
            tokens = exchange.prompts[0].tokens
            envelope["prompt_logprobs"] = logprobs.for_prompt(
                self.model, tokens, self._num_prompt_top
            )
        return envelope

    def _usage_json(self, exchange: Exchange) -> Json:
        details = {"reasoning_tokens": self.plan.num_reasoning_tokens}
        return super()._usage_json(exchange) | {"completion_tokens_details": details}


def _conversation(body: ChatBody) -> Conversation:
    if body.add_generation_prompt and body.continue_final_message:
        raise ApiError.invalid("add_generation_prompt", "cannot join continue_final_message")
    functions = [tool.function for tool in body.tools]
    return Conversation(
        [read_message(message, index) for index, message in enumerate(body.messages)],
        continues_last_message=body.continue_final_message,
        adds_generation_prompt=body.add_generation_prompt is not False,
        tools=[Tool(it.name, it.description, it.parameters, it.strict) for it in functions],
        callable_names=_callable_names(body.tool_choice),
        requires_call=body.tool_choice.is_required,
        allows_parallel_calls=body.parallel_tool_calls and not body.tool_choice.function,
        reasoning_effort=body.reasoning_effort or None,
    )


def _callable_names(choice: ToolChoice) -> list[str] | None:
    if (choice.type == "function") != (choice.function is not None):
        raise ApiError.invalid("tool_choice", "a function goes with the type function")
    if (choice.type == "allowed_tools") != (choice.allowed_tools is not None):
        raise ApiError.invalid("tool_choice", "allowed_tools goes with the type allowed_tools")
    if choice.allowed_tools:
        return [tool.function.name for tool in choice.allowed_tools.tools]
    if choice.function:
        return [choice.function.name]
    return [] if choice.type == "none" else None


def read_message(message: Message, index: int) -> pb.ChatMessage:
    param = f"messages[{index}].content"
    parts = [
        read_image(part.image_url.url, param) if part.image_url else part.text or part.refusal
        for part in message.content
    ]
    if message.refusal:
        parts.append(message.refusal)
    return pb.ChatMessage(
        role="system" if message.role == "developer" else message.role,
        **content_fields(parts),
        name=message.name,
        tool_calls=[
            pb.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
            for call in message.tool_calls
        ],
        tool_call_id=message.tool_call_id,
        reasoning=message.reasoning or message.reasoning_content,
    )
