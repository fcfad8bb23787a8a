"""The workers and peers of one scheduler, behind the interface that its RPCs use."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from itertools import product
from typing import TYPE_CHECKING, Any

import grpc

from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import SchedulerSettings
from octavo_api.settings.fleet import (
    DEFAULT_ENGINE_PROCESSES,
    DEFAULT_WORKER_ADDRESS,
    FleetSettings,
)
from octavo_api.v1 import adapter_pb2, executor_pb2, kv_pb2, stats_pb2, worker_pb2
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.adapter import Adapter
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.admission.prompts import Prompts
from scheduler_service.cluster.loans import Lender
from scheduler_service.cluster.worker_pool import KnownWorker, WorkerPool
from scheduler_service.engine.connection import WorkerStubs, describe
from scheduler_service.engine.driver import EngineDriver
from scheduler_service.engine.interface import Engine
from scheduler_service.engine.stats import StatsLog
from scheduler_service.events.feed import EventFeed
from scheduler_service.model.model_info import ModelInfo
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.output.request_state import RequestState
from scheduler_service.processes.pool import EngineProcesses
from scheduler_service.routing.dispatcher import Dispatcher

if TYPE_CHECKING:
    from scheduler_service.cluster.peer_registry import PeerRegistry

logger = logging.getLogger(__name__)


class Fleet:
    """Runs an engine for each leased worker, and passes requests to the dispatcher."""

    def __init__(
        self,
        fleet_settings: FleetSettings,
        settings: SchedulerSettings,
        own_address: str,
        credentials: Credentials,
        log_format: str,
    ) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.changed = asyncio.Event()  # This is set when a worker comes or goes.
        self.events = EventFeed()
        self._stats = StatsLog(settings)
        self._settings = settings
        self._model_info = model_info = ModelInfo(settings)
        self.public_prefixes = model_info.public_prefixes
        self._engines: dict[str, Engine] = {}
        self._dispatcher = Dispatcher(
            model_info, settings, fleet_settings.routing, self._unavailable
        )
        self.lender = Lender(self._dispatcher.own)
        addresses = fleet_settings.worker_address
        if not (addresses or settings.redis):
            addresses = (DEFAULT_WORKER_ADDRESS,)
        self._processes: EngineProcesses | None = None
        if (max_processes := fleet_settings.engine_processes) is None:
            max_processes = 0 if len(addresses) == 1 else DEFAULT_ENGINE_PROCESSES
        if max_processes:
            self._processes = EngineProcesses(
                max_processes, log_format, settings, credentials, self.events
            )
        self._worker_pool = WorkerPool(
            addresses,
            model_info,
            settings,
            credentials,
            self._reserve,
            self._drive,
            self._note_change,
        )
        self._peers: PeerRegistry | None = None
        if settings.redis:
            # redis-py is slow to import, and most schedulers do without it.
            from scheduler_service.cluster import peer_registry

            self._peers = peer_registry.PeerRegistry(
                peer_registry.own_advert(self.name, fleet_settings, own_address),
                settings,
                credentials,
                self._worker_pool,
                model_info,
                self._dispatcher,
                self.changed.set,
            )
            if self._processes:
                self._processes.find_peer_blocks = self._peers.find_blocks
        elif fleet_settings.advertise_address:
            raise StartupError("--advertise-address needs --redis")

    @property
    def is_live(self) -> bool:
        """Whether a worker takes requests, here or at a peer."""
        return self._dispatcher.is_live

    @property
    def is_draining(self) -> bool:
        return self._worker_pool.is_draining

    @is_draining.setter
    def is_draining(self, is_draining: bool) -> None:
        self._worker_pool.is_draining = is_draining
        for engine in self._engines.values() if is_draining else ():
            engine.drain()

    def model(self) -> ServedModel:
        if self._model_info.model is None:
            raise self._unavailable()
        return self._model_info.model

    def limits(self) -> RequestLimits:
        return self._served().limits

    def worker_infos(self) -> list[worker_pb2.GetInfoResponse]:
        return self._served().infos

    def root_hash(self) -> bytes:
        return self._served().root_hash

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None:
        if (adapter := engine_request.first.adapter) and state.request.lora.name:
            self.events.note_adapter(adapter.digest, state.request.lora.name)
        self._dispatcher.submit(state, engine_request)

    async def read_elsewhere(
        self, request: GenerateRequest, adapter: Adapter | None, limits: RequestLimits
    ) -> Prompts | None:
        processes = self._processes
        return await processes.read_prompts(request, adapter, limits) if processes else None

    async def unpin(self, request: kv_pb2.UnpinBlocksRequest) -> bool:
        own = (it.unpin(request.tenant, request.pin_id) for it in self._engines.values())
        if any(await asyncio.gather(*own)):
            return True
        # A peer that cannot be reached lets its pins expire.
        answers, _ = await self._ask_peers("UnpinBlocks", request)
        return any(answer.unpinned for answer in answers)

    async def reset_prefix_caches(self, request: kv_pb2.ResetPrefixCacheRequest) -> None:
        await asyncio.gather(*(engine.reset_prefix_cache() for engine in self._engines.values()))
        await self._reset_peers("ResetPrefixCache", request)

    def adapter_capacity(self) -> worker_pb2.AdapterCapacity:
        """Returns the adapter capacity that every live worker has."""
        if not self._served().infos[0].HasField("adapters"):
            message = "lora: adapters are off; the worker was started with --no-adapters"
            raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, "lora")
        return self._model_info.adapter_capacity

    def prefetch(self, adapter: Adapter) -> None:
        for engine in self._engines.values():
            engine.prefetch(adapter)

    async def add_residency(self, infos: Iterable[adapter_pb2.AdapterInfo]) -> None:
        """Adds to each adapter, and to each of its versions, where the workers cache it."""
        entries: list[adapter_pb2.AdapterInfo | adapter_pb2.AdapterVersion] = []
        for info in infos:
            entries += (info, *info.versions)
        engines, digests = list(self._engines.values()), [it.digest for it in entries]
        answers = await asyncio.gather(*(engine.residency(digests) for engine in engines))
        for entry, (engine, known) in product(entries, zip(engines, answers, strict=True)):
            if (residency := known.get(entry.digest)) is not None:
                residency.worker = engine.address
                entry.residency.append(residency)

    async def reset_adapter_devices(
        self, request: adapter_pb2.ResetAdapterDeviceCacheRequest
    ) -> int:
        own = await asyncio.gather(*(it.reset_device_adapters() for it in self._engines.values()))
        answers = await self._reset_peers("ResetAdapterDeviceCache", request)
        return sum([*own, *(answer.num_dropped for answer in answers)])

    async def refresh(self) -> None:
        """Brings `status` up to date. Without this, it may be a fraction of a second old."""
        if self._processes:
            await self._processes.refresh()

    async def stats(self, request: stats_pb2.GetStatsRequest) -> stats_pb2.GetStatsResponse:
        for step in await self._processes.take_stats() if self._processes else ():
            self._stats.add(*step)
        return self._stats.page(request)

    def status(self) -> list[executor_pb2.WorkerStatus]:
        return [worker.status() for worker in list(self._worker_pool.all.values())]

    def peer_status(self) -> list[executor_pb2.PeerStatus]:
        return self._peers.status() if self._peers else []

    async def announce_leaving(self) -> None:
        """Advertises that the scheduler is draining, so that peers need not wait for an expiry."""
        if self._peers:
            await self._peers.directory.announce()

    async def run(self) -> None:
        if self._processes:
            self._processes.start_ahead(len(self._worker_pool.all))
        jobs = [self._dispatcher.failover.run(), self._worker_pool.run()]
        await asyncio.gather(*jobs, *([self._peers.run()] if self._peers else []))

    async def _ask_peers(self, method: str, request: Any) -> tuple[list[Any], list[str]]:
        if request.is_relayed or not self._peers:
            return [], []
        request.is_relayed = True
        return await self._peers.ask_all(method, request)

    async def _reset_peers(self, method: str, request: Any) -> list[Any]:
        answers, problems = await self._ask_peers(method, request)
        if problems:
            message = f"not every scheduler was reset: {'; '.join(problems)}"
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, message)
        return answers

    def _served(self) -> ModelInfo:
        if not (self._model_info.infos and (self._engines or self.is_live)):
            raise self._unavailable()
        return self._model_info

    def _note_change(self) -> None:
        self._model_info.measure([m.info for m in self._worker_pool.all.values() if m.info])
        self.changed.set()

    def _unavailable(self) -> OctavoError:
        awaited = ", ".join(self._worker_pool.all) or "one to advertise in Redis"
        return OctavoError(
            grpc.StatusCode.UNAVAILABLE, f"no worker is ready; waiting for {awaited}"
        )

    def _reserve(self, address: str) -> AbstractAsyncContextManager[None]:
        return self._processes.reserve(address, self.model()) if self._processes else nullcontext()

    async def _start_engine(
        self, worker: KnownWorker, lease: worker_pb2.LeaseResponse, stubs: WorkerStubs
    ) -> Engine:
        address, info = worker.address, worker.info
        assert info
        logger.info("leased worker %s (%s)", address, info.device_name)
        if self._processes:
            return await self._processes.start_engine(address, info, lease)
        return EngineDriver(address, info, lease, self._settings, stubs, self._stats, self.events)

    async def _drive(
        self, worker: KnownWorker, lease: worker_pb2.LeaseResponse, stubs: WorkerStubs
    ) -> None:
        """Runs an engine for one lease, and hands its requests on if it or the worker dies."""
        address, pool = worker.address, self._dispatcher.router.own
        worker.engine = self._engines[address] = engine = await self._start_engine(
            worker, lease, stubs
        )
        if self.is_draining:
            engine.drain()
        pool.add(engine)
        self._note_change()
        try:
            await engine.run()
            logger.info("worker %s has drained", address)
            # An engine process may have been sent a request before its draining was known here.
            self._dispatcher.displace(engine.evacuate(), f"worker {address} has left")
        except Exception as error:
            reason = f"lost worker {address}: {describe(error)}"
            logger.error(reason, exc_info=not isinstance(error, grpc.RpcError | ConnectionError))
            engine.is_draining, worker.info = True, None
            self._dispatcher.displace(engine.evacuate(), reason)
        finally:
            pool.remove(engine)
            del self._engines[address]
            worker.engine = None
            self._note_change()
            for state, *_ in engine.evacuate():
                state.fail(
                    OctavoError(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
                )
