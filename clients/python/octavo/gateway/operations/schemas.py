"""The bodies of requests. The scheduler checks the ranges of their values."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

MAX_CHOICES = 2048
_MAX_ITEMS = 4096
_PART_TYPES = ("text", "image_url", "refusal")

T = TypeVar("T")

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Items = Annotated[list[T], Field(fail_fast=True, max_length=_MAX_ITEMS)]


class Body(BaseModel):
    """An object in a request. Make one with `validation.validate`."""

    # This is the object's key in ANSWER_CHANGING_FIELDS.
    kind: ClassVar[str] = "other"
    # Whether a client may send the object as a string of JSON.
    may_be_text: ClassVar[bool] = False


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


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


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

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    kind = "tool"

    type: Literal["function"]
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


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


class JsonSchema(Body):
    kind = "constraint"

    definition: Json = Field({}, alias="schema")
    # OpenAI's SDKs always send these. Every schema is enforced strictly.
    name: Any = None
    strict: Any = None


class Structure(Body):
    kind = "constraint"

    begin: str
    definition: Json | bool = Field({}, alias="schema")
    end: str


class StructuralTag(Body):
    kind, may_be_text = "constraint", True

    type: Literal["structural_tag"] = "structural_tag"
    structures: Items[Structure] = []
    triggers: Items[str] = []


class ResponseFormat(Body):
    kind = "constraint"

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    structures: Items[Structure] = []
    triggers: Items[str] = []
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    kind = "constraint"

    json_schema: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: StructuralTag | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Common(Body):
    """The fields that completions and chats share."""

    model: str = ""
    max_tokens: Int32 | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Json = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[Items[str], BeforeValidator(_as_list)] = []
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    top_k: Int32 = 0
    min_p: float = 0.0
    min_tokens: Int32 = 0
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    stop_token_ids: Items[Int32] = []
    return_token_ids: bool = False
    priority: Int32 = 0
    cache_salt: str = ""
    structured_outputs: StructuredOutputs | None = None


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(Common):
    kind = "completion"

    prompt: Any
    echo: bool = False
    logprobs: Annotated[Int32 | None, BeforeValidator(_false_as_none)] = None


class ChatBody(Common):
    kind = "chat"

    messages: Items[Message]
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: Items[Tool] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
