"""Reads a structural tag: the structures that may stand in free text, and what triggers them."""

import re
from itertools import permutations
from typing import Any, NamedTuple

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.schema.reading import read_json

# JSON can spell a lone surrogate, but no output can contain one.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Structure(NamedTuple):
    trigger: str
    # This starts with the trigger.
    begin: str
    schema: Any
    end: str


def read_structural_tag(text: str) -> list[Structure]:
    tag = _fields(
        read_json(text, "the structural tag"), "the tag", "structures", "triggers", "type"
    )
    if tag.get("type", "structural_tag") != "structural_tag":
        raise GuideError("the tag's type must be 'structural_tag'")
    triggers = list(dict.fromkeys(_text(item, "a trigger") for item in _items(tag, "triggers")))
    if "" in triggers:
        raise GuideError("a trigger cannot be empty")
    for inner, outer in permutations(triggers, 2):
        if inner in outer:
            raise GuideError(cause(f"the trigger {outer!r} holds the trigger {inner!r}"))
    structures = [_structure(item, triggers) for item in _items(tag, "structures")]
    if unused := set(triggers) - {structure.trigger for structure in structures}:
        raise GuideError(cause(f"no structure begins with the trigger {min(unused)!r}"))
    return structures


def _structure(value: Any, triggers: list[str]) -> Structure:
    fields = _fields(value, "a structure", "begin", "schema", "end")
    begin, end = (_text(fields.get(name), f"a structure's {name}") for name in ("begin", "end"))
    trigger = next(filter(begin.startswith, triggers), None)
    if trigger is None:
        raise GuideError(cause(f"no trigger starts the begin {begin!r}"))
    return Structure(trigger, begin, fields.get("schema", {}), end)


def _fields(value: Any, name: str, *known: str) -> dict[str, Any]:
    """Returns an object's fields, and treats a null as an absent field."""
    if not isinstance(value, dict):
        raise GuideError(f"{name} must be an object")
    fields = {key: item for key, item in value.items() if item is not None}
    if unknown := fields.keys() - set(known):
        raise GuideError(cause(f"{name} takes {', '.join(known)}, and not {min(unknown)!r}"))
    return fields


def _items(tag: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(items := tag.get(name), list) or not items:
        raise GuideError(f"{name} must be a list of at least one")
    return items


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or _SURROGATE.search(value):
        raise GuideError(f"{name} must be Unicode text")
    return value
