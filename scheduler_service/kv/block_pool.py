"""The blocks of one cache group, on the device or on the host."""

from array import array
from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import filterfalse, groupby
from math import inf
from operator import countOf
from typing import NamedTuple, Protocol

from scheduler_service.kv.eviction import DEFAULT_PRIORITY, EvictionOrder
from scheduler_service.kv.prefix_index import Contents, PrefixIndex


class Retention(NamedTuple):
    priority: int = DEFAULT_PRIORITY
    # After this long unused, the priority goes back to the default.
    seconds: float = inf


DEFAULT_RETENTION = Retention()


class Watcher(Protocol):
    def before_eviction(self, pool: "BlockPool", block: int) -> None:
        """Is called before the eviction of a block that was not offloaded eagerly."""

    def before_drop(self, pool: "BlockPool", block: int) -> None: ...

    def after_caching(self, pool: "BlockPool", block: int) -> None: ...

    def after_priority(self, pool: "BlockPool", block: int, old_priority: int) -> None: ...


class BlockPool:
    """A block is in exactly one of four states:

    - owned by one or more sequences or pins;
    - draining: unowned, but a step in flight may still touch it;
    - evictable: unowned, and holding a prefix that can be reused;
    - empty.
    """

    def __init__(
        self,
        num_blocks: int,
        watcher: Watcher,
        seconds_per_turn: float = 0.0,
        starts_empty: bool = False,
    ) -> None:
        """A pool that `starts_empty` reaches `num_blocks` by calls to `grow`."""
        self.max_blocks = num_blocks
        self.num_blocks = 0 if starts_empty else num_blocks
        self.num_allocations = self.num_evictions = 0
        self.index = PrefixIndex(num_blocks)
        self.order = EvictionOrder(num_blocks, seconds_per_turn)
        self.priorities = bytearray([DEFAULT_PRIORITY]) * num_blocks
        self._watcher = watcher
        self._num_owners = [0] * num_blocks
        self._last_steps = [0] * num_blocks
        self._empty = list(reversed(range(self.num_blocks)))
        self._draining: dict[int, None] = {}  # in order of release
        self._withdrawn: set[int] = set()
        self.finished_step = 0
        self._now = 0.0
        self._durations = array("d", [inf]) * num_blocks
        # An unowned block is evicted by its effective priority until its expiry, and by its floor
        # after that.
        self._effective_priorities = self.priorities[:]
        self._floors = self.priorities[:]
        self._has_retentions = False  # whether any block has had other than the default
        self._expiries = array("d", [inf]) * num_blocks
        self._timers: list[tuple[float, int, int]] = []  # expiry, serial, block; some are stale
        self._num_timers = 0

    @property
    def num_free(self) -> int:
        return len(self._empty) + self.order.length

    @property
    def num_ready(self) -> int:
        """How many blocks can be allocated without a copy to the host first."""
        return len(self._empty) + self.order.num_offloaded

    @property
    def num_draining(self) -> int:
        return len(self._draining)

    @property
    def num_cached(self) -> int:
        return self.index.count

    @property
    def num_empty(self) -> int:
        return len(self._empty)

    def grow(self, num_blocks: int) -> None:
        if (num_blocks := min(num_blocks, self.max_blocks)) > self.num_blocks:
            self._empty[:0] = reversed(range(self.num_blocks, num_blocks))
            self.num_blocks = num_blocks

    def withdraw(self, blocks: Sequence[int]) -> None:
        """Takes free blocks out of the pool, and evicts those of them that are cached."""
        for block in filter(self.index.hashes.__getitem__, blocks):
            self._watcher.before_eviction(self, block)
            self.uncache(block)
        self._withdrawn.update(blocks)
        self._empty = [*filterfalse(self._withdrawn.__contains__, self._empty)]
        self.num_blocks -= len(blocks)

    def restore(self, blocks: Sequence[int]) -> None:
        """Puts withdrawn blocks back as empty ones, which are allocated after all the others."""
        self._withdrawn.difference_update(blocks)
        self._empty[:0] = reversed(blocks)
        self.num_blocks += len(blocks)

    def is_free(self, block: int) -> bool:
        return not (self._num_owners[block] or block in self._draining)

    def can_take(self, hits: Sequence[int], num_new: int, counts_draining: bool) -> bool:
        """Whether there is room for the new blocks. A hit that nobody owns uses a free one."""
        num_left = self.num_free + counts_draining * self.num_draining - num_new
        return len(hits) <= num_left or sum(map(self.is_free, hits)) <= num_left

    def is_shared(self, block: int) -> bool:
        return self._num_owners[block] > 1

    def num_unshared(self, blocks: Iterable[int]) -> int:
        return countOf(map(self._num_owners.__getitem__, blocks), 1)

    def retention(self, block: int) -> Retention:
        """Returns the block's priority, with the time for which it still holds."""
        seconds = min(self._durations[block], self._expiries[block] - self._now)
        return Retention(self.priorities[block], seconds if self._durations[block] < inf else inf)

    def share(self, blocks: Iterable[int]) -> None:
        owners, draining, expiries, evictable = self._num_owners, self._draining, self._expiries, []
        for block in blocks:
            if not owners[block]:
                expiries[block] = inf
                if block in draining:
                    del draining[block]
                else:
                    evictable.append(block)
            owners[block] += 1
        self.order.remove(evictable)

    def allocate(self, count: int) -> list[int]:
        """Takes empty blocks first, and then evicts."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._num_owners[block] = 1
            self.order.levels[block] = 0
        self.num_allocations += count
        return blocks

    def cache(
        self, block: int, block_hash: bytes, contents: Contents, retention: Retention
    ) -> None:
        """Caches an owned, written block for reuse. Its hash must not be cached already."""
        self.priorities[block], self._durations[block] = retention
        self._has_retentions |= retention != DEFAULT_RETENTION
        self.index.add(block, block_hash, contents)
        self._watcher.after_caching(self, block)

    def retain(self, block: int, retention: Retention) -> None:
        """Sets a cached block's retention, which also counts as a use of the block."""
        self.share([block])
        self._set_retention(block, retention)
        self.release([block], 0)

    def uncache(self, block: int) -> None:
        """Removes a block from the prefix cache, whether or not it is owned."""
        if self.is_free(block):
            self.order.remove([block])
            self._empty.append(block)
        self._drop(block)

    def release(self, blocks: Sequence[int], last_step: int, *, is_chain: bool = True) -> None:
        """Gives up blocks that steps up to `last_step` may touch.

        In a chain each block is useless without those before it. So the last are evicted first,
        and each block's effective priority is the highest among itself and the later blocks.
        """
        if self._has_retentions:
            self._pass_on_retentions(blocks, is_chain)
        owners, last_steps, finished = self._num_owners, self._last_steps, self.finished_step
        unused = []
        for block in reversed(blocks):
            owners[block] -= 1
            if last_step > last_steps[block]:
                last_steps[block] = last_step
            if owners[block]:
                continue
            if last_steps[block] > finished:
                self._draining[block] = None
            else:
                unused.append(block)
        self._free(unused)

    def finish_step(self, step_number: int) -> None:
        self.finished_step = step_number
        if drained := [b for b in self._draining if self._last_steps[b] <= step_number]:
            for block in drained:
                del self._draining[block]
            self._free(drained)

    def refresh(self, now: float) -> None:
        """Sets the pool's clock, and ends the retentions that have run out."""
        self._now = self.order.now = now
        while self._timers and self._timers[0][0] <= now:
            expiry, _, block = heappop(self._timers)
            if self._expiries[block] != expiry:
                continue
            self._expiries[block] = inf
            if self._durations[block] < inf:
                self._set_retention(block, Retention())
            self._effective_priorities[block] = self._floors[block]
            if self.is_free(block):
                self.order.remove([block])
                self._free([block])

    def check(self, owned: Iterable[int]) -> None:
        """Asserts the invariants, given every owner's blocks."""
        counts, hashes = [0] * (self.num_blocks + len(self._withdrawn)), self.index.hashes
        for block in owned:
            counts[block] += 1
        assert counts == self._num_owners[: len(counts)], "owner counts are wrong"
        unowned = [*self._empty, *self.order, *self._draining]
        unused = sorted([*unowned, *self._withdrawn])
        assert unused == [b for b, n in enumerate(counts) if not n], "a block is lost or doubled"
        assert len(unowned) == self.num_free + self.num_draining, "free blocks are miscounted"
        assert all(hashes[block] for block in self.order), "an evictable block has no hash"
        assert not any(hashes[block] for block in self._empty), "an empty block has a hash"
        self.index.check()

    def _set_retention(self, block: int, retention: Retention) -> None:
        old_priority = self.priorities[block]
        self.priorities[block], self._durations[block] = retention
        self._has_retentions |= retention != DEFAULT_RETENTION
        if old_priority != retention.priority:
            self._watcher.after_priority(self, block, old_priority)

    def _start_timer(self, block: int, seconds: float) -> None:
        if len(self._timers) > 2 * self.num_blocks:
            live = {
                timer[2]: timer for timer in self._timers if self._expiries[timer[2]] == timer[0]
            }
            self._timers = list(live.values())
            heapify(self._timers)
        self._expiries[block] = expiry = self._now + seconds
        self._num_timers += 1
        heappush(self._timers, (expiry, self._num_timers, block))

    def _pass_on_retentions(self, blocks: Sequence[int], is_chain: bool) -> None:
        """Sets the effective priority and the timer of each block that loses its last owner."""
        priority, duration, floor = -1, inf, 0
        for block in filter(self.index.hashes.__getitem__, reversed(blocks)):
            own = (self.priorities[block], self._durations[block])
            own_floor = own[0] if own[1] == inf else DEFAULT_PRIORITY
            priority, duration = max(own, (priority, duration)) if is_chain else own
            floor = max(floor, own_floor) if is_chain else own_floor
            if self._num_owners[block] == 1:
                self._effective_priorities[block], self._floors[block] = priority, floor
                if (seconds := own[1] if own[1] < inf else duration) < inf:
                    self._start_timer(block, seconds)

    def _free(self, blocks: Sequence[int]) -> None:
        is_cached = self.index.hashes.__getitem__
        self._empty += filterfalse(is_cached, blocks)
        cached = filter(is_cached, blocks)
        for priority, run in groupby(cached, self._effective_priorities.__getitem__):
            self.order.add(run, priority)

    def _evict(self) -> int:
        block, is_offloaded = self.order.first()
        if not is_offloaded:
            self._watcher.before_eviction(self, block)
        self.order.remove([block])
        self._drop(block)
        self.num_evictions += 1
        return block

    def _drop(self, block: int) -> None:
        self._watcher.before_drop(self, block)
        self.index.remove(block)
        self._expiries[block] = inf
