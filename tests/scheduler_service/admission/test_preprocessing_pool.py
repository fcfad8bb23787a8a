"""Tenants share the tokenising threads, and short work never waits for long work."""

import asyncio
import threading

from scheduler_service.admission.preprocessing_pool import (
    MAX_SHORT_PROMPT_BYTES,
    THREADS_PER_LANE,
    PreprocessingPool,
)

LONG, SHORT = MAX_SHORT_PROMPT_BYTES + 1, 2


class Blockers:
    """Jobs that hold their threads until they are cancelled."""

    def __init__(self):
        self.pool, self.tasks, self.started = PreprocessingPool(), [], []

    async def add(self, tenant, num_bytes, count, num_started):
        def work(cancelled):
            self.started.append(tenant)
            cancelled.wait()

        jobs = (self.pool.run(tenant, num_bytes, work) for _ in range(count))
        self.tasks += map(asyncio.create_task, jobs)
        await self.wait_for(num_started)

    async def wait_for(self, num_started):
        await asyncio.sleep(0)
        while len(self.started) < num_started:
            await asyncio.sleep(0.001)


def run(scenario):
    async def main():
        async with asyncio.timeout(60):
            await scenario(Blockers())

    asyncio.run(main())


def test_short_work_does_not_wait_for_long_work():
    async def scenario(blockers):
        for number in range(THREADS_PER_LANE):
            await blockers.add(f"tenant {number}", LONG, 1, number + 1)
        assert await blockers.pool.run("tenant 0", SHORT, lambda _: "done") == "done"

    run(scenario)


def test_busy_tenants_leave_threads_for_the_next():
    async def scenario(blockers):
        await blockers.add("a", SHORT, 20, 2)
        await blockers.add("b", SHORT, 20, 4)
        assert await blockers.pool.run("c", SHORT, lambda _: "done") == "done"
        assert blockers.started == [*"aabb"]

    run(scenario)


def test_a_freed_thread_goes_to_the_tenant_that_holds_the_fewest():
    async def scenario(blockers):
        for tenant, num_started in zip("abc", (4, 8, 8), strict=True):
            await blockers.add(tenant, LONG, 9, num_started)
        blockers.tasks[0].cancel()
        await blockers.wait_for(9)
        assert blockers.started[-1] == "c"

    run(scenario)


def test_abandoned_work_stops_or_never_starts():
    async def scenario(blockers):
        await blockers.add("a", LONG, 20, 4)
        for task in blockers.tasks:
            task.cancel()
        # These can meet only if the tenant has all of its threads back.
        barrier = threading.Barrier(4, timeout=30)
        jobs = [blockers.pool.run("a", LONG, lambda _: barrier.wait()) for _ in range(4)]
        assert sorted(await asyncio.gather(*jobs)) == [0, 1, 2, 3]
        assert len(blockers.started) == 4

    run(scenario)
