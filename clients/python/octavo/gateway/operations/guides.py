"""Turns `response_format` and `structured_outputs` into a guide for structured output."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from octavo.gateway.errors import ApiError
from octavo.gateway.operations.schemas import Body, Items, Json
from octavo_api.v1 import request_pb2 as pb

# This matches the usual names of special tokens. It leaves out surrogates, which JSON can spell but
# no token holds.
_TOKEN_NAME = re.compile(r"<[^<>\ud800-\udfff]+>|\[[^\[\]\ud800-\udfff]+\]")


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


class Constraints(Body):
    """The fields with which completions and chats ask for structured output."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None


def format_guide(body: Constraints) -> pb.Guide | None:
    guides = [*_of_response_format(body), *_of_structured_outputs(body)]
    if len(guides) > 1:
        raise ApiError.invalid("structured_outputs", "give one constraint, or a response_format")
    return guides[0] if guides else None


def guide_param(body: Constraints) -> str:
    return "structured_outputs" if body.structured_outputs else "response_format"


def tag_markers(body: Constraints) -> list[str]:
    """Returns the parts of a structural tag that may be special tokens.

    The output text must show those tokens, or the client could not parse it.
    """
    tags = (
        body.response_format,
        body.structured_outputs and body.structured_outputs.structural_tag,
    )
    texts = (it.begin + it.end for tag in tags if tag for it in tag.structures)
    return list(dict.fromkeys(name for text in texts for name in _TOKEN_NAME.findall(text)))


def _of_response_format(body: Constraints) -> list[pb.Guide]:
    wanted = body.response_format
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError.invalid("response_format.json_schema", "goes with the type json_schema")
    if wanted and wanted.type == "structural_tag":
        return [pb.Guide(structural_tag=_tag_text(wanted))]
    if wanted and (wanted.structures or wanted.triggers):
        problem = "structures and triggers go with the type structural_tag"
        raise ApiError.invalid("response_format", problem)
    if not wanted or wanted.type == "text":
        return []
    schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
    return [pb.Guide(json_schema=json.dumps(schema))]


def _of_structured_outputs(body: Constraints) -> list[pb.Guide]:
    if not (wanted := body.structured_outputs):
        return []
    schema = wanted.json_schema
    kinds: list[tuple[str, Any]] = [
        ("json_schema", json.dumps(schema) if isinstance(schema, dict) else schema),
        ("json_schema", '{"type": "object"}' if wanted.json_object else None),
        ("regex", wanted.regex),
        ("ebnf", wanted.grammar),
        ("choices", None if wanted.choice is None else pb.Choices(values=wanted.choice)),
        ("structural_tag", wanted.structural_tag and _tag_text(wanted.structural_tag)),
    ]
    return [pb.Guide(**{kind: value}) for kind, value in kinds if value is not None]


def _tag_text(tag: ResponseFormat | StructuralTag) -> str:
    structures = [
        {"begin": it.begin, "schema": it.definition, "end": it.end} for it in tag.structures
    ]
    return json.dumps({"structures": structures, "triggers": tag.triggers})
