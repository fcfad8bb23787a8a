"""The threads that keep device work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from gpu_worker.batch.errors import BadStepError
from octavo_api.v1 import worker_pb2

if TYPE_CHECKING:
    from gpu_worker.runner.results import LaunchedStep
    from gpu_worker.startup.replica import Replica

T = TypeVar("T")


class DeviceThread:
    """One thread launches in order of submission, and a second waits for results.

    Step N+1 is thus queued on the device while step N runs.
    """

    def __init__(self) -> None:
        self._launcher = ThreadPoolExecutor(1, "launch")
        self._waiter = ThreadPoolExecutor(1, "wait")
        self._loop = asyncio.get_running_loop()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()

    def call(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        return self._watch(self._launcher.submit(_infer, function))

    def call_within(self, function: Callable[[], T], seconds: float) -> "asyncio.Future[T]":
        """Call the function, and report a hung device if it takes longer. 0 seconds is no limit."""
        future = self._launcher.submit(_infer, function)

        def check() -> None:
            if not future.done():
                self._failures.put_nowait(TimeoutError(f"the device has hung for {seconds:g} s"))

        if seconds:
            self._loop.call_later(seconds, check)
        return self._watch(future)

    def run_step(
        self, replica: "Replica", step: worker_pb2.StepRequest, transfer: Future[float] | None
    ) -> "asyncio.Future[worker_pb2.StepResponse]":
        """Launch the step once the transfer is complete. Earlier steps run in the meantime."""
        # Chained futures would wake the threads and the loop more often than a brief step affords.
        done: asyncio.Future[worker_pb2.StepResponse] = self._loop.create_future()

        def launch() -> None:
            if transfer:
                transfer.result()
            launched = _infer(partial(replica.runner.launch, step))
            self._waiter.submit(self._guard, done, partial(wait, launched))

        def wait(launched: "LaunchedStep") -> None:
            response = launched.result()
            if counters := replica.memory.read_if_due():
                response.memory.CopyFrom(counters)
            self._loop.call_soon_threadsafe(finish, response)

        def finish(response: worker_pb2.StepResponse) -> None:
            if not done.cancelled():
                done.set_result(response)

        self._launcher.submit(self._guard, done, launch)
        return done

    async def failure(self) -> BaseException:
        """Wait for an error that leaves the device's state unknown, such as a CUDA error."""
        return await self._failures.get()

    def report_failure_of(self, future: Future[T]) -> None:
        def check(done: Future[T]) -> None:
            if (error := done.exception()) is not None:
                self._loop.call_soon_threadsafe(self._report, error)

        future.add_done_callback(check)

    def _report(self, error: BaseException) -> None:
        """A bad step never reaches the device, so it is the one error that the worker survives."""
        if not isinstance(error, BadStepError):
            self._failures.put_nowait(error)

    def _guard(self, done: "asyncio.Future[T]", function: Callable[[], None]) -> None:
        """Call the function, and pass its error on even if the stream that caused it has gone."""

        def fail(error: Exception) -> None:
            self._report(error)
            if not done.cancelled():
                done.set_exception(error)

        try:
            function()
        except Exception as error:
            self._loop.call_soon_threadsafe(fail, error)

    def _watch(self, future: Future[T]) -> "asyncio.Future[T]":
        self.report_failure_of(future)
        # The shield lets a failure be seen even if the stream that caused it has gone.
        return asyncio.shield(asyncio.wrap_future(future))


def _infer(function: Callable[[], T]) -> T:
    import torch

    with torch.inference_mode():
        return function()
