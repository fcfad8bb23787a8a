"""Carries out the adapter loads that one worker's cache calls for, beside the step stream."""

import asyncio
import hashlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from scheduler_service.adapter import Adapter
from scheduler_service.batching.sequence import Sequence
from scheduler_service.peft.cache.cache import AdapterCache, Load

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

# A chunk is small enough that copying it does not delay a step.
_CHUNK_BYTES = 1 << 20
_MAX_PREFETCHES = 4096
# A load that hangs would keep its pages, and its requests waiting, for ever.
_LOAD_TIMEOUT_SECONDS = 600

logger = logging.getLogger(__name__)


class _StoredFileError(Exception):
    """The stored file does not match its digest."""


class AdapterLoader:
    """Copies adapters from the store to the worker's host cache, and from there to its device.

    Its calls wait for their connection, which may come back later than the step stream's. If the
    worker is really lost, the step stream ends and the loader is closed.
    """

    def __init__(
        self,
        stub: "WorkerAsyncStub",
        capacity: worker_pb2.AdapterCapacity,
        fencing_token: int,
        on_change: Callable[[], None],
        on_failure: Callable[[Sequence, OctavoError], None],
    ) -> None:
        """`stub` has a connection of its own, so that no step queues behind a file."""
        self.cache = AdapterCache(
            capacity.num_host_pages, capacity.num_device_pages, capacity.num_device_slots
        )
        self._stub = stub
        self._fencing_token = fencing_token
        self._on_change = on_change
        self._on_failure = on_failure
        # The worker buffers each file that it is sent.
        self._put_turns = asyncio.Semaphore(capacity.num_put_workers)
        self._prefetches: deque[Adapter] = deque(maxlen=_MAX_PREFETCHES)
        self._is_prefetching = False
        self._tasks: set[asyncio.Task[None]] = set()

    def start_loads(self) -> None:
        for load in self.cache.take_loads():
            self._spawn(self._run(load))

    def prefetch(self, adapter: Adapter) -> None:
        """Loads an adapter into spare host pages, one at a time so that requests go first."""
        self._prefetches.append(adapter)
        if not self._is_prefetching:
            self._is_prefetching = True
            self._spawn(self._run_prefetches())

    def reset_device(self) -> int:
        self._on_change()
        return self.cache.reset_device()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_prefetches(self) -> None:
        while self._prefetches:
            if load := self.cache.prefetch(self._prefetches.popleft()):
                await self._run(load)
        self._is_prefetching = False

    async def _run(self, load: Load) -> None:
        try:
            if load.device:
                request = worker_pb2.EnsureAdapterRequest(
                    fencing_token=self._fencing_token,
                    host_pages=pack_ints(load.host.pages),
                    device_pages=pack_ints(load.device.pages),
                    slot=load.device.slot,
                    after_transfer=load.after_transfer,
                )
                await self._stub.EnsureAdapter(
                    request, timeout=_LOAD_TIMEOUT_SECONDS, wait_for_ready=True
                )
            else:
                async with self._put_turns:
                    await self._put(load)
        except Exception as cause:  # Whatever the error is, the requests must not wait for ever.
            error = _failure(load.adapter, cause)
            logger.error("%s", error)
            for sequence in self.cache.fail_load(load):
                self._on_failure(sequence, error)
        else:
            self.cache.finish_load(load)
        self._on_change()

    async def _put(self, load: Load) -> None:
        call = self._stub.PutAdapter(timeout=_LOAD_TIMEOUT_SECONDS, wait_for_ready=True)
        header = worker_pb2.PutAdapterRequest(
            fencing_token=self._fencing_token,
            host_pages=pack_ints(load.host.pages),
            num_bytes=load.adapter.num_bytes,
        )
        try:
            await call.write(header)
            async for chunk in _read_checked(load.adapter):
                await call.write(worker_pb2.PutAdapterRequest(data=chunk))
            await call.done_writing()
        except (asyncio.InvalidStateError, grpc.RpcError):
            pass  # The worker has answered early, and awaiting the call gives its reason.
        except BaseException:
            call.cancel()
            raise
        await call


async def _read_checked(adapter: Adapter) -> AsyncIterator[bytes]:
    """Yields a stored file. If it is damaged, this raises before the last chunk is sent."""
    digest, num_left = hashlib.sha256(), adapter.num_bytes
    with await asyncio.to_thread(adapter.path.open, "rb") as file:

        def read() -> bytes:
            chunk = file.read(_CHUNK_BYTES)
            digest.update(chunk)
            return chunk

        while num_left > 0:
            chunk = await asyncio.to_thread(read)
            num_left = num_left - len(chunk) if chunk else 0
            if num_left <= 0 and digest.hexdigest() != adapter.digest:
                raise _StoredFileError("its stored file is damaged")
            yield chunk


def _failure(adapter: Adapter, cause: Exception) -> OctavoError:
    code, reason = grpc.StatusCode.INTERNAL, str(cause)
    if isinstance(cause, OSError):
        # The message leaves out the path, which a remote caller should not learn.
        reason = f"its stored file cannot be read ({cause.strerror})"
    if isinstance(cause, FileNotFoundError | _StoredFileError):
        code, reason = grpc.StatusCode.DATA_LOSS, f"{reason}; add it again"
    elif isinstance(cause, grpc.RpcError):
        reason = cause.details() or cause.code().name
        if cause.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.FAILED_PRECONDITION):
            code = grpc.StatusCode.UNAVAILABLE
    return OctavoError(
        code, f"lora: could not load adapter {adapter.digest[:12]}: {reason}", "lora"
    )
