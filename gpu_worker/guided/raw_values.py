"""Writes grammars for tool arguments in the formats whose strings are not JSON strings.

llguidance compiles a JSON schema only into JSON, so the parts of a schema that lead to a raw string
are written out here. Each grammar allows only values that the schema allows, though not always all.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.markers import ANY_TEXT, SPACE, MarkerRules, Regex, escape, not_starting_with
from gpu_worker.guided.schema.embedding import EmbeddedSchema
from gpu_worker.guided.schema.formats import raw_format_pattern
from gpu_worker.guided.schema.keywords import Schema, as_list, listed_values, types_of, unsupported
from octavo_api.reply_formats import GEMMA_QUOTE, PLACEHOLDERS, TaggedArguments

# It turns a format's pattern into a sequence, and is given the values of the placeholders.
Fill = Callable[..., str]

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_FIRST_CHARACTERS = {"number": r"0-9\-", "array": r"\[", "object": r"\{"}
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_GEMMA_KEY = r"[^\s<>:,{}\[\]][^\n<>:,{}\[\]]{0,255}"


class _RawValues:
    def __init__(self, rules: MarkerRules, schema: EmbeddedSchema) -> None:
        self._rules, self._schema = rules, schema

    def _alternatives(self, schema: Schema | bool) -> Iterator[Schema]:
        """Yields schemas without references or unions, which together mean the same."""
        if isinstance(schema, bool):
            yield from [{}] * schema
            return
        if (keyword := next((it for it in _COMBINING if it in schema), None)) is None:
            yield schema
            return
        rest = {key: value for key, value in schema.items() if key != keyword}
        if keyword == "oneOf":
            raise unsupported("in this model's tool calls, a 'oneOf' whose branches may overlap")
        if keyword == "anyOf":
            conjunctions = [[rest, option] for option in schema[keyword]]
        elif keyword == "$ref":
            conjunctions = [[rest, self._schema.target(schema[keyword])]]
        else:
            conjunctions = [[rest, *schema[keyword]]]
        for parts in conjunctions:
            merged: list[Schema] = [{}]
            for part in parts:
                merged = [_merge(a, b) for b in self._alternatives(part) for a in merged]
            yield from (it for it in merged if it.get("type") != [])

    def _members(self, schema: Schema, key_pattern: str) -> list[tuple[str, Any, bool]]:
        """Returns each property's name and schema, and whether it is required."""
        for keyword in ("minProperties", "maxProperties", "patternProperties", "const", "enum"):
            if keyword in schema:
                raise unsupported(f"in this model's tool calls, {keyword!r} on an object")
        required = schema.get("required", [])
        others = dict.fromkeys(required, schema.get("additionalProperties", True))
        properties = schema.get("properties", {})
        properties = properties | {key: it for key, it in others.items() if key not in properties}
        for name in properties:
            if not re.fullmatch(key_pattern, name):
                raise GuideError(cause(f"this model's tool calls cannot have the key {name!r}"))
        members = [(name, it, name in required) for name, it in properties.items()]
        return [member for member in members if member[1] is not False or member[2]]

    def _string(self, schema: Schema, closing: str, padding: str = "", banned: str = "") -> str:
        """Returns a rule for a raw string and its closing. It may not start with `banned`."""
        rules = self._rules
        if (values := listed_values(schema)) is not None:
            texts = [it for it in values if isinstance(it, str) and closing not in it]
            return rules.either(rules.sequence([padding + it + padding + closing]) for it in texts)
        patterns = [schema.get("pattern"), raw_format_pattern(schema.get("format"))]
        terms = [f"/{regex_to_lark(_searching(it), 'dw')}/" for it in patterns if it]
        if "minLength" in schema or "maxLength" in schema:
            terms.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if banned:
            terms.append(not_starting_with(rf"\s*[{banned}]"))
        if not terms:
            return rules.until(closing)
        text = " & ".join([ANY_TEXT, *terms, not_starting_with(f"(?s:.)*{escape(closing)}")])
        pad = f" /{escape(padding)}/ " if padding else ""
        return rules.until(closing, f"{pad}({text}){pad}")

    def _of_type(self, schema: Schema, name: str) -> Schema | None:
        """Narrows a schema to one type, or returns None if it allows no value of that type."""
        if name not in types_of(schema):
            return None
        is_whole = name == "number" and "number" not in as_list(schema.get("type", "number"))
        narrowed = schema | {"type": "integer" if is_whole else name}
        if (values := listed_values(schema)) is None:
            return narrowed
        narrowed.pop("const", None)
        own = [it for it in values if _type_of(it) == name]
        return narrowed | {"enum": own} if own else None

    def _narrowed(self, schema: Schema | bool) -> list[tuple[str, Schema]]:
        found = [
            (name, narrowed)
            for option in self._alternatives(schema)
            for name in sorted(types_of(option))
            if (narrowed := self._of_type(option, name))
        ]
        if not found:
            raise GuideError("a tool's schema has a part that allows no value")
        return found


