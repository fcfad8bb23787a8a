"""Runs the caller's logits post-processors, off the thread that reads responses."""

import inspect
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from octavo.client.transport.multiplex_call import PendingLogits
from octavo.executor.config import ExecutorConfig, PostProcessor
from octavo.executor.request import Request
from octavo.executor.tensors import to_torch
from octavo_api.wire.multiplex import OutgoingItem

# A thread starts only when the others are busy.
_MAX_THREADS = 256
_BATCHED = Request.BATCHED_POST_PROCESSOR_NAME


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    pending: PendingLogits
    client_id: int | None


class PostProcessors:
    """Runs post-processors on a pool of threads.

    Each request has a queue of jobs, called a lane, and all requests that use the batched
    post-processor share one. A lane runs on one thread at a time, so a slow post-processor holds up
    only its own lane.
    """

    def __init__(
        self, config: ExecutorConfig, post: Callable[[Iterable[OutgoingItem]], None]
    ) -> None:
        named = dict(config.logits_post_processor_map or {})
        if config.logits_post_processor_batched is not None:
            named[_BATCHED] = config.logits_post_processor_batched
        self._callables = {name: _taking_client_id(given) for name, given in named.items()}
        self._post = post
        self._lock = threading.Lock()
        # A lane is here while a thread works on it.
        self._lanes: dict[int | str, list[Job]] = {}
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "octavo-post-processor")

    def __contains__(self, name: str) -> bool:
        return name in self._callables

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                lane = _BATCHED if job.name == _BATCHED else job.pending.tag
                if lane not in self._lanes:
                    self._lanes[lane] = []
                    self._threads.submit(self._work, lane)
                self._lanes[lane].append(job)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _work(self, lane: int | str) -> None:
        while jobs := self._take(lane):
            failure = None
            try:
                self._call(jobs)
            except BaseException as error:  # Even sys.exit() must not leave the lane stuck.
                failure = error
            self._post([job.pending.answer(failure) for job in jobs])

    def _take(self, lane: int | str) -> list[Job]:
        with self._lock:
            jobs = self._lanes.pop(lane)
            if jobs:
                self._lanes[lane] = []
            return jobs

    def _call(self, jobs: list[Job]) -> None:
        function = self._callables[jobs[0].name]
        calls = [
            (
                job.pending.tag,
                to_torch(job.pending.logits[None, None]),
                [job.pending.token_ids],
                job.client_id,
            )
            for job in jobs
        ]
        if jobs[0].name == _BATCHED:
            ids, logits, token_ids, client_ids = map(list, zip(*calls, strict=True))
            function(ids, logits, token_ids, None, client_ids)
        else:
            for *arguments, client_id in calls:
                function(*arguments, None, client_id)


def _taking_client_id(function: PostProcessor) -> PostProcessor:
    """Adapts a post-processor from early TensorRT-LLM, which took only the first four arguments."""
    try:
        inspect.signature(function).bind(*range(5))
    except TypeError:
        return lambda *arguments: function(*arguments[:4])
    except ValueError:  # A builtin may have no signature.
        pass
    return function
