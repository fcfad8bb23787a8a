"""Tokenises a long text in overlapping windows, with the ids that one call would give.

One call on a megabyte cannot be interrupted, and needs hundreds of megabytes. Between windows, the
caller can stop because its client has left or because the text already has too many tokens.
"""

import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer, models

from octavo_api.errors import OctavoError
from scheduler_service.model.window_cache import Splice, WindowCache

WINDOW_CHARS = 1 << 14
OVERLAP_CHARS = 1 << 10
# A window of this size can take 140 MiB.
MAX_WINDOW_CHARS = 1 << 18


class Stretch(NamedTuple):
    """The ids of the next part of a text."""

    ids: Sequence[int]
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


def encode_in_windows(
    backend: Tokenizer, text: str, cache: WindowCache, audience: bytes
) -> Iterator[Stretch]:
    """Yields the text's ids, without the special tokens that the tokenizer adds around a text.

    Texts of the same audience reuse each other's windows. With an empty one, nothing is kept.
    """
    start = num_repeated = 0
    window = None  # It is tokenised only if the cache cannot take the text further.
    while start + WINDOW_CHARS < len(text):
        # A splice that needs no larger window depends on nothing beyond the next window.
        key = cache.key(audience, text[start : start + 2 * WINDOW_CHARS], num_repeated)
        if splice := cache.get(key):
            window = None
        else:
            window = window or _Window(backend, text, start, start + WINDOW_CHARS)
            splice, window = yield from _splice(backend, text, window, num_repeated)
            if audience and window and window.end <= start + 2 * WINDOW_CHARS:
                cache.put(key, splice)
        is_last = not splice.num_chars
        yield Stretch(splice.ids, 0 if is_last else 1)
        if is_last:
            return
        start, num_repeated = start + splice.num_chars, splice.num_repeated
    if window:
        yield Stretch(window.ids[num_repeated:], 0)
    else:
        (encoding,) = backend.encode_batch_fast([text[start:]], add_special_tokens=False)
        yield Stretch(encoding.ids[num_repeated:], 0)


def _splice(
    backend: Tokenizer, text: str, window: _Window, num_repeated: int
) -> Generator[Stretch, None, tuple[Splice, _Window | None]]:
    """Joins a window to the next one, and returns that too, unless the text ends first.

    A window's first and last tokens may be wrong, since it cuts through words. Two windows are
    spliced only where they give the same tokens for the middle half of their overlap, and nothing
    beyond it can change what comes before. Otherwise the first window is doubled, and an empty
    stretch lets the caller stop.
    """
    is_bpe = isinstance(backend.model, models.BPE)
    while window.end < len(text):
        start = window.end - OVERLAP_CHARS
        low, high = start + OVERLAP_CHARS // 4, window.end - OVERLAP_CHARS // 4
        end, shared = window.index(low), window.tokens(low, high)
        # Starting at a token keeps a long run of digits or of one letter in the same phase.
        if (first := window.index(start)) < end:
            start = window.position(first)
        following = _Window(backend, text, start, start + WINDOW_CHARS)
        # BPE's splits of two parts of a word join up if they share tokens. Other models, such as
        # Unigram and WordPiece, split a word as a whole.
        num_units = len(shared) if is_bpe else window.count_words(low, high)
        is_settled = num_units > 1 and not all(map(_can_depend_on_distant_text, text[low:high]))
        if is_settled and following.tokens(low, high) == shared:
            ids = array("i", window.ids[num_repeated:end])
            return Splice(ids, start - window.start, following.index(low)), following
        if any(token.lstrip for token in backend.get_added_tokens_decoder().values()):
            # A later token may swallow the white space at the end, which so does not count.
            end = window.index(len(text[:low].rstrip()))
        yield Stretch([], 1 + max(end - num_repeated, 0) // 2)
        if (num_chars := window.end - window.start) >= MAX_WINDOW_CHARS:
            problem = f"has a word or a run of white space of about {num_chars} characters or more"
            raise OctavoError.invalid("prompt", problem)
        window = _Window(backend, text, window.start, window.end + num_chars)
    return Splice(array("i", window.ids[num_repeated:]), 0, 0), None


def _can_depend_on_distant_text(char: str) -> bool:
    """How a run of white space is split depends on its end, and a run of accents is reordered."""
    return char.isspace() or unicodedata.combining(char) > 0
