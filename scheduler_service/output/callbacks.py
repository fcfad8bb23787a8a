"""Logits processing by the client. Only the sequence waits for the answer, and no step does."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Protocol

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from scheduler_service.batching.sequence import Sequence


class Timer(Protocol):
    def cancel(self) -> None: ...


# This has the signature of an event loop's `call_later`.
StartTimer = Callable[[float, Callable[[], None]], Timer]


class LogitsCallbacks:
    """Tracks the logits that one request has sent to its client, and the time left to answer."""

    def __init__(self, max_seconds: float, start_timer: StartTimer, first_id: int = 1) -> None:
        self.unsent: deque[pb.LogitsCallback] = deque()
        self._max_seconds = max_seconds
        self._start_timer = start_timer
        self._ids = count(first_id)
        self._open: dict[int, tuple[Sequence, int, Timer]] = {}

    def ask(
        self, sequence: Sequence, index: int, logits: bytes, fail: Callable[[OctavoError], None]
    ) -> None:
        """Queues the logits for the client. `fail` is called if no answer comes in time."""
        callback_id = next(self._ids)
        timer = self._start_timer(self._max_seconds, lambda: fail(self._timeout_error()))
        self._open[callback_id] = (sequence, len(logits), timer)
        self.unsent.append(
            pb.LogitsCallback(
                callback_id=callback_id, index=index, token_ids=sequence.token_ids, logits=logits
            )
        )

    def settle(self, result: pb.LogitsCallbackResult) -> Sequence:
        """Checks an answer, and returns the sequence that its logits are for."""
        if result.callback_id not in self._open:
            raise OctavoError.invalid("callback_id", f"{result.callback_id} awaits no answer")
        sequence, num_bytes, timer = self._open.pop(result.callback_id)
        timer.cancel()
        if result.HasField("error"):
            message = f"logits_callback: the client reported {result.error}"
            raise OctavoError(grpc.StatusCode.ABORTED, message, "logits_callback")
        if len(result.logits) != num_bytes:
            problem = f"the answer must have {num_bytes} bytes of logits, not {len(result.logits)}"
            raise OctavoError.invalid("logits_callback", problem)
        return sequence

    def close(self) -> None:
        self.unsent.clear()
        for *_, timer in self._open.values():
            timer.cancel()
        self._open.clear()

    def _timeout_error(self) -> OctavoError:
        message = f"logits_callback: no answer came in max_callback_seconds ({self._max_seconds:g})"
        return OctavoError(grpc.StatusCode.DEADLINE_EXCEEDED, message, "logits_callback")
