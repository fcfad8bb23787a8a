"""An engine process. It runs engines for the main process, which calls `EngineHost`'s methods."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import grpc

from octavo_api.errors import OctavoError
from octavo_api.runtime.link import Link, parent_end
from octavo_api.runtime.process import drain_on_sigterm, settle_heap
from octavo_api.v1 import executor_pb2, response_pb2, worker_pb2
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.adapter import Adapter
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.admission.preprocessing_pool import PreprocessingPool
from scheduler_service.admission.prompt_reader import read_on_thread
from scheduler_service.admission.prompts import Prompts
from scheduler_service.engine.connection import connect_to_worker, describe
from scheduler_service.engine.driver import EngineDriver
from scheduler_service.engine.exports import Claim, Loan
from scheduler_service.engine.stats import StatsLog, StepStats
from scheduler_service.events.feed import Snapshot
from scheduler_service.kv.manager import KvManager
from scheduler_service.model.served_model import RequestLimits
from scheduler_service.model.tokenizer import Tokenizer
from scheduler_service.output.callbacks import LogitsCallbacks
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState
from scheduler_service.processes.messages import (
    NEWS_SECONDS,
    CacheNews,
    Delivery,
    EngineNews,
    Setup,
    Start,
)
from scheduler_service.processes.outbox import Outbox

_NEWS_PER_COUNT = 4
# The main process shows that it is alive once a second, and is frozen if it misses three turns.
_MAX_UNANSWERED_NEWS = round(3 / NEWS_SECONDS)

_loan_numbers = count()

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    host = EngineHost()
    await host.link.connect(parent_end(values))
    # Some supervisors signal every process of a service. The main one decides when this one ends.
    drain_on_sigterm(host.wait_for_end)
    await host.run()


class _CacheWatcher:
    """Records every change to one worker's prefix cache, for the router and for KV events."""

    _kv: KvManager | None = None
    has_readers = False

    def open(self, worker: str, epoch: int, kv: KvManager) -> None:
        self._kv, kv.events.is_on = kv, True

    def flush(self, worker: str) -> None:
        """Does nothing, because the changes wait for a message that is sent anyway."""

    def close(self, worker: str) -> None:
        """Does nothing, because the main process tells the readers."""

    def take_news(self) -> CacheNews | None:
        if not (self._kv and (log := self._kv.events).has_changes):
            return None
        stored, removed = log.net_changes()
        events = log.take() if self.has_readers else []
        log.clear()
        return CacheNews(stored, removed, events)

    def snapshot(self) -> Snapshot:
        assert self._kv
        snapshot = Snapshot.of(self._kv)
        return snapshot._replace(blocks=list(snapshot.blocks))


@dataclass
class _Hosted:
    driver: EngineDriver
    cache: _CacheWatcher
    told_adapters: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _OtherWorker:
    """The blocks that another engine holds, which the main process asks it for."""

    address: str
    link: Link

    def release(self, tenant: str, hold_id: int) -> None:
        self.link.notify("release_hold", self.address, tenant, hold_id)

    @asynccontextmanager
    async def borrow(self, hashes: list[bytes], transport: str) -> AsyncIterator[Loan | None]:
        number = next(_loan_numbers)
        try:
            yield await self.link.call("borrow", number, self.address, hashes, transport)
        finally:
            self.link.notify("give_back", number)


@dataclass(frozen=True)
class _WayBack:
    """The successor of a request that leaves after its prefill. The main process picks a worker."""

    host: "EngineHost"
    outbox: Outbox
    tag: int

    def submit(self, state: RequestState, engine_request: EngineRequest, claim: Claim) -> None:
        self.host.deliver(self.outbox.hand_back(self.tag, claim.hold_id))


