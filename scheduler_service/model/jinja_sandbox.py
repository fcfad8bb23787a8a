"""A Jinja environment that offers what transformers offers to chat templates, with a size limit.

The limit here stops ordinary templates early on oversized input. A template that is written to
waste time or memory is stopped by the limits of its process, which `renderer_process` sets.
"""

import json
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from scheduler_service.model.control_tokens import QUOTE


class OutputTooLargeError(Exception):
    """A template wrote more characters than it was allowed."""


class _CharacterBudget:
    def __init__(self, max_chars: int) -> None:
        self._num_left = max_chars

    def join(self, chunks: Iterable[str]) -> str:
        """Joins the chunks, and stops asking for more as soon as the budget is spent."""
        taken = []
        for chunk in chunks:
            self._num_left -= len(chunk) - len(QUOTE) * chunk.count(QUOTE)
            if self._num_left < 0:
                raise OutputTooLargeError
            taken.append(chunk)
        return "".join(taken)


# Indented JSON has its own budget, since a template may gather it in a variable before printing.
_json_budget: ContextVar[_CharacterBudget] = ContextVar("json_budget")
_ESCAPED_QUOTE = json.dumps(QUOTE).strip('"')


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        text = encoder.encode(value)
    else:
        text = _json_budget.get().join(encoder.iterencode(value))
    return text.replace(_ESCAPED_QUOTE, QUOTE) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """Trainers wrap the assistant's text in `{% generation %}`. It changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _PublicNamespace(Namespace):
    """Hides attributes such as `__html__`, with which a template could pose as another object."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
            raise AttributeError(name)
        return super().__getattribute__(name)


_environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_environment.filters["tojson"] = _to_json
_environment.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda format: datetime.now().strftime(format),
    namespace=_PublicNamespace,
    # The class itself would expose its mutating methods, as in `dict.update(target, ...)`.
    dict=lambda *pairs, **items: dict(*pairs, **items),
)


class SandboxedTemplate:
    """Raises `jinja2.TemplateSyntaxError` if the source does not compile."""

    def __init__(self, source: str) -> None:
        tree = _environment.parse(source)
        constants = (node.value for node in tree.find_all(nodes.Const))
        # The strings in the template's expressions, which include the roles that it knows.
        self.constants = frozenset(value for value in constants if isinstance(value, str))
        self.attributes = frozenset(node.attr for node in tree.find_all(nodes.Getattr))
        self.raw_texts = [node.data for node in tree.find_all(nodes.TemplateData)]
        self._template: Template = _environment.from_string(tree)

    def render(self, variables: Mapping[str, Any], max_chars: int) -> str:
        token = _json_budget.set(_CharacterBudget(max_chars))
        try:
            return _CharacterBudget(max_chars).join(self._template.generate(variables))
        finally:
            _json_budget.reset(token)
