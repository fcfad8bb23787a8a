"""Times the router alone, over workers that are only a set of hashes and a count."""

import random
import time
from collections import deque

from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.bench.fleet.worker import TOKENS_PER_BLOCK
from scheduler_service.engine.exports import BlockSource
from scheduler_service.output.request_state import RequestState
from scheduler_service.routing.router import Router

_PREFIXES_PER_WORKER = 8
_REQUESTS_PER_WORKER = 16
_PREFIX_BLOCKS, _OWN_BLOCKS = 64, 4


class PaperWorker:
    exports: BlockSource  # The router itself never reads this.

    def __init__(self) -> None:
        self.is_draining = False
        self.num_requests = 0
        self.max_batch_size = 256
        self.blocks: set[bytes] = set()
        self.adapters: set[str] = set()
        self.num_lookups = 0

    def cached_tokens(self, hashes: list[bytes]) -> int:
        self.num_lookups += 1
        misses = (index for index, it in enumerate(hashes) if it not in self.blocks)
        return TOKENS_PER_BLOCK * next(misses, len(hashes))

    def has_adapter(self, digest: str) -> bool:
        return digest in self.adapters

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None:
        self.num_requests += 1


def random_hashes(count: int) -> list[bytes]:
    return [random.randbytes(16) for _ in range(count)]


class RouterBench:
    """Routes requests, with the same prefixes and load for each worker whatever their number."""

    def __init__(self, num_workers: int) -> None:
        self.workers = [PaperWorker() for _ in range(num_workers)]
        self._router = Router("cache-aware")
        for worker in self.workers:
            self._router.own.add(worker)
        count = _PREFIXES_PER_WORKER * num_workers
        self._prefixes = [random_hashes(_PREFIX_BLOCKS) for _ in range(count)]
        self._open: deque[PaperWorker] = deque()
        self.run(2 * count)

    def run(self, num_requests: int) -> float:
        """Returns the mean CPU seconds of a choice."""
        seconds = 0.0
        for _ in range(num_requests):
            prefix = random.choice(self._prefixes)
            hashes = prefix + random_hashes(_OWN_BLOCKS)
            started = time.thread_time()
            worker = self._router.choose(hashes, TOKENS_PER_BLOCK, "", may_relay=False)
            seconds += time.thread_time() - started
            assert isinstance(worker, PaperWorker)
            worker.blocks.update(prefix)
            worker.num_requests += 1
            self._open.append(worker)
            if len(self._open) > _REQUESTS_PER_WORKER * len(self.workers):
                self._open.popleft().num_requests -= 1
        return seconds / num_requests
