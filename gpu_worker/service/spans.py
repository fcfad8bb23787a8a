"""Records a tracing span for each period that a traced sequence spends on this worker."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from octavo_api.runtime.tracing import Span, start_span
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.wire.columns import unpack_ints

# No message says that a sequence has ended, so its span ends once no step has named it for a while.
_IDLE_SECONDS = 1.0


@dataclass(eq=False)
class _Stay:
    span: Span
    key: tuple[str, int]  # traceparent and epoch
    last_time: float
    totals: Counter[str] = field(default_factory=Counter)
    busy_seconds: float = 0.0


class SequenceSpans:
    """Follows the requests and responses of one step stream."""

    def __init__(self) -> None:
        self._stays: dict[int, _Stay] = {}  # by slot
        self._unanswered: deque[list[_Stay]] = deque()

    def note_request(self, step: pb.StepRequest) -> None:
        for new in step.new_sequences:
            stay, key = self._stays.get(new.slot), (new.traceparent, new.epoch)
            # A beam is sent again for each step.
            if stay and stay.key == key:
                continue
            if stay:
                self._end(new.slot)
            if new.traceparent and (span := start_span("worker.steps", key[0], time.time())):
                self._stays[new.slot] = _Stay(span, key, time.time())
        rows = self._note_rows(step) if self._stays else []
        if step.slots:
            self._unanswered.append(rows)

    def note_response(self, response: pb.StepResponse) -> None:
        for stay in self._unanswered.popleft():
            stay.last_time = time.time()
            stay.busy_seconds += response.busy_seconds

    def close(self) -> None:
        for slot in list(self._stays):
            self._end(slot)

    def _note_rows(self, step: pb.StepRequest) -> list[_Stay]:
        rows = []
        # The runner refuses a step whose columns are not whole.
        columns = (data[: len(data) // 4 * 4] for data in (step.slots, step.num_tokens))
        for slot, num_tokens in zip(*(unpack_ints(c).tolist() for c in columns), strict=False):
            if stay := self._stays.get(slot):
                stay.totals.update({"octavo.steps": 1, "octavo.step_tokens": num_tokens})
                rows.append(stay)
        busy, limit = set(rows).union(*self._unanswered), time.time() - _IDLE_SECONDS
        for slot, stay in list(self._stays.items()):
            if stay.last_time < limit and stay not in busy:
                self._end(slot)
        return rows

    def _end(self, slot: int) -> None:
        stay = self._stays.pop(slot)
        stay.span.end(stay.last_time, {**stay.totals, "octavo.busy_seconds": stay.busy_seconds})
