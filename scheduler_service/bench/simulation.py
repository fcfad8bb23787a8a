"""Runs the real planner and KV cache manager on a simulated clock."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from scheduler_service.batching.conversations import ConversationLimits
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import Sequence
from scheduler_service.bench.instant_worker import InstantWorker
from scheduler_service.kv.manager import KvManager

# A client yields each of its sequences with the seconds to wait before sending it. That time runs
# from the end of its previous sequence, or from when the client is added.
Client = Iterator[tuple[float, Sequence]]


class Simulation:
    def __init__(
        self,
        num_blocks: int,
        tokens_per_block: int,
        settings: KvCacheSettings,
        worker: InstantWorker,
    ) -> None:
        self.kv = KvManager(
            bytes(16), tokens_per_block, [CacheGroup(num_blocks=num_blocks)], settings
        )
        holds = ConversationLimits.of(settings)
        limits = PlannerLimits(256, 8192, pipeline_depth=1, conversations=holds)
        self.now = 0.0
        self._planner = Planner(self.kv, limits, POLICIES["max-utilization"])
        self._worker = worker
        self._due: list[tuple[float, int, Sequence, Client]] = []
        self._open: dict[Sequence, Client] = {}
        self._serials = count()

    def add(self, client: Client) -> None:
        if request := next(client, None):
            heappush(self._due, (self.now + request[0], next(self._serials), request[1], client))

    def run(self, until: float, on_end: Callable[[Sequence], object] = lambda _: None) -> None:
        """Advances the clock to that time. With `inf`, every client finishes."""
        planner = self._planner
        while self.now < until:
            while self._due and self._due[0][0] <= self.now:
                _, _, sequence, self._open[sequence] = heappop(self._due)
                planner.queues.add(sequence)
            self.kv.refresh(self.now)
            if not (step := planner.plan()):
                assert not self._open, "the device is idle while requests wait"
                self.now = min(self._due[0][0], until) if self._due else until
                continue
            result = self._worker.answer(step)
            self.now += result.busy_seconds
            self.kv.refresh(self.now)
            for progress in planner.reconcile(result)[1]:
                if len((sequence := progress.sequence).token_ids) >= sequence.max_len:
                    planner.queues.remove(sequence)
                    self._worker.forget(sequence)
                    on_end(sequence)
                    self.add(self._open.pop(sequence))
