"""Parses the JSON of a guide, within a limit on its nesting."""

from typing import Any

from gpu_worker.guided.errors import GuideError
from octavo_api import nested_json

MAX_DEPTH = 100


def read_json(text: str, name: str) -> Any:
    try:
        return nested_json.parse(text, MAX_DEPTH, allow_inf_nan=False)
    except ValueError as error:
        raise GuideError(f"{name} {error}") from None
