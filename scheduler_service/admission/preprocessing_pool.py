"""The threads that render and tokenise prompts, shared fairly among tenants."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from octavo_api.runtime.fair_budget import FairBudget

T = TypeVar("T")

# A prompt of this size takes about 15 ms to tokenise.
MAX_SHORT_PROMPT_BYTES = 32 << 10
THREADS_PER_LANE = 8
# The first share is small because a tenant's own template can make a short prompt slow.
SHORT_THREADS_PER_TENANT = 2
LONG_THREADS_PER_TENANT = 4


class PreprocessingPool:
    """Short and long prompts have separate threads, so a short one never waits for a long one."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2 * THREADS_PER_LANE, "tokenize")
        self._short = FairBudget(THREADS_PER_LANE, SHORT_THREADS_PER_TENANT)
        self._long = FairBudget(THREADS_PER_LANE, LONG_THREADS_PER_TENANT)

    async def run(self, tenant: str, num_bytes: int, work: Callable[[threading.Event], T]) -> T:
        """Runs the work on a thread. If the caller is cancelled, the work's event is set."""
        lane = self._short if num_bytes <= MAX_SHORT_PROMPT_BYTES else self._long
        cancelled = threading.Event()
        try:
            return await lane.run(tenant, 1, self._threads, lambda: work(cancelled))
        finally:
            cancelled.set()
