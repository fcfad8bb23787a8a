"""Works out how a model writes its replies, and makes parsers for them."""

import hashlib
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from octavo.gateway.parsers.events import OutputParser
from octavo.gateway.parsers.reply_parser import ReplyParser, Syntax
from octavo.gateway.parsers.response_template import ResponseTemplate, TemplateParser
from octavo.gateway.parsers.value_types import ParameterTypes
from octavo_api import reply_formats
from octavo_api.reply_formats import CallFormat, ReasoningFormat
from octavo_api.v1 import response_pb2 as pb

NewParser = Callable[[Mapping[str, ParameterTypes], pb.ReasoningState.ValueType], OutputParser]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplyFormat:
    """How a model writes a reply under some chat template."""

    # This is None if the template shows tools to the model in a way that Octavo does not know.
    calls: CallFormat | None
    reasoning: ReasoningFormat | None
    # The checkpoint's own description is used only where `calls` is None.
    declared: ResponseTemplate | None = None
    template_sha256: bytes = b""

    @classmethod
    def of(
        cls,
        template: str,
        call_format: str,
        reasoning_format: str = "auto",
        response_template: str = "",
    ) -> "ReplyFormat":
        """Takes the names of the two formats. Any other name stands for none."""
        calls, declared = reply_formats.CALL_FORMATS.get(call_format), None
        if not template:
            calls = reply_formats.HERMES  # The scheduler refuses every chat, and says why.
        elif response_template and not calls:
            try:
                declared = ResponseTemplate(response_template)
            except (ValueError, TypeError) as error:
                logger.warning("cannot use the model's response_template: %s", error)
        reasoning = reply_formats.REASONING_FORMATS.get(reasoning_format)
        if reasoning_format == "auto":
            own = declared.reasoning if declared else None
            reasoning = own or reply_formats.reasoning_format_of(template)
        return cls(calls, reasoning, declared, hashlib.sha256(template.encode()).digest())


@lru_cache(maxsize=256)
def parser_factory(
    calls: CallFormat | ResponseTemplate | None,
    reasoning: ReasoningFormat | None,
    has_tools: bool,
    special_tokens: Collection[str],
) -> tuple[NewParser, tuple[str, ...]]:
    """Returns what makes parsers, and those of the special tokens that they need to see."""

    def special_in(*texts: str) -> tuple[str, ...]:
        joined = "\0".join(texts)
        return tuple(sorted(token for token in special_tokens if token and token in joined))

    markup = [reasoning.opening, reasoning.closing] if reasoning else []
    if isinstance(calls, ResponseTemplate):
        syntax, shown = (
            Syntax(None, reasoning, special_in(*markup), False),
            special_in(calls.markup),
        )

        def new_parser(
            tools: Mapping[str, ParameterTypes], start: pb.ReasoningState.ValueType
        ) -> OutputParser:
            return TemplateParser(calls, tools, shown, ReplyParser(syntax, {}, start))

        return new_parser, special_in(calls.markup, *markup)
    if calls:
        markup += [*calls.framing, *(calls.patterns if has_tools else ())]
    shown = special_in(*markup)
    return partial(ReplyParser, Syntax(calls, reasoning, shown, has_tools)), shown
