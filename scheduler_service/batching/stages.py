"""Shares streams out among consecutive steps, for a worker whose layers form a pipeline."""

from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan


class StageSpread:
    """A stream's next token leaves the last stage after the first has begun later steps.

    So it sits out until its result is back, and the other streams keep the stages busy.
    """

    def __init__(self, num_steps: int) -> None:
        """The streams are spread over `num_steps`."""
        self._num_steps = num_steps
        self._max_streams = 0

    def begin_step(self, num_streams: int) -> None:
        self._max_streams = -(-num_streams // self._num_steps)

    def takes(self, stream: Sequence, step: StepPlan) -> bool:
        if stream.num_steps_in_flight:
            return False
        # Streams ask in order of rank, so the last could otherwise be passed over for ever.
        is_late = step.number - stream.last_step > 2 * self._num_steps
        return is_late or len(step.grants) - len(step.context_rows) < self._max_streams
