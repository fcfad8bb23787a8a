"""Logits that the client edits. The sequence waits for the answer, and no step does."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import count

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from scheduler_service.batching.sequence import Sequence


class Callbacks:
    def __init__(self, max_seconds: float, fail: Callable[[OctavoError], None]) -> None:
        self.unsent: deque[pb.LogitsCallback] = deque()
        self._max_seconds = max_seconds
        self._fail = fail
        self._ids = count(1)
        self._open: dict[int, tuple[Sequence, int, asyncio.TimerHandle]] = {}

    def ask(self, sequence: Sequence, index: int, logits: bytes) -> None:
        callback_id = next(self._ids)
        timer = asyncio.get_running_loop().call_later(self._max_seconds, self._time_out)
        self._open[callback_id] = (sequence, len(logits), timer)
        self.unsent.append(
            pb.LogitsCallback(
                callback_id=callback_id, index=index, token_ids=sequence.token_ids, logits=logits
            )
        )

    def settle(self, result: pb.LogitsCallbackResult) -> Sequence:
        """The sequence that the result's logits are for."""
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

    def _time_out(self) -> None:
        message = f"logits_callback: no answer came in max_callback_seconds ({self._max_seconds:g})"
        self._fail(OctavoError(grpc.StatusCode.DEADLINE_EXCEEDED, message, "logits_callback"))
