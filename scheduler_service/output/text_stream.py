"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence
from copy import copy
from itertools import islice

from scheduler_service.model.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
_MAX_CHARACTER_TOKENS = 4
# Keeps a run of tokens that all end inside a character from costing n squared.
_MAX_PENDING_TOKENS = 64


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the one before it."""

    def __init__(
        self, tokenizer: Tokenizer, preceding_ids: Sequence[int] = (), shown_ids: Sequence[int] = ()
    ) -> None:
        """With `preceding_ids` the text continues theirs, and so keeps a leading space."""
        self._tokenizer = tokenizer
        self._shown_ids = tuple(shown_ids)
        self._pending: list[int] = []
        self._num_sent = 0  # characters of the pending tokens' text
        self._clean_ups = [_Replacer(old, new) for old, new in tokenizer.clean_ups]
        # Ids past the tokenizer's are virtual tokens.
        known = (i for i in reversed(preceding_ids) if i < tokenizer.num_ids)
        ordinary = (i for i in known if i not in tokenizer.special_ids)
        tail = list(islice(ordinary, _MAX_CONTEXT_TOKENS))[::-1]
        suffixes = (tail[-length:] for length in range(1, len(tail) + 1))
        self._set_context(next((s for s in suffixes if _BROKEN not in tokenizer.decode(s)), tail))

    def copy(self) -> "Detokenizer":
        twin = copy(self)
        twin._pending, twin._clean_ups = self._pending[:], list(map(copy, self._clean_ups))
        return twin

    def push(self, token_id: int) -> str:
        """The new text, short of what later tokens may change."""
        if token_id in self._tokenizer.special_ids and token_id not in self._shown_ids:
            return ""
        text = self._decode_next(token_id)
        for replacer in self._clean_ups:
            text = replacer.push(text)
        return text

    def flush(self) -> str:
        text = self._pending_text()[self._num_sent :] if self._pending else ""
        for replacer in self._clean_ups:
            text = replacer.push(text) + replacer.held
        return text

    def _decode_next(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        unsent = text[self._num_sent :]
        if not text.endswith(_BROKEN):
            self._set_context(self._pending)
            self._pending, self._num_sent = [], 0
            return unsent
        num_held = len(unsent) - len(unsent.rstrip(_BROKEN))
        if len(self._pending) >= _MAX_PENDING_TOKENS:
            self._set_context([])
            del self._pending[:-_MAX_CHARACTER_TOKENS]
            text = self._pending_text()
            num_held = min(num_held, len(text))
        self._num_sent = len(text) - num_held
        return unsent[: len(unsent) - num_held]

    def _set_context(self, token_ids: list[int]) -> None:
        self._context = token_ids
        self._context_text = self._tokenizer.decode(token_ids)

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # A byte-fallback decoder spoils a whole run of bytes when the run's end is incomplete.
        return self._tokenizer.decode(self._pending)


class TextStream:
    """Holds back text for as long as it might be the start of a stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._detokenizer = detokenizer
        self._stops = stops
        self._held = ""

    def copy(self) -> "TextStream":
        twin = copy(self)
        twin._detokenizer = self._detokenizer.copy()
        return twin

    def push(self, token_id: int) -> str:
        text = self._detokenizer.push(token_id)
        return self._scan(text) if self._stops else text

    def flush(self) -> str:
        """All that was held back. Call it once, at the end."""
        if self.has_stopped:
            return ""
        text = self._scan(self._detokenizer.flush())
        return text + self._held

    def _scan(self, new: str) -> str:
        text = self._held + new
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(matches)]
        cut = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


class _Replacer:
    """`str.replace` on text that comes in pieces."""

    def __init__(self, old: str, new: str) -> None:
        self.held = ""
        self._old = old
        self._new = new

    def push(self, text: str) -> str:
        *parts, rest = (self.held + text).split(self._old)
        cut = _partial_match(rest, self._old)
        self.held = rest[cut:]
        return self._new.join([*parts, rest[:cut]])


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of the text that begins the stop string starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
