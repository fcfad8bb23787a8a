"""Decides which adapters one worker's caches hold. Like the planner, it does no I/O."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from operator import attrgetter

from octavo_api.v1 import adapter_pb2
from scheduler_service.adapter import Adapter
from scheduler_service.batching.adapter_admission import LOOKAHEAD, AdapterAdmission, heads
from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.lent_pages import LentPages
from scheduler_service.peft.cache.tier import Residence, Tier

# For this many steps, requests for cached adapters may overtake one that is waiting for room.
# Then they wait too, so that a busy adapter drains and cannot starve a cold one.
PATIENCE_STEPS = 32
# An adapter that no request has used for this many steps, which take a few minutes, gives up its
# place on the device if that can hold KV.
STALE_STEPS = 1 << 14
_STEPS_BETWEEN_SWEEPS = STALE_STEPS // 8

_order = attrgetter("scheduling_order")


@dataclass(eq=False, slots=True)
class _Task:
    """An adapter that has requests or is cached, and its requests by state."""

    adapter: Adapter
    queued: set[Sequence] = field(default_factory=set)
    running: set[Sequence] = field(default_factory=set)
    paused: set[Sequence] = field(default_factory=set)
    last_step: int = 0

    @property
    def is_done(self) -> bool:
        return not (self.queued or self.running or self.paused)


@dataclass(frozen=True, slots=True)
class Load:
    """A copy from the store to the host cache or, with `device`, from there to the device."""

    adapter: Adapter
    host: Residence
    device: Residence | None = None
    after_transfer: int = 0  # of KV blocks that were in the device pages


class AdapterCache(AdapterAdmission):
    """Gives cache pages to waiting requests in scheduling order, round-robin across tenants.

    An adapter on the device is also on the host. It is evicted from neither while a request runs
    on it, a step in flight may read it, or it is loading. A paused request keeps it on the host.
    """

    def __init__(self, num_host_pages: int, num_device_pages: int, num_device_slots: int) -> None:
        self.host = Tier(num_host_pages, num_host_pages)
        self.device = Tier(num_device_pages, num_device_slots)
        self._tasks: dict[str, _Task] = {}
        self._task_of: dict[Sequence, _Task] = {}
        # These are each tenant's waiting sequences that are paused or need no adapter, in
        # scheduling order. They are considered for admission however deep in the queue they are.
        self._always_considered: dict[str, list[Sequence]] = {}
        # This holds the head of each tenant's queue, in the order in which they became heads.
        self._queue_heads: dict[Sequence, None] = {}
        self._loads: list[Load] = []
        self._finished_step = 0
        # These are the oldest request that is waiting for pages, and the step when it began to.
        self._blocked: Sequence | None = None
        self._blocked_since = 0
        self._lent: LentPages | None = None

    def lend(self, lent: LentPages) -> None:
        self._lent = lent
        self.device.lend(lent.pages)

    def admissible(self, queues: list[list[Sequence]]) -> list[Sequence]:
        self.lacks_lent_pages = False
        if not self._task_of:
            return super().admissible(queues)
        ready = []
        # Adapters that older requests want must not be evicted for younger ones.
        wanted: set[str] = set()
        has_host_room = has_device_room = True
        blocked = None
        is_draining = False
        for sequence in self._candidates(queues):
            task = self._task_of.get(sequence)
            if task is None:
                # Once an adapter has waited long for KV blocks, these must stop taking them.
                if not (is_draining and self.lacks_lent_pages):
                    ready.append(sequence)
                continue
            # A paused request holds host pages, which are freed only when it finishes.
            if is_draining and sequence not in task.paused:
                continue
            digest = task.adapter.digest
            wanted.add(digest)
            if digest not in self.host.residents:
                has_host_room = has_host_room and self._claim(self.host, task, wanted)
            elif self.device.has_loaded(digest):
                sequence.adapter_slot = self.device.residents[digest].slot
                ready.append(sequence)
            elif self.host.has_loaded(digest) and digest not in self.device.residents:
                has_device_room = has_device_room and self._claim(self.device, task, wanted)
            if blocked is None and not (has_host_room and has_device_room):
                blocked, is_draining = sequence, self._has_waited_long(sequence)
                is_too_large = task.adapter.num_pages > self.device.num_own_pages
                self.lacks_lent_pages = is_too_large and not has_device_room
        self._blocked = blocked
        return ready

    def on_add(self, sequence: Sequence) -> None:
        if adapter := sequence.adapter:
            task = self._tasks.setdefault(adapter.digest, _Task(adapter))
            task.queued.add(sequence)
            self._task_of[sequence] = task
        else:
            self._always_consider(sequence)

    def on_add_paused(self, sequence: Sequence) -> None:
        if adapter := sequence.adapter:
            task = self._tasks.setdefault(adapter.digest, _Task(adapter))
            task.paused.add(sequence)
            self._task_of[sequence] = task
        self._always_consider(sequence)

    def reorder(self, sequence: Sequence, order: tuple[float, int, int]) -> None:
        task = self._task_of.get(sequence)
        if task and sequence in task.queued:
            super().reorder(sequence, order)
            return
        own = self._always_considered[sequence.share.tenant]
        del own[bisect_left(own, sequence.scheduling_order, key=_order)]
        super().reorder(sequence, order)
        self._always_consider(sequence)

    def on_start(self, sequence: Sequence) -> None:
        self._stop_waiting(sequence)
        if task := self._task_of.get(sequence):
            task.running.add(sequence)

    def on_pause(self, sequence: Sequence) -> None:
        if task := self._task_of.get(sequence):
            task.running.remove(sequence)
            task.paused.add(sequence)
            task.last_step = max(task.last_step, sequence.last_step)
            self.host.touch(task.adapter.digest)
            self.device.touch(task.adapter.digest)
        self._always_consider(sequence)

    def on_remove(self, sequence: Sequence) -> None:
        self._stop_waiting(sequence)
        if task := self._task_of.pop(sequence, None):
            self._forget_if_unused(task)

    def on_step_finished(self, step_number: int) -> None:
        self._finished_step = step_number
        if self._lent and step_number % _STEPS_BETWEEN_SWEEPS == 0:
            self._lend_stale_pages(self._lent)

    def take_loads(self) -> list[Load]:
        """Returns the loads to start. Each must end in `finish_load` or `fail_load`."""
        loads, self._loads = self._loads, []
        return loads

    def prefetch(self, adapter: Adapter) -> Load | None:
        """Returns a load into free host pages, if there are enough of them."""
        if adapter.digest in self.host.residents or adapter.num_pages > self.host.num_free_pages:
            return None
        self._tasks.setdefault(adapter.digest, _Task(adapter))
        return Load(adapter, self.host.claim(adapter.digest, adapter.num_pages))

    def finish_load(self, load: Load) -> None:
        (load.device or load.host).is_loaded = True
        (self.device if load.device else self.host).num_loads += 1

    def fail_load(self, load: Load) -> list[Sequence]:
        """Returns the sequences that waited for the load, which the caller must remove."""
        task = self._tasks[load.adapter.digest]
        self._evict(self.host, load.adapter.digest)
        return [*task.queued, *task.paused]

    def reset_device(self) -> int:
        """Evicts every idle adapter from the device, and returns how many there were."""
        idle = [digest for digest in self.device.residents if self._is_idle(digest)]
        for digest in idle:
            self.device.evict(digest)
        return len(idle)

    def residency(self, digest: str) -> adapter_pb2.AdapterResidency | None:
        task = self._tasks.get(digest)
        if task is None:
            return None
        state = adapter_pb2.TASK_STATE_PAUSED if task.paused else adapter_pb2.TASK_STATE_DONE
        return adapter_pb2.AdapterResidency(
            state=adapter_pb2.TASK_STATE_ACTIVE if task.running or task.queued else state,
            is_on_host=self.host.has_loaded(digest),
            is_on_device=self.device.has_loaded(digest),
        )

    def status(self) -> adapter_pb2.AdapterCacheStatus:
        host, device = (
            adapter_pb2.AdapterTierStatus(
                num_pages=tier.num_pages,
                num_free_pages=tier.num_free_pages,
                num_adapters=len(tier.residents),
                num_loads=tier.num_loads,
            )
            for tier in (self.host, self.device)
        )
        num_held = sum(not task.is_done for task in self._tasks.values())
        return adapter_pb2.AdapterCacheStatus(host=host, device=device, num_held=num_held)

    def _candidates(self, queues: list[list[Sequence]]) -> list[Sequence]:
        """Returns the waiting sequences to consider for admission in this step.

        These are the first few of each queue and, to prevent head-of-line blocking, some later ones
        that need no adapter or are paused. A paused one may hold the pages that the head needs.
        """
        windows = [
            head + self._considered_beyond(queue, len(head)) if len(head) < len(queue) else head
            for queue, head in zip(queues, heads(queues, LOOKAHEAD), strict=False)
        ]
        if len(queues) == 1:
            return windows[0]
        # A tenant keeps its place until its first request starts. In an order that changed with
        # usage, two would evict each other's adapters, and neither would reach PATIENCE_STEPS.
        by_head = {window[0]: window for window in windows}
        self._queue_heads |= dict.fromkeys(by_head)
        windows = [by_head[first] for first in self._queue_heads if first in by_head]
        self._queue_heads = dict.fromkeys(window[0] for window in windows)
        round_robin = filter(None, chain.from_iterable(zip_longest(*windows)))
        unseen = (q for q in queues[len(windows) :] if q[0].share.tenant in self._always_considered)
        return [
            *round_robin,
            *(s for q in islice(unseen, LOOKAHEAD) for s in self._considered_beyond(q, 0)),
        ]

    def _considered_beyond(self, queue: list[Sequence], depth: int) -> list[Sequence]:
        if not (own := self._always_considered.get(queue[0].share.tenant)):
            return []
        first = bisect_left(own, queue[depth].scheduling_order, key=_order)
        later = (own[index] for index in range(first, len(own)) if not own[index].num_holds)
        return list(islice(later, depth or 1))

    def _always_consider(self, sequence: Sequence) -> None:
        insort(self._always_considered.setdefault(sequence.share.tenant, []), sequence, key=_order)

    def _stop_waiting(self, sequence: Sequence) -> None:
        self._queue_heads.pop(sequence, None)
        task = self._task_of.get(sequence)
        if task and sequence in task.queued:
            task.queued.remove(sequence)
            return
        if task:
            task.paused.remove(sequence)
        own = self._always_considered[sequence.share.tenant]
        del own[bisect_left(own, sequence.scheduling_order, key=_order)]
        if not own:
            del self._always_considered[sequence.share.tenant]

    def _has_waited_long(self, sequence: Sequence) -> bool:
        if sequence is not self._blocked:
            self._blocked_since = self._finished_step
        return self._finished_step - self._blocked_since >= PATIENCE_STEPS

    def _claim(self, tier: Tier, task: _Task, wanted: set[str]) -> bool:
        adapter = task.adapter
        if self._lent and (count := tier.num_to_take_back(adapter.num_pages)):
            tier.take_back(self._lent.reclaim(count))
        victims = tier.victims(adapter.num_pages, self._evictable(tier, wanted))
        if victims is None:
            return False
        for digest in victims:
            self._evict(tier, digest)
        residence = tier.claim(adapter.digest, adapter.num_pages)
        on_device = residence if tier is self.device else None
        transfer = self._lent.last_transfer if self._lent else 0
        self._loads.append(Load(adapter, self.host.residents[adapter.digest], on_device, transfer))
        return True

    def _lend_stale_pages(self, lent: LentPages) -> None:
        freed: list[int] = []
        for digest, residence in list(self.device.residents.items()):
            task = self._tasks[digest]
            is_stale = task.is_done and self._finished_step - task.last_step >= STALE_STEPS
            if is_stale and min(residence.pages) < lent.num_pages and self._is_idle(digest):
                self.device.evict(digest)
                freed += residence.pages
        if freed:
            self.device.lend(lent.lend_again(freed))

    def _evictable(self, tier: Tier, wanted: set[str]) -> Iterator[str]:
        """Yields eviction candidates, starting with unused adapters, least recently used first.

        Adapters that only younger requests wait for come next. If those could not be evicted, the
        younger requests and the older one could deadlock.
        """
        for is_done in (True, False):
            for digest in tier.residents:
                task = self._tasks[digest]
                if (
                    task.is_done == is_done
                    and digest not in wanted
                    and not (task.paused and tier is self.host)
                    and self._is_idle(digest)
                ):
                    yield digest

    def _is_idle(self, digest: str) -> bool:
        task, on_device = self._tasks[digest], self.device.residents.get(digest)
        return (
            not task.running
            and task.last_step <= self._finished_step
            and self.host.has_loaded(digest)
            and (on_device is None or on_device.is_loaded)
        )

    def _evict(self, tier: Tier, digest: str) -> None:
        self.device.evict(digest)
        tier.evict(digest)
        self._forget_if_unused(self._tasks[digest])

    def _forget_if_unused(self, task: _Task) -> None:
        if task.is_done and task.adapter.digest not in self.host.residents:
            del self._tasks[task.adapter.digest]
