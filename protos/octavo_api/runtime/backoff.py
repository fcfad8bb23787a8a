"""Exponential backoff with jitter, for every loop that retries."""

import random
import time

# The module's own generator may have been seeded alike in every process.
_RANDOM = random.SystemRandom()


class Backoff:
    """Pauses that double up to a limit, and vary so that callers who failed together spread out.

    After an attempt that outlasts the longest pause, the pauses start again from the first.
    """

    def __init__(self, first_seconds: float, max_seconds: float) -> None:
        self._first_seconds = first_seconds
        self._max_seconds = max_seconds
        self._next_seconds = first_seconds
        self._attempt_started_at = time.monotonic()

    def next_pause(self) -> float:
        """Returns the seconds to wait, now that an attempt has failed."""
        now = time.monotonic()
        if now - self._attempt_started_at > self._max_seconds:
            self._next_seconds = self._first_seconds
        pause = self._next_seconds * _RANDOM.uniform(0.5, 1)
        self._next_seconds = min(2 * self._next_seconds, self._max_seconds)
        self._attempt_started_at = now + pause
        return pause
