"""Gives a tool's arguments the types that its schema declares."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

# This maps each parameter of a tool to its JSON types. One that may be anything has no entry.
ParameterTypes = Mapping[str, frozenset[str]]

STRING = frozenset({"string"})
_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MAX_PYTHON_LITERAL_CHARS = 1 << 16
# A parameter's types are looked for through this many levels of references and combinations.
_MAX_SCHEMA_DEPTH = 32


def parameter_types(schema: Mapping[str, Any]) -> ParameterTypes:
    """Visits each subschema once, since references can make a small schema expand without end."""
    known: dict[int, frozenset[str]] = {}

    def types_of(part: Any, depth: int) -> frozenset[str]:
        if not isinstance(part, dict) or depth > _MAX_SCHEMA_DEPTH:
            return frozenset()
        if id(part) not in known:
            own = known[id(part)] = frozenset(_own_types(part))
            known[id(part)] = own.union(*(types_of(it, depth + 1) for it in _inner(part, schema)))
        return known[id(part)]

    types: dict[str, frozenset[str]] = {}
    parts, seen = [schema], {id(schema)}
    for part in parts:
        for inner in _inner(part, schema):
            if id(inner) not in seen:
                seen.add(id(inner))
                parts.append(inner)
        if isinstance(properties := part.get("properties"), dict):
            for name, inner in properties.items():
                if found := types_of(inner, 0):
                    types[name] = types.get(name, frozenset()) | found
    return types


def typed_json(text: str, types: frozenset[str] | None) -> str:
    """Returns, as JSON, the value of one of these types that a text spells, or else the text."""
    if types != STRING:
        try:
            value, written = _read_value(text.strip())
            if isinstance(value, float) and value.is_integer() and "integer" in (types or ()):
                value, written = int(value), str(int(value))
            name = _TYPE_NAMES.get(type(value))
            is_allowed = not types or name in types or (name == "integer" and "number" in types)
            if is_allowed and name != "string":
                return written
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
    return dumps(text)


def dumps(value: Any) -> str:
    """Raises ValueError for what no client could read: NaN, or half of a surrogate pair."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()
    return text


def _read_value(text: str) -> tuple[Any, str]:
    """Returns a value and its JSON. Some templates, and so their models, write Python's syntax."""
    written = _PYTHON_CONSTANTS.get(text, text)
    try:
        # NaN and Infinity are no JSON, and `int` refuses them.
        return json.loads(written, parse_constant=int), written
    except ValueError:
        if not text.startswith(("[", "{")) or len(text) > _MAX_PYTHON_LITERAL_CHARS:
            raise
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text)
    return value, dumps(value)


def _inner(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the schemas that this one refers to or combines."""
    found = [_target(schema.get("$ref"), root)]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := schema.get(keyword), list):
            found += options
    return [it for it in found if isinstance(it, dict)]


def _target(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for key in reference.split("/", _MAX_SCHEMA_DEPTH)[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _own_types(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type")
    names = declared[: len(_TYPE_NAMES)] if isinstance(declared, list) else [declared]
    if not declared:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        listed = values if isinstance(values, list) else []
        names = [_TYPE_NAMES.get(kind) for kind in set(map(type, listed))]
        names += ["object" if "properties" in schema else "array" if "items" in schema else None]
    if schema.get("nullable") is True:
        names.append("null")
    return [name for name in names if isinstance(name, str) and name in _TYPE_NAMES.values()]
