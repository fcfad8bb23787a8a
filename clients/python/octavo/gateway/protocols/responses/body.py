"""The body of a request to /v1/responses, and its translation into a conversation."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, TypeAdapter

from octavo.client.media import content_fields
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.conversation import Conversation, ConversationBody, read_image
from octavo.gateway.operations.reply_plan import Tool
from octavo.gateway.operations.schemas import BY_TYPE, OR_TEXT, Body, Int32, Items, Json, ToolName
from octavo_api.v1 import request_pb2 as pb

# Chat templates know only functions, so a custom tool is a function with this one parameter.
CUSTOM_PARAMETER = "input"

_Id = Annotated[str, Field(max_length=256)]


class TextPart(Body):
    kind = "part"

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Body):
    kind = "part"

    type: Literal["input_image"]
    image_url: str


_Parts = Annotated[Items[Annotated[TextPart | RefusalPart | ImagePart, BY_TYPE]], OR_TEXT]


class MessageItem(Body):
    kind = "message"

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts = []


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[TextPart] = []
    summary: Items[TextPart] = []


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    # A function's call has the first of these, and a custom tool's has the second.
    arguments: str = ""
    input: str = ""


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Parts


class ItemReference(Body):
    type: Literal["item_reference"]
    id: _Id


_Item = MessageItem | ReasoningItem | CallItem | ResultItem
_OUTPUT_ITEM: TypeAdapter[_Item] = TypeAdapter(Annotated[_Item, BY_TYPE])


class FunctionTool(Body):
    kind = "tool"

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    kind = "tool"

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat(type="text")


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, BY_TYPE]]


class WebSearch(Body):
    type: Literal["web_search"]
    external_web_access: bool = True


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class ToolMode(Body):
    type: Literal["none", "auto", "required"]


class TextFormat(Body):
    kind = "constraint"

    type: Literal["text", "json_object", "json_schema"]
    definition: Json = Field(default={"type": "object"}, alias="schema")
    name: str = "response"
    strict: bool | None = None


class TextConfig(Body):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Body):
    effort: str | None = None


def _as_items(value: Any) -> Any:
    if isinstance(value, str):
        return [{"type": "message", "role": "user", "content": value}]
    return value


class ResponsesBody(ConversationBody):
    kind = "responses"

    input: Annotated[
        Items[Annotated[_Item | ItemReference, BY_TYPE]], BeforeValidator(_as_items)
    ] = []
    instructions: str | None = None
    previous_response_id: _Id | None = None
    max_tokens: Int32 | None = Field(None, alias="max_output_tokens")
    tools: Items[Annotated[FunctionTool | CustomTool | Namespace | WebSearch, BY_TYPE]] = []
    tool_choice: Annotated[
        Annotated[ToolMode | NamedTool | AllowedTools, BY_TYPE],
        BeforeValidator(lambda it: {"type": it} if isinstance(it, str) else it),
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = []
    metadata: Annotated[dict[str, str], Field(max_length=64)] = {}
    store: bool = True
    background: bool = False


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str
    is_custom: bool


class Toolbox:
    """The request's tools as the functions that the model is shown, and the way back."""

    def __init__(self, body: ResponsesBody) -> None:
        self.tools: list[Tool] = []
        self.callees: dict[str, Callee] = {}
        self.ignored_fields: dict[str, None] = {}
        for index, tool in enumerate(body.tools):
            if isinstance(tool, Namespace):
                for inner in tool.tools:
                    self._add(inner, tool.name)
            elif not isinstance(tool, WebSearch):
                self._add(tool, "")
            elif tool.external_web_access:
                problem = "web_search is not supported; tools run in the client"
                raise ApiError.invalid(f"tools[{index}]", problem)
            else:
                # Codex always offers this search of OpenAI's cached pages, of which we have none.
                self.ignored_fields["tools[].web_search"] = None

    def _add(self, tool: FunctionTool | CustomTool, namespace: str) -> None:
        name = _function_name(tool.name, namespace)
        self.callees[name] = Callee(tool.name, namespace, isinstance(tool, CustomTool))
        if isinstance(tool, FunctionTool):
            self.tools.append(Tool(name, tool.description, tool.parameters, tool.strict))
            return
        text: Json = {"type": "string", "description": "The tool's input, as free text."}
        if tool.format.type == "grammar" and tool.format.syntax == "regex":
            text["pattern"] = f"^(?:{tool.format.definition})$"
        elif tool.format.type == "grammar":
            text["description"] = f"Text in this Lark grammar:\n{tool.format.definition}"
            self.ignored_fields["tools[].format"] = None
        parameters = {
            "type": "object",
            "properties": {CUSTOM_PARAMETER: text},
            "required": [CUSTOM_PARAMETER],
            "additionalProperties": False,
        }
        self.tools.append(
            Tool(name, tool.description, parameters, strict="pattern" in text or None)
        )


