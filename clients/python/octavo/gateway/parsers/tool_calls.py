"""Finds tool calls in a model's text, as it comes. Whatever is no call stays text.

Hermes's style has each call between tags, anywhere in the text. Llama's has bare JSON at the start:
one object, or several in a list or between semicolons.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass

OPENING, CLOSING = "<tool_call>", "</tool_call>"

_STRING = r'"(?:[^"\\]|\\.)*"'
_FIRST_KEY = re.compile(rf"\{{\s*({_STRING})\s*:")
_CALL_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')
# A call that starts like this is streamed as it is written. Any other is held until it is whole.
_HEAD = re.compile(
    rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*({_STRING})\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_MAX_HEAD_CHARS = 2048

# A reader is a generator that is sent one character at a time.
_Reading = Generator[None, str, bool]


@dataclass(slots=True)
class CallDelta:
    """The text that a tool call's arguments have gained."""

    index: int
    # Only a call's first delta has its name.
    name: str | None
    arguments: str


class _Nesting:
    """Follows JSON's brackets and strings."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_in_string = self._is_escaped = False
        # The JSON is broken if a tag starts outside a string, as when a model leaves out a closing
        # brace.
        self.is_broken = False

    def push(self, char: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif self.is_in_string:
            self._is_escaped, self.is_in_string = char == "\\", char != '"'
        else:
            self.is_in_string, self.is_broken = char == '"', char == "<"
            self.depth += (char in "{[") - (char in "}]")


class CallFinder:
    """Separates tool calls from the rest of one choice's text.

    Text is gathered in lists and joined once, so that each character costs constant time.
    """

    def __init__(self, names: Collection[str], is_tagged: bool) -> None:
        self.num_calls = 0
        self.is_in_arguments = False
        self._names = names
        self._is_tagged = is_tagged
        # These characters may still turn out to be part of a call.
        self._held: list[str] = []
        self._text: list[str] = []
        self._deltas: list[CallDelta] = []
        # The newest call's arguments have gained these characters since its last delta.
        self._arguments: list[str] = []
        self._reader = self._read_tagged() if is_tagged else self._read_bare()
        next(self._reader)

    def feed(self, text: str, is_last: bool) -> tuple[str, list[CallDelta]]:
        """Returns the new text outside calls, and what is new of the calls."""
        for char in text:
            self._held.append(char)
            self._reader.send(char)
        if is_last and not (self.num_calls and self._is_filler("".join(self._held).strip())):
            self._release()
        self._flush_arguments()
        found, self._text, self._deltas = ("".join(self._text), self._deltas), [], []
        return found

    def _is_filler(self, text: str) -> bool:
        return CLOSING.startswith(text) if self._is_tagged else not text.strip("[],; \t\r\n")

    def _release(self, num_kept: int = 0) -> None:
        end = len(self._held) - num_kept
        self._text += self._held[:end]
        del self._held[:end]

    def _flush_arguments(self) -> None:
        if self._arguments:
            if not self._deltas:
                self._deltas.append(CallDelta(self.num_calls - 1, None, ""))
            self._deltas[-1].arguments += "".join(self._arguments)
            self._arguments.clear()

    def _read_tagged(self) -> _Reading:
        # The held characters after any leading white space. They are always the start of a tag.
        tag = ""
        while True:
            char = yield
            if not tag and char.isspace():
                continue
            tag += char
            if tag == OPENING:
                while (char := (yield)).isspace():
                    pass
                if not (char == "{" and (yield from self._read_call())):
                    self._release(self._held[-1] == "<")
            elif tag == CLOSING and self.num_calls:
                self._held.clear()
            elif OPENING.startswith(tag) or CLOSING.startswith(tag):
                continue
            else:
                self._release(char == "<" or char.isspace())
            tag = "".join(self._held).lstrip()

    def _read_bare(self) -> _Reading:
        while True:
            char = yield
            is_between = char.isspace() or char in ("[],;" if self.num_calls else "[")
            if not (is_between or (char == "{" and (yield from self._read_call()))):
                break
        while True:
            self._release()
            yield

    def _read_call(self) -> _Reading:
        """Reads an object from after its first brace, and returns whether it was a call."""
        nesting, start, head = _Nesting(), len(self._held) - 1, "{"
        nesting.push("{")
        while nesting.depth:
            nesting.push(char := (yield))
            if nesting.is_broken:
                return False
            if len(head) == _MAX_HEAD_CHARS:
                continue
            head += char
            if nesting.is_in_string:
                continue
            if char == ":" and (key := _FIRST_KEY.fullmatch(head)):
                if key[1] not in _CALL_KEYS:
                    return False
            elif char == "{" and (name := _HEAD.fullmatch(head)):
                if not self._begin(_parse(name[1]), "{"):
                    return False
                return (yield from self._read_arguments(nesting))
        call = _parse("".join(self._held[start:]))
        if not isinstance(call, dict) or not call.keys() <= {key[1:-1] for key in _CALL_KEYS}:
            return False
        if not (self._is_tagged or call.keys() & {"arguments", "parameters"}):
            return False
        arguments = call.get("arguments", call.get("parameters")) or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return self._begin(call.get("name"), arguments)

    def _read_arguments(self, nesting: _Nesting) -> _Reading:
        self.is_in_arguments = True
        while nesting.depth:
            nesting.push(char := (yield))
            if nesting.is_broken:
                break
            self._held.clear()
            if self.is_in_arguments:
                self._arguments.append(char)
                self.is_in_arguments = nesting.depth > 1
        return True

    def _begin(self, name: object, arguments: str) -> bool:
        """Starts a call. Without tags, only a tool's name tells a call from other JSON."""
        if not (isinstance(name, str) and name and (self._is_tagged or name in self._names)):
            return False
        self._flush_arguments()
        self._deltas.append(CallDelta(self.num_calls, name, arguments))
        self.num_calls += 1
        self._held.clear()
        return True


def _parse(text: str) -> object:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
    except (ValueError, RecursionError):
        return None
    return value
