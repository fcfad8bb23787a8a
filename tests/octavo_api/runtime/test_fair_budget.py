"""How tenants share a limited resource."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from octavo_api.runtime.fair_budget import FairBudget


class Requests:
    """Each request's name starts with the letter of its tenant."""

    def __init__(self, capacity, tenant_share):
        self.budget, self.tasks = FairBudget(capacity, tenant_share), {}

    async def add(self, **amounts):
        for name, amount in amounts.items():
            self.tasks[name] = asyncio.create_task(self.budget.reserve(name[0], amount))
        return await self.granted()

    async def end(self, name):
        task = self.tasks.pop(name)
        if not task.cancel():
            task.result()()
        return await self.granted()

    async def granted(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return " ".join(name for name, task in self.tasks.items() if task.done())


def test_a_tenant_at_its_share_waits_while_others_go_ahead():
    async def run():
        requests = Requests(100, 50)
        assert await requests.add(a1=30, a2=30, a3=10, a4=0, b1=40) == "a1 a4 b1"
        assert await requests.end("a2") == "a1 a3 a4 b1"

    asyncio.run(run())


def test_the_tenant_that_holds_least_goes_next():
    async def run():
        requests = Requests(3, 3)
        assert await requests.add(a1=1, a2=1, a3=1, a4=1, b1=1, b2=1) == "a1 a2 a3"
        assert await requests.end("a1") == "a2 a3 b1"
        assert await requests.end("a2") == "a3 a4 b1"

    asyncio.run(run())


def test_an_oversized_request_is_granted_alone_and_is_not_overtaken():
    async def run():
        requests = Requests(100, 50)
        assert await requests.add(a1=10, b1=500, c1=10) == "a1"
        assert await requests.end("a1") == "b1"
        assert await requests.end("b1") == "c1"

    asyncio.run(run())


def test_a_request_cancelled_as_it_is_granted_gives_its_amount_back():
    async def run():
        requests = Requests(1, 1)
        await requests.add(a1=1, b1=1, c1=1)
        requests.tasks.pop("a1").result()()
        assert await requests.end("b1") == "c1"

    asyncio.run(run())


def test_work_on_a_thread_holds_its_amount_after_its_caller_is_cancelled():
    async def run(threads):
        requests, may_end = Requests(1, 1), threading.Event()
        caller = asyncio.create_task(requests.budget.run("a", 1, threads, lambda: may_end.wait(60)))
        await requests.add(b1=1)
        caller.cancel()
        assert await requests.granted() == ""
        may_end.set()
        await asyncio.wait_for(requests.tasks["b1"], 60)

    with ThreadPoolExecutor(1) as threads:
        asyncio.run(run(threads))
