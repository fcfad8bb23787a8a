"""Writes the grammar of a reply that calls tools in the model's own format."""

from collections.abc import Mapping

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.markers import ANY_TEXT, SPACE, MarkerRules, Regex, escape, not_starting_with
from gpu_worker.guided.raw_values import GemmaValues, TaggedValues
from gpu_worker.guided.schema.embedding import EmbeddedSchema
from gpu_worker.guided.schema.reading import read_json
from octavo_api.reply_formats import (
    CALL_FORMATS,
    PLACEHOLDERS,
    Arguments,
    TaggedArguments,
    parts_of,
    trigger_of,
)
from octavo_api.v1 import request_pb2 as pb

_ANY_OBJECT = '{"type": "object"}'


def reply_rules(calls: pb.ToolCalls, special_ids: Mapping[str, int], answer: str | None) -> str:
    """`answer` names the grammar of a reply without calls. With None, that is free text."""
    if calls.format not in CALL_FORMATS:
        raise GuideError(cause(f"{calls.format!r} is none of {', '.join(CALL_FORMATS)}"))
    return _ReplyGrammar(calls, special_ids).write(answer)


class _ReplyGrammar:
    def __init__(self, calls: pb.ToolCalls, special_ids: Mapping[str, int]) -> None:
        self._calls, self._format = calls, CALL_FORMATS[calls.format]
        self._rules = MarkerRules(special_ids)
        self._arguments = {tool.name: self._write_arguments(tool) for tool in calls.tools}

    def write(self, answer: str | None) -> str:
        form, rules, calls = self._format, self._rules, self._calls
        # Free text may lead up to the calls, unless it would need a frame of its own.
        has_lead = not (calls.is_required or answer or form.text_opening)
        options = []
        if calls.tools:
            more = ""
            if calls.is_parallel and form.separator is not None:
                later = rules.either(self._call(form.separator + head) for head in self._heads)
                more = f"{later}*"
            first = rules.either(self._first_call(form.opening + it, has_lead) for it in form.heads)
            options.append(f"{first} {more} {self._fill(form.closing)}")
        if not calls.is_required:
            options.append(f"{self._fill(form.text_opening)} {answer or self._free_text()}")
        turn = f"({self._fill(form.turn_opening)})?" if form.turn_opening else ""
        start = f"start: {turn} {rules.either(options)}"
        return "\n".join([start, *rules.lines])

    @property
    def _heads(self) -> list[str]:
        """A head that starts with the separator is not offered again after one."""
        separator = self._format.separator
        return [it for it in self._format.heads if not (separator and it.startswith(separator))]

    def _first_call(self, pattern: str, has_lead: bool) -> str:
        if has_lead and (trigger := trigger_of(pattern)):
            lead = self._rules.until(trigger, self._free_text())
            return f"{lead} {self._call(pattern.removeprefix(trigger))}"
        return self._call(" " + pattern if self._calls.is_required else pattern)

    def _free_text(self) -> str:
        """Returns a terminal for text that the parser would not read as an unconstrained call."""
        form, banned = self._format, []
        for head in [*form.heads, *form.lax_heads] if not form.text_opening else []:
            if not (trigger := trigger_of(form.opening + head)):
                names = f"({'|'.join(map(escape, self._arguments))})"
                parts = parts_of(head)
                start = (
                    r"\s*" if p.isspace() else names if p == "{name}" else escape(p) for p in parts
                )
                banned.append(rf"\s*{''.join(start)}\{{")
            elif head in form.lax_heads and not form.opening:
                banned.append(f"(?s:.)*{escape(trigger)}")
        return self._rules.add(" & ".join([ANY_TEXT, *map(not_starting_with, banned)]), "TEXT")

    def _call(self, head: str) -> str:
        options = (f"{self._fill(head, name=name)} {it}" for name, it in self._arguments.items())
        return self._rules.add(f"{self._rules.either(options)} {self._fill(self._format.tail)}")

    def _fill(self, pattern: str, **values: str | Regex) -> str:
        def item(part: str) -> str | Regex:
            if part in PLACEHOLDERS:
                return values.get(part[1:-1], Regex(f"({PLACEHOLDERS[part]})"))
            return SPACE if part.isspace() else part

        return self._rules.sequence(map(item, parts_of(pattern)))

    def _write_arguments(self, tool: pb.ToolSchema) -> str:
        form, rules = self._format, self._rules
        try:
            schema = EmbeddedSchema(read_json(tool.parameters or _ANY_OBJECT, "the schema"))
            if isinstance(form.arguments, TaggedArguments):
                return TaggedValues(rules, schema).arguments(form.arguments, self._fill)
            if form.arguments is Arguments.GEMMA:
                return GemmaValues(rules, schema).value(schema.root)
        except (GuideError, RecursionError) as error:
            problem = error if isinstance(error, GuideError) else "it refers to itself endlessly"
            raise GuideError(cause(f"the tool {tool.name}: {problem}")) from None
        if form.arguments is Arguments.JSON:
            return rules.add(schema.rule(schema.root))
        properties = {"name": {"const": tool.name}, form.arguments_key: schema.root}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return rules.add(schema.rule(call | {"additionalProperties": False}))
