"""The messages between the scheduler and a renderer process."""

import json
from typing import Any, NamedTuple


class RendererSetup(NamedTuple):
    """The scheduler sends this once, to describe its tokenizer."""

    variables: dict[str, Any]  # What every template can read, such as `bos_token`.
    special: list[str]
    markup: list[str]  # The added tokens that are not special but look like markup.
    mark: str  # What goes before each control token that is meant as one.
    trusts_text: bool  # Whether control tokens keep their meaning in a user's text.


class RenderJob(NamedTuple):
    """The serialised chat follows this message."""

    templates: dict[str, str]  # Their sources, by name.
    variables: dict[str, str]  # An adapter's values for `eos_token` and the like.
    image_token: str
    max_chars: int
    max_cpu_seconds: float
    # If an adapter has added tokens, these two take the place of the setup's.
    special: list[str] | None = None
    markup: list[str] | None = None


class RenderResult(NamedTuple):
    """The marked text follows this message, and is empty if there is a problem."""

    has_quotes: bool
    field: str = ""
    problem: str = ""


def pack(message: RendererSetup | RenderJob | RenderResult, payload: bytes = b"") -> bytes:
    """Makes a line of JSON, followed by the payload. One write wakes the reader only once."""
    return b"%s\n%s" % (json.dumps(message).encode(), payload)


def unpack(data: bytes) -> tuple[list[Any], bytes]:
    """Returns a message's fields and its payload."""
    line, _, payload = data.partition(b"\n")
    return json.loads(line), payload
