"""Shares streams out among consecutive steps, for a worker whose layers form a pipeline."""

from scheduler_service.batching.sequence import Sequence


class StageSpread:
    """A stream's next token leaves the last stage after the first has begun later steps.

    So it sits out until its result is back, and the other streams keep the stages busy.
    """

    def __init__(self, num_steps: int) -> None:
        """The streams are spread over `num_steps`."""
        self._num_steps = num_steps
        self._num_left = 0

    def begin_step(self, num_streams: int) -> None:
        self._num_left = -(-num_streams // self._num_steps)

    def takes(self, stream: Sequence, step_number: int) -> bool:
        # Streams ask in order of rank, so a late one needs no place: it might never get one.
        is_late = step_number - stream.last_step > 2 * self._num_steps
        if stream.num_steps_in_flight or not (self._num_left > 0 or is_late):
            return False
        self._num_left -= 1
        return True
