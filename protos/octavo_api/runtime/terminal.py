"""Makes text safe to show on a terminal, which would obey the control characters in it."""

import re

# C0 controls but for tab and newline, DEL, C1 controls, and the characters that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A streamed piece of text may end between the two characters of a Windows line ending.
_LINE_END_RETURNS = re.compile(r"\r(?=\n|\Z)")


def escape_controls(text: str) -> str:
    r"""Spells each control character out, as in \x1b. Windows line endings become newlines."""
    text = _LINE_END_RETURNS.sub("", text)
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
