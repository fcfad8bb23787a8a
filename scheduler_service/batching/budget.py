"""How a step's tokens are shared out."""

from scheduler_service.batching.sequence import Sequence


class TokenBudget:
    """First come, first served, except that long prompts leave half the step to the rest.

    A prompt is long while more than a whole step of it remains. Without the exception, a
    short request would wait for all of a 128k-token prompt.
    """

    def __init__(self, max_tokens: int, max_prompt_tokens: int) -> None:
        self._num_left = max_tokens
        self._max_prompt_tokens = self._num_left_for_prompts = max_prompt_tokens
        self._num_left_for_long = -(-max_prompt_tokens // 2)
        self._long: list[Sequence] = []

    @property
    def num_left_for_prompts(self) -> int:
        return min(self._num_left, self._num_left_for_prompts)

    def offer(self, num_owed: int, *, is_streaming: bool = False) -> int:
        if is_streaming:
            return min(self._num_left, num_owed)
        if num_owed > self._max_prompt_tokens:
            return min(self.num_left_for_prompts, self._num_left_for_long)
        return min(self.num_left_for_prompts, num_owed)

    def spend(
        self, sequence: Sequence, num_owed: int, num_tokens: int, *, is_streaming: bool = False
    ) -> None:
        self._num_left -= num_tokens
        if is_streaming:
            return
        self._num_left_for_prompts -= num_tokens
        if num_owed > self._max_prompt_tokens:
            self._num_left_for_long -= num_tokens
            self._long.append(sequence)

    def spend_rest(self, grants: dict[Sequence, int]) -> None:
        """What nobody else wanted goes to the oldest long prompt."""
        if self._long:
            grants[self._long[0]] += self.num_left_for_prompts
