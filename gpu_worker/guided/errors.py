"""How a guide fails."""

_MAX_CAUSE_CHARS = 400


class GuideError(Exception):
    """A guide cannot be used. The text names the cause, for the client."""


def cause(message: str) -> str:
    """llguidance may quote a whole grammar, or add a backtrace, and a gRPC status is small."""
    text = message.partition("<non-verbose/>")[0].partition("<backtrace>")[0].strip()
    return text if len(text) <= _MAX_CAUSE_CHARS else text[:_MAX_CAUSE_CHARS] + "..."
