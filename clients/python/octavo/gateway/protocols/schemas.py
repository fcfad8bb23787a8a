"""The bodies of requests. The scheduler checks the ranges of their values."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from octavo.gateway.errors import ApiError

MAX_CHOICES = 2048
_MAX_ITEMS = 4096

T = TypeVar("T")
B = TypeVar("B", bound="Body")

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Items = Annotated[list[T], Field(fail_fast=True, max_length=_MAX_ITEMS)]


class Body(BaseModel):
    """A null is an absent field, and an unknown field is refused."""

    # Accepted and dropped, since they could not change an answer.
    passed_over: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("must be an object")
        known = cls.__pydantic_fields__
        given = {k: v for k, v in values.items() if v is not None and k not in cls.passed_over}
        for name in given:
            if name not in known and all(field.alias != name for field in known.values()):
                raise _UnknownField(name)
        return given


class _UnknownField(ValueError):
    pass


class ImageUrl(Body):
    url: str
    detail: Literal["auto"] = "auto"


class Part(Body):
    passed_over = frozenset({"cache_control"})

    type: Literal["text", "image_url"]
    text: str = ""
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
        if isinstance(part, dict) and part.get("type", "text") not in ("text", "image_url"):
            raise ValueError(f"parts must be of type 'text' or 'image_url', not {part['type']!r}")
    return content


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class FunctionCall(Body):
    passed_over = frozenset({"parsed_arguments"})

    name: str
    arguments: str = ""


class ToolCall(Body):
    passed_over = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    # Clients send an answer's message back as they got it.
    passed_over = frozenset({"annotations", "parsed", "refusal"})

    role: str
    content: Annotated[Items[Part], BeforeValidator(_as_parts)] = []
    name: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class ToolChoice(Body):
    type: Literal["function", "none", "auto", "required"]
    function: Function | None = None

    @property
    def is_required(self) -> bool:
        return self.type in ("function", "required")


def _as_tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class JsonSchema(Body):
    # Every schema is held to strictly.
    passed_over = frozenset({"name", "description", "strict"})

    definition: Json = Field({}, alias="schema")


class Structure(Body):
    begin: str
    definition: Json | bool = Field({}, alias="schema")
    end: str


class StructuralTag(Body):
    type: Literal["structural_tag"] = "structural_tag"
    structures: Items[Structure] = []
    triggers: Items[str] = []


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    structures: Items[Structure] = []
    triggers: Items[str] = []
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_schema: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: Annotated[StructuralTag | None, BeforeValidator(_parsed)] = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Common(Body):
    # Labels for OpenAI's own records and routing.
    passed_over = frozenset(
        {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
    )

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
    skip_special_tokens: Literal[True] = True


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(Common):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[Int32 | None, BeforeValidator(_false_as_none)] = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatBody(Common):
    messages: Items[Message]
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: Items[Tool] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    store: Literal[False] = False
    modalities: Items[Literal["text"]] = []

    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


def validate(kind: type[B], values: Any) -> B:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    place, cause = list(first["loc"]), first.get("ctx", {}).get("error")
    problem = str(cause or first["msg"]).replace("Input should", "must")
    if isinstance(cause, _UnknownField):
        place, problem = [*place, str(cause)[:100]], "this field is not supported"
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    raise ApiError.invalid(path.removeprefix(".") or "body", problem)
