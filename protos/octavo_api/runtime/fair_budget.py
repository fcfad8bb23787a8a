"""A limited resource, such as memory or threads, that tenants share by fair queuing."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class _Reservation:
    tenant: str
    amount: int
    granted: asyncio.Future[None]
    is_held: bool = False


class FairBudget:
    """Grants at most `capacity` in all and `tenant_share` to one tenant. Use it on one event loop.

    The tenant that holds least goes next, and each tenant's reservations are granted in order.
    A reservation that exceeds a limit by itself is granted once it is the only one under it.
    """

    def __init__(self, capacity: int, tenant_share: int) -> None:
        self._capacity = capacity
        self._tenant_share = tenant_share
        self._num_held = 0
        self._held = Counter[str]()
        # The inner dicts are ordered sets. The tenant that has waited longest comes first.
        self._queues: dict[str, dict[_Reservation, None]] = {}

    async def reserve(self, tenant: str, amount: int) -> Callable[[], None]:
        """Waits for `amount`, and returns the function that gives it back. Zero never waits."""
        if not amount:
            return lambda: None
        reservation = _Reservation(tenant, amount, asyncio.get_running_loop().create_future())
        self._queues.setdefault(tenant, {})[reservation] = None
        self._grant()
        try:
            await asyncio.shield(reservation.granted)
        except asyncio.CancelledError:
            self._release(reservation)
            raise
        return lambda: self._release(reservation)

    async def run(self, tenant: str, amount: int, threads: Executor, work: Callable[[], T]) -> T:
        """Runs `work` on a thread, holding `amount` until it ends even if this is cancelled."""
        release = await self.reserve(tenant, amount)

        def finish(job: asyncio.Future[T]) -> None:
            release()
            job.exception()  # Otherwise asyncio logs an error that a cancelled caller never read.

        job = asyncio.get_running_loop().run_in_executor(threads, work)
        job.add_done_callback(finish)
        await asyncio.wait([job])
        return job.result()

    def _release(self, reservation: _Reservation) -> None:
        tenant = reservation.tenant
        if reservation.is_held:
            reservation.is_held = False
            self._num_held -= reservation.amount
            self._held[tenant] -= reservation.amount
            if not self._held[tenant]:
                del self._held[tenant]
        elif reservation in (queue := self._queues.get(tenant, {})):
            del queue[reservation]
            if not queue:
                del self._queues[tenant]
        self._grant()

    def _grant(self) -> None:
        while reservation := self._next_in_line():
            # Nothing overtakes it, or small reservations could starve a large one.
            if not _fits(reservation.amount, self._num_held, self._capacity):
                return
            queue = self._queues.pop(reservation.tenant)
            del queue[reservation]
            if queue:
                self._queues[reservation.tenant] = queue
            reservation.is_held = True
            self._num_held += reservation.amount
            self._held[reservation.tenant] += reservation.amount
            reservation.granted.set_result(None)

    def _next_in_line(self) -> _Reservation | None:
        heads = (next(iter(queue)) for queue in self._queues.values())
        held, share = self._held, self._tenant_share
        within_share = (it for it in heads if _fits(it.amount, held[it.tenant], share))
        return min(within_share, key=lambda it: held[it.tenant], default=None)


def _fits(amount: int, num_held: int, limit: int) -> bool:
    return not num_held or num_held + amount <= limit
