"""How a step's tokens are shared out."""

from scheduler_service.batching.sequence import Sequence


class TokenBudget:
    """First come, first served, except that long prompts leave half the step to the rest.

    A prompt is long while more than a whole step of it remains. Without the exception, a
    short request would wait for all of a 128k-token prompt.
    """

    def __init__(self, max_tokens: int) -> None:
        self.num_left = max_tokens
        self._max_tokens = max_tokens
        self._num_left_for_long = -(-max_tokens // 2)
        self._long: list[Sequence] = []

    def offer(self, num_owed: int) -> int:
        if num_owed > self._max_tokens:
            return min(self.num_left, self._num_left_for_long)
        return min(self.num_left, num_owed)

    def spend(self, sequence: Sequence, num_owed: int, num_tokens: int) -> None:
        self.num_left -= num_tokens
        if num_owed > self._max_tokens:
            self._num_left_for_long -= num_tokens
            self._long.append(sequence)

    def spend_rest(self, grants: dict[Sequence, int]) -> None:
        """What nobody else wanted goes to the oldest long prompt."""
        if self._long:
            grants[self._long[0]] += self.num_left
            self.num_left = 0
