"""Finds what each `$ref` of a schema points to. Nothing outside the schema is ever fetched."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.schema.keywords import Schema, checked

_HOLD_DATA = {"const", "enum", "default", "example", "examples"}
_HOLD_NAMED_SCHEMAS = {"$defs", "definitions", "properties", "patternProperties"}


class _Resource(NamedTuple):
    """The whole schema, or a part of it that has a URI of its own."""

    uri: str
    schema: Any


class References:
    def __init__(self, root: Any) -> None:
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._id_keyword = "id" if "draft-04" in draft or "draft-03" in draft else "$id"
        self._root = _Resource("", root)
        # This maps the id() of each subschema with a `$ref` to the resource that contains it.
        self._resources: dict[int, _Resource] = {}
        # This maps a URI and an anchor, which may be empty, to a subschema.
        self._named: dict[tuple[str, str], Any] = {}
        self._index(root, self._root)

    def target(self, schema: Schema) -> Any:
        reference = checked(schema, "$ref", str)
        resource = self._resources.get(id(schema), self._root)
        uri, fragment = _resolve(resource.uri, reference)
        document = resource.schema if uri == resource.uri else self._named.get((uri, ""))
        if document is None:
            raise GuideError(cause(f"a $ref must point into the schema itself: {reference!r}"))
        if fragment and not fragment.startswith("/"):
            target = self._named.get((uri, fragment))
        elif (target := _follow(document, fragment)) is None and reference.startswith("#"):
            # Authors give parts an id as a label, and still write pointers from the top.
            target = _follow(self._root.schema, fragment)
        if target is None:
            raise GuideError(cause(f"the $ref {reference!r} points to nothing in the schema"))
        return target

    def _index(self, value: Any, resource: _Resource) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, resource)
        if not isinstance(value, dict):
            return
        if isinstance(name := value.get(self._id_keyword), str):
            uri, anchor = _resolve(resource.uri, name)
            if uri != resource.uri:
                resource = _Resource(uri, value)
                self._named.setdefault((uri, ""), value)
            if anchor:
                self._named.setdefault((uri, anchor), value)
        for keyword, child in value.items():
            if keyword in ("$anchor", "$dynamicAnchor") and isinstance(child, str):
                self._named.setdefault((resource.uri, child), value)
            elif keyword == "$ref":
                self._resources[id(value)] = resource
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(child, dict):
                self._index(list(child.values()), resource)
            elif keyword not in _HOLD_DATA:
                self._index(child, resource)


def _resolve(base: str, reference: str) -> tuple[str, str]:
    """Returns the absolute URI and the fragment."""
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri) if uri else base, unquote(fragment)
    except ValueError:
        return uri, unquote(fragment)


def _follow(value: Any, pointer: str) -> Any:
    """Follows a JSON Pointer, and returns None if it leads nowhere."""
    for part in pointer.split("/")[1:]:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None
        value = value.get(part.replace("~1", "/").replace("~0", "~"))
    return value
