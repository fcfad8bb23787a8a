"""Cache-aware routing, at a cost that does not grow with the number of workers.

Hints name a few workers that may have a prefix or an adapter, and a few more are drawn at random.
Only those are asked what they really hold, so a hint that is out of date does no harm.
"""

import random
import time
from collections import OrderedDict
from itertools import count
from typing import Protocol

from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.exports import BlockSource
from scheduler_service.output.request_state import RequestState

# A worker's cost is counted in prompt tokens to compute. These are added for each request that it
# has, for an adapter that is not on its device, and for belonging to a peer.
_REQUEST_TOKENS = 32
_ADAPTER_TOKENS = 256
_RELAY_TOKENS = 256

# Whatever it has cached, a worker is passed over if its load exceeds the least load times this
# ratio, plus this slack. That spreads a hot prefix over several workers.
_MAX_LOAD_RATIO, _LOAD_SLACK = 1.5, 8

_NUM_DRAWN = 4
_WORKERS_PER_HINT = 4
_MAX_HINTED = 6
_MAX_HINTS = 1 << 18
# A burst of requests shares a prefix before any of it is cached, so for this long a dispatch counts
# as a cache hit.
_BOOKING_SECONDS = 1.0


class Target(Protocol):
    """A worker that requests can be routed to. It belongs to this scheduler or to a peer."""

    @property
    def exports(self) -> BlockSource: ...

    @property
    def is_draining(self) -> bool: ...

    @property
    def num_requests(self) -> int: ...

    @property
    def max_batch_size(self) -> int: ...

    def cached_tokens(self, hashes: list[bytes]) -> int: ...

    def has_adapter(self, digest: str) -> bool: ...

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None: ...


def is_landmark(block_hash: bytes) -> bool:
    """Picks one block in eight for a hint. It goes by hash, since KV events give no position."""
    return block_hash[-1] < 32


class TargetPool:
    """A set of workers to choose from, and the hints that lead to them."""

    def __init__(self) -> None:
        self.targets: list[Target] = []
        # Hints refer to workers by number, so that they keep no lost worker's cache in memory.
        self._numbers: dict[Target, int] = {}
        self._by_number: dict[int, Target] = {}
        self._counter = count()
        # This maps a block hash or an adapter digest to the time of its last dispatch, and to the
        # workers that had it, latest first.
        self._hints: OrderedDict[bytes | str, tuple[float, tuple[int, ...]]] = OrderedDict()
        self._turn = 0

    def __contains__(self, target: Target) -> bool:
        return target in self._numbers

    @property
    def is_live(self) -> bool:
        return any(not target.is_draining for target in self.targets)

    def add(self, target: Target) -> None:
        self._numbers[target] = number = next(self._counter)
        self._by_number[number] = target
        self.targets.append(target)

    def remove(self, target: Target) -> None:
        del self._by_number[self._numbers.pop(target)]
        self.targets.remove(target)

    def hint(self, key: bytes | str, target: Target, booked_at: float = 0.0) -> None:
        number, (_, numbers) = self._numbers[target], self._hints.pop(key, (0, ()))
        if numbers[:1] != (number,):
            numbers = (number, *(n for n in numbers if n != number))[:_WORKERS_PER_HINT]
        self._hints[key] = booked_at, numbers
        if len(self._hints) > _MAX_HINTS:
            self._hints.popitem(last=False)

    def next_in_turn(self) -> Target | None:
        for _ in self.targets:
            self._turn += 1
            if not (target := self.targets[self._turn % len(self.targets)]).is_draining:
                return target
        return None

    def candidates(self, hashes: list[bytes], adapter: str, now: float) -> dict[Target, int]:
        """Returns the workers to compare, each with how many of these blocks it was just sent."""
        found: dict[int, int] = {}
        for depth in range(len(hashes), 0, -1):
            if hint := self._hints.get(hashes[depth - 1]):
                booked_at, numbers = hint
                if now - booked_at < _BOOKING_SECONDS and not found.get(numbers[0]):
                    found[numbers[0]] = depth
                for number in numbers:
                    found.setdefault(number, 0)
                if len(found) >= _MAX_HINTED:
                    break
        for number in self._hints.get(adapter, (0, ()))[1]:
            found.setdefault(number, 0)
        targets = {self._by_number[n]: depth for n, depth in found.items() if n in self._by_number}
        for target in random.sample(self.targets, min(_NUM_DRAWN, len(self.targets))):
            targets.setdefault(target, 0)
        targets = {target: depth for target, depth in targets.items() if not target.is_draining}
        if not targets and (other := self.next_in_turn()):
            targets[other] = 0
        return targets


class Router:
    """Chooses among own and remote workers. `among` confines a choice to some of its own."""

    def __init__(self, policy: str, own: TargetPool | None = None) -> None:
        self.own, self.remote = own or TargetPool(), TargetPool()
        self._is_round_robin = policy == "round-robin"

    def obvious_choice(self, may_relay: bool, among: TargetPool | None = None) -> Target | None:
        """Returns the choice if it needs no block hashes, as with round-robin or a lone worker."""
        own, may_relay = among or self.own, may_relay and bool(self.remote.targets)
        if self._is_round_robin or (len(own.targets) == 1 and not may_relay):
            return own.next_in_turn() or (self.remote.next_in_turn() if may_relay else None)
        return None

    def choose(
        self,
        hashes: list[bytes],
        tokens_per_block: int,
        adapter: str,
        may_relay: bool,
        among: TargetPool | None = None,
    ) -> Target | None:
        """Returns the cheapest worker, and records the choice at once because caches lag."""
        own, now = among or self.own, time.monotonic()
        options = [
            (target, pool, depth)
            for pool in ((own, self.remote) if may_relay else (own,))
            for target, depth in pool.candidates(hashes, adapter, now).items()
        ]
        if not options:
            return None
        most = _MAX_LOAD_RATIO * min(target.num_requests for target, *_ in options) + _LOAD_SLACK

        def cost(option: tuple[Target, TargetPool, int]) -> tuple[bool, bool, int, float]:
            target, pool, depth = option
            load = target.num_requests
            tokens = _REQUEST_TOKENS * load + _RELAY_TOKENS * (pool is self.remote)
            tokens -= max(target.cached_tokens(hashes), depth * tokens_per_block)
            if adapter and not depth and not target.has_adapter(adapter):
                tokens += _ADAPTER_TOKENS
            # Without the random tie-break, an idle fleet would fill only one worker's cache.
            return load >= target.max_batch_size, load > most, tokens, random.random()

        target, pool, _ = min(options, key=cost)
        for block_hash in (*hashes[:1], *filter(is_landmark, hashes[1:-1]), *hashes[-1:]):
            pool.hint(block_hash, target, now)
        if adapter:
            pool.hint(adapter, target, now)
        return target
