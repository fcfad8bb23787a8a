"""Parses a reply with transformers, by the response template that a checkpoint declares."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from octavo.gateway.parsers.events import (
    Event,
    Finish,
    OutputParser,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from octavo.gateway.parsers.scanner import any_text
from octavo.gateway.parsers.value_types import ParameterTypes, dumps
from octavo_api.reply_formats import ReasoningFormat

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

logger = logging.getLogger(__name__)


class ResponseTemplate:
    def __init__(self, source: str) -> None:
        """Raises ValueError if transformers cannot read the template."""
        # This import takes most of a second, and few models need it. It does not load torch.
        from transformers.utils.chat_parsing import ResponseParser

        self._parser_class, self._spec = ResponseParser, json.loads(source)
        self.new_parser({})
        # Special tokens may be found in this text, in which patterns have lost their escapes.
        self.markup = json.dumps(self._spec, ensure_ascii=False).replace("\\", "")
        fields = self._spec["fields"]
        field: dict[str, Any] = next(
            (fields[name] for name in _REASONING_FIELDS if name in fields), {}
        )
        opening, closing = field.get("open"), field.get("close")
        self.reasoning = None
        if isinstance(opening, str) and isinstance(closing, str):
            self.reasoning = ReasoningFormat("declared", opening.strip(), closing.strip())

    def new_parser(self, tools: Mapping[str, ParameterTypes]) -> Any:
        functions: list[Any] = [
            {"name": name, "parameters": {"properties": _properties(types)}}
            for name, types in tools.items()
        ]
        return self._parser_class(self._spec, prefix="", tools=functions)


class TemplateParser:
    """Implements `OutputParser`. `first` takes out the reasoning, which the prompt may open."""

    def __init__(
        self,
        template: ResponseTemplate,
        tools: Mapping[str, ParameterTypes],
        special_tokens: tuple[str, ...],
        first: OutputParser,
    ) -> None:
        self._first, self._parser = first, template.new_parser(tools)
        self._special = any_text(special_tokens)
        self._num_calls = 0

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        events: list[Event] = []
        for event in self._first.feed(text, finish_reason):
            if isinstance(event, Reasoning):
                events.append(event)
            elif self._parser:
                try:
                    if isinstance(event, Text):
                        events += self._translate(self._parser.feed(event.text))
                    else:
                        events += self._translate(self._parser.finalize()[1])
                except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    logger.warning("a reply did not fit the model's response template")
                    self._parser = None
        if finish_reason:
            has_called = finish_reason == "stop" and self._num_calls and self._parser
            events.append(Finish("tool_calls" if has_called else finish_reason))
        return events

    def _translate(self, found: list[dict[str, Any]]) -> Iterator[Event]:
        for event in found:
            if event["field"] != "tool_calls":
                if text := self._special.sub("", event.get("text", "")):
                    yield Reasoning(text) if event["field"] in _REASONING_FIELDS else Text(text)
            elif value := event.get("value"):
                for call in value if isinstance(value, list) else [value]:
                    name, given = call["function"]["name"], call["function"].get("arguments")
                    arguments = given if isinstance(given, str) else dumps(given or {})
                    yield ToolCallStart(self._num_calls, str(name))
                    yield ToolCallArguments(self._num_calls, arguments)
                    self._num_calls += 1


def _properties(types: ParameterTypes) -> dict[str, Any]:
    return {key: {"type": sorted(names)} for key, names in types.items()}
