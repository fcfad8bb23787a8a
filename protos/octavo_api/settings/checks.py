"""Checks a setting's value with pydantic, against its annotation and the rules in `setting`."""

import re
from collections.abc import Mapping
from dataclasses import Field as Setting
from functools import cache, partial
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list of text",
}


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty or have an empty item")
    return text


_Text = Annotated[str, AfterValidator(_not_blank)]


def checked(setting: Setting[Any], kind: type, value: Any, is_text: bool) -> Any:
    """Returns the value as its kind, or raises a ValueError that says what it must be.

    Only text, which is all that a variable can hold, is converted to another type.
    """
    # pydantic would read "8.000" as 8, where its writer may have meant 8000.
    converts = is_text and not (kind is int and "." in value)
    try:
        return _adapter(setting, kind).validate_python(value, strict=not converts)
    except ValidationError as failure:
        error = failure.errors()[0]
    if error["type"] == "value_error":
        raise ValueError(error["ctx"]["error"])
    # pydantic reports an integer that is too large for a float as one of the wrong type.
    is_huge = kind is float and type(value) is int
    if error["type"] in ("greater_than_equal", "less_than_equal") or is_huge:
        low, high = setting.metadata["range"]
        raise ValueError(f"must be from {low} to {high}, not {value}")
    raise ValueError(f"must be {_KIND_NAMES[kind]}, not {value!r}")


@cache
def _adapter(setting: Setting[Any], kind: type) -> TypeAdapter[Any]:
    rules = setting.metadata
    annotation: Any = list[_Text] if kind is list else kind
    if "range" in rules:
        annotation = Annotated[annotation, Field(ge=rules["range"][0], le=rules["range"][1])]
    if "pattern" in rules:
        annotation = Annotated[annotation, AfterValidator(partial(_matching, rules))]
    elif kind is str:
        annotation = _Text
    return TypeAdapter(annotation)


def _matching(rules: Mapping[str, Any], value: object) -> object:
    if not re.fullmatch(rules["pattern"], str(value)):
        choices = rules["pattern"].replace("[0-9]+", "N").replace("|", ", ")
        raise ValueError(f"must be {rules.get('hint', f'one of {choices}')}, not {value!r}")
    return value
