"""Parses the JSON of a guide, within a limit on its nesting."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from gpu_worker.guided.errors import GuideError

MAX_DEPTH = 100


def read_json(text: str, name: str) -> Any:
    too_deep = GuideError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise GuideError(f"{name} is not JSON: {error}") from None
    if sum(1 for _ in levels(value)) > MAX_DEPTH:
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
