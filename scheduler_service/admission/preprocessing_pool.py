"""The threads that render and tokenise prompts, shared fairly among tenants."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

THREADS_PER_LANE = 8
# A prompt of this size takes about 10 ms to tokenise.
MAX_SHORT_PROMPT_BYTES = 32 << 10


class PreprocessingPool:
    """Short and long prompts have separate threads, so a short one never waits for a long one."""

    def __init__(self) -> None:
        self._short, self._long = _Lane("tokenize-short"), _Lane("tokenize-long")

    async def run(self, tenant: str, num_bytes: int, work: Callable[[threading.Event], T]) -> T:
        """Runs the work on a thread. If the caller is cancelled, the work's event is set."""
        lane = self._short if num_bytes <= MAX_SHORT_PROMPT_BYTES else self._long
        return await lane.run(tenant, work)


class _Lane:
    """A tenant gets a thread only while it holds fewer than are free.

    One tenant can therefore take half of the threads, a second one half of the rest, and so on.
    """

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(THREADS_PER_LANE, name)
        self._num_held: Counter[str] = Counter()
        # Each tenant's queue is a dict, so that a cancelled job can leave from the middle.
        self._waiting: dict[str, dict[asyncio.Event, None]] = {}

    async def run(self, tenant: str, work: Callable[[threading.Event], T]) -> T:
        await self._acquire(tenant)
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        job = self._threads.submit(work, cancelled)
        # The thread counts as the tenant's until the work stops, even if the caller has gone.
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(self._release, tenant))
        try:
            return await asyncio.wrap_future(job)
        finally:
            cancelled.set()

    async def _acquire(self, tenant: str) -> None:
        turn = asyncio.Event()
        self._waiting.setdefault(tenant, {})[turn] = None
        self._dispatch()
        try:
            await turn.wait()
        except asyncio.CancelledError:
            if turn.is_set():
                self._release(tenant)
            else:
                self._leave_queue(tenant, turn)
            raise

    def _release(self, tenant: str) -> None:
        self._num_held -= Counter([tenant])
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._num_held.__getitem__)
            if self._num_held[tenant] >= THREADS_PER_LANE - self._num_held.total():
                return
            # Moving the tenant to the end makes tenants that hold equally many take turns.
            queue = self._waiting[tenant] = self._waiting.pop(tenant)
            turn = next(iter(queue))
            self._leave_queue(tenant, turn)
            self._num_held[tenant] += 1
            turn.set()

    def _leave_queue(self, tenant: str, turn: asyncio.Event) -> None:
        del self._waiting[tenant][turn]
        if not self._waiting[tenant]:
            del self._waiting[tenant]
