"""Writes fixed text in Lark, where some of that text may be special tokens."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

ANY_TEXT = "/(?s:.)*/"


class Regex(NamedTuple):
    source: str


# White space is bounded, so that a model cannot put off its next word for ever.
SPACE = Regex(r"[ \t\r\n]{0,8}")


def escape(text: str) -> str:
    return "".join(it if it.isascii() and it.isalnum() else f"\\x{{{ord(it):x}}}" for it in text)


def not_starting_with(regex: str) -> str:
    """Returns a terminal for the texts that do not start with a match of the regular expression.

    What follows the match is written as any bytes, and not as any characters. Only then does
    llguidance see at once that a text has failed, without searching a long bounded string.
    """
    return rf"~(/{regex}/ (~/[^\s\S]/))"


class MarkerRules:
    """Gathers the rules of one grammar."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        names = sorted(filter(None, special_ids), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, names))})" if names else "(?!)")
        self._names: dict[tuple[str, str], str] = {}
        self.lines: list[str] = []

    def add(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Returns the name of a rule with this body. An upper-case prefix makes it a terminal."""
        if (key := (prefix + options, body)) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def reserve(self) -> str:
        """Returns a new name, for a rule that the caller will add to `lines`."""
        name = f"rule{len(self._names)}"
        self._names["", name] = name
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.add(" | ".join(option or '""' for option in options))

    def sequence(self, items: Iterable[str | Regex]) -> str:
        """Joins all that lies between two special tokens into one terminal.

        llguidance's lexer never backtracks, so a short terminal would be lost wherever a longer one
        starts with the same characters.
        """
        symbols, run = [], list[Regex]()
        for item in [*self._split(items), None]:
            if isinstance(item, Regex):
                if item != SPACE or run[-1:] != [SPACE]:
                    run.append(item)
                continue
            if run:
                symbols.append(f"/{''.join(it.source for it in run)}/")
                run = []
            if item is not None:
                symbols.append(f"<[{item}]>")
        return " ".join(symbols)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Returns a rule for the terminal `text`, which ends at the first marker, with the marker.

        A marker with special tokens also counts when it is spelt out, as the output looks the same.
        """
        options = [self.add(f"({text}) /{escape(marker)}/", "until", "[lazy]")]
        start, *rest = self._special.split(marker)
        if rest:
            before = self.add(f"({text}) /{escape(start)}/" if start else text, "BEFORE")
            options.append(f"{before} {self.sequence(rest)}")
        return self.either(options)

    def _split(self, items: Iterable[str | Regex]) -> Iterable[Regex | int]:
        for item in items:
            if isinstance(item, Regex):
                yield item
            else:
                for part in filter(None, self._special.split(item)):
                    is_special = part in self._special_ids
                    yield self._special_ids[part] if is_special else Regex(escape(part))
