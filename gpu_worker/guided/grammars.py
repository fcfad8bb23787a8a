"""Compiles guides, once each."""

import threading
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from gpu_worker.guided.errors import GuideError
from gpu_worker.guided.matchers import Grammar
from gpu_worker.guided.trial import Trials, build_parser, first_mask_error
from gpu_worker.guided.vocabulary import build_tokenizer, read_tokens
from octavo_api.v1 import request_pb2

__all__ = ["Grammars", "GuideError"]

MAX_CACHED_GUIDES = 64
# llguidance does not tell a parser's size, so the time that it took to build stands in for it.
_MAX_CACHED_BUILD_SECONDS = 4.0
# Not for ever, because the cause may have been a busy host.
_REFUSAL_SECONDS = 60.0
_WARM_UP_SECONDS = 10.0
_QUICK_BUILD_SECONDS = 0.02
# One mask in a hundred takes milliseconds, and the rest of its lane waits for it.
_NUM_LANES = 64
_REQUESTS_PER_LANE = 16


class _Lanes:
    """The parsers of one guide, which its requests take in turn.

    Copies of a parser share its lexer, with that lexer's lock, growing table of states and
    failure. So a guide that is quick to build has several, for masks in parallel, and renews them.
    """

    def __init__(self, tokenizer: LLTokenizer, lark: str, build_seconds: float) -> None:
        self.build_seconds = build_seconds
        self._tokenizer = tokenizer
        self._lark = lark
        self._parsers: dict[int, LLMatcher] = {}
        self._num_requests = 0

    def take(self) -> LLMatcher:
        lane, is_worn = 0, False
        if self.build_seconds < _QUICK_BUILD_SECONDS:
            num_uses, lane = divmod(self._num_requests, _NUM_LANES)
            is_worn = num_uses % _REQUESTS_PER_LANE == 0
        self._num_requests += 1
        if is_worn or lane not in self._parsers or first_mask_error(self._parsers[lane]):
            self._parsers[lane] = build_parser(self._tokenizer, self._lark)
        return self._parsers[lane]


@dataclass(frozen=True)
class _Refusal:
    text: str
    allowed_seconds: float
    expiry: float

    def holds(self, seconds: float) -> bool:
        return seconds <= self.allowed_seconds and time.monotonic() < self.expiry


@dataclass
class _Entry:
    # Held while compiling, so requests that arrive together wait for the first.
    lock: threading.Lock = field(default_factory=threading.Lock)
    lanes: _Lanes | None = None
    refusal: _Refusal | None = None


class Grammars:
    """Safe to use from several threads."""

    def __init__(self, tokenizer_paths: list[Path], vocab_size: int) -> None:
        self._tokenizer_paths = tokenizer_paths
        self._vocab_size = vocab_size
        self._loaded: tuple[LLTokenizer, Trials] | None = None
        self._load_lock = threading.Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._entries_lock = threading.Lock()

    def warm_up(self) -> None:
        """Does now what the first guide would: it holds the GIL for 0.5 s at 128k tokens."""
        with suppress(GuideError):  # Requests with a guide will be told.
            self.compile(request_pb2.Guide(any_json=True), _WARM_UP_SECONDS)

    def compile(self, guide: request_pb2.Guide, seconds: float) -> Grammar:
        """Blocks. Loading the tokenizer and waiting for a helper do not count as its time."""
        key = guide.SerializeToString(deterministic=True)
        entry = self._entry(key)
        with entry.lock:
            if entry.lanes is None:
                entry.lanes = self._try(key, entry, seconds)
            return Grammar(entry.lanes.take(), self._load()[0].eos_token)

    def _try(self, key: bytes, entry: _Entry, seconds: float) -> _Lanes:
        if entry.refusal and entry.refusal.holds(seconds):
            raise GuideError(entry.refusal.text)
        try:
            tokenizer, trials = self._load()
            return _Lanes(tokenizer, *trials.run(key, seconds))
        except GuideError as error:
            entry.refusal = _Refusal(str(error), seconds, time.monotonic() + _REFUSAL_SECONDS)
            raise
        except OSError as error:
            raise GuideError(f"cannot start the guide's compiler: {error}") from None

    def _load(self) -> tuple[LLTokenizer, Trials]:
        with self._load_lock:
            if self._loaded is None:
                tokens = read_tokens(self._tokenizer_paths, self._vocab_size)
                self._loaded = build_tokenizer(tokens.texts), Trials(tokens)
            return self._loaded

    def _entry(self, key: bytes) -> _Entry:
        with self._entries_lock:
            entries = self._entries
            entry = entries.setdefault(key, _Entry())
            entries.move_to_end(key)
            while len(entries) > 1 and self._is_overfull():
                entries.popitem(last=False)
            return entry

    def _is_overfull(self) -> bool:
        seconds = sum(entry.lanes.build_seconds for entry in self._entries.values() if entry.lanes)
        return len(self._entries) > MAX_CACHED_GUIDES or seconds > _MAX_CACHED_BUILD_SECONDS
