"""An engine in an engine process, as the main process sees it."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from octavo_api.discovery.kv_index import KvIndex, WorkerCache
from octavo_api.errors import OctavoError
from octavo_api.runtime.link import Link
from octavo_api.v1 import adapter_pb2, executor_pb2, kv_pb2, worker_pb2
from scheduler_service.adapter import Adapter
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.exports import Claim, Loan
from scheduler_service.engine.interface import ChooseSuccessor, Displaced, Engine
from scheduler_service.events.feed import EventFeed, Snapshot
from scheduler_service.output.request_state import RequestState
from scheduler_service.processes.forwarding import ForwardedRequest, Inbox
from scheduler_service.processes.messages import CacheNews, EngineNews, History, Start

# The router asks only whether a block is cached, so all of an index's entries share this value.
_CACHED = kv_pb2.KvBlock()

_loan_numbers = count()


class RemoteExports:
    """The prompts' blocks that an engine in an engine process holds for other workers."""

    def __init__(self, address: str, link: Link, hold_seconds: float) -> None:
        self.address = address
        self._link = link
        self._hold_seconds = hold_seconds
        self._expiries: OrderedDict[tuple[str, int], float] = OrderedDict()

    def note_hold(self, tenant: str, hold_id: int) -> None:
        now, expiries = time.monotonic(), self._expiries
        while expiries and next(iter(expiries.values())) < now:
            expiries.popitem(last=False)
        expiries[tenant, hold_id] = now + self._hold_seconds

    def has(self, tenant: str, hold_id: int) -> bool:
        return self._expiries.get((tenant, hold_id), 0) > time.monotonic()

    def release(self, tenant: str, hold_id: int) -> None:
        if self._expiries.pop((tenant, hold_id), None):
            self._link.notify("release_hold", self.address, tenant, hold_id)

    @asynccontextmanager
    async def borrow(self, hashes: list[bytes], transport: str) -> AsyncIterator[Loan | None]:
        number, loan = next(_loan_numbers), None
        try:
            with suppress(ConnectionError):
                loan = await self._link.call("lend", number, self.address, hashes, transport)
            yield loan
        finally:
            self._link.notify("end_loan", number)


