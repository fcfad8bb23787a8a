"""Tokenises a long text in overlapping windows, with the ids that one call would give.

One call on a megabyte cannot be interrupted, and needs hundreds of megabytes. Between windows, the
caller can stop because its client has left or because the text already has too many tokens.
"""

from bisect import bisect_left
from collections.abc import Iterator

from tokenizers import Tokenizer

WINDOW_CHARS = 1 << 14
OVERLAP_CHARS = 1 << 10


class _Window:
    """The tokens of `text[start:end]`. Positions count characters of the whole text."""

    def __init__(self, backend: Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, end
        # Unlike `encode`, the batch calls release the GIL.
        (self._encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def position(self, index: int) -> int:
        return self.start + int(self._encoding.token_to_chars(index)[0])

    def index(self, position: int) -> int:
        """Returns the index of the first token that starts at the position or after it."""
        return bisect_left(range(len(self.ids)), position, key=self.position)

    def tokens(self, start: int, end: int) -> list[tuple[int, int]]:
        return [(self.ids[i], self.position(i)) for i in range(self.index(start), self.index(end))]


def encode_in_windows(backend: Tokenizer, text: str) -> Iterator[tuple[list[int], bool]]:
    """Yields the ids of each further stretch of the text, and whether it is the last.

    A window's first and last tokens may be wrong, since it cuts through words. Two windows are
    spliced only where they give the same tokens for the middle half of their overlap.
    """
    if len(text) <= WINDOW_CHARS:
        yield backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, True
        return
    window, num_yielded = _Window(backend, text, 0, WINDOW_CHARS), 0
    while window.end < len(text):
        start = window.end - OVERLAP_CHARS
        low, high = start + OVERLAP_CHARS // 4, window.end - OVERLAP_CHARS // 4
        splice = window.index(low)
        yield window.ids[num_yielded:splice], False
        # Starting at a token keeps a long run of digits or of one letter in the same phase.
        if (first := window.index(start)) < splice:
            start = window.position(first)
        following = _Window(backend, text, start, start + WINDOW_CHARS)
        if following.tokens(low, high) == window.tokens(low, high):
            window, num_yielded = following, following.index(low)
        else:
            longer = _Window(backend, text, window.start, 2 * window.end - window.start)
            window, num_yielded = longer, splice
    yield window.ids[num_yielded:], True
