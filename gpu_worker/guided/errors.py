"""How a guide fails."""

import re

_MAX_CAUSE_CHARS = 400
# What llguidance adds to a cause: the place of a one-line grammar's only item, then an excerpt.
_DECORATION = re.compile(r"^at 1\(8\): |(\n +\d+ \| |<non-verbose/>|<backtrace>).*", re.DOTALL)


class GuideError(Exception):
    """A guide cannot be used. The text names the cause, for the client."""


def cause(message: str) -> str:
    """A message may quote a whole guide, and a gRPC status is small."""
    if message.startswith("NoExtensionBias"):
        return "the guide is not complete, yet no token can follow"
    text = _DECORATION.sub("", message).strip()
    half = _MAX_CAUSE_CHARS // 2
    return text if len(text) <= _MAX_CAUSE_CHARS else f"{text[:half]} ... {text[-half:]}"
