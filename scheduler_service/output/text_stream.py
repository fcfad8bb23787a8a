"""Incremental detokenisation, and the search for stop strings in the text that it gives."""

import re
from collections.abc import Container, Sequence
from copy import copy
from itertools import islice

from scheduler_service.model.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
_MAX_CHARACTER_TOKENS = 4
# Without this limit, a run of tokens that all end inside a character would cost quadratic time.
_MAX_PENDING_TOKENS = 64
# Decoded text never holds a surrogate, so surrogates can stand for the special tokens it hides.
_SURROGATES = range(0xD800, 0xE000)


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the one before it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        preceding_ids: Sequence[int] = (),
        shown_ids: Container[int] = (),
    ) -> None:
        """With `preceding_ids` the text continues theirs, and so keeps a leading space."""
        self.tokenizer = tokenizer
        self.shown_ids = shown_ids
        self._pending: list[int] = []
        self._num_sent = 0  # This counts characters of the pending tokens' text.
        self._clean_ups = [_Replacer(old, new) for old, new in tokenizer.clean_ups]
        # Ids beyond the vocabulary are virtual tokens, which have no text.
        known = (i for i in reversed(preceding_ids) if i < tokenizer.num_ids)
        ordinary = (i for i in known if i not in tokenizer.special_ids)
        tail = list(islice(ordinary, _MAX_CONTEXT_TOKENS))[::-1]
        suffixes = (tail[-length:] for length in range(1, len(tail) + 1))
        self._set_context(next((s for s in suffixes if _BROKEN not in tokenizer.decode(s)), tail))

    def copy(self) -> "Detokenizer":
        fork = copy(self)
        fork._pending, fork._clean_ups = self._pending[:], list(map(copy, self._clean_ups))
        return fork

    @property
    def is_settled(self) -> bool:
        """Whether the text so far is complete, so that no later token can change its end."""
        return not (self._pending or self._clean_ups or self._context_text.endswith(_BROKEN))

    def push(self, token_id: int) -> str:
        """Returns the new text, except for an end that later tokens may still change."""
        tokenizer = self.tokenizer
        if token_id in tokenizer.special_ids and token_id not in self.shown_ids:
            return ""
        if not self._pending and (text := tokenizer.plain_text_of(token_id)) is not None:
            self._context, self._context_text = [token_id], text
        else:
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
        if len(token_ids) == 1:
            self._context_text = self.tokenizer.text_of(token_ids[0])
        else:
            self._context_text = self.tokenizer.decode(token_ids)

    def _pending_text(self) -> str:
        text = self.tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # A byte-fallback decoder spoils a whole run of bytes when the run's end is incomplete.
        return self.tokenizer.decode(self._pending)


class TextStream:
    """Holds back text for as long as it might be the start of a stop string."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        min_tokens: int = 0,
        includes_stop: bool = False,
    ) -> None:
        """No stop string matches until a token after the first `min_tokens` completes it."""
        self._includes_stop = includes_stop
        # This is the stop string that has matched, if one has.
        self.matched_stop = ""
        self._detokenizer = detokenizer
        self._num_until_stops = min_tokens + 1
        self._held = ""
        # The text hides special tokens. One that a stop string spells is searched for by a
        # placeholder, which is removed again before any text is sent.
        self._placeholders: dict[int, str] = {}
        pattern = detokenizer.tokenizer.special_pattern
        # This maps each string that is searched for to the stop string that it stands for.
        self._stops = {
            it: stop for stop in stops for it in (stop, pattern.sub(self._placeholder, stop))
        }
        self.first_characters = frozenset(it[0] for it in self._stops)
        self._removals = dict.fromkeys(map(ord, self._placeholders.values()))

    def copy(self) -> "TextStream":
        fork = copy(self)
        fork._detokenizer = self._detokenizer.copy()
        return fork

    @property
    def is_settled(self) -> bool:
        """Whether a plain token can skip `push`, if its text has none of `first_characters`."""
        is_counting = self._stops and self._num_until_stops > 0
        return self._detokenizer.is_settled and not (self._held or is_counting)

    def push(self, token_id: int) -> str:
        text = self._detokenizer.push(token_id)
        if not self._stops:
            return text
        self._num_until_stops -= 1
        if self._placeholders:
            return self._scan(text + self._placeholders.get(token_id, "")).translate(self._removals)
        return self._scan(text)

    def flush(self) -> str:
        """Returns all the text that was held back. Call it once, when the output ends."""
        if self.matched_stop:
            return ""
        text = self._scan(self._detokenizer.flush())
        return (text + self._held).translate(self._removals)

    def _placeholder(self, special: re.Match[str]) -> str:
        token_id = self._detokenizer.tokenizer.special_id_of[special[0]]
        if token_id in self._detokenizer.shown_ids:
            return special[0]
        unused = _SURROGATES[len(self._placeholders) % len(_SURROGATES)]
        return self._placeholders.setdefault(token_id, chr(unused))

    def _scan(self, new: str) -> str:
        if not self._held and self.first_characters.isdisjoint(new):
            return new
        text = self._held + new
        if self._num_until_stops <= 0:
            # A match that ends in the held text was complete before the minimum, and was passed.
            matches = [
                (start, len(it), stop)
                for it, stop in self._stops.items()
                if (start := text.find(it, max(len(self._held) - len(it) + 1, 0))) >= 0
            ]
            if matches:
                (start, length, self.matched_stop), self._held = min(matches), ""
                return text[: start + length if self._includes_stop else start]
        cut = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


class _Replacer:
    """Does what `str.replace` does, on text that arrives in pieces."""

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
    """Returns where the longest suffix of the text starts that may grow into the stop string."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
