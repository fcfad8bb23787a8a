"""Tokenises a long text in overlapping windows, with the ids that one call would give.

One call on a megabyte cannot be interrupted, and needs hundreds of megabytes. Between windows, the
caller can stop because its client has left or because the text already has too many tokens.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer, models

from octavo_api.errors import OctavoError

WINDOW_CHARS = 1 << 14
OVERLAP_CHARS = 1 << 10
# A window of this size can take 140 MiB.
MAX_WINDOW_CHARS = 1 << 18


class Stretch(NamedTuple):
    """The ids of the next part of a text."""

    ids: list[int]
    num_more: int  # A low estimate of how many tokens follow. It is 0 only at the text's end.


class _Window:
    """The tokens of `text[start:end]`. Positions count characters of the whole text."""

    def __init__(self, backend: Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, end
        # Unlike `encode`, the batch calls release the GIL.
        (self._encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def position(self, index: int) -> int:
        span = self._encoding.token_to_chars(index)
        assert span
        return self.start + span[0]

    def index(self, position: int) -> int:
        """Returns the index of the first token that starts at the position or after it."""
        return bisect_left(range(len(self.ids)), position, key=self.position)

    def tokens(self, start: int, end: int) -> list[tuple[int, int]]:
        return [(self.ids[i], self.position(i)) for i in range(self.index(start), self.index(end))]

    def count_words(self, start: int, end: int) -> int:
        """Words are the parts that the pre-tokenizer makes, which the model splits one by one."""
        return len(
            set(map(self._encoding.token_to_word, range(self.index(start), self.index(end))))
        )


def encode_in_windows(backend: Tokenizer, text: str) -> Iterator[Stretch]:
    """Yields the text's ids, without the special tokens that the tokenizer adds around a text.

    A window's first and last tokens may be wrong, since it cuts through words. Two windows are
    spliced only where they give the same tokens for the middle half of their overlap, and nothing
    beyond it can change what comes before. Otherwise the first window is doubled.
    """
    if len(text) <= WINDOW_CHARS:
        yield Stretch(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, 0)
        return
    is_bpe = isinstance(backend.model, models.BPE)
    window, num_yielded = _Window(backend, text, 0, WINDOW_CHARS), 0
    while window.end < len(text):
        start = window.end - OVERLAP_CHARS
        low, high = start + OVERLAP_CHARS // 4, window.end - OVERLAP_CHARS // 4
        splice, shared = window.index(low), window.tokens(low, high)
        # Starting at a token keeps a long run of digits or of one letter in the same phase.
        if (first := window.index(start)) < splice:
            start = window.position(first)
        following = _Window(backend, text, start, start + WINDOW_CHARS)
        # BPE's splits of two parts of a word join up if they share tokens. Other models, such as
        # Unigram and WordPiece, split a word as a whole.
        num_units = len(shared) if is_bpe else window.count_words(low, high)
        is_settled = num_units > 1 and not all(map(_can_depend_on_distant_text, text[low:high]))
        if is_settled and following.tokens(low, high) == shared:
            yield Stretch(window.ids[num_yielded:splice], 1)
            window, num_yielded = following, following.index(low)
        else:
            if any(token.lstrip for token in backend.get_added_tokens_decoder().values()):
                # A later token may swallow the white space at the end, which so does not count.
                splice = window.index(len(text[:low].rstrip()))
            yield Stretch([], 1 + max(splice - num_yielded, 0) // 2)
            if (num_chars := window.end - window.start) >= MAX_WINDOW_CHARS:
                problem = (
                    f"has a word or a run of white space of about {num_chars} characters or more"
                )
                raise OctavoError.invalid("prompt", problem)
            window = _Window(backend, text, window.start, window.end + num_chars)
    yield Stretch(window.ids[num_yielded:], 0)


def _can_depend_on_distant_text(char: str) -> bool:
    """How a run of white space is split depends on its end, and a run of accents is reordered."""
    return char.isspace() or unicodedata.combining(char) > 0
