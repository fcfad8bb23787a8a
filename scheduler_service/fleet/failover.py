"""Moves a lost worker's requests to the others, and stops those that keep killing workers."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import grpc

from octavo_api.errors import OctavoError
from octavo_api.limits import MAX_PIPELINE_DEPTH
from scheduler_service.requests.generation import Generation
from scheduler_service.requests.order import Order

# A whole batch is lost with the request that killed it. So after this many losses in a row,
# suspects go on one at a time, and only one that then loses its worker again is failed.
_LOSSES_BEFORE_TRIAL = 2
# Fewer could be the results that were lost with the last worker.
_TOKENS_TO_CLEAR = MAX_PIPELINE_DEPTH + 1
_POLL_SECONDS = 0.02

logger = logging.getLogger(__name__)


class Displaced(NamedTuple):
    generation: Generation
    order: Order
    is_suspect: bool  # whether the worker was at work on it


@dataclass(slots=True)
class _Record:
    num_losses: int = 0
    num_tokens: int = 0  # at its last loss


class _Waiting(NamedTuple):
    generation: Generation
    order: Order
    reason: str


class Failover:
    def __init__(
        self,
        submit: Callable[[Generation, Order], None],
        can_submit: Callable[[], bool],
        wait_seconds: float,
    ) -> None:
        self.num_moved = 0
        self._submit = submit
        self._can_submit = can_submit
        self._wait_seconds = wait_seconds
        self._records: WeakKeyDictionary[Generation, _Record] = WeakKeyDictionary()
        self._waiting: deque[_Waiting] = deque()
        self._suspects: deque[_Waiting] = deque()
        self._on_trial: Generation | None = None
        self._has_work = asyncio.Event()

    def take(self, requests: Iterable[Displaced], reason: str) -> None:
        for generation, order, is_suspect in requests:
            record = self._records.setdefault(generation, _Record())
            if self._is_cleared(generation):
                record.num_losses = 0
            record.num_losses += is_suspect
            record.num_tokens = generation.timeline.num_tokens
            if generation is self._on_trial:
                self._on_trial = None
            if record.num_losses > _LOSSES_BEFORE_TRIAL:
                message = f"{record.num_losses} workers in a row were lost under this request"
                logger.error("%s; failing it", message)
                generation.fail(OctavoError(grpc.StatusCode.ABORTED, f"{message}; {reason}"))
            else:
                is_due = record.num_losses == _LOSSES_BEFORE_TRIAL
                queue = self._suspects if is_due else self._waiting
                queue.append(_Waiting(generation, order, reason))
        self._has_work.set()

    async def run(self) -> None:
        try:
            while await self._has_work.wait():
                await self._move_all()
                self._has_work.clear()
        finally:
            self._fail_all("the scheduler is shutting down")

    async def _move_all(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._wait_seconds
        while self._waiting or self._suspects:
            if self._can_submit():
                deadline = loop.time() + self._wait_seconds
                while self._waiting:
                    self._move(self._waiting.popleft())
                tried = self._on_trial
                if self._suspects and (not tried or tried.has_ended or self._is_cleared(tried)):
                    self._on_trial = self._suspects[0].generation
                    self._move(self._suspects.popleft())
            elif loop.time() >= deadline:
                self._fail_all(f"none came in worker_wait_seconds ({self._wait_seconds:g})")
            await asyncio.sleep(_POLL_SECONDS)

    def _is_cleared(self, generation: Generation) -> bool:
        gained = generation.timeline.num_tokens - self._records[generation].num_tokens
        return gained >= _TOKENS_TO_CLEAR

    def _move(self, waiting: _Waiting) -> None:
        if not waiting.generation.has_ended:
            try:
                self._submit(waiting.generation, waiting.order)
                self.num_moved += 1
            except OctavoError as error:
                waiting.generation.fail(error)

    def _fail_all(self, problem: str) -> None:
        for queue in (self._waiting, self._suspects):
            while queue:
                generation, _, reason = queue.popleft()
                generation.fail(OctavoError(grpc.StatusCode.UNAVAILABLE, f"{reason}; {problem}"))
