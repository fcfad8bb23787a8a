"""The keywords of JSON Schema that constrain a value. Every other keyword is an annotation."""

from typing import Any

from gpu_worker.guided.errors import GuideError, cause

Schema = dict[str, Any]

TYPES = ("null", "boolean", "number", "string", "array", "object")
# These apply further schemas to the value itself, and not to its parts.
IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}

_FOR_EVERY_TYPE = {
    *("$ref", "$dynamicRef", "$recursiveRef", "type", "const", "enum"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_BY_TYPE = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems"),
        *("minItems", "maxItems", "contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_TYPE_OF_KEYWORD = {keyword: name for name, keywords in _BY_TYPE.items() for keyword in keywords}
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


def constraints(schema: Any) -> Schema:
    """Returns the keywords that can affect a value of the schema's types, in their order.

    A null stands for an absent keyword, as serialisers in Go and Java write it.
    """
    if isinstance(schema, bool):
        return {} if schema else {"not": True}
    if not isinstance(schema, dict):
        raise GuideError(cause(f"a schema must be an object or a boolean, not {schema!r}"))
    if schema.get("nullable") is True and schema.get("type"):
        # OpenAPI 3.0, and OpenAI's own SDK for zod, write this to add null to the types.
        schema = schema | {"type": [*as_list(schema["type"]), "null"]}
    types = types_of(schema)
    return {
        keyword: value
        for keyword, value in schema.items()
        if (keyword in _FOR_EVERY_TYPE or _TYPE_OF_KEYWORD.get(keyword) in types)
        and (value is not None or keyword == "const")
        # In draft 3, a boolean `required` speaks to the object that holds this property.
        and not (keyword == "required" and isinstance(value, bool))
    }


def types_of(schema: Schema) -> set[str]:
    """Returns the types that the `type` keyword allows, counting integers as numbers."""
    names = TYPES if schema.get("type") is None else as_list(schema["type"])
    for name in names:
        if name != "integer" and name not in TYPES:
            raise GuideError(cause(f"{name!r} is not a type of JSON Schema"))
    return {"number" if name == "integer" else name for name in names}


def listed_values(schema: Schema) -> list[Any] | None:
    """Returns the values that `const` or `enum` allows, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    return checked(schema, "enum", list) if "enum" in schema else None


def required_names(schema: Schema, keyword: str = "required") -> list[str]:
    names: list[str] = checked(schema, keyword, list)
    if not all(isinstance(name, str) for name in names):
        raise GuideError(cause(f"{keyword!r} must list the names of properties"))
    return names


def checked(schema: Schema, keyword: str, kind: type) -> Any:
    """Returns a keyword's value, or an empty one if it is absent."""
    if not isinstance(value := schema.get(keyword, kind()), kind):
        raise GuideError(cause(f"{keyword!r} must be {_JSON_NAMES[kind]}, not {value!r}"))
    return value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def unsupported(what: str) -> GuideError:
    return GuideError(cause(f"{what} is not supported, because a grammar cannot enforce it"))
