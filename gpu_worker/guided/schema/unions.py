"""Proves that no value matches two branches of a `oneOf`, which can then be read as `anyOf`.

llguidance has such a proof too, but it does not follow references, and pydantic and OpenAPI
generators write every branch as one.
"""

from collections.abc import Iterator
from typing import Any

from gpu_worker.guided.schema.keywords import (
    TYPES,
    Schema,
    checked,
    constraints,
    listed_values,
    required_names,
    types_of,
)
from gpu_worker.guided.schema.references import References

_SCALAR_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}


class Branch:
    """What is certain of every value that matches all the given schemas."""

    def __init__(self, schemas: list[Any], references: References) -> None:
        self._references = references
        self._parts = list(_conjuncts(schemas, references))
        self.types = set(TYPES).intersection(*map(types_of, self._parts))
        self.required = {name for part in self._parts for name in required_names(part)}
        # These are pairs of a type and a value, or None unless the branch lists only scalars.
        self.values: set[tuple[str, Any]] | None = None
        for values in filter(None, map(listed_values, self._parts)):
            if all(type(it) in _SCALAR_TYPES for it in values):
                self.values = {(_SCALAR_TYPES[type(it)], it) for it in values}
                self.types &= {name for name, _ in self.values}

    def property(self, name: str) -> "Branch":
        schemas = [checked(part, "properties", dict).get(name, True) for part in self._parts]
        return Branch(schemas, self._references)


def are_exclusive(branches: list[Branch], may_use_tag: bool = True) -> bool:
    for name in TYPES:
        rivals = [branch for branch in branches if name in branch.types]
        if len(rivals) < 2 or _list_different_values(rivals, name):
            continue
        if name != "object" or not may_use_tag:
            return False
        tags = set.intersection(*(branch.required for branch in rivals))
        if not any(are_exclusive([it.property(tag) for it in rivals], False) for tag in tags):
            return False
    return True


def _list_different_values(branches: list[Branch], type_name: str) -> bool:
    values = [it for branch in branches for it in branch.values or () if it[0] == type_name]
    return all(branch.values for branch in branches) and len(set(values)) == len(values)


def _conjuncts(schemas: list[Any], references: References) -> Iterator[Schema]:
    """Yields the constraints of the schemas, and of all they include by `$ref` and `allOf`."""
    pending, seen = list(schemas), set()
    while pending:
        if id(schema := pending.pop()) not in seen:
            seen.add(id(schema))
            yield (part := constraints(schema))
            pending += checked(part, "allOf", list)
            if "$ref" in part:
                pending.append(references.target(schema))
