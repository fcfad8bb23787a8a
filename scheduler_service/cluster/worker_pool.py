"""The worker pool: it checks each known worker, and leases those that this scheduler wants."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc

from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.runtime.backoff import Backoff
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import executor_pb2, worker_pb2, worker_pb2_grpc
from octavo_api.wire.limits import MAX_STEP_BYTES
from scheduler_service.engine.device_defaults import step_timeout
from scheduler_service.engine.driver import EngineDriver
from scheduler_service.model.model_info import MismatchError, ModelInfo

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

_POLL_SECONDS = 0.1
_RETRY_SECONDS = (0.05, 0.2)
_MAX_TRIES_PER_SECOND = 100  # This limits the attempts over all workers.
_INFO_TIMEOUT_SECONDS = 20
_LEASE_TIMEOUT_SECONDS = 120
_MAX_WORKERS = 4096
_FOR_STEPS = [("grpc.max_receive_message_length", MAX_STEP_BYTES)]

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class KnownWorker:
    """A worker that the settings or Redis have named, whether or not this scheduler holds it."""

    address: str
    is_static: bool
    is_listed: bool = True  # The settings or Redis name it now.
    is_wanted: bool = True
    info: worker_pb2.GetInfoResponse | None = None  # This is set while it answers and matches.
    engine: EngineDriver | None = None
    holder: str = ""  # This is the address of the peer that advertises holding it.
    problem: str = ""

    def status(self) -> executor_pb2.WorkerStatus:
        status = self.engine.status() if self.engine else executor_pb2.WorkerStatus()
        status.address = self.address
        if not self.engine:
            status.holder, status.problem = self.holder, "" if self.holder else self.problem
        return status


# This runs a lease to its end. The first stub is for steps, and the second for bulk data.
Drive = Callable[
    [KnownWorker, worker_pb2.LeaseResponse, "WorkerAsyncStub", "WorkerAsyncStub"], Awaitable[None]
]


class WorkerPool:
    def __init__(
        self,
        addresses: Collection[str],
        model_info: ModelInfo,
        settings: SchedulerSettings,
        credentials: Credentials,
        drive: Drive,
        on_change: Callable[[], None],
    ) -> None:
        self.all = {address: KnownWorker(address, is_static=True) for address in addresses}
        self.is_draining = False
        self._has_static = bool(addresses)
        self._model_info = model_info
        self._settings = settings
        self._credentials = credentials
        self._drive = drive
        self._on_change = on_change
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        try:
            async with self._tasks:
                for worker in self.all.values():
                    self._tasks.create_task(self._watch_worker(worker))
                await asyncio.Future()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def list_advertised(self, addresses: set[str]) -> None:
        """Adds the workers that Redis lists. One that it stops listing stays while it answers."""
        if self._has_static and not self._model_info.model:
            return  # The workers that the settings name decide the model.
        for worker in self.all.values():
            worker.is_listed = worker.is_static or worker.address in addresses
        for address in sorted(addresses - self.all.keys())[: _MAX_WORKERS - len(self.all)]:
            self.all[address] = worker = KnownWorker(address, is_static=False, is_wanted=False)
            self._tasks.create_task(self._watch_worker(worker))

    async def _watch_worker(self, worker: KnownWorker) -> None:
        async with (
            open_async_channel(worker.address, self._credentials, _FOR_STEPS) as channel,
            open_async_channel(worker.address, self._credentials, OWN_CONNECTION) as bulk_channel,
        ):
            stub, bulk_stub = map(worker_pb2_grpc.WorkerStub, (channel, bulk_channel))
            backoff = Backoff(*_RETRY_SECONDS)
            while not self.is_draining:
                try:
                    await self._check_and_lease(worker, stub, bulk_stub)
                except (grpc.RpcError, MismatchError) as error:
                    code = error.code() if isinstance(error, grpc.RpcError) else None
                    # Another's lease gives this code.
                    if code != grpc.StatusCode.FAILED_PRECONDITION:
                        self._set_info(worker, None)
                        if code and not worker.is_listed:
                            logger.info("worker %s has left", worker.address)
                            del self.all[worker.address]
                            return
                    if (problem := describe(error)) != worker.problem:
                        level = logging.INFO if code else logging.WARNING
                        logger.log(level, "waiting for worker %s: %s", worker.address, problem)
                        worker.problem = problem
                await asyncio.sleep(
                    max(backoff.next_pause(), len(self.all) / _MAX_TRIES_PER_SECOND)
                )
                while worker.info and worker.is_listed and not worker.is_wanted:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _check_and_lease(
        self, worker: KnownWorker, stub: "WorkerAsyncStub", bulk_stub: "WorkerAsyncStub"
    ) -> None:
        info = await stub.GetInfo(worker_pb2.GetInfoRequest(), timeout=_INFO_TIMEOUT_SECONDS)
        model = await self._model_info.check(info, stub)
        if self.is_draining or not worker.is_wanted:
            worker.problem = ""
            return self._set_info(worker, info)
        request = worker_pb2.LeaseRequest(
            holder=f"{socket.gethostname()} pid {os.getpid()}",
            num_valid_token_ids=model.vocab_size,
            step_timeout_seconds=step_timeout(info, self._settings),
        )
        try:
            lease = await stub.Lease(request, timeout=_LEASE_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                self._set_info(worker, info)
            raise
        worker.info, worker.problem = info, ""
        return await self._drive(worker, lease, stub, bulk_stub)

    def _set_info(self, worker: KnownWorker, info: worker_pb2.GetInfoResponse | None) -> None:
        if info != worker.info:
            worker.info = info
            self._on_change()


def describe(error: Exception) -> str:
    """Says why a call to a worker or a peer failed, for logs and statuses."""
    if not isinstance(error, grpc.RpcError):
        return str(error)
    failure = OctavoError.from_rpc(error)
    is_unreachable = failure.reason == executor_pb2.ERROR_REASON_UNREACHABLE
    return "it is not listening" if is_unreachable else failure.message
