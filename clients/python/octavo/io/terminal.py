"""Prints the commands' output. Models, tenants and servers wrote much of it, so none is trusted."""

import sys
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from octavo_api.runtime.terminal import escape_controls


def echo(text: str = "", *, end: str = "\n", file: TextIO | None = None) -> None:
    """Prints at once. A terminal gets control characters escaped, and a pipe the exact text."""
    file = file or sys.stdout
    print(escape_controls(text) if file.isatty() else text, end=end, file=file, flush=True)


class PlainConsole(Console):
    """A rich console that shows every string, in tables too, as plain text."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_controls(text), **options)