class RemoteEngine(Engine):
    """It is also its worker's source of KV events. Its `note_` methods take the engine's news."""

    exports: RemoteExports

    def __init__(
        self,
        address: str,
        info: worker_pb2.GetInfoResponse,
        lease: worker_pb2.LeaseResponse,
        link: Link,
        inboxes: dict[int, Inbox],
        events: EventFeed,
        hold_seconds: float,
    ) -> None:
        super().__init__(address, info)
        self.epoch = lease.fencing_token
        self.next_event_id = 1
        self.exports = RemoteExports(address, link, hold_seconds)
        self.has_started = asyncio.Event()
        self._link = link
        self._inboxes = inboxes
        self._events = events
        self._requests: dict[ForwardedRequest, None] = {}
        self._status = executor_pb2.WorkerStatus()
        self._device_adapters: dict[str, None] = {}
        layout = kv_pb2.KvCreated(groups=info.cache_groups, tokens_per_block=info.tokens_per_block)
        self._index = KvIndex()
        self._index.workers[address] = self._cache = WorkerCache(self.epoch, layout, 0)
        self._snapshot_readers: deque[Callable[[Snapshot | None], None]] = deque()
        self._has_ended = asyncio.Event()
        self._problem = ""
        self._suspects: Collection[tuple[int, int]] = ()

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def device_adapters(self) -> Collection[str]:
        return self._device_adapters

    def cached_tokens(self, hashes: list[bytes]) -> int:
        return self._index.cached_tokens(self.address, hashes)

    def status(self) -> executor_pb2.WorkerStatus:
        status = executor_pb2.WorkerStatus()
        status.CopyFrom(self._status)
        status.is_draining = self.is_draining
        return status

    def drain(self) -> None:
        super().drain()
        self._link.notify("on_driver", self.address, "drain")

    def submit(
        self,
        state: RequestState,
        engine_request: EngineRequest,
        claim: Claim | None = None,
        choose_successor: ChooseSuccessor | None = None,
    ) -> None:
        engine_request.check_fits(self.info)
        stream, first, media = state.client_stream(), engine_request.first, engine_request.media
        inbox = self._inboxes.get(stream.number) or Inbox(stream, self._link, self._inboxes)
        request = ForwardedRequest(state, engine_request, choose_successor, inbox, self)
        state.run_in_process(request, first)
        self._requests[request] = None
        if media:  # The engine request's own attachment has the same images.
            media = replace(media, attachment=worker_pb2.AttachRequest())
        start = Start(
            self.address,
            stream.number,
            state.tag,
            stream.is_multiplexed,
            stream.accepts_columns,
            state.request,
            engine_request._replace(media=media),
            History.of(state),
            state.stream_id,
            state.rate_limits,
            state.traceparent,
            state.last_stale_callback,
            (claim.source.address, claim.hold_id) if claim else None,
            choose_successor is not None,
        )
        self._link.notify("start", start)

    def hand_over(self, request: ForwardedRequest, hold_id: int) -> None:
        """Moves a request that has left after its prefill to a decode worker, or takes it back."""
        state, engine_request = request.state, request.engine_request
        claim = Claim(self.exports, state.request.tenant, hold_id)
        assert request.choose_successor
        state.rewind()
        try:
            if successor := request.choose_successor():
                successor.submit(state, engine_request, claim)
            else:
                claim.release()
                self.submit(state, engine_request)
        except OctavoError as error:
            state.fail(error)

    def prefetch(self, adapter: Adapter) -> None:
        self._link.notify("on_driver", self.address, "prefetch", adapter)

    async def residency(self, digests: list[str]) -> dict[str, adapter_pb2.AdapterResidency]:
        return await self._ask("residency", digests) or {}

    async def reset_device_adapters(self) -> int:
        return await self._ask("reset_device_adapters") or 0

    async def unpin(self, tenant: str, pin_id: int) -> bool:
        return bool(await self._ask("unpin", tenant, pin_id))

    async def reset_prefix_cache(self) -> None:
        await self._ask("reset_prefix_cache")

    async def run(self) -> None:
        self._events.add(self)
        try:
            await self._has_ended.wait()
        finally:
            while self._snapshot_readers:
                self._snapshot_readers.popleft()(None)
            self._events.close(self.address)
        if self._problem:
            raise ConnectionError(self._problem)

    def evacuate(self) -> list[Displaced]:
        requests = list(self._requests)
        for request in requests:
            request.lose_engine()
        return [
            Displaced(it.state, it.engine_request, it.key in self._suspects)
            for it in requests
            if not it.state.has_ended
        ]

    def set_recording(self, has_readers: bool) -> None:
        self._link.notify("record_events", self.address, has_readers)

    def take_events(self) -> list[kv_pb2.KvEventBatch]:
        """Returns none, because `note_cache` publishes them as they come."""
        return []

    def take_snapshot(self, on_taken: Callable[[Snapshot | None], None]) -> None:
        self._snapshot_readers.append(on_taken)
        self._link.notify("send_snapshot", self.address)

    def note_start(self, status: executor_pb2.WorkerStatus) -> None:
        self._status = status
        self.has_started.set()

    def note_news(self, news: EngineNews) -> None:
        self._status = news.status
        self.is_draining |= news.status.is_draining
        if news.device_adapters is not None:
            self._device_adapters = dict.fromkeys(news.device_adapters)

    def note_cache(self, news: CacheNews) -> None:
        blocks = self._cache.blocks
        blocks.update(dict.fromkeys(news.stored, _CACHED))
        for key in news.removed:
            blocks.pop(key, None)
        for batch in news.events:
            self.next_event_id = batch.next_event_id
            self._events.publish(self, batch)

    def note_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshot_readers.popleft()(snapshot)

    def note_departure(self, request: ForwardedRequest, hold_id: int) -> None:
        del self._requests[request]
        if hold_id:
            self.exports.note_hold(request.state.request.tenant, hold_id)

    def note_end(self, problem: str, suspects: list[tuple[int, int]] | None) -> None:
        """Notes that the engine has ended. If `suspects` is None, any request may be the cause."""
        self.is_draining, self._problem = True, problem
        self._suspects = {it.key for it in self._requests} if suspects is None else set(suspects)
        self.has_started.set()
        self._has_ended.set()

    async def _ask(self, method: str, *arguments: object) -> Any:
        """Returns the result of the engine's method, or None if the engine has ended."""
        with suppress(ConnectionError):
            return await self._link.call("on_driver", self.address, method, *arguments)
        return None
