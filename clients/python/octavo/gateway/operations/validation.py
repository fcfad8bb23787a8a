"""Checks a request's values against its schema, and finds the fields that can be ignored."""

import json
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from octavo.gateway.errors import ApiError
from octavo.gateway.operations.schemas import Body
from octavo.openai_api.fields import ANSWER_CHANGING_FIELDS, FieldPolicy, safe_name

# Looking for a near miss of a name costs far more than parsing it does.
MAX_UNKNOWN_NAMES = 64
_MAX_LISTED_PROBLEMS = 24
_MAX_TAG_CHARS = 64

B = TypeVar("B", bound=Body)
_Path = tuple[str | int, ...]
_Schemas = tuple[type[Body], ...]


def validate(schema: type[B], values: Any) -> tuple[B, list[str]]:
    """Returns the body and the paths of its ignored fields. One error names every problem."""
    if not isinstance(values, dict):
        raise ApiError.invalid("body", "must be an object")
    field_filter = _FieldFilter()
    readable = field_filter.filter((schema,), values, ())
    problems = dict(field_filter.refused)
    try:
        body = schema.model_validate(readable)
    except ValidationError as error:
        for entry in error.errors(include_url=False, include_input=False)[:_MAX_LISTED_PROBLEMS]:
            path = field_filter.without_tags(entry["loc"])
            problems.setdefault(_spell(path), _describe(entry))
    if problems:
        listed = list(problems.items())[:_MAX_LISTED_PROBLEMS]
        refusal = ApiError.invalid_fields(dict(listed), len(problems) - len(listed))
        refusal.refused_fields = list(field_filter.refused)[:_MAX_LISTED_PROBLEMS]
        raise refusal
    return body, list(field_filter.ignored)


def _describe(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    if error["type"] in ("model_type", "model_attributes_type"):
        return "must be an object"
    if error["type"] == "union_tag_invalid":
        tag, supported = str(context["tag"])[:_MAX_TAG_CHARS], context["expected_tags"]
        return f"the type {tag!r} is not supported; use {supported}"
    if error["type"] == "union_tag_not_found":
        return "needs a type"
    return str(context.get("error") or error["msg"]).replace("Input should", "must")


class _FieldFilter:
    """Removes nulls, which stand for absent fields, and the fields that no schema reads."""

    def __init__(self) -> None:
        self.refused: dict[str, str] = {}
        self.ignored: dict[str, None] = {}
        self._intended_names: dict[tuple[type[Body], str], str | None] = {}
        self._tags: dict[_Path, str] = {}

    def filter(self, schemas: _Schemas, value: Any, path: _Path) -> Any:
        """Returns the readable fields. A value of the wrong type is left for pydantic to refuse."""
        if schemas[0].may_be_text and isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, list) and not isinstance(path[-1], int):
            return [
                self.filter(schemas, item, (*path, index)) if isinstance(item, dict) else item
                for index, item in enumerate(value)
            ]
        if not isinstance(value, dict):
            return value
        schema, readable = schemas[0], {}
        if len(schemas) > 1:
            tag = value.get("type") or _default_tag(schema)
            if not (isinstance(tag, str) and tag in _members_of(schemas)):
                return value
            schema = _members_of(schemas)[tag]
            readable["type"] = self._tags[path] = tag
        fields = _fields_of(schema)
        for name, inner in value.items():
            if inner is None:
                continue
            if name not in fields:
                self._judge(schema, name, value, path)
            elif nested := fields[name]:
                readable[name] = self.filter(nested, inner, (*path, name))
            else:
                readable[name] = inner
        return readable

    def without_tags(self, location: _Path) -> _Path:
        """Removes the types that pydantic puts in an error's location, after each union."""
        path: _Path = ()
        tag = None
        # A tag is never last, although a field of the same name may be.
        for part in location[:-1]:
            if part == tag:
                tag = None
            else:
                path = (*path, part)
                tag = self._tags.get(path)
        return (*path, *location[-1:])

    def _judge(self, schema: type[Body], name: str, siblings: dict[str, Any], path: _Path) -> None:
        policy, names = _policy_of(schema), self._intended_names
        if (schema, name) not in names:
            if len(names) == MAX_UNKNOWN_NAMES:
                raise ApiError.invalid("body", f"has over {MAX_UNKNOWN_NAMES} unknown fields")
            names[schema, name] = policy.intended_name(name)
        path = (*path, safe_name(name))
        if objection := policy.objection(names[schema, name], name, siblings):
            self.refused[_spell(path)] = objection
        else:
            self.ignored[_spell(path, has_indexes=False)] = None


@cache
def _fields_of(schema: type[Body]) -> dict[str, _Schemas]:
    """Maps each field's name in JSON to the schemas of the objects that it can hold."""
    fields = schema.model_fields.items()
    return {field.alias or name: _nested_schemas(field.annotation) for name, field in fields}


def _nested_schemas(annotation: Any) -> _Schemas:
    if (
        get_origin(annotation) is None
        and isinstance(annotation, type)
        and issubclass(annotation, Body)
    ):
        return (annotation,)
    return tuple(schema for inner in get_args(annotation) for schema in _nested_schemas(inner))


@cache
def _members_of(schemas: _Schemas) -> dict[str, type[Body]]:
    """Maps each value of the field `type` to the schema that has it."""
    return {tag: it for it in schemas for tag in get_args(it.model_fields["type"].annotation)}


def _default_tag(schema: type[Body]) -> str | None:
    field = schema.model_fields["type"]
    return None if field.is_required() else field.default


@cache
def _policy_of(schema: type[Body]) -> FieldPolicy:
    effects = ANSWER_CHANGING_FIELDS[schema.kind]
    return FieldPolicy(effects, _fields_of(schema), is_closed=schema.kind == "constraint")


def _spell(path: _Path, has_indexes: bool = True) -> str:
    parts = (
        f".{part}" if isinstance(part, str) else f"[{part if has_indexes else ''}]" for part in path
    )
    return "".join(parts).removeprefix(".")
