"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence

from scheduler_service.requests.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
# No character takes this many tokens. The bound keeps a run of stray bytes from costing n squared.
_MAX_PENDING_TOKENS = 64


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the one before it."""

    def __init__(self, tokenizer: Tokenizer, preceding_ids: Sequence[int] = ()) -> None:
        """With `preceding_ids` the text continues theirs, and so keeps a leading space."""
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._num_sent = 0  # characters of the pending tokens' text
        tail = [i for i in preceding_ids[-_MAX_CONTEXT_TOKENS:] if i not in tokenizer.special_ids]
        suffixes = (tail[-length:] for length in range(1, len(tail) + 1))
        self._set_context(next((s for s in suffixes if _BROKEN not in tokenizer.decode(s)), []))

    def push(self, token_id: int) -> str:
        """The new text, short of a character whose bytes are still coming."""
        if token_id in self._tokenizer.special_ids:
            return ""
        self._pending.append(token_id)
        text = self._pending_text()
        if text.endswith(_BROKEN) and len(self._pending) < _MAX_PENDING_TOKENS:
            new = text.rstrip(_BROKEN)[self._num_sent :]
            self._num_sent += len(new)
            return new
        new = text[self._num_sent :]
        self._set_context(self._pending)
        self._pending, self._num_sent = [], 0
        return new

    def flush(self) -> str:
        return self._pending_text()[self._num_sent :] if self._pending else ""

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


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of the text that begins the stop string starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
