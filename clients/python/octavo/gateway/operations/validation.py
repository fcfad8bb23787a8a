"""Checks a request's values against its schema, and finds the fields that can be ignored."""

import json
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from octavo.gateway.errors import ApiError
from octavo.gateway.operations.schemas import Body
from octavo.openai_api.fields import ANSWER_CHANGING_FIELDS, FieldPolicy, safe_name

# Looking for a near miss of a name costs far more than parsing it does.
MAX_UNKNOWN_NAMES = 64
_MAX_LISTED_PROBLEMS = 24

B = TypeVar("B", bound=Body)
_Path = tuple[str | int, ...]


def validate(schema: type[B], values: Any) -> tuple[B, list[str]]:
    """Returns the body and the paths of its ignored fields. One error names every problem."""
    if not isinstance(values, dict):
        raise ApiError.invalid("body", "must be an object")
    field_filter = _FieldFilter()
    readable = field_filter.filter(schema, values, ())
    problems = dict(field_filter.refused)
    try:
        body = schema.model_validate(readable)
    except ValidationError as error:
        for entry in error.errors(include_url=False, include_input=False)[:_MAX_LISTED_PROBLEMS]:
            problem = str(entry.get("ctx", {}).get("error") or entry["msg"])
            if entry["type"] == "model_type":
                problem = "must be an object"
            problems.setdefault(_spell(entry["loc"]), problem.replace("Input should", "must"))
    if problems:
        listed = list(problems.items())[:_MAX_LISTED_PROBLEMS]
        refusal = ApiError.invalid_fields(dict(listed), len(problems) - len(listed))
        refusal.refused_fields = list(field_filter.refused)[:_MAX_LISTED_PROBLEMS]
        raise refusal
    return body, list(field_filter.ignored)


class _FieldFilter:
    """Removes nulls, which stand for absent fields, and the fields that no schema reads."""

    def __init__(self) -> None:
        self.refused: dict[str, str] = {}
        self.ignored: dict[str, None] = {}
        self._intended_names: dict[tuple[type[Body], str], str | None] = {}

    def filter(self, schema: type[Body], value: Any, path: _Path) -> Any:
        """Returns the readable fields. A value of the wrong type is left for pydantic to refuse."""
        if schema.may_be_text and isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, list) and not isinstance(path[-1], int):
            return [
                self.filter(schema, item, (*path, index)) if isinstance(item, dict) else item
                for index, item in enumerate(value)
            ]
        if not isinstance(value, dict):
            return value
        fields, readable = _fields_of(schema), {}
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
def _fields_of(schema: type[Body]) -> dict[str, type[Body] | None]:
    """Maps each field's name in JSON to the schema of the objects that it holds, if it has one."""
    fields = schema.model_fields.items()
    return {field.alias or name: _nested_schema(field.annotation) for name, field in fields}


def _nested_schema(annotation: Any) -> type[Body] | None:
    if (
        get_origin(annotation) is None
        and isinstance(annotation, type)
        and issubclass(annotation, Body)
    ):
        return annotation
    return next(filter(None, map(_nested_schema, get_args(annotation))), None)


@cache
def _policy_of(schema: type[Body]) -> FieldPolicy:
    effects = ANSWER_CHANGING_FIELDS[schema.kind]
    return FieldPolicy(effects, _fields_of(schema), is_closed=schema.kind == "constraint")


def _spell(path: _Path, has_indexes: bool = True) -> str:
    parts = (
        f".{part}" if isinstance(part, str) else f"[{part if has_indexes else ''}]" for part in path
    )
    return "".join(parts).removeprefix(".")
