"""Weighted fair queuing between tenants.

A tenant's usage is its computed tokens divided by its weight, and the least usage goes first. The
virtual time is the usage that a tenant which wants more has reached. All others are brought up to
it, so tokens that a tenant left unused earn it nothing, and cost nothing to the one that took them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush, heapreplace
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scheduler_service.batching.budget import TokenBudget
    from scheduler_service.batching.sequence import Sequence

# At most this many tenants that left ahead of the virtual time are remembered.
MAX_DEBTORS = 4096

# A tenant's work in a step. It yields after each sequence, and tells whether that one started.
TenantWork = Iterator[bool]

_usage = attrgetter("usage")


@dataclass(frozen=True, slots=True)
class Share:
    """Tenants that compete get computed tokens in proportion to their weights."""

    tenant: str = ""
    weight: float = 1.0  # finite, and above 0


@dataclass(eq=False, slots=True)
class TenantQueue:
    tenant: str
    weight: float
    usage: float
    num_sequences: int = 0  # including the parked ones
    # Both lists are in scheduling order.
    running: list[Sequence] = field(default_factory=list)
    waiting: list[Sequence] = field(default_factory=list)

    @property
    def has_priority_inversion(self) -> bool:
        """Whether a waiting sequence has a higher priority than a running one."""
        if not (self.running and self.waiting):
            return False
        return self.waiting[0].priority > self.running[-1].priority

    @property
    def wants_more(self) -> bool:
        return bool(self.waiting) or not all(
            s.steady_end or s.is_decode or s.num_holds for s in self.running
        )


class FairQueues:
    """Holds a queue for each tenant that has sequences, and decides whose turn it is."""

    def __init__(self) -> None:
        self.by_usage: list[TenantQueue] = []  # least first, as of the last `sort`
        self._queues: dict[str, TenantQueue] = {}
        # If these were forgotten, sending requests in waves would be a way to a larger share.
        self._debts: dict[str, float] = {}
        self._virtual_time = 0.0

    def __len__(self) -> int:
        return len(self._queues)

    def of(self, sequence: Sequence) -> TenantQueue:
        return self._queues[sequence.share.tenant]

    def join(self, sequence: Sequence) -> None:
        tenant, weight = sequence.share.tenant, sequence.share.weight
        if (queue := self._queues.get(tenant)) is None:
            queue = self._queues[tenant] = TenantQueue(tenant, weight, self._debts.pop(tenant, 0.0))
        queue.weight, queue.usage = weight, max(queue.usage, self._virtual_time)
        queue.num_sequences += 1

    def leave(self, sequence: Sequence) -> None:
        queue = self.of(sequence)
        queue.num_sequences -= 1
        if queue.num_sequences:
            return
        del self._queues[queue.tenant]
        if not self._queues:
            self.by_usage, self._debts, self._virtual_time = [], {}, 0.0
        elif queue.usage > self._virtual_time:
            self._debts[queue.tenant] = queue.usage
            if len(self._debts) > MAX_DEBTORS:
                del self._debts[next(iter(self._debts))]

    def sort(self, decodes_compete: bool) -> None:
        """Orders the tenants for a step, and advances the virtual time.

        `decodes_compete` is whether the step may be too small to give each decode its token.
        """
        self.by_usage = queues = sorted(self._queues.values(), key=_usage)
        for queue in queues:
            if queue is queues[-1] or (decodes_compete and queue.running) or queue.wants_more:
                self._virtual_time = max(self._virtual_time, queue.usage)
                break
        for queue in queues:
            if queue.usage >= self._virtual_time:
                break
            queue.usage = self._virtual_time

    def waiting(self) -> list[list[Sequence]]:
        return [queue.waiting for queue in self.by_usage if queue.waiting]

    def split(self, sequences: list[Sequence]) -> dict[str, list[Sequence]]:
        """Sorts sequences by tenant, keeping their order."""
        if len(self._queues) == 1 and sequences:
            return {sequences[0].share.tenant: sequences}
        by_tenant = defaultdict(list)
        for sequence in sequences:
            by_tenant[sequence.share.tenant].append(sequence)
        return by_tenant

    def preemption_order(self) -> list[Sequence]:
        """Lists the running sequences so that the last is the first to be preempted.

        That is the last in scheduling order of the tenant with the most usage. Usage changes with
        every step, so two tenants could preempt each other for ever. The oldest of the tenants'
        first sequences therefore leads the list, whatever its tenant's usage.
        """
        queues = [queue for queue in self.by_usage if queue.running]
        if not queues:
            return []
        queues.sort(key=lambda queue: (queue.usage, len(queue.running) / queue.weight))
        sequences: list[Sequence] = []
        for queue in queues:
            sequences += queue.running
        oldest = min((queue.running[0] for queue in queues), key=attrgetter("arrival"))
        sequences.remove(oldest)
        return [oldest, *sequences]

    def serve_by_usage(
        self, tenants: Iterator[tuple[TenantQueue, TenantWork]], budget: TokenBudget
    ) -> None:
        """Serves one sequence at a time, always for the tenant with the least usage so far.

        `tenants` has the least usage first, and is read only as far as the budget lasts.
        """
        begun: list[tuple[float, int, TenantQueue, TenantWork]] = []
        places, upcoming = count(), next(tenants, None)
        while budget.num_left_for_prefill and (begun or upcoming):
            if upcoming and not (begun and begun[0][0] <= upcoming[0].usage):
                heappush(begun, (upcoming[0].usage, next(places), *upcoming))
                upcoming = next(tenants, None)
            usage, place, queue, work = begun[0]
            num_left = budget.num_left
            has_started = next(work, None)
            if has_started is None:
                heappop(begun)
                continue
            if has_started:
                # Every tenant with less usage has had all that it could take.
                self._virtual_time = max(self._virtual_time, usage)
            usage += (num_left - budget.num_left) / queue.weight
            heapreplace(begun, (usage, place, queue, work))

    def charge(self, num_tokens: dict[Sequence, int]) -> None:
        if len(self.by_usage) == 1:
            self.by_usage[0].usage += sum(num_tokens.values()) / self.by_usage[0].weight
            return
        for sequence, own in num_tokens.items():
            queue = self._queues[sequence.share.tenant]
            queue.usage += own / queue.weight

    def check(
        self, running: list[Sequence], waiting: list[Sequence], parked: set[Sequence]
    ) -> None:
        """Asserts that the tenants' queues agree with the lists of all sequences."""
        counts = Counter(sequence.share.tenant for sequence in (*running, *waiting, *parked))
        assert counts == {tenant: it.num_sequences for tenant, it in self._queues.items()}
        assert self._queues or not self._debts
        for tenant, queue in self._queues.items():
            assert queue.running == [s for s in running if s.share.tenant == tenant]
            assert queue.waiting == [s for s in waiting if s.share.tenant == tenant]
