"""Compiles the guides of requests into grammars, and caches them.

Tenants share the compilers, the cache and the memory of grammars in use, each up to a limit.
"""

import asyncio
import hashlib
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llguidance import LLTokenizer

from gpu_worker.guided.cache import GrammarCache, ParserPool
from gpu_worker.guided.errors import GuideError
from gpu_worker.guided.matchers import Grammar
from gpu_worker.guided.trial import TrialResult, Trials
from gpu_worker.guided.vocabulary import build_tokenizer, read_tokens
from octavo_api.runtime.fair_budget import FairBudget
from octavo_api.v1 import request_pb2

MAX_COMPILES, TENANT_COMPILES = 4, 2
MAX_BYTES_IN_USE, TENANT_BYTES_IN_USE = 1 << 30, 192 << 20
# A grammar smaller than this never waits for memory.
_SMALL_BYTES = 4 << 20
_MAX_REFUSALS = 64
# A refusal is not remembered for ever, because its cause may have been a busy host.
_REFUSAL_SECONDS = 60.0
_WARM_UP_SECONDS = 10.0

# A tenant, and the digest of a guide.
_Key = tuple[str, bytes]


class _Refusal(NamedTuple):
    text: str
    allowed_seconds: float
    expiry: float


@dataclass
class _Use:
    """One tenant's use of one grammar, from its first open request to the end of its last."""

    compiling: asyncio.Task[ParserPool]
    reservations: ExitStack
    num_requests: int = 0


class Grammars:
    """Use it on one event loop at a time. All slow work runs on threads and in other processes."""

    def __init__(self, tokenizer_paths: list[Path], vocab_size: int) -> None:
        self._tokenizer_paths = tokenizer_paths
        self._vocab_size = vocab_size
        self._loaded: tuple[LLTokenizer, Trials] | None = None
        self._load_lock = threading.Lock()
        self._cache = GrammarCache()
        self._refusals: OrderedDict[bytes, _Refusal] = OrderedDict()
        self._uses: dict[_Key, _Use] = {}
        self._memory = FairBudget(MAX_BYTES_IN_USE, TENANT_BYTES_IN_USE)
        self._compiles = FairBudget(MAX_COMPILES, TENANT_COMPILES)
        # Cached grammars have a queue and threads of their own, so they never wait for a compile.
        self._cache_hits = FairBudget(MAX_COMPILES, TENANT_COMPILES)
        self._threads = ThreadPoolExecutor(2 * MAX_COMPILES, "grammar")

    def warm_up(self) -> None:
        """Loads the tokenizer before serving starts, as that holds the GIL for up to 0.5 s."""
        # If the tokenizer is unusable, each request with a guide will be told so.
        with suppress(GuideError), ExitStack() as lifetime:
            guide = request_pb2.Guide(any_json=True)
            asyncio.run(self.compile(guide, _WARM_UP_SECONDS, "", lifetime))

    async def compile(
        self, guide: request_pb2.Guide, seconds: float, tenant: str, lifetime: ExitStack
    ) -> Grammar:
        """Returns a grammar for one request. Time spent in a queue does not count as `seconds`.

        The caller closes `lifetime` when the request ends, however it ends. When no other request
        of the tenant has the guide, that stops the compile or frees the tenant's memory share.
        """
        data = guide.SerializeToString(deterministic=True)
        key = tenant, hashlib.sha256(data).digest()
        if not (use := self._uses.get(key)):
            reservations = ExitStack()
            compiling = asyncio.create_task(self._find_or_build(key, data, seconds, reservations))
            use = self._uses[key] = _Use(compiling, reservations)
        use.num_requests += 1
        lifetime.callback(self._end_request, key)
        parsers = await asyncio.shield(use.compiling)
        self._cache.put(*key, parsers)
        return await self._cache_hits.run(tenant, 1, self._threads, parsers.new_grammar)

    def _end_request(self, key: _Key) -> None:
        use = self._uses[key]
        use.num_requests -= 1
        if not use.num_requests:
            del self._uses[key]
            use.compiling.cancel()
            use.reservations.close()

    async def _find_or_build(
        self, key: _Key, guide: bytes, seconds: float, reservations: ExitStack
    ) -> ParserPool:
        tenant, digest = key

        async def reserve_memory(num_bytes: int) -> None:
            if num_bytes >= _SMALL_BYTES:
                reservations.callback(await self._memory.reserve(tenant, num_bytes))

        if parsers := self._cache.get(digest):
            await reserve_memory(parsers.num_bytes)
            return parsers
        result = await self._try(key, guide, seconds)
        await reserve_memory(result.num_bytes)
        build = partial(ParserPool, self._load()[0], result)
        return await self._compiles.run(tenant, 1, self._threads, build)

    async def _try(self, key: _Key, guide: bytes, seconds: float) -> TrialResult:
        tenant, digest = key
        refusal = self._refusals.get(digest)
        if refusal and seconds <= refusal.allowed_seconds and time.monotonic() < refusal.expiry:
            raise GuideError(refusal.text)
        abandoned = threading.Event()

        def run_trial() -> TrialResult:
            # The worker then does the same work again, in the other half of the time.
            return self._load()[1].run(guide, seconds / 2, abandoned)

        try:
            return await self._compiles.run(tenant, 1, self._threads, run_trial)
        except GuideError as error:
            expiry = time.monotonic() + _REFUSAL_SECONDS
            self._refusals[digest] = _Refusal(str(error), seconds, expiry)
            if len(self._refusals) > _MAX_REFUSALS:
                self._refusals.popitem(last=False)
            raise
        except OSError as error:
            raise GuideError(f"cannot start the guide's compiler: {error}") from None
        finally:
            abandoned.set()

    def _load(self) -> tuple[LLTokenizer, Trials]:
        with self._load_lock:
            if self._loaded is None:
                tokens = read_tokens(self._tokenizer_paths, self._vocab_size)
                self._loaded = build_tokenizer(tokens.texts), Trials(tokens)
            return self._loaded
