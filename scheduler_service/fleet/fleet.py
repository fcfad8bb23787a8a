"""Keeps each configured worker leased, and routes requests among the live ones."""

import asyncio
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import grpc

from octavo_api.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.errors import OctavoError
from octavo_api.fleet_settings import FleetSettings
from octavo_api.settings import SchedulerSettings
from octavo_api.transport import WORKER_PROTOCOL_VERSION
from octavo_api.v1 import adapter_pb2, executor_pb2, worker_pb2, worker_pb2_grpc
from scheduler_service.fleet.adapter_loader import AdapterLoader
from scheduler_service.fleet.engine import Engine, step_timeout
from scheduler_service.fleet.event_feed import EventFeed
from scheduler_service.fleet.failover import Failover
from scheduler_service.fleet.stats import StatsLog
from scheduler_service.peft.adapter import Adapter
from scheduler_service.requests.chat import read_template
from scheduler_service.requests.generation import Generation
from scheduler_service.requests.order import Order
from scheduler_service.requests.public_prefixes import PublicPrefixes
from scheduler_service.requests.served_model import RequestLimits, ServedModel, windows_of
from scheduler_service.requests.tokenizer import Tokenizer

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

_RETRY_SECONDS = 0.1
_CALL_TIMEOUT_SECONDS = 120

logger = logging.getLogger(__name__)


class _MismatchError(Exception):
    """The worker cannot serve this scheduler's requests."""


