"""Matches a caller's regular expressions within bounds on time and memory."""

import math
import re
import time
from typing import Any

import regex

from scheduler_service.peft.refusals import refuse

MAX_PATTERN_CHARS = 4096
_MAX_UNROLLED_CHARS = 200_000
_MAX_MATCH_S = 1.0
_MAX_TOTAL_S = 20.0
_PLAIN = re.compile(r"[\w.]*")
_COUNT = re.compile(r"\{(\d+)")
# Verbose mode would let spaces and comments hide a count.
_VERBOSE = re.compile(r"\(\?[\w-]*x")


class Patterns:
    """Matches the patterns of one adapter's config, which share one budget of time and size."""

    def __init__(self) -> None:
        self._compiled: dict[tuple[str, str], Any] = {}
        self._spent_s = 0.0
        self._unrolled_chars = 0

    def match(self, field: str, pattern: str, name: str, frame: str = "(?:{})$") -> Any:
        """Matches from the start of `name`, with `pattern` set in `frame`."""
        started = time.thread_time()
        try:
            if self._spent_s > _MAX_TOTAL_S:
                raise TimeoutError
            if (pattern, frame) not in self._compiled:
                self._compiled[pattern, frame] = self._compile(field, pattern, frame)
            compiled = self._compiled[pattern, frame]
            if isinstance(compiled, re.Pattern):
                return compiled.match(name)
            return compiled.match(name, timeout=_MAX_MATCH_S, concurrent=True)
        except (MemoryError, TimeoutError):
            raise refuse(field, f"matching {pattern!r:.80} takes too long") from None
        finally:
            self._spent_s += time.thread_time() - started

    def _compile(self, field: str, pattern: str, frame: str) -> Any:
        if len(pattern) > MAX_PATTERN_CHARS:
            raise refuse(field, f"a pattern is over the limit of {MAX_PATTERN_CHARS} characters")
        if _PLAIN.fullmatch(pattern):
            # Configs have hundreds of plain names. They cannot backtrack far, and `re` is faster.
            return re.compile(frame.format(pattern))
        self._unrolled_chars += _unrolled_size(pattern)
        if self._unrolled_chars > _MAX_UNROLLED_CHARS or _VERBOSE.search(pattern):
            raise refuse(field, f"{pattern!r:.80} is too complex")
        try:
            return regex.compile(frame.format(pattern), cache_pattern=False)
        except Exception:
            # Besides regex.error, the parser lets ValueError, KeyError and others out.
            raise refuse(field, f"{pattern!r:.80} is not a regular expression") from None


def _unrolled_size(pattern: str) -> int:
    """Bounds a compiled pattern's size. Compiling unrolls repeats, and has no timeout."""
    copies = math.prod(int(count) + 1 for count in _COUNT.findall(pattern))
    return len(pattern) * copies << pattern.count(")+")
