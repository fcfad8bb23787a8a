"""The neutral events of a reply. Parsers produce them, and each protocol formats them."""

import secrets
import string
from dataclasses import dataclass, field
from typing import Protocol


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(slots=True)
class Text:
    """More of the answer. The text is never empty."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """More of the model's reasoning. The text is never empty."""

    text: str


@dataclass(slots=True)
class ToolCallStart:
    """The start of a call. A reply's calls are numbered from 0, and never interleave."""

    index: int
    name: str
    # This has nine letters and digits, the only form of id that every chat template takes.
    id: str = field(default_factory=_new_call_id)


@dataclass(slots=True)
class ToolCallArguments:
    """More of the newest call's arguments. The pieces of a finished call join to a JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class Finish:
    """The last event of a reply. Its reason is stop, length, abort or tool_calls."""

    reason: str


Event = Text | Reasoning | ToolCallStart | ToolCallArguments | Finish


class OutputParser(Protocol):
    """Turns the text of one reply into events, however that text is split."""

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """Returns the events that the text completes. The last piece has a `finish_reason`."""
