"""Failover: moves a lost worker's requests to others, and fails those that keep killing workers."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import grpc

from octavo_api.errors import OctavoError
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.interface import Displaced
from scheduler_service.output.request_state import RequestState

# A whole batch is lost with the request that killed its worker. So after this many losses in a row,
# suspects run one at a time, and only one that then loses its worker again is failed.
_LOSSES_BEFORE_TRIAL = 2
# A suspect is cleared by this many new tokens. Fewer could be results that the last worker had
# already computed.
_TOKENS_TO_CLEAR = MAX_PIPELINE_DEPTH + 1
_POLL_SECONDS = 0.02
# Otherwise a suspected request whose client has stopped reading would keep the others waiting.
_MAX_TRIAL_SECONDS = 30.0

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Record:
    deadline: float | None = None  # By then, a peer must have got the request going again.
    num_losses: int = 0
    # This is the most that the request ever had, since one that is rewound repeats its tokens.
    num_tokens: int = 0


class _Waiting(NamedTuple):
    state: RequestState
    engine_request: EngineRequest
    reason: str
    deadline: float


class Failover:
    """Keeps displaced requests until a worker or a peer takes them, or their wait runs out."""

    def __init__(
        self,
        submit: Callable[[RequestState, EngineRequest], None],
        has_own_worker: Callable[[], bool],
        can_relay: Callable[[RequestState], bool],
        wait_seconds: float,
    ) -> None:
        self._submit = submit
        self._has_own_worker = has_own_worker
        self._can_relay = can_relay
        self._wait_seconds = wait_seconds
        self._records: WeakKeyDictionary[RequestState, _Record] = WeakKeyDictionary()
        self._waiting: list[_Waiting] = []
        self._on_trial: RequestState | None = None
        self._trial_end = 0.0
        self._has_work = asyncio.Event()

    def take(self, requests: Iterable[Displaced], reason: str) -> None:
        now = time.monotonic()
        deadline = now + self._wait_seconds
        for state, engine_request, is_suspect in requests:
            record = self._records.setdefault(state, _Record())
            if self._is_cleared(state):
                record.num_losses = 0
            record.num_losses += is_suspect
            if (num_tokens := _progress(state)) > record.num_tokens or record.deadline is None:
                record.deadline, record.num_tokens = deadline, max(record.num_tokens, num_tokens)
            if state is self._on_trial:
                self._on_trial = None
            waiting = _Waiting(state, engine_request, reason, deadline)
            if record.num_losses > _LOSSES_BEFORE_TRIAL:
                message = f"{record.num_losses} workers in a row were lost under this request"
                logger.error("%s; failing it", message)
                state.fail(OctavoError(grpc.StatusCode.ABORTED, f"{message}; {reason}"))
            elif now > record.deadline and not self._has_own_worker():
                # A peer that advertises may still refuse every call.
                self._give_up(waiting)
            else:
                self._waiting.append(waiting)
        self._has_work.set()

    async def run(self) -> None:
        try:
            while await self._has_work.wait():
                while self._waiting:
                    due, self._waiting = self._waiting, []
                    self._waiting[:0] = [it for it in due if not self._settle(it)]
                    await asyncio.sleep(_POLL_SECONDS)
                self._has_work.clear()
        finally:
            for state, _, reason, _ in self._waiting:
                message = f"{reason}; the scheduler is shutting down"
                state.fail(OctavoError(grpc.StatusCode.UNAVAILABLE, message))

    def _settle(self, waiting: _Waiting) -> bool:
        """Tries to submit a waiting request, and says whether its wait is over."""
        state, now = waiting.state, time.monotonic()
        if state.has_ended:
            return True
        if not (self._has_own_worker() or self._can_relay(state)):
            if is_late := now >= waiting.deadline:
                self._give_up(waiting)
            return is_late
        if self._records[state].num_losses == _LOSSES_BEFORE_TRIAL:
            tried = self._on_trial
            if tried and not (tried.has_ended or self._is_cleared(tried) or now > self._trial_end):
                return False
            self._on_trial, self._trial_end = state, now + _MAX_TRIAL_SECONDS
        if self._has_own_worker():
            self._records[state].deadline = None
        try:
            self._submit(state, waiting.engine_request)
        except OctavoError as error:
            state.fail(error)
        return True

    def _is_cleared(self, state: RequestState) -> bool:
        return _progress(state) - self._records[state].num_tokens >= _TOKENS_TO_CLEAR

    def _give_up(self, waiting: _Waiting) -> None:
        problem = f"no other took it in worker_wait_seconds ({self._wait_seconds:g})"
        error = OctavoError(grpc.StatusCode.UNAVAILABLE, f"{waiting.reason}; {problem}")
        waiting.state.fail(error)


def _progress(state: RequestState) -> int:
    """Counts a request's generated tokens, including a beam's, which are not yet output."""
    lengths = (len(it.token_ids) - it.num_prompt_tokens for it in state.local.sequences)
    return max([state.num_output_tokens, state.num_generated, *lengths])
