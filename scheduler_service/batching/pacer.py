"""Sizes steps so that chunked prefill keeps the decodes' inter-token latency near a target."""

# Steps are padded to a multiple of this anyway, so a paced one is filled to it.
_GRAIN_TOKENS = 128
# However slow the steps are, prefills keep the largest token budget divided by this.
_LEAST_PROMPT_SHARE = 32


class Pacer:
    """Learns from the worker's timings how many tokens a step of the target time holds."""

    def __init__(self, max_tokens: int, target_seconds: float) -> None:
        """A target of 0 seconds puts no limit on a step."""
        self._max_tokens = max_tokens
        self._target_seconds = target_seconds
        self._paced_tokens = max_tokens // 8 if target_seconds else max_tokens

    def observe(self, num_tokens: int, seconds: float) -> None:
        if not (self._target_seconds and seconds > 0):
            return
        # Part of a step's time is fixed, so scaling a slow step gives an upper bound and
        # scaling a fast one a lower bound.
        scaled = min(int(num_tokens * self._target_seconds / seconds), self._max_tokens)
        bound = min if seconds > self._target_seconds else max
        self._paced_tokens = bound(self._paced_tokens, scaled)

    def prefill_tokens(self, num_decodes: int, num_prefills: int) -> int:
        """Returns how many prefill tokens the next step may have, beside one for each decode.

        While more requests wait for a first token than for a next one, steps are as large as
        they can be, which clears the backlog soonest.
        """
        size = self._paced_tokens
        if num_prefills > num_decodes:
            size = self._max_tokens
        elif _GRAIN_TOKENS < size < self._max_tokens:
            size -= size % _GRAIN_TOKENS
        return max(size - num_decodes, -(-self._max_tokens // _LEAST_PROMPT_SHARE))
