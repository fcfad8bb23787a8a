"""Parses a reply in one of the formats of `octavo_api.reply_formats`.

Whatever is not reasoning, a call or a special token stays text. White space around reasoning and
before a call belongs to neither side.
"""

import json
from collections.abc import Mapping

import regex

from octavo.gateway.parsers import arguments
from octavo.gateway.parsers.events import (
    Event,
    Finish,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from octavo.gateway.parsers.scanner import (
    SPACE,
    Markers,
    Match,
    Reading,
    Scanner,
    any_of,
    any_text,
    regex_of,
)
from octavo.gateway.parsers.value_types import ParameterTypes, dumps
from octavo_api.reply_formats import (
    Arguments,
    CallFormat,
    ReasoningFormat,
    TaggedArguments,
    parts_of,
    trigger_of,
)
from octavo_api.v1 import response_pb2 as pb

_CALL_KEYS = ("name", "type", "arguments", "parameters", "id")
_FIRST_KEY = regex.compile(rf'\{{{SPACE}"(?:{"|".join(_CALL_KEYS)})"')
# A call that starts like this is streamed as it is written. Any other is held until it is whole.
_NAME_FIRST = regex.compile(
    r'\{ (?:"type" : "function" , )?"name" : "(?P<name>[^"\\]{1,256})" , '
    r'"(?:arguments|parameters)" : \{'.replace(" ", SPACE)
)
_LIST_END = regex.compile(rf"{SPACE}[\];]")


class Syntax:
    """The compiled patterns of a format, which all the replies in it share."""

    def __init__(
        self,
        calls: CallFormat | None,
        reasoning: ReasoningFormat | None,
        special_tokens: tuple[str, ...],
        has_tools: bool,
    ) -> None:
        """`special_tokens` appear in the text for the parser's sake alone, and are dropped."""
        self.calls = calls
        heads = [*calls.heads, *calls.lax_heads] if calls and has_tools else []
        runs = [calls.opening + head for head in heads] if calls else []
        framing = calls.framing if calls else ()
        # A head is matched with the first character of its arguments, which shows where it ends.
        has_tags = calls and isinstance(calls.arguments, TaggedArguments)
        start = SPACE + ("<" if has_tags else r"\{")
        self.has_tools = bool(heads)
        self.triggers = tuple(filter(None, map(trigger_of, runs)))
        self.marked_call = any_of(regex_of(it) + start for it in runs if trigger_of(it))
        self.bare_call = any_of(SPACE + regex_of(it) + start for it in runs if not trigger_of(it))
        self.next_call = any_of(f"{SPACE}[,;]?{SPACE}{regex_of(it)}{start}" for it in heads)
        self.tail, self.closing = (
            [any_of([SPACE + regex.escape(it)]) for it in parts_of(pattern) if not it.isspace()]
            for pattern in ((calls.tail, calls.closing) if calls else ("", ""))
        )
        self.special = any_text(special_tokens)
        self.trigger = any_text(self.triggers)
        self.framing = any_of(map(regex_of, framing))
        self.opening = any_of([SPACE + regex.escape(reasoning.opening)] if reasoning else [])
        # Where every part of a reply is framed, reasoning can also come later than at its start.
        self.reopening = any_text([reasoning.opening] if reasoning and framing else [])
        self.reasoning_end = any_text([reasoning.closing] if reasoning else [])
        self.in_text = Markers.of(
            (it[0] for it in (*self.triggers, *framing, *special_tokens)),
            *(self.marked_call, self.reopening, self.framing, self.trigger, self.special),
        )
        closing = reasoning.closing if reasoning else "<"
        self.in_reasoning = Markers.of(
            (it[0] for it in (closing, *self.triggers, *special_tokens)),
            *(self.reasoning_end, *([] if framing else [self.marked_call]), self.special),
        )


class ReplyParser:
    """Implements `OutputParser`. `tools` has the parameters' types for each callable tool."""

    def __init__(
        self,
        syntax: Syntax,
        tools: Mapping[str, ParameterTypes],
        start: pb.ReasoningState.ValueType,
    ) -> None:
        self._syntax, self._tools = syntax, tools
        self._scanner = Scanner()
        # Each entry is the start of a call, or a kind of event with its index and pieces of text.
        self._pending: list[ToolCallStart | tuple[type, int, list[str]]] = []
        self._held_space: list[str] = []
        self._drops_space = False
        self._num_calls = 0
        self._is_call_complete = False
        self._finish_reason: str | None = None
        self._reader = self._read_reply(start)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        self._finish_reason = finish_reason
        self._scanner.add(text, bool(finish_reason))
        next(self._reader, None)
        events: list[Event] = []
        for entry in self._pending:
            if isinstance(entry, ToolCallStart):
                events.append(entry)
            else:
                kind, index, pieces = entry
                text = "".join(pieces)
                events.append(kind(index, text) if kind is ToolCallArguments else kind(text))
        self._pending.clear()
        if finish_reason:
            has_called = finish_reason == "stop" and self._is_call_complete
            events.append(Finish("tool_calls" if has_called else finish_reason))
        return events

    def _read_reply(self, start: pb.ReasoningState.ValueType) -> Reading[None]:
        syntax, scanner = self._syntax, self._scanner
        if start == pb.REASONING_STATE_OPEN or (
            start == pb.REASONING_STATE_MAY_OPEN
            and (yield from scanner.match_whole(syntax.opening))
        ):
            yield from self._read_reasoning()
        yield from self._read_bare_calls()
        while match := (yield from scanner.until(syntax.in_text, self._write_text)):
            if match.re is syntax.marked_call:
                yield from self._read_calls(match, is_marked=True)
            elif match.re is syntax.reopening:
                yield from self._read_reasoning()
            elif match.re is syntax.framing:
                yield from self._read_bare_calls()
            else:
                yield from self._read_stray_marker(match)
        if self._held_space and not self._num_calls:
            self._emit(Text, "".join(self._held_space))

    def _read_reasoning(self) -> Reading[None]:
        """Reads up to the closing marker, which some models forget before they call a tool.

        So all from the start of a call on is held. It is reasoning if the marker follows, and is
        read again as the answer if the model ends its reply without one.
        """
        syntax, scanner, held = self._syntax, self._scanner, list[str]()

        def write(text: str) -> None:
            if held:
                held.append(text)
            else:
                self._write_trimmed(Reasoning, text)

        self._drop_space()
        while match := (yield from scanner.until(syntax.in_reasoning, write)):
            if match.re is syntax.reasoning_end:
                break
            if match.re is syntax.marked_call:
                scanner.put_back(1)
                held.append(match[0][:-1])
            elif held:
                held.append(match[0])
        if not match and self._finish_reason == "stop":
            scanner.add("".join(held), is_last=True)
        elif text := syntax.special.sub("", "".join(held)):
            self._write_trimmed(Reasoning, text)
        self._drop_space()

    def _read_stray_marker(self, marker: Match) -> Reading[None]:
        """A marker that starts no call and no frame is text, unless the reply ended inside one."""
        self._scanner.put_back(len(marker[0]))
        for pattern in (self._syntax.marked_call, self._syntax.framing):
            if (yield from self._scanner.match(pattern)):
                return
        yield from self._scanner.match(marker.re)
        self._write_markup(marker[0])

    def _read_bare_calls(self) -> Reading[None]:
        if self._tools and (head := (yield from self._scanner.match_whole(self._syntax.bare_call))):
            yield from self._read_calls(head, is_marked=False)

    def _read_calls(self, first: Match, is_marked: bool) -> Reading[None]:
        syntax, scanner = self._syntax, self._scanner
        head: Match | None = first
        while head and not head.partial:
            if not (yield from self._read_call(head, is_marked)):
                return
            for part in syntax.tail:
                yield from scanner.match(part)
            head = yield from scanner.match(syntax.next_call)
        for part in syntax.closing if is_marked else [_LIST_END]:
            yield from scanner.match(part)

    def _read_call(self, head: Match, is_marked: bool) -> Reading[bool]:
        """Returns whether it was a call. Without a marker, only a tool's name shows that."""
        calls, scanner, write = self._syntax.calls, self._scanner, self._write_arguments
        assert calls
        scanner.put_back(1)
        if calls.arguments is Arguments.NAMED_JSON:
            return (yield from self._read_named_json(head[0][:-1], is_marked))
        if not (is_marked or head["name"] in self._tools or calls.framing):
            self._write_markup(head[0][:-1])
            return False
        types = self._start_call(head["name"])
        if isinstance(tags := calls.arguments, TaggedArguments):
            reading = arguments.read_tagged(scanner, write, types, tags, calls.tail)
        elif calls.arguments is Arguments.GEMMA:
            reading = arguments.read_gemma(scanner, write, types)
        else:
            reading = arguments.read_json(scanner, write, types)
        self._is_call_complete = yield from reading
        return True

    def _read_named_json(self, head: str, is_marked: bool) -> Reading[bool]:
        scanner, pieces = self._scanner, list[str]()
        if start := (yield from scanner.match(_NAME_FIRST)):
            if not start.partial and (is_marked or start["name"] in self._tools):
                scanner.put_back(1)
                types, write = self._start_call(start["name"]), self._write_arguments
                self._is_call_complete = yield from arguments.read_json(scanner, write, types)
                yield from arguments.read_json(scanner, pieces.append, None, depth=1)
                return True
            scanner.put_back(len(start[0]))
        if key := (yield from scanner.match(_FIRST_KEY)):
            scanner.put_back(len(key[0]))
            is_whole = yield from arguments.read_json(scanner, pieces.append, None)
            if call := _parse_call("".join(pieces), is_marked):
                name, text = call
                if is_marked or name in self._tools:
                    whole = Scanner()
                    whole.add(text, is_last=True)
                    self._is_call_complete = yield from arguments.read_json(
                        whole, self._write_arguments, self._start_call(name)
                    )
                    return True
            if is_marked and scanner.is_exhausted and not is_whole:
                return False
        self._write_markup(head + "".join(pieces))
        return False

    def _start_call(self, name: str) -> ParameterTypes:
        self._held_space.clear()
        self._pending.append(ToolCallStart(self._num_calls, name))
        self._num_calls += 1
        return self._tools.get(name, {})

    def _write_arguments(self, text: str) -> None:
        self._emit(ToolCallArguments, text, self._num_calls - 1)

    def _write_markup(self, text: str) -> None:
        """Passes on as text what looked like the start of a call."""
        if text := self._syntax.special.sub("", text):
            self._write_text(text)

    def _write_text(self, text: str) -> None:
        if self._syntax.has_tools or self._drops_space:
            self._write_trimmed(Text, text)
        else:
            self._emit(Text, text)

    def _write_trimmed(self, kind: type, text: str) -> None:
        """Holds back white space until more text of the same kind follows it."""
        if self._drops_space and not (text := text.lstrip()):
            return
        self._drops_space = False
        if not (body := text.rstrip() if kind is Reasoning or self._syntax.has_tools else text):
            self._held_space.append(text)
            return
        self._emit(kind, "".join([*self._held_space, body]))
        self._held_space = [text[len(body) :]] if len(body) < len(text) else []

    def _drop_space(self) -> None:
        self._held_space, self._drops_space = [], True

    def _emit(self, kind: type, text: str, index: int = 0) -> None:
        last = self._pending[-1] if self._pending else None
        if isinstance(last, tuple) and last[0] is kind:
            last[2].append(text)
        else:
            self._pending.append((kind, index, [text]))


def _parse_call(text: str, is_marked: bool) -> tuple[str, str] | None:
    """Returns the name and the JSON arguments of a call whose keys came in an unusual order."""
    try:
        dumps(call := json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return None
    name, given = call.get("name"), call.get("arguments", call.get("parameters"))
    if not (isinstance(name, str) and name and call.keys() <= set(_CALL_KEYS)):
        return None
    if given is None and not is_marked:
        return None
    return name, given if isinstance(given, str) and given else dumps(given or {})
