"""Reads a JSON schema, and refuses by name what llguidance would pass over in silence."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any, NoReturn

from gpu_worker.guided.errors import GuideError, cause

MAX_SCHEMA_DEPTH = 100
_TOO_DEEP = f"is nested more than {MAX_SCHEMA_DEPTH} levels deep"
# llguidance holds numbers as doubles.
_MAX_EXACT_INTEGER = 1 << 53

_NAMED_SCHEMAS = {"$defs", "definitions", "properties", "patternProperties"}
_SCHEMAS = {"additionalItems", "additionalProperties", "items", "prefixItems"}
_COMBINATIONS = {"allOf", "anyOf", "oneOf"}
_CONSTRAINTS = {
    *("$ref", "type", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$comment", "title", "description", "default"),
    *("example", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
}
_KEYWORDS = _NAMED_SCHEMAS | _SCHEMAS | _COMBINATIONS | _CONSTRAINTS | _ANNOTATIONS
_FORMATS = (
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
)


def read_schema(text: str) -> dict[str, Any]:
    return checked_schema(read_json(text, "the schema"))


def read_json(text: str, name: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise GuideError(f"{name} {_TOO_DEEP}") from None
    except ValueError as error:
        raise GuideError(f"{name} is not JSON: {error}") from None


def checked_schema(schema: Any) -> dict[str, Any]:
    if sum(1 for _ in _levels(schema)) > MAX_SCHEMA_DEPTH:
        raise GuideError(f"the schema {_TOO_DEEP}")
    if isinstance(schema, bool):
        return {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise GuideError("the schema must be an object or a boolean")
    _check(schema)
    return schema


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _levels(value: Any) -> Iterator[list[Any]]:
    """The values inside `value`, one depth at a time."""
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
        yield level


def _check(schema: Any) -> None:
    """llguidance itself refuses a keyword whose value has the wrong type."""
    if not isinstance(schema, dict):
        return
    # Under an old draft, llguidance would ignore the keywords of newer ones.
    schema.pop("$schema", None)
    for keyword, value in schema.items():
        if problem := _problem(keyword, value):
            raise GuideError(cause(problem))
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for child in value.values():
                _check(child)
        elif keyword in _SCHEMAS or keyword in _COMBINATIONS:
            for child in value if isinstance(value, list) else [value]:
                _check(child)


def _problem(keyword: str, value: Any) -> str | None:
    is_extension = keyword.startswith("x-") and keyword != "x-guidance"
    if keyword not in _KEYWORDS and not is_extension:
        return f"the schema keyword {keyword!r} is not supported"
    if keyword == "format" and value not in _FORMATS:
        return f"the format {value!r} is not supported"
    if keyword == "$ref" and not str(value).startswith("#"):
        return f"a $ref must point into the schema itself, with #, unlike {value!r}"
    if keyword in ("const", "enum"):
        for item in chain.from_iterable(_levels([value])):
            if isinstance(item, int) and abs(item) > _MAX_EXACT_INTEGER:
                return f"{keyword} cannot hold an integer beyond 2^53, such as {item}"
    return None
