"""Reads a call's arguments in each syntax, and writes them out as JSON while they arrive.

Each reader returns whether the arguments were complete.
"""

import json
from functools import cache

import regex

from octavo.gateway.parsers.scanner import (
    SPACE,
    Markers,
    Pattern,
    Reading,
    Scanner,
    Write,
    any_of,
    any_text,
    regex_of,
)
from octavo.gateway.parsers.value_types import STRING, ParameterTypes, dumps, typed_json
from octavo_api.reply_formats import GEMMA_QUOTE, TaggedArguments, parts_of

_DEPTH_CHANGES = {"{": 1, "[": 1, "}": -1, "]": -1}
# A tag outside a string shows that the model has left a bracket open.
_JSON_MARKS = Markers.of('{}[],:"<', any_text('{}[],:"<'))
_CONTROL_CHARACTERS = "".join(map(chr, range(0x20)))
_JSON_STRING_MARKS = Markers.of(
    f'"\\{_CONTROL_CHARACTERS}', regex.compile(r'["\x00-\x1f]|\\.', regex.DOTALL)
)
# Models write these in JSON strings by mistake. Any other bad escape is left for the client to
# refuse, since it casts doubt on the good ones beside it, as in C:\dir\new.
_MENDED = {"\\'": "'"} | {it: dumps(it)[1:-1] for it in _CONTROL_CHARACTERS}
_OPEN_STRING = regex.compile(
    r"""\s*[\[{](?:[^"']++|"BODY")*+"BODY""".replace("BODY", r'(?:[^"\\\n]++|\\.)*+')
)
_GEMMA_MARKS = Markers.of("{}[],:<", any_text([GEMMA_QUOTE]), any_text("{}[],:<"))
_GEMMA_STRING_END = Markers.of("<", any_text([GEMMA_QUOTE]))


def read_json(
    scanner: Scanner, write: Write, types: ParameterTypes | None, depth: int = 0
) -> Reading[bool]:
    """Copies an object, mends its strings, and converts those that should be something else.

    With None for `types`, nothing is changed. With a `depth` of 1, the object's opening brace has
    been read already.
    """
    key, previous = "", ""
    while match := (yield from scanner.until(_JSON_MARKS, write)):
        if (mark := match[0]) == "<":
            scanner.put_back(1)
            break
        is_key = previous != ":"
        if mark != '"':
            write(mark)
        elif depth == 1 and types and (is_key or "string" not in types.get(key, STRING)):
            pieces: list[str] = []
            yield from _read_json_string(scanner, pieces.append, mends=True)
            text = _unquoted(written := "".join(pieces))
            write(written if is_key or text is None else typed_json(text, types[key]))
            key = text or ""
        else:
            yield from _read_json_string(scanner, write, mends=types is not None)
        previous = mark
        if not (depth := depth + _DEPTH_CHANGES.get(mark, 0)):
            return True
    return False


def _read_json_string(scanner: Scanner, write: Write, mends: bool) -> Reading[None]:
    write('"')
    while match := (yield from scanner.until(_JSON_STRING_MARKS, write)):
        if match[0] == '"':
            write('"')
            break
        write(_MENDED.get(match[0], match[0]) if mends else match[0])


def _unquoted(written: str) -> str | None:
    try:
        dumps(text := json.loads(written))
    except ValueError:
        return None
    return str(text)


def read_gemma(scanner: Scanner, write: Write, types: ParameterTypes) -> Reading[bool]:
    depth, key, previous = 0, "", ""
    word: list[str] = []
    while match := (yield from scanner.until(_GEMMA_MARKS, word.append)):
        if (mark := match[0]) == "<":
            scanner.put_back(1)
            break
        bare = "".join(word).strip()
        word.clear()
        declared = types.get(key) if depth == 1 and previous == ":" else None
        if bare and mark == ":":
            write(dumps(key := bare))
        elif bare:
            write(typed_json(bare, declared))
        if mark != GEMMA_QUOTE:
            write(mark)
        else:
            yield from _read_raw_value(scanner, write, _GEMMA_STRING_END, _if_no_string(declared))
        previous = mark
        if not (depth := depth + _DEPTH_CHANGES.get(mark, 0)):
            return True
    return False


def _if_no_string(types: frozenset[str] | None) -> frozenset[str]:
    """Returns the types to give a value that the model has marked as a string."""
    return types if types and "string" not in types else STRING


def read_tagged(
    scanner: Scanner, write: Write, types: ParameterTypes, tags: TaggedArguments, tail: str
) -> Reading[bool]:
    """`tail` is the pattern that follows the last argument. It is left unread."""
    opening, padding, closing, ending = _compile(tags, tail)
    write("{")
    separator = ""
    while (match := (yield from scanner.match(opening))) and not match.partial:
        write(f"{separator}{dumps(match['key'].strip())}: ")
        separator, declared = ", ", types.get(match["key"].strip())
        if is_string := match.groupdict().get("is_string"):
            declared = _if_no_string(declared) if is_string == "true" else None
        if tags.padding:
            yield from scanner.match_whole(padding)
        if not (yield from _read_raw_value(scanner, write, closing, declared)):
            return False
    # Without the start of the tail, more arguments may have been cut off.
    if match or not (end := (yield from scanner.match_whole(ending))):
        return False
    scanner.put_back(len(end[0]))
    write("}")
    return True


@cache
def _compile(tags: TaggedArguments, tail: str) -> tuple[Pattern, Pattern, Markers, Pattern]:
    closings = dict.fromkeys([tags.padding + tags.closing, tags.closing])
    return (
        any_of([SPACE + regex_of(tags.opening)]),
        any_text([tags.padding]),
        Markers.of((it[0] for it in closings), any_text(closings)),
        any_of(SPACE + regex.escape(part) for part in parts_of(tail) if not part.isspace()),
    )


def _read_raw_value(
    scanner: Scanner, write: Write, end: Markers, types: frozenset[str] | None
) -> Reading[bool]:
    """A string is passed on as it arrives. Any other value is held until it is whole."""
    if types == STRING:
        write('"')
        if match := (yield from scanner.until(end, lambda text: write(dumps(text)[1:-1]))):
            write('"')
        return bool(match)
    parts: list[str] = []
    pieces: list[str] = []
    while match := (yield from scanner.until(end, pieces.append)):
        parts.append("".join(pieces))
        pieces.clear()
        # A closing tag inside a string of a JSON object or list belongs to that string.
        may_be_json = not types or {"array", "object"} & types
        if not (may_be_json and _OPEN_STRING.fullmatch('["' * (len(parts) > 1) + parts[-1])):
            write(typed_json("".join(parts), types))
            break
        parts.append(match[0])
    return bool(match)