class EngineHost:
    def __init__(self) -> None:
        self.link = Link(self)
        self._engines: dict[str, _Hosted] = {}
        self._outboxes: dict[int, Outbox] = {}
        self._due: set[Outbox] = set()
        self._loans: dict[int, AsyncExitStack] = {}
        self._threads = PreprocessingPool()
        self._readings: dict[int, asyncio.Task[Any] | None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._num_unanswered_news = 0

    async def run(self) -> None:
        """Sends news and the counts that metering needs, until the main process has gone."""
        for number in count(1):
            if await self.link.closes_within(NEWS_SECONDS):
                return
            self.send_news()
            for outbox in list(self._outboxes.values()):
                if number % _NEWS_PER_COUNT == 0:
                    self.link.notify("take_counts", outbox.stream, outbox.count_tokens())
                if outbox.has_quiet_output:
                    self.deliver(outbox.take())
            self._num_unanswered_news += 1
            if self._num_unanswered_news > _MAX_UNANSWERED_NEWS:
                # Running on would renew the leases, and so keep the workers from other schedulers.
                self.link.block_until_heard()
                self.note_alive()

    async def wait_for_end(self) -> None:
        await self.link.is_closed.wait()

    def note_alive(self) -> None:
        self._num_unanswered_news = 0

    def set_up(self, setup: Setup) -> None:
        self._settings, self._credentials = setup.settings, setup.credentials
        tokenizer = Tokenizer.restore(setup.tokenizer) if setup.tokenizer else None
        self._model = replace(setup.model, tokenizer=tokenizer)
        self._backlog = Backlog(setup.settings.max_unread_logits_bytes)
        self._stats = StatsLog(setup.settings)
        if tokenizer:
            tokenizer.chat.warm_up()
        settle_heap()

    async def read(
        self, number: int, request: GenerateRequest, adapter: Adapter | None, limits: RequestLimits
    ) -> Prompts | executor_pb2.RequestError:
        """Tokenises a request's prompts, whichever engine then gets it."""
        self._readings[number] = asyncio.current_task()
        try:
            return await read_on_thread(self._threads, request, adapter, self._model, limits)
        except OctavoError as error:
            return error.to_proto()
        except asyncio.CancelledError:
            return OctavoError(grpc.StatusCode.CANCELLED, "the request has ended").to_proto()
        except Exception as error:  # One request must not end the process.
            logger.exception("could not start a request")
            return OctavoError(grpc.StatusCode.INTERNAL, f"could not start: {error}").to_proto()
        finally:
            del self._readings[number]

    async def stop_reading(self, number: int) -> None:
        if reading := self._readings.get(number):
            reading.cancel()

    async def drive(
        self, address: str, info: worker_pb2.GetInfoResponse, lease: worker_pb2.LeaseResponse
    ) -> None:
        """Runs an engine for one lease, and tells the main process when it starts and ends."""
        async with connect_to_worker(address, self._credentials) as stubs:
            cache, problem = _CacheWatcher(), ""
            driver = EngineDriver(address, info, lease, self._settings, stubs, self._stats, cache)
            self._engines[address] = _Hosted(driver, cache)
            self.link.notify("on_engine", address, "note_start", driver.status())
            try:
                await driver.run()
            except (grpc.RpcError, ConnectionError) as error:
                problem = describe(error)
            suspects = self._evacuate(driver)
            self._send_cache_news()
            del self._engines[address]
            self.link.notify("on_engine", address, "note_end", problem, suspects)

    def start(self, start: Start) -> None:
        # If the engine has just ended, the main process is about to move the request.
        if start.address not in self._engines:
            return
        if not (outbox := self._outboxes.get(start.stream)):
            outbox = Outbox(start.stream, start.is_multiplexed, self._backlog.quota, self._note_due)
            self._outboxes[start.stream] = outbox
        outbox.output.accepts_columns = start.accepts_columns
        outbox.add(start.tag, state := self._make_state(start), start.address)
        adapter = start.engine_request.first.adapter
        if adapter and adapter.generation.added_tokens:
            task = asyncio.create_task(self._extend_tokenizer(start, state, outbox))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            state.model = self._model.for_adapter(adapter)
            self._submit(start, state, outbox)

    def finish(self, stream: int, tag: int, reason: response_pb2.FinishReason.ValueType) -> None:
        if state := self._find(stream, tag):
            state.finish(reason)

    def answer(self, stream: int, tag: int, result: executor_pb2.LogitsCallbackResult) -> None:
        if state := self._find(stream, tag):
            state.answer(result)

    def drop(self, stream: int, tag: int) -> None:
        if outbox := self._outboxes.get(stream):
            outbox.drop(tag)
            self._forget_if_empty(outbox)

    def take_receipt(self, stream: int) -> None:
        if outbox := self._outboxes.get(stream):
            outbox.take_receipt()

    def release_logits(self, logits_bytes: dict[str, int]) -> None:
        for tenant, num_bytes in logits_bytes.items():
            self._backlog.quota.add(tenant, -num_bytes)

    def on_driver(self, address: str, method: str, *arguments: object) -> Any:
        """Runs a method of an engine. The result is None if the engine has ended."""
        hosted = self._engines.get(address)
        return hosted and getattr(hosted.driver, method)(*arguments)

    def release_hold(self, address: str, tenant: str, hold_id: int) -> None:
        if hosted := self._engines.get(address):
            hosted.driver.exports.release(tenant, hold_id)

    async def lend(
        self, number: int, address: str, hashes: list[bytes], transport: str
    ) -> Loan | None:
        """Keeps a prefix's blocks for another worker to read, until `end_loan` is called."""
        if not (hosted := self._engines.get(address)):
            return None
        self._loans[number] = stack = AsyncExitStack()
        return await stack.enter_async_context(hosted.driver.exports.borrow(hashes, transport))

    async def end_loan(self, number: int) -> None:
        if stack := self._loans.pop(number, None):
            await stack.aclose()

    def take_stats(self) -> list[StepStats]:
        return self._stats.take()

    def record_events(self, address: str, has_readers: bool) -> None:
        if hosted := self._engines.get(address):
            hosted.cache.has_readers = has_readers

    def send_snapshot(self, address: str) -> None:
        if hosted := self._engines.get(address):
            self._send_cache_news()
            self.link.notify("on_engine", address, "note_snapshot", hosted.cache.snapshot())

    def send_news(self) -> None:
        self._send_cache_news()
        news = {}
        for address, hosted in self._engines.items():
            adapters = list(hosted.driver.device_adapters)
            changed = None if adapters == hosted.told_adapters else adapters
            news[address], hosted.told_adapters = (
                EngineNews(hosted.driver.status(), changed),
                adapters,
            )
        self.link.notify("take_news", news)

    def deliver(self, delivery: Delivery) -> None:
        if delivery.reports:
            # A client's next request should find the blocks of its last one in the router's index.
            self._send_cache_news()
        if delivery.messages or delivery.reports:
            self.link.notify("take_delivery", *delivery)
        self._forget_if_empty(self._outboxes[delivery.stream])

    def _evacuate(self, driver: EngineDriver) -> list[tuple[int, int]]:
        """Sends an ended engine's last output, drops its requests, and returns the suspects."""
        suspects, keys = {it.state for it in driver.evacuate() if it.is_suspect}, []
        for outbox in list(self._outboxes.values()):
            if driver.address in outbox.addresses.values():
                self.deliver(outbox.take(is_checkpoint=True, must_empty=True))
            for tag in [tag for tag, it in outbox.addresses.items() if it == driver.address]:
                if outbox.output.open[tag] in suspects:
                    keys.append((outbox.stream, tag))
                self.drop(outbox.stream, tag)
        return keys

    def _make_state(self, start: Start) -> RequestState:
        request, callbacks = start.request, None
        if request.logits_callback:
            call_later = asyncio.get_running_loop().call_later
            seconds = self._settings.max_callback_seconds
            callbacks = LogitsCallbacks(seconds, call_later, start.last_stale_callback + 1)
        backlog = self._backlog.of_tenant(request.tenant)
        state = RequestState(request, self._model, lambda: None, backlog, callbacks)
        state.stream_id, state.rate_limits = start.stream_id, start.rate_limits
        state.traceparent = start.traceparent
        start.history.restore(state)
        state.keep_resume_state().skip_rows(start.engine_request.first)
        return state

    async def _extend_tokenizer(self, start: Start, state: RequestState, outbox: Outbox) -> None:
        adapter = start.engine_request.first.adapter
        state.model = await asyncio.to_thread(self._model.for_adapter, adapter)
        if not state.has_ended:
            self._submit(start, state, outbox)

    def _submit(self, start: Start, state: RequestState, outbox: Outbox) -> None:
        claim = None
        if start.claim:
            source, hold_id = start.claim
            claim = Claim(_OtherWorker(source, self.link), start.request.tenant, hold_id)
        way_back = (
            partial(_WayBack, self, outbox, start.tag) if start.leaves_after_prefill else None
        )
        with outbox.starting(start.tag):
            self._engines[start.address].driver.submit(state, start.engine_request, claim, way_back)

    def _find(self, stream: int, tag: int) -> RequestState | None:
        outbox = self._outboxes.get(stream)
        return outbox.output.open.get(tag) if outbox else None

    def _note_due(self, outbox: Outbox) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._deliver_due)
        self._due.add(outbox)

    def _deliver_due(self) -> None:
        due, self._due = self._due, set()
        for outbox in due:
            if self._outboxes.get(outbox.stream) is outbox:
                self.deliver(outbox.take())

    def _forget_if_empty(self, outbox: Outbox) -> None:
        if not outbox.output.open:
            del self._outboxes[outbox.stream]

    def _send_cache_news(self) -> None:
        for address, hosted in self._engines.items():
            if news := hosted.cache.take_news():
                self.link.notify("on_engine", address, "note_cache", news)
