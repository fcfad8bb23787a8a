"""Remembers how recent windows of text were tokenised, so that a turn skips its history."""

import threading
from array import array
from collections import OrderedDict
from hashlib import blake2b
from typing import NamedTuple

# This is 32 MiB of ids, or about 70 conversations of 120,000 tokens.
_MAX_TOKENS = 1 << 23
# An entry's key and bookkeeping take as much memory as this many ids.
_ENTRY_TOKENS = 100


class Splice(NamedTuple):
    """What one window adds to a text's ids, and how the next window goes on from it."""

    ids: "array[int]"
    num_chars: int  # from this window's start to the next one's
    num_repeated: int  # tokens at the start of the next window, which `ids` has already


class WindowCache:
    """An LRU cache for one tokenizer. Any number of threads may use it at once."""

    def __init__(self) -> None:
        self._splices: OrderedDict[bytes, Splice] = OrderedDict()
        self._num_tokens = 0
        self._lock = threading.Lock()

    @staticmethod
    def key(audience: bytes, text: str, num_repeated: int) -> bytes:
        """Audiences share nothing, or a quick answer would tell what another has sent."""
        hashed = blake2b(b"%d %d " % (num_repeated, len(audience)) + audience, digest_size=16)
        hashed.update(text.encode())
        return hashed.digest()

    def get(self, key: bytes) -> Splice | None:
        with self._lock:
            if splice := self._splices.get(key):
                self._splices.move_to_end(key)
            return splice

    def put(self, key: bytes, splice: Splice) -> None:
        with self._lock:
            if self._splices.setdefault(key, splice) is splice:
                self._num_tokens += len(splice.ids) + _ENTRY_TOKENS
            while self._num_tokens > _MAX_TOKENS:
                self._num_tokens -= len(self._splices.popitem(last=False)[1].ids) + _ENTRY_TOKENS
