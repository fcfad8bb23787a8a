"""Real schedulers and a real Redis, over simulated workers that live in the test's process."""

import asyncio
import threading
from contextlib import ExitStack

from gpu_worker.service.advertiser import Advertiser
from octavo import Client
from octavo_api.runtime import process
from octavo_api.settings.fleet import MemberSettings
from scheduler_service.bench.fleet.worker import VOCAB_SIZE, SimulatedWorker, describe, next_token
from tests.support.programs import Program
from tests.support.redis import RedisServer
from tests.support.serving import wait_for


def expected_tokens(prompt, count, seed=0):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens[-1], len(tokens), seed % VOCAB_SIZE))
    return tokens[len(prompt) :]


class Scheduler:
    def __init__(self, stack, **values):
        launch = process.environment({"port": 0, **values}, is_supervised=False)
        self.program = stack.enter_context(Program(*process.command("scheduler_service"), **launch))
        self._stack, self._client = stack, None

    @property
    def address(self):
        return self.program.wait_until_ready()

    @property
    def client(self):
        self._client = self._client or self._stack.enter_context(Client(self.address))
        return self._client

    def held(self):
        return {w.address for w in self.client.status().workers if w.is_live and not w.is_draining}

    def wait_for_peer_workers(self, count):
        def total():
            return sum(peer.num_workers for peer in self.client.status().peers)

        wait_for(lambda: total() == count, f"peers with {count} workers")

    def num_relayed(self):
        return sum(peer.num_relayed for peer in self.client.status().peers)


class SimulatedFleet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.redis = self.enter_context(RedisServer(folder)).start()
        self._loop = asyncio.new_event_loop()
        self._workers = {}
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.callback(lambda: [self.stop_worker(worker) for worker in list(self._workers)])

    def add_scheduler(self, **values):
        """All of its engines share one process, since each takes a second to start."""
        return Scheduler(self, redis=self.redis.url, engine_processes=1, **values)

    def add_worker(self, step_seconds=0.002, **changes):
        info = describe()
        for name, value in changes.items():
            setattr(info, name, value)

        async def start():
            worker = SimulatedWorker(info, step_seconds)
            await worker.start()
            advertiser = Advertiser(MemberSettings(redis=self.redis.url), worker.address)
            self._workers[worker] = asyncio.create_task(advertiser.run())
            return worker

        return self._call(start())

    def stop_worker(self, worker):
        async def stop():
            advertising = self._workers.pop(worker)
            advertising.cancel()
            await asyncio.wait([advertising])
            await worker.stop()

        self._call(stop())

    def _call(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._loop).result(60)
