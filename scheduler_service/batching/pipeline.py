"""How steps overlap: how many may be in flight, and how decodes fill a worker's pipeline stages."""

from collections import deque
from math import inf

from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan, StepResult


class StepsInFlight:
    """The steps that have been sent to the worker and not yet answered, oldest first."""

    def __init__(self, depth: int, wide_rows: int | None, brief_step_seconds: float) -> None:
        self.last_number = 0
        self._steps: deque[StepPlan] = deque()
        self._depth = depth
        self._wide_rows = wide_rows
        self._brief_step_seconds = brief_step_seconds
        self._last_seconds = inf

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= self._depth + self._num_spare_steps()

    def add(self, step: StepPlan) -> None:
        self.last_number = step.number
        self._steps.append(step)

    def finish(self, result: StepResult) -> StepPlan:
        step = self._steps.popleft()
        if step.number != result.number:
            raise ValueError(f"expected the result of step {step.number}, got {result.number}")
        self._last_seconds = result.busy_seconds
        return step

    def _num_spare_steps(self) -> int:
        """Allows more steps when decodes may finish faster than a result is handled."""
        if not self._steps or (newest := self._steps[-1]).prefill_rows:
            return 0
        if self._last_seconds < self._brief_step_seconds / 2:
            return 2
        is_wide = self._wide_rows and len(newest.scheduled_tokens) >= self._wide_rows
        return int(self._last_seconds < self._brief_step_seconds or bool(is_wide))


class MicroBatches:
    """Spreads decodes over consecutive steps, for a worker with pipeline parallelism.

    A decode's next token leaves the last stage after the first stage has begun later steps. So the
    decode sits out until its result is back, and the other decodes keep the stages busy.
    """

    def __init__(self, num_steps: int) -> None:
        self._num_steps = num_steps
        self._max_decodes = 0

    def begin_step(self, num_decodes: int) -> None:
        self._max_decodes = -(-num_decodes // self._num_steps)

    def takes(self, decode: Sequence, step: StepPlan) -> bool:
        if decode.num_steps_in_flight:
            return False
        # Decodes ask in scheduling order, so the last could otherwise be passed over for ever.
        is_late = step.number - decode.last_step > 2 * self._num_steps
        return is_late or len(step.scheduled_tokens) - len(step.prefill_rows) < self._max_decodes
