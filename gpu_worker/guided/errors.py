"""The errors of structured output, and their messages."""

import re

_MAX_CAUSE_CHARS = 400
# llguidance puts the position of a one-line grammar's only item before a cause, and an excerpt of
# the grammar after it.
_DECORATION = re.compile(r"^at 1\(8\): |(\n +\d+ \| |<non-verbose/>|<backtrace>).*", re.DOTALL)


class GuideError(Exception):
    """A guide cannot be used. The message tells the client why."""


def cause(message: str) -> str:
    """Shortens a message that may quote a whole guide, so that it fits in a gRPC status."""
    if message.startswith("NoExtensionBias"):
        return "the guide is not complete, yet no token can follow"
    text = _DECORATION.sub("", message).strip()
    half = _MAX_CAUSE_CHARS // 2
    return text if len(text) <= _MAX_CAUSE_CHARS else f"{text[:half]} ... {text[-half:]}"
