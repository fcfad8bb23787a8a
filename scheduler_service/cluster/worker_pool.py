"""The worker pool: it checks each known worker, and leases those that this scheduler wants."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import grpc

from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.backoff import Backoff
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import executor_pb2, worker_pb2
from scheduler_service.engine.connection import WorkerStubs, connect_to_worker, describe
from scheduler_service.engine.device_defaults import step_timeout
from scheduler_service.engine.interface import Engine
from scheduler_service.model.model_info import MismatchError, ModelInfo
from scheduler_service.model.served_model import ServedModel

_POLL_SECONDS = 0.1
_RETRY_SECONDS = (0.05, 0.2)
_MAX_TRIES_PER_SECOND = 100  # This limits the attempts over all workers.
_INFO_TIMEOUT_SECONDS = 20
_LEASE_TIMEOUT_SECONDS = 120
_MAX_WORKERS = 4096

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class KnownWorker:
    """A worker that the settings or Redis have named, whether or not this scheduler holds it."""

    address: str
    is_static: bool
    is_listed: bool = True  # The settings or Redis name it now.
    is_wanted: bool = True
    info: worker_pb2.GetInfoResponse | None = None  # This is set while it answers and matches.
    engine: Engine | None = None
    holder: str = ""  # This is the address of the peer that advertises holding it.
    problem: str = ""

    def status(self) -> executor_pb2.WorkerStatus:
        status = self.engine.status() if self.engine else executor_pb2.WorkerStatus()
        status.address = self.address
        if not self.engine:
            status.holder, status.problem = self.holder, "" if self.holder else self.problem
        return status


# This keeps ready whatever will run the engine of the worker at an address.
Reserve = Callable[[str], AbstractAsyncContextManager[None]]
# This runs a lease to its end.
Drive = Callable[[KnownWorker, worker_pb2.LeaseResponse, WorkerStubs], Awaitable[None]]


class WorkerPool:
    def __init__(
        self,
        addresses: Collection[str],
        model_info: ModelInfo,
        settings: SchedulerSettings,
        credentials: Credentials,
        reserve: Reserve,
        drive: Drive,
        on_change: Callable[[], None],
    ) -> None:
        self.all = {address: KnownWorker(address, is_static=True) for address in addresses}
        self.is_draining = False
        self._has_static = bool(addresses)
        self._model_info = model_info
        self._settings = settings
        self._credentials = credentials
        self._reserve = reserve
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
        async with connect_to_worker(worker.address, self._credentials) as stubs:
            backoff = Backoff(*_RETRY_SECONDS)
            while not self.is_draining:
                try:
                    await self._check_and_lease(worker, stubs)
                except (grpc.RpcError, MismatchError, ConnectionError) as error:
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

    async def _check_and_lease(self, worker: KnownWorker, stubs: WorkerStubs) -> None:
        info = await stubs.steps.GetInfo(worker_pb2.GetInfoRequest(), timeout=_INFO_TIMEOUT_SECONDS)
        model = await self._model_info.check(info, stubs.steps)
        self._set_info(worker, info)
        if worker.is_wanted and not self.is_draining:
            async with self._reserve(worker.address):
                # Reserving may have taken a while.
                if worker.is_wanted and not self.is_draining:
                    return await self._lease(worker, stubs, info, model)
        worker.problem = ""
        return None

    async def _lease(
        self,
        worker: KnownWorker,
        stubs: WorkerStubs,
        info: worker_pb2.GetInfoResponse,
        model: ServedModel,
    ) -> None:
        request = worker_pb2.LeaseRequest(
            holder=f"{socket.gethostname()} pid {os.getpid()}",
            num_valid_token_ids=model.vocab_size,
            step_timeout_seconds=step_timeout(info, self._settings),
        )
        lease = await stubs.steps.Lease(request, timeout=_LEASE_TIMEOUT_SECONDS)
        worker.problem = ""
        return await self._drive(worker, lease, stubs)

    def _set_info(self, worker: KnownWorker, info: worker_pb2.GetInfoResponse | None) -> None:
        if info != worker.info:
            worker.info = info
            self._on_change()
