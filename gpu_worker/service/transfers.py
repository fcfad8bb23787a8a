"""Tracks the copies of KV blocks between the device and the host pool, for one lease."""

import asyncio
from concurrent.futures import Future
from functools import partial

import grpc

from octavo_api.errors import OctavoError


class TransferProgress:
    """Transfers complete in the order of their numbers. Use this only on the event loop."""

    def __init__(self) -> None:
        self.num_started = 0
        self.onboard_seconds = 0.0
        self._running: dict[int, Future[float]] = {}
        self._num_complete = 0
        self._closed = asyncio.Event()
        self._changed = asyncio.Event()

    def add(self, job: Future[float], is_offload: bool) -> None:
        self.num_started += 1
        self._running[self.num_started] = job
        complete = partial(self._complete, self.num_started, is_offload)
        job.add_done_callback(partial(asyncio.get_running_loop().call_soon_threadsafe, complete))

    def unfinished(self, number: int) -> Future[float] | None:
        """Return the job that a step must wait for, if any. The transfer must have started."""
        if not 0 <= number <= self.num_started:
            raise OctavoError.invalid("after_transfer", f"must be from 0 to {self.num_started}")
        return self._running.get(number)

    async def wait_for(self, number: int) -> None:
        """Wait for a transfer, which may not have started yet. Raise if the lease ends first."""
        while not self._closed.is_set():
            if self._num_complete >= number:
                return
            await self._changed.wait()
        raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, "the lease has ended")

    async def wait_until_closed(self) -> None:
        await self._closed.wait()

    def close(self) -> None:
        self._closed.set()
        self._changed.set()

    def _complete(self, number: int, is_offload: bool, job: Future[float]) -> None:
        if job.exception():
            # The worker is about to exit. Until then nothing may count as complete.
            self.close()
            return
        del self._running[number]
        self._num_complete = max(self._num_complete, number)
        if not is_offload:
            self.onboard_seconds += job.result()
        self._changed.set()
        self._changed = asyncio.Event()
