"""Lets a parser read text that arrives in pieces as if it were whole.

A parser is a generator, which yields when it needs more text. Every pattern matches a bounded
length and ends in a literal character, so the work is linear and no match can still grow.
"""

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple, TypeVar

import regex

from octavo_api.reply_formats import PLACEHOLDERS, parts_of

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

SPACE = r"\s{0,64}+"
NOTHING = "(?!)"


def regex_of(pattern: str) -> str:
    """Translates a format's pattern. Each placeholder becomes a group of its name."""

    def translate(part: str) -> str:
        if part in PLACEHOLDERS:
            return f"(?P<{part[1:-1]}>{PLACEHOLDERS[part]})"
        return SPACE if part.isspace() else regex.escape(part)

    return "".join(map(translate, parts_of(pattern)))


def any_of(expressions: Iterable[str]) -> Pattern:
    return regex.compile("|".join(expressions) or NOTHING)


def any_text(texts: Iterable[str]) -> Pattern:
    return any_of(map(regex.escape, texts))


class Markers(NamedTuple):
    """What ends a stretch of text. At one position, an earlier pattern wins over a later one."""

    first_characters: Pattern
    patterns: tuple[Pattern, ...]

    @classmethod
    def of(cls, first_characters: Iterable[str], *patterns: Pattern) -> "Markers":
        return cls(any_text(sorted(set(first_characters))), patterns)


class Scanner:
    def __init__(self) -> None:
        self.has_ended = False
        self._text = ""
        self._position = 0

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self.has_ended = is_last

    @property
    def is_exhausted(self) -> bool:
        return self.has_ended and self._position == len(self._text)

    def put_back(self, num_characters: int) -> None:
        """Undoes the end of the latest match. The parser must not have yielded since."""
        self._position -= num_characters

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        """Consumes the pattern if it comes next. At the end of the text a match may be partial."""
        while match := pattern.match(self._text, self._position, partial=True):
            if not match.partial or self.has_ended:
                self._position = match.end()
                break
            yield
        return match

    def match_whole(self, pattern: Pattern) -> Reading[Match | None]:
        match = yield from self.match(pattern)
        if match and match.partial:
            self.put_back(len(match[0]))
            return None
        return match

    def until(self, markers: Markers, write: Write) -> Reading[Match | None]:
        """Writes out the text before the next marker, and consumes that. The end gives None."""
        while True:
            found = markers.first_characters.search(self._text, self._position)
            end = found.start() if found else len(self._text)
            if end > self._position:
                write(self._text[self._position : end])
                self._position = end
            if found:
                for pattern in markers.patterns:
                    if match := (yield from self.match_whole(pattern)):
                        return match
                write(self._text[self._position])
                self._position += 1
            elif self.has_ended:
                return None
            else:
                yield
