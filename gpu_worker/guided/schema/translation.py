"""Rewrites a JSON schema with only the keywords that llguidance implements.

Annotations are dropped, and other keywords are expressed by those. A constraint that cannot be
expressed is refused by name. No rewrite may allow a value that the original schema does not.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.schema import strings
from gpu_worker.guided.schema.formats import format_constraint
from gpu_worker.guided.schema.keywords import (
    IN_PLACE,
    TYPES,
    Schema,
    as_list,
    checked,
    constraints,
    listed_values,
    required_names,
    types_of,
    unsupported,
)
from gpu_worker.guided.schema.references import References
from gpu_worker.guided.schema.unions import Branch, are_exclusive
from octavo_api.nested_json import levels

# Each optional property takes four of the 2,000 items that a row of llguidance's parser may have.
MAX_ORDERED_OPTIONAL = 480
# llguidance compares every pair of an object's patterns.
_MAX_PROPERTY_GROUPS = 64
# llguidance holds numbers as doubles.
_MAX_EXACT_INTEGER = 1 << 53
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}


def translate(schema: Any, root_pointer: str = "#") -> Schema:
    """`root_pointer` is what references to the whole schema become."""
    if not isinstance(schema, dict | bool):
        raise GuideError("the schema must be an object or a boolean")
    return _Translator(schema, root_pointer).run()


class _Translator:
    def __init__(self, root: Any, root_pointer: str) -> None:
        self._root = root
        self._references = References(root)
        # This maps the id() of a `$ref`'s target, and any tag, to a pointer into the result.
        self._pointers: dict[tuple[int, str | None], str] = {(id(root), None): root_pointer}
        self._untranslated: list[tuple[str, Any]] = []

    def run(self) -> Schema:
        """Only the definitions that are used are read, so the others cannot cause a refusal."""
        root, definitions = self._schema(self._root), {}
        while self._untranslated:
            name, target = self._untranslated.pop()
            definitions[name] = self._schema(target)
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}

    def _schema(self, source: Any) -> Schema | bool:
        given = constraints(source)
        if "not" in given and not constraints(given["not"]):
            return False
        given = _in_current_draft(given)
        # The order of the keywords is kept, because it decides the order of the properties.
        result: Schema = {}
        for keyword in given:
            result |= self._keyword(keyword, given, source)
        _check_min_properties(result)
        _group_optional_properties(result)
        if result.get("patternProperties") and "additionalProperties" in result:
            # llguidance reads these two together only if no `$ref` or `allOf` stands between.
            for keyword in ("patternProperties", "additionalProperties"):
                result[keyword] = result.pop(keyword)
        rewritten = list(self._rewritten_keywords(given, source))
        return {"allOf": [result, *rewritten]} if rewritten else result

    def _keyword(self, keyword: str, given: Schema, source: Schema) -> Schema:
        value = given[keyword]
        match keyword:
            case "$ref":
                return self._reference(source)
            case "properties":
                children = checked(given, keyword, dict).items()
                return {keyword: {name: self._schema(child) for name, child in children}}
            case "patternProperties":
                children = checked(given, keyword, dict).items()
                return {keyword: {strings.enforceable(p): self._schema(it) for p, it in children}}
            case "additionalProperties" | "items":
                return {keyword: self._schema(value)}
            case "oneOf" if "anyOf" not in given:
                return self._one_of(given, source)
            case "allOf" | "anyOf" | "prefixItems":
                return {keyword: [self._schema(it) for it in checked(given, keyword, list)]}
            case "const" | "enum":
                _check_integers(keyword, value)
                return {keyword: value}
            case "pattern":
                return {keyword: strings.enforceable(checked(given, keyword, str))}
            case "type" | "required" | "multipleOf" | "minimum" | "maximum":
                return {keyword: value}
            case "exclusiveMinimum" | "exclusiveMaximum":
                return {keyword: value}
            case _ if keyword in _COUNTS:
                is_whole = isinstance(value, float) and value.is_integer()
                return {keyword: int(value) if is_whole else value}
            case "uniqueItems" if value and given.get("maxItems") not in (0, 1):
                raise unsupported("'uniqueItems'")
            case "contains" if given.get("minContains") != 0 or "maxContains" in given:
                raise unsupported("'contains'")
            case "unevaluatedProperties" | "unevaluatedItems" | "$dynamicRef" | "$recursiveRef":
                raise unsupported(f"{keyword!r} here")
        return {}

    def _rewritten_keywords(self, given: Schema, source: Schema) -> Iterator[Schema | bool]:
        """Yields schemas that stand for the keywords that `_keyword` leaves out."""
        if "oneOf" in given and "anyOf" in given:
            yield self._one_of(given, source)
        if constraint := format_constraint(given.get("format")):
            yield self._schema(constraint) if "pattern" in constraint else constraint
        if "not" in given:
            yield self._negation(given["not"], "not")
        if "if" in given and any(constraints(given.get(it, True)) for it in ("then", "else")):
            then, otherwise = (self._schema(given.get(it, True)) for it in ("then", "else"))
            met, unmet = self._schema(given["if"]), self._negation(given["if"], "if")
            yield {"anyOf": [{"allOf": [met, then]}, {"allOf": [unmet, otherwise]}]}
        if "propertyNames" in given:
            names = given["propertyNames"]
            if "$ref" in (own := constraints(names)):
                del own["$ref"]
                yield from strings.name_constraints(constraints(self._references.target(names)))
            yield from strings.name_constraints(own)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needed in checked(given, keyword, dict).items():
                schema = {"required": as_list(needed)} if isinstance(needed, list | str) else needed
                present = {"type": "object", "required": [name], "allOf": [self._schema(schema)]}
                yield {"anyOf": [{"properties": {name: False}}, present]}

    def _reference(self, source: Schema, tag: str | None = None) -> Schema:
        """Refers to the translated target, which must also have the property `tag` if given."""
        target = self._references.target(source)
        if (key := (id(target), tag)) not in self._pointers:
            # The name appears in llguidance's errors, so it keeps the end of the original.
            label = re.sub(r"\W", "_", source["$ref"].rpartition("/")[2], flags=re.ASCII)
            name = f"{label}-{len(self._pointers)}"
            self._pointers[key] = f"#/$defs/{name}"
            self._untranslated.append((name, _with_required(target, tag) if tag else target))
        return {"$ref": self._pointers[key]}

    def _one_of(self, given: Schema, source: Schema) -> Schema:
        """If the branches cannot be shown to exclude one another, llguidance tries or refuses."""
        options = checked(given, "oneOf", list)
        common: Schema = {it: given[it] for it in ("type", "required") if it in given}

        def are_exclusive_with(schema: Schema) -> bool:
            return are_exclusive([Branch([it, schema], self._references) for it in options])

        if are_exclusive_with(common):
            return {"anyOf": [self._schema(it) for it in options]}
        # A null that several branches allow, as `nullable` ones do, is not allowed by `oneOf`.
        not_null = {"type": [it for it in TYPES if it != "null" and it in types_of(common)]}
        num_nullable = sum("null" in as_list(constraints(it).get("type")) for it in options)
        if num_nullable > 1 and are_exclusive_with(common | not_null):
            return {"anyOf": [{"allOf": [self._schema(it), not_null]} for it in options]}
        # OpenAPI and pydantic need the discriminator even where no branch lists it as required.
        tag = _discriminator(source)
        if tag and are_exclusive_with(_with_required(common, tag)):
            return {"anyOf": [self._tagged(it, tag) for it in options]}
        return {"oneOf": [self._schema(it) for it in options]}

    def _tagged(self, source: Any, tag: str) -> Schema | bool:
        # llguidance cannot add a constraint to a recursive reference, so its target gets it.
        if constraints(source).keys() == {"$ref"}:
            return self._reference(source, tag)
        return self._schema(_with_required(source, tag))

    def _negation(self, source: Any, within: str) -> Schema | bool:
        """Returns a schema of the values that break at least one constraint of `source`."""
        given = constraints(source)
        ways = [way for keyword in given for way in self._ways_to_break(keyword, given, within)]
        return {"anyOf": ways} if ways else False

    def _ways_to_break(self, keyword: str, given: Schema, within: str) -> list[Schema | bool]:
        match keyword:
            case "not":
                return [self._schema(given["not"])]
            case "allOf":
                return [self._negation(it, within) for it in checked(given, keyword, list)]
            case "anyOf":
                options = checked(given, keyword, list)
                return [{"allOf": [self._negation(it, within) for it in options]}]
            case "type" if "integer" not in as_list(given["type"]):
                return [{"type": name} for name in TYPES if name not in types_of(given)]
            case "required":
                names = required_names(given)
                return [{"type": "object", "properties": {name: False}} for name in names]
            case "properties":
                return [
                    {
                        "type": "object",
                        "properties": {name: self._negation(child, within)},
                        "required": [name],
                    }
                    for name, child in checked(given, keyword, dict).items()
                ]
            case "const" | "enum":
                values = listed_values({keyword: given[keyword]}) or []
                if all(isinstance(it, str | bool | None) for it in values):
                    return _other_values(values)
        raise unsupported(f"{within!r} with {keyword!r}: {json.dumps(given[keyword])}")


def _other_values(values: list[str | bool | None]) -> list[Schema | bool]:
    texts = {it for it in values if isinstance(it, str)}
    return [
        {"type": "string"} | ({"pattern": strings.none_of_pattern(texts)} if texts else {}),
        {"type": ["number", "array", "object"]},
        *({"const": it} for it in (None, True, False) if it not in values),
    ]


def _in_current_draft(given: Schema) -> Schema:
    """Replaces the spellings of older drafts, and those that mean the same as a plainer keyword."""
    given = dict(given)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:
            given[exclusive] = given[bound]
    if isinstance(given.get("items"), list):
        given["prefixItems"] = given.pop("items")
        if "additionalItems" in given:
            given["items"] = given["additionalItems"]
    for keyword, plain in (
        ("unevaluatedProperties", "additionalProperties"),
        ("unevaluatedItems", "items"),
    ):
        if plain in given or not constraints(given.get(keyword, True)):
            given.pop(keyword, None)
        elif not given.keys() & IN_PLACE:
            given[plain] = given.pop(keyword)
    properties = checked(given, "properties", dict).items()
    if marked := [name for name, it in properties if _is_marked_required(it)]:
        given["required"] = [*required_names(given), *marked]
    return given


def _is_marked_required(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("required") is True


def _discriminator(source: Schema) -> str | None:
    match source:
        case {"discriminator": {"propertyName": str(name)}}:
            return name
    return None


def _with_required(schema: Any, name: str) -> Schema:
    return {"allOf": [schema, {"required": [name]}]}


def _check_integers(keyword: str, value: Any) -> None:
    for item in chain.from_iterable(levels([value])):
        if isinstance(item, int) and abs(item) > _MAX_EXACT_INTEGER:
            raise GuideError(cause(f"{keyword} cannot hold an integer beyond 2^53, such as {item}"))


def _check_min_properties(schema: Schema) -> None:
    """A grammar cannot keep a name that it does not list from repeating, and counting twice."""
    minimum = schema.get("minProperties")
    is_open = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if is_open and isinstance(minimum, int) and minimum > len(set(required_names(schema))) + 1:
        raise unsupported("'minProperties' of more than one beyond the required properties")


def _group_optional_properties(schema: Schema) -> None:
    """Narrows an object that is too wide for the parser, by one pattern for each shared schema.

    The properties that a pattern names may then come in any order, after the others.
    """
    properties = schema.get("properties", {})
    required = set(required_names(schema))
    optional = [name for name in properties if name not in required]
    if len(optional) <= MAX_ORDERED_OPTIONAL:
        return
    by_schema = defaultdict[str, list[str]](list)
    for name in optional:
        by_schema[json.dumps(properties[name])].append(name)
    groups = sorted(by_schema.values(), key=len, reverse=True)[:_MAX_PROPERTY_GROUPS]
    # A pattern lets a name repeat, which would count twice, and may not overlap another.
    if schema.get("minProperties") or schema.get("patternProperties"):
        groups = []
    if len(optional) - sum(map(len, groups)) > MAX_ORDERED_OPTIONAL:
        problem = f"an object has {len(optional)} optional properties, and the limit is"
        raise GuideError(
            f"{problem} {MAX_ORDERED_OPTIONAL} unless most of them share a few schemas"
        )
    patterns = {strings.one_of_pattern(names): properties[names[0]] for names in groups}
    for name in chain.from_iterable(groups):
        del properties[name]
    schema["patternProperties"] = patterns
