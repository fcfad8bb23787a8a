"""Keeps compiled grammars for later requests."""

import threading
from collections import OrderedDict, defaultdict
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLTokenizer

from gpu_worker.guided.matchers import Grammar
from gpu_worker.guided.trial import TrialResult, build_parser, first_mask_error

MAX_CACHED_GRAMMARS = 64
MAX_CACHED_BYTES = 128 << 20
# Each tenant that uses a grammar has an entry for it.
_MAX_ENTRIES = 4 * MAX_CACHED_GRAMMARS
_QUICK_BUILD_SECONDS = 0.02
# One mask in a hundred takes milliseconds, and all requests on the same parser wait for it.
_MAX_PARSERS = 64
_REQUESTS_PER_PARSER = 16


class ParserPool:
    """The parsers of one grammar, which its requests take in rotation. It is thread-safe.

    Copies of a parser share its lexer, including the lexer's lock, its growing table of states and
    any failure. A grammar that is quick to build therefore has several parsers, so that masks can
    be computed in parallel, and each is rebuilt after some requests.
    """

    def __init__(self, tokenizer: LLTokenizer, trial: TrialResult) -> None:
        self.num_bytes = trial.num_bytes
        self._is_quick = trial.build_seconds < _QUICK_BUILD_SECONDS
        self._tokenizer = tokenizer
        self._lark = trial.lark
        self._parsers: dict[int, LLMatcher] = {0: build_parser(tokenizer, trial.lark)}
        self._num_requests = 0
        self._lock = threading.Lock()

    def new_grammar(self) -> Grammar:
        """Blocks while it builds a parser, if the next one is missing, overused or has failed."""
        with self._lock:
            index, is_overused = 0, False
            if self._is_quick:
                num_uses, index = divmod(self._num_requests, _MAX_PARSERS)
                is_overused = num_uses > 0 and num_uses % _REQUESTS_PER_PARSER == 0
            self._num_requests += 1
            if is_overused or index not in self._parsers or first_mask_error(self._parsers[index]):
                self._parsers[index] = build_parser(self._tokenizer, self._lark)
            return Grammar(self._parsers[index], self._tokenizer.eos_token)


class GrammarCache:
    """Evicts the least recently used grammar of the tenant that takes up most of the cache."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, bytes], ParserPool] = OrderedDict()
        self._by_digest = WeakValueDictionary[bytes, ParserPool]()

    def get(self, digest: bytes) -> ParserPool | None:
        """Finds a grammar that any tenant has in the cache or in use."""
        return self._by_digest.get(digest)

    def put(self, tenant: str, digest: bytes, parsers: ParserPool) -> None:
        self._entries.pop((tenant, digest), None)
        self._entries[tenant, digest] = self._by_digest[digest] = parsers
        while len(self._entries) > 1 and self._is_overfull():
            self._evict()

    def _is_overfull(self) -> bool:
        grammars = set(self._entries.values())
        return (
            len(self._entries) > _MAX_ENTRIES
            or len(grammars) > MAX_CACHED_GRAMMARS
            or sum(it.num_bytes for it in grammars) > MAX_CACHED_BYTES
        )

    def _evict(self) -> None:
        usage = defaultdict[str, int](int)
        for (tenant, _), parsers in self._entries.items():
            usage[tenant] += max(parsers.num_bytes, MAX_CACHED_BYTES // MAX_CACHED_GRAMMARS)
        del self._entries[max(self._entries, key=lambda key: usage[key[0]])]