def conversation_without_messages(body: ResponsesBody, tools: list[Tool]) -> Conversation:
    choice = body.tool_choice
    mode: str
    named: list[NamedTool] | None
    if isinstance(choice, NamedTool):
        mode, named = "required", [choice]
    elif isinstance(choice, AllowedTools):
        mode, named = choice.mode, choice.tools
    else:
        mode, named = choice.type, [] if choice.type == "none" else None
    return Conversation(
        [],
        tools=tools,
        callable_names=None
        if named is None
        else [_function_name(it.name, it.namespace) for it in named],
        requires_call=mode == "required",
        allows_parallel_calls=body.parallel_tool_calls and not isinstance(choice, NamedTool),
        reasoning_effort=body.reasoning.effort,
    )


def read_input(body: ResponsesBody) -> Iterator[pb.ChatMessage | str]:
    """Yields a message for each item, or the id of a stored item that it refers to."""
    for index, item in enumerate(body.input):
        yield item.id if isinstance(item, ItemReference) else _message(item, f"input[{index}]")


def read_output_item(item: Json) -> pb.ChatMessage:
    """No application has checked a stored output, so it may not spell control tokens."""
    message = _message(_OUTPUT_ITEM.validate_python(item), "output")
    message.is_untrusted = True
    return message


def echoed_fields(body: ResponsesBody) -> Json:
    """Returns the fields of a request that its response repeats."""
    choice, wanted = body.tool_choice, body.text.format
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_tokens,
        "tools": [_echo(tool) for tool in body.tools if not isinstance(tool, WebSearch)],
        "tool_choice": choice.type if isinstance(choice, ToolMode) else _echo(choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {
            "format": _echo(wanted) if wanted.type == "json_schema" else {"type": wanted.type}
        },
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "metadata": body.metadata,
        "background": body.background,
        "truncation": "disabled",
    }


def _echo(value: Body) -> Json:
    return value.model_dump(by_alias=True, exclude_none=True)


def _function_name(name: str, namespace: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _message(item: _Item, param: str) -> pb.ChatMessage:
    if isinstance(item, ReasoningItem):
        thought = "\n".join(part.text for part in item.content or item.summary)
        return pb.ChatMessage(role="assistant", reasoning=thought)
    if isinstance(item, CallItem):
        arguments = item.arguments
        if item.type == "custom_tool_call":
            arguments = json.dumps({CUSTOM_PARAMETER: item.input}, ensure_ascii=False)
        name = _function_name(item.name, item.namespace)
        call = pb.ToolCall(id=item.call_id, name=name, arguments=arguments)
        return pb.ChatMessage(role="assistant", tool_calls=[call])
    content = content_fields(
        read_image(part.image_url, param) if isinstance(part, ImagePart) else part.text
        for part in (item.output if isinstance(item, ResultItem) else item.content)
    )
    if isinstance(item, ResultItem):
        return pb.ChatMessage(role="tool", tool_call_id=item.call_id, **content)
    return pb.ChatMessage(role="system" if item.role == "developer" else item.role, **content)
