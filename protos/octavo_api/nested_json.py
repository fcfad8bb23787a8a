"""Parses JSON that a request carries as text, within a limit on its nesting."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn


def parse(text: str, max_depth: int, allow_inf_nan: bool = True) -> Any:
    """Raises ValueError if the text cannot be used. The message is to follow the text's name."""
    too_deep = ValueError(f"is nested more than {max_depth} levels deep")
    try:
        value = json.loads(text, parse_constant=None if allow_inf_nan else _refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if any(depth > max_depth for depth, _ in enumerate(levels(value), 1)):
        raise too_deep
    return value


def levels(value: Any) -> Iterator[list[Any]]:
    """Yields the values inside `value`, one depth at a time."""
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
        yield level


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