class Fleet:
    """The first worker to answer fixes the model, and the others must match it."""

    def __init__(
        self,
        fleet_settings: FleetSettings,
        settings: SchedulerSettings,
        own_address: str,
        credentials: Credentials,
    ) -> None:
        self.is_draining = False
        self._addresses = list(dict.fromkeys(fleet_settings.worker_address))
        self._own_address = own_address
        self._credentials = credentials
        self._failover = Failover(self.submit, lambda: self.is_live, settings.worker_wait_seconds)
        self._settings = settings
        self.changed = asyncio.Event()  # set when a worker comes or goes
        self.events = EventFeed()
        self.public_prefixes = PublicPrefixes(settings.public_prefix)
        self.stats = StatsLog(settings)
        self._engines: dict[str, Engine] = {}
        self._chat_template = settings.chat_template and read_template(settings.chat_template)
        self._model: ServedModel | None = None
        self._model_lock = asyncio.Lock()
        self._adapter_capacity = worker_pb2.AdapterCapacity()

    @property
    def is_live(self) -> bool:
        return any(not engine.is_draining for engine in self._engines.values())

    def model(self) -> ServedModel:
        if self._model is None:
            raise self._unavailable()
        return self._model

    def limits(self) -> RequestLimits:
        infos = self.worker_infos()
        max_model_len = min(info.max_model_len for info in infos)
        max_prompt_tokens = max_model_len - 1
        if self._settings.chunking_policy == "none":
            max_prompt_tokens = min(max_prompt_tokens, *(info.max_batch_tokens for info in infos))
        settings = self._settings
        return RequestLimits(
            max_model_len,
            max_prompt_tokens,
            settings.max_beam_width,
            settings.max_pin_seconds,
            settings.block_reuse,
        )

    def worker_infos(self) -> list[worker_pb2.GetInfoResponse]:
        return [engine.info for engine in self._live()]

    def submit(self, generation: Generation, order: Order) -> None:
        adapter, capacity = order.first.adapter, self._adapter_capacity
        if adapter and adapter.num_pages > min(capacity.num_host_pages, capacity.num_device_pages):
            # A smaller worker has joined since the adapter was checked.
            message = f"lora: the adapter's {adapter.num_pages} pages do not fit every worker"
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "lora")
        if not self.is_live:
            raise self._unavailable()
        min(self._live(), key=lambda e: (e.is_draining, e.num_requests)).submit(generation, order)

    def root_hash(self) -> bytes:
        return self._live()[0].kv.root_hash

    def unpin(self, tenant: str, pin_id: int) -> bool:
        return any(engine.unpin(tenant, pin_id) for engine in self._engines.values())

    def reset_prefix_caches(self) -> None:
        for engine in self._engines.values():
            engine.reset_prefix_cache()

    def adapter_capacity(self) -> worker_pb2.AdapterCapacity:
        """What fits every live worker."""
        if not self._live()[0].adapters:
            message = "lora: adapters are off; the worker was started with --no-adapters"
            raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, "lora")
        return self._adapter_capacity

    def prefetch(self, adapter: Adapter) -> None:
        for loader in self._loaders().values():
            loader.prefetch(adapter)

    def residency(self, digest: str) -> Iterator[adapter_pb2.AdapterResidency]:
        for address, loader in self._loaders().items():
            if (residency := loader.cache.residency(digest)) is not None:
                residency.worker = address
                yield residency

    def reset_adapter_devices(self) -> int:
        return sum(loader.reset_device() for loader in self._loaders().values())

    def status(self) -> list[executor_pb2.WorkerStatus]:
        statuses = []
        for address in self._addresses:
            engine = self._engines.get(address)
            statuses.append(engine.status() if engine else executor_pb2.WorkerStatus())
            statuses[-1].address = address
        return statuses

    async def run(self) -> None:
        await asyncio.gather(self._failover.run(), *map(self._keep_leased, self._addresses))

    def _live(self) -> list[Engine]:
        if not self._engines:
            raise self._unavailable()
        return list(self._engines.values())

    def _loaders(self) -> dict[str, AdapterLoader]:
        return {address: e.adapters for address, e in self._engines.items() if e.adapters}

    def _note_change(self) -> None:
        self.changed.set()
        if capacities := [engine.info.adapters for engine in self._engines.values()]:
            self._adapter_capacity = least = worker_pb2.AdapterCapacity()
            least.CopyFrom(capacities[0])
            for name in ("num_host_pages", "num_device_pages", "max_rank"):
                setattr(least, name, min(getattr(capacity, name) for capacity in capacities))

    def _unavailable(self) -> OctavoError:
        message = f"no worker is ready; waiting for {', '.join(self._addresses)}"
        return OctavoError(grpc.StatusCode.UNAVAILABLE, message)

    async def _keep_leased(self, address: str) -> None:
        reported = ""
        async with (
            open_async_channel(address, self._credentials) as channel,
            open_async_channel(address, self._credentials, OWN_CONNECTION) as bulk_channel,
        ):
            stub = worker_pb2_grpc.WorkerStub(channel)
            while True:
                try:
                    engine = await self._lease(
                        address, stub, worker_pb2_grpc.WorkerStub(bulk_channel)
                    )
                except (grpc.RpcError, _MismatchError) as error:
                    if (reason := _describe(error)) != reported:
                        logger.info("waiting for worker %s: %s", address, reason)
                        reported = reason
                else:
                    await self._drive(address, engine, stub)
                    reported = ""
                await asyncio.sleep(_RETRY_SECONDS)

    async def _lease(
        self, address: str, stub: "WorkerAsyncStub", bulk_stub: "WorkerAsyncStub"
    ) -> Engine:
        info = await stub.GetInfo(worker_pb2.GetInfoRequest(), timeout=_CALL_TIMEOUT_SECONDS)
        if info.protocol_version != WORKER_PROTOCOL_VERSION:
            raise _MismatchError(
                f"it speaks protocol {info.protocol_version}, not {WORKER_PROTOCOL_VERSION}"
            )
        async with self._model_lock:
            if self._model is None:
                tokenizer = await _fetch_tokenizer(stub, self._chat_template)
                await asyncio.to_thread(self.public_prefixes.tokenize, tokenizer)
                self._model = ServedModel.of(info, tokenizer, self._settings.served_model_name)
        model = self._model
        if (info.model_digest, info.dtype) != (model.digest, model.dtype):
            raise _MismatchError(
                f"its weights ({info.model} in {info.dtype}) are not those being served "
                f"({model.name} in {model.dtype})"
            )
        if info.adapters.page_elements != model.adapter_page_elements:
            raise _MismatchError(
                "its --adapters or --peft-optimal-adapter-size is not that of the first worker"
            )
        if windows_of(info) != model.windows:
            raise _MismatchError("its attention windows or sinks are not those of the first worker")
        if tuple(info.logits_processors) != model.logits_processors:
            raise _MismatchError("its logits processors are not those of the first worker")
        request = worker_pb2.LeaseRequest(
            holder=f"{socket.gethostname()} pid {os.getpid()}",
            num_valid_token_ids=model.vocab_size,
            step_timeout_seconds=step_timeout(info, self._settings),
        )
        lease = await stub.Lease(request, timeout=_CALL_TIMEOUT_SECONDS)
        return Engine(address, info, lease, self._settings, bulk_stub, self.stats, self.events)

    async def _drive(self, address: str, engine: Engine, stub: "WorkerAsyncStub") -> None:
        logger.info("leased worker %s (%s)", address, engine.info.device_name)
        self._engines[address] = engine
        self._note_change()
        try:
            await engine.run(stub.Step())
            logger.info("worker %s has drained", address)
        except Exception as error:
            reason = f"lost worker {address}: {_describe(error)}"
            logger.error(reason, exc_info=not isinstance(error, grpc.RpcError | ConnectionError))
            self._failover.take(engine.evacuate(), reason)
        finally:
            del self._engines[address]
            self._note_change()
            for generation, *_ in engine.evacuate():
                generation.fail(
                    OctavoError(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
                )


async def _fetch_tokenizer(stub: "WorkerAsyncStub", chat_template: str | None) -> Tokenizer | None:
    files: defaultdict[str, bytes] = defaultdict(bytes)
    request = worker_pb2.ReadTokenizerRequest()
    async for chunk in stub.ReadTokenizer(request, timeout=_CALL_TIMEOUT_SECONDS):
        files[chunk.name] += chunk.data
    return await asyncio.to_thread(Tokenizer, files, chat_template) if files else None


def _describe(error: Exception) -> str:
    if not isinstance(error, grpc.RpcError):
        return str(error)
    details = error.details() or error.code().name
    return "it is not listening" if details.startswith("failed to connect") else details
