"""Writes the constraints on strings and property names in the forms that llguidance takes."""

import re
from collections import defaultdict
from collections.abc import Iterable

from gpu_worker.guided.schema.formats import format_constraint, format_pattern
from gpu_worker.guided.schema.keywords import Schema, checked, listed_values, types_of, unsupported

_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
# llguidance has no look-ahead. These are the patterns with one that zod writes for every e-mail
# address and pydantic for a Decimal, each with a pattern that matches the same strings.
WITHOUT_LOOK_AHEAD = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _DOMAIN: (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]" + _DOMAIN
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^(?P<negated>\]?(?:\\.|[^\\\]])*+)\]", re.DOTALL)
_QUOTE_OR_BACKSLASH = re.compile(r'"|\\\\|\\(x|u00)(22|5[cC])')


def enforceable(pattern: str) -> str:
    """Rewrites the parts of a pattern that llguidance would refuse or get wrong."""
    return _ESCAPE_OR_CLASS.sub(_mend_class, WITHOUT_LOOK_AHEAD.get(pattern, pattern))


def _mend_class(match: re.Match[str]) -> str:
    """llguidance lets `"` and a backslash into any class that has all control characters.

    So a negated class that excludes either of the two must exclude NUL as well.
    """
    members = match["negated"]
    if not members or not _QUOTE_OR_BACKSLASH.search(members):
        return match[0]
    return "[^\\x00" + ("\\" if members[0] in "-]" else "") + members + "]"


def name_constraints(names: Schema) -> list[Schema]:
    """Returns schemas for an object whose property names must match the constraints `names`."""
    if "string" not in types_of(names) or names.get("not") is True:
        return [{"additionalProperties": False}]
    known = {"type", "const", "enum", "pattern", "format", "minLength", "maxLength"}
    if others := names.keys() - known:
        raise unsupported(f"'propertyNames' with {min(others)!r}")
    patterns = [checked(names, "pattern", str)] if "pattern" in names else []
    if format_constraint(name := names.get("format")):
        if not (pattern := format_pattern(name)):
            raise unsupported(f"'propertyNames' with the format {name!r}")
        patterns.append(pattern)
    if names.get("minLength") or "maxLength" in names:
        patterns.append(f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    if len(patterns) > 1:
        raise unsupported("'propertyNames' with more than one of a pattern, a format and a length")
    allowed: list[Schema] = [{"patternProperties": {enforceable(it): True}} for it in patterns]
    for keyword in {"const", "enum"} & names.keys():
        values = listed_values({keyword: names[keyword]}) or []
        allowed.append({"properties": {it: True for it in values if isinstance(it, str)}})
    return [schema | {"additionalProperties": False} for schema in allowed]


def one_of_pattern(texts: Iterable[str]) -> str:
    return f"^({'|'.join(map(_escape, texts))})$"


def none_of_pattern(texts: set[str]) -> str:
    """Matches a string that stops short of one of the texts, or that leaves them all behind."""
    next_characters = defaultdict[str, set[str]](set)
    for text in sorted(texts):
        for length in range(len(text) + 1):
            next_characters[text[:length]].update(text[length : length + 1])
    forms = []
    for prefix, characters in next_characters.items():
        other = f"[^{_escape(''.join(sorted(characters)))}]" if characters else "(?s:.)"
        forms.append(_escape(prefix) + (other if prefix in texts else f"({other}|$)"))
    return enforceable(f"^({'|'.join(forms)})")


def _escape(text: str) -> str:
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)