class TaggedValues(_RawValues):
    """Writes the arguments of a format that gives each its own tags."""

    def arguments(self, tags: TaggedArguments, fill: Fill) -> str:
        options = []
        for name, schema in self._narrowed(self._schema.root):
            if name != "object":
                continue
            members = [
                self._argument(tags, fill, key, inner) + ("" if is_required else "?")
                for key, inner, is_required in self._members(schema, PLACEHOLDERS["{key}"])
            ]
            if not members and (inner := schema.get("additionalProperties", True)) is not False:
                members = [self._argument(tags, fill, Regex(PLACEHOLDERS["{key}"]), inner) + "*"]
            options.append(" ".join(members))
        return self._rules.either(options)

    def _argument(
        self, tags: TaggedArguments, fill: Fill, key: str | Regex, schema: Schema | bool
    ) -> str:
        rules, narrowed, options = self._rules, self._narrowed(schema), []
        banned = ""
        if "{is_string}" not in tags.opening:
            if {} in self._alternatives(schema):
                narrowed = [("string", {})]  # Any text is some value.
            # The parser takes text that looks like another allowed type for a value of that type.
            banned = "".join(_FIRST_CHARACTERS.get(name, "") for name, _ in narrowed)
        for name, own in narrowed:
            opening = fill(" " + tags.opening, key=key, is_string=str(name == "string").lower())
            if name == "string":
                options.append(f"{opening} {self._string(own, tags.closing, tags.padding, banned)}")
            else:
                values = [rules.add(self._schema.rule(own))]
                if name in _PYTHON_CONSTANTS and "enum" not in own:
                    values.append(_PYTHON_CONSTANTS[name])
                padding = rules.sequence([tags.padding])
                closing = rules.sequence([SPACE, tags.closing])
                options.append(f"{opening} {padding} {rules.either(values)} {closing}")
        return rules.either(options)


class GemmaValues(_RawValues):
    """Writes values in Gemma's syntax, with the keys in the sorted order of its chat template."""

    def __init__(self, rules: MarkerRules, schema: EmbeddedSchema) -> None:
        super().__init__(rules, schema)
        self._names: dict[str, str] = {}

    def value(self, schema: Schema | bool) -> str:
        # The rule is named before it is written, because a schema may refer to itself.
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = self._rules.reserve()
            options = [self._typed(kind, own) for kind, own in self._narrowed(schema)]
            self._rules.lines.append(f"{name}: {' | '.join(options)}")
        return self._names[key]

    def _typed(self, kind: str, schema: Schema) -> str:
        if kind == "string":
            return f"{self._rules.sequence([GEMMA_QUOTE])} {self._string(schema, GEMMA_QUOTE)}"
        if kind == "object":
            return f'"{{" {self._object(schema)} "}}"'
        if kind == "array":
            return f'"[" {self._array(schema)} "]"'
        return self._rules.add(self._schema.rule(schema))

    def _object(self, schema: Schema) -> str:
        rules = self._rules
        members = sorted(self._members(schema, _GEMMA_KEY), key=lambda it: it[0].lower())
        if not members and (inner := schema.get("additionalProperties", True)) is not False:
            member = f"/{_GEMMA_KEY}:/ {self.value(inner)}"
            return f'({member} ("," {member})*)?'
        # `first` is for the remaining members if none came before them, and `later` if some did.
        first = later = ""
        for name, inner, is_required in reversed(members):
            member = f"/{escape(name)}:/ {self.value(inner)} {later}"
            first = rules.either([member] if is_required else [member, first])
            later = rules.either([f'"," {member}'] if is_required else [f'"," {member}', later])
        return first

    def _array(self, schema: Schema) -> str:
        if "enum" in schema:
            raise unsupported("in this model's tool calls, 'enum' or 'const' on an array")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        items = [self.value(it) for it in schema.get("prefixItems", [])[:most]]
        fixed = ' "," '.join(items)
        if (inner := schema.get("items", True)) is False or most == len(items):
            return fixed
        item, count = self.value(inner), max(len(items), 1)
        more = f"{max(least - count, 0)},{'' if most is None else most - count}"
        listed = fixed or item
        if most != count:
            listed += f' ("," {item}){{{more}}}'
        return listed if least else f"({listed})?"


def _merge(first: Schema, second: Schema) -> Schema:
    """Returns the schema of the values that both allow."""
    merged = first | second
    for keyword in first.keys() & second.keys():
        ours, theirs = first[keyword], second[keyword]
        if keyword == "type":
            shared = set(as_list(ours)) & set(as_list(theirs))
            has_numbers = "number" in types_of(first) & types_of(second)
            merged[keyword] = sorted(shared | ({"integer"} if has_numbers else set()))
        elif keyword == "required":
            merged[keyword] = [*ours, *theirs]
        elif keyword == "properties":
            both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
            merged[keyword] = ours | theirs | both
        elif ours != theirs:
            raise unsupported(f"in this model's tool calls, {keyword!r} twice for one value")
    for one, other in ((first, second), (second, first)):
        if (limit := one.get("additionalProperties", True)) is not True:
            for name in other.get("properties", {}).keys() - one.get("properties", {}).keys():
                inner = {"allOf": [merged["properties"][name], limit]} if limit else False
                merged["properties"] = merged["properties"] | {name: inner}
    return merged


def _type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, while a terminal matches all of it."""
    branches, depth, start = [], 0, 0
    for match in re.finditer(r"\\.|\[(?:\\.|[^\\\]])*\]|[()|]", pattern + "|", re.DOTALL):
        depth += (match[0] == "(") - (match[0] == ")")
        if match[0] == "|" and not depth:
            branch, start = pattern[start : match.start()], match.end()
            is_closed = re.search(r"(?<!\\)(\\\\)*\$\Z", branch)
            body = (branch[:-1] if is_closed else branch + "(?s:.)*").removeprefix("^")
            branches.append(body if branch.startswith("^") else "(?s:.)*" + body)
    return "|".join(branches)
