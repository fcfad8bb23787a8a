"""Starts engine processes, gives them engines to run, and notices when they die or freeze."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.link import Link, start_child
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import worker_pb2
from octavo_api.v1.executor_pb2 import RequestError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.conversation import conversation_key
from scheduler_service.adapter import Adapter
from scheduler_service.admission.chat_images import count_images
from scheduler_service.admission.prompts import Prompts
from scheduler_service.engine.exports import BlockSource, Loan
from scheduler_service.engine.stats import StepStats
from scheduler_service.events.feed import EventFeed
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.windowed_encoding import WINDOW_CHARS
from scheduler_service.processes.forwarding import Inbox
from scheduler_service.processes.messages import EngineNews, Setup
from scheduler_service.processes.remote_engine import RemoteEngine

# A process is frozen once it has sent no news in this many checks, which are a second apart. Unlike
# a time limit, a count does not run out while the main process itself is paused.
_MAX_SILENT_CHECKS = 10
_MAX_SILENT_CHECKS_STARTING = 120
# A process that takes longer to answer is described by its last news.
_NEWS_TIMEOUT_SECONDS = 2.0
_ENDED = "its engine process ended"

logger = logging.getLogger(__name__)


class EngineProcess:
    """The main process's end of one engine process, which calls this object's methods."""

    def __init__(
        self, values: Mapping[str, Any], find_source: Callable[[str], BlockSource | None]
    ) -> None:
        self.engines: dict[str, RemoteEngine] = {}
        self.inboxes: dict[int, Inbox] = {}
        self.link = Link(self)
        self.is_ready = False
        self._setting_up = asyncio.Lock()
        self.child, self._end = start_child("scheduler_service.processes", values)
        self._find_source = find_source
        self._loans: dict[int, AsyncExitStack] = {}
        self._num_checks_left = _MAX_SILENT_CHECKS_STARTING

    async def run(self) -> None:
        """Returns once the process has ended, and its engines have been told so."""
        problem = _ENDED
        try:
            await self.link.connect(self._end)
            while not await self.link.closes_within(1):
                self.link.notify("note_alive")
                self._num_checks_left -= 1
                if not self._num_checks_left:
                    problem = "its engine process froze"
                    self.link.close()
        finally:
            self.child.kill()
        for engine in self.engines.values():
            engine.note_end(problem, None)

    async def set_up(self, setup: Setup) -> None:
        async with self._setting_up:
            if not self.is_ready:
                await self.link.call("set_up", setup)
                self.is_ready = True

    async def clean_up(self) -> None:
        for number in list(self._loans):
            await self.give_back(number)
        await asyncio.to_thread(self.child.wait)

    def take_delivery(self, stream: int, logits_bytes: dict[str, int], *contents: Any) -> None:
        if inbox := self.inboxes.get(stream):
            inbox.take(*contents)
        if logits_bytes:
            release = partial(self.link.notify, "release_logits", logits_bytes)
            if inbox:
                inbox.stream.when_taken(release)
            else:
                release()

    def take_counts(self, stream: int, counts: dict[int, tuple[int, int]]) -> None:
        requests = inbox.requests if (inbox := self.inboxes.get(stream)) else {}
        for tag, (num_sent, num_output) in counts.items():
            if request := requests.get(tag):
                request.state.num_forwarded_tokens, request.num_output_tokens = num_sent, num_output

    def take_news(self, news: dict[str, EngineNews]) -> None:
        self._num_checks_left = _MAX_SILENT_CHECKS if self.is_ready else _MAX_SILENT_CHECKS_STARTING
        for address, own in news.items():
            self.engines[address].note_news(own)

    def on_engine(self, address: str, method: str, *arguments: object) -> None:
        getattr(self.engines[address], method)(*arguments)
        if method == "note_end":
            del self.engines[address]

    def release_hold(self, address: str, tenant: str, hold_id: int) -> None:
        if source := self._find_source(address):
            source.release(tenant, hold_id)

    async def borrow(
        self, number: int, address: str, hashes: list[bytes], transport: str
    ) -> Loan | None:
        """Has another engine keep a prefix's blocks, until `give_back` or this process's end."""
        if not (source := self._find_source(address)):
            return None
        self._loans[number] = stack = AsyncExitStack()
        loan = await stack.enter_async_context(source.borrow(hashes, transport))
        if number not in self._loans:
            await stack.aclose()
        return loan

    async def give_back(self, number: int) -> None:
        if stack := self._loans.pop(number, None):
            await stack.aclose()


class EngineProcesses:
    """Each engine gets a process of its own, until there are `max_processes`."""

    def __init__(
        self,
        max_processes: int,
        log_format: str,
        settings: SchedulerSettings,
        credentials: Credentials,
        events: EventFeed,
    ) -> None:
        # A scheduler with peers sets this.
        self.find_peer_blocks: Callable[[str], BlockSource | None] = lambda address: None
        self._max_processes = max_processes
        self._values = {"log_format": log_format}
        self._settings = settings
        self._credentials = credentials
        self._events = events
        self._processes: list[EngineProcess] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._reserved: dict[str, EngineProcess] = {}  # by the address of a worker
        self._setup: Setup | None = None
        self._reading_numbers = count()

    def start_ahead(self, num_workers: int) -> None:
        """Starts processes now, so that they import while the workers load."""
        for _ in range(min(max(num_workers, 1), self._max_processes)):
            self._start_process()

    @asynccontextmanager
    async def reserve(self, address: str, model: ServedModel) -> AsyncIterator[None]:
        """Keeps a process ready for a worker's engine, or raises ConnectionError.

        Do this before leasing the worker, whose lease could expire while a process starts.
        """
        if not self._setup:
            tokenizer = model.tokenizer.export() if model.tokenizer else b""
            bare = replace(model, tokenizer=None)
            self._setup = Setup(self._settings, self._credentials, bare, tokenizer)
        loads = Counter(self._reserved.values())
        process = min(self._processes, key=lambda it: (loads[it], not it.is_ready), default=None)
        if not process or (loads[process] and len(self._processes) < self._max_processes):
            process = self._start_process()
        self._reserved[address] = process
        try:
            await process.set_up(self._setup)
            yield
        finally:
            del self._reserved[address]

    async def start_engine(
        self, address: str, info: worker_pb2.GetInfoResponse, lease: worker_pb2.LeaseResponse
    ) -> RemoteEngine:
        """Returns an engine that is running, or one whose `run` raises why it could not start."""
        process, hold_seconds = self._reserved[address], self._settings.context_hold_seconds
        engine = RemoteEngine(
            address, info, lease, process.link, process.inboxes, self._events, hold_seconds
        )
        if process.link.is_closed.is_set():
            engine.note_end(_ENDED, None)
            return engine
        process.engines[address] = engine
        process.link.notify("drive", address, info, lease)
        logger.info("worker %s has engine process %d", address, process.child.pid)
        await engine.has_started.wait()
        return engine

    async def read_prompts(
        self, request: GenerateRequest, adapter: Adapter | None, limits: RequestLimits
    ) -> Prompts | None:
        """Has one of the processes tokenise a request's prompts, or returns None if none does.

        Images are left to the main process, whose threads bound the memory that decoding takes.
        """
        running = [it for it in self._processes if it.is_ready]
        if not running or request.HasField("multimodal") or count_images(request.prompt.chat):
            return None
        number = choice = next(self._reading_numbers)
        if request.prompt.ByteSize() > WINDOW_CHARS:
            # A process reuses its tokenising of a long history, so each turn goes to the same one.
            choice = int.from_bytes(conversation_key(request))
        link = running[choice % len(running)].link
        try:
            result: Prompts | RequestError = await link.call(
                "read", number, request, adapter, limits
            )
        except ConnectionError:
            return None
        except asyncio.CancelledError:
            link.notify("stop_reading", number)
            raise
        if isinstance(result, RequestError):
            raise OctavoError.from_proto(result)
        return result

    async def refresh(self) -> None:
        """Brings the engines' statuses up to date."""
        await self._ask_all("send_news")

    async def take_stats(self) -> list[StepStats]:
        """Returns the steps that have finished since the last call, oldest first."""
        steps = [step for own in await self._ask_all("take_stats") for step in own]
        return sorted(steps, key=lambda step: step[0].time)

    async def _ask_all(self, method: str) -> list[Any]:
        calls = (
            asyncio.wait_for(process.link.call(method), _NEWS_TIMEOUT_SECONDS)
            for process in self._processes
            if process.is_ready
        )
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    def _start_process(self) -> EngineProcess:
        process = EngineProcess(self._values, self._find_source)
        self._processes.append(process)
        task = asyncio.create_task(self._watch(process))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return process

    async def _watch(self, process: EngineProcess) -> None:
        await process.run()
        self._processes.remove(process)
        await process.clean_up()

    def _find_source(self, address: str) -> BlockSource | None:
        own = (it.engines[address].exports for it in self._processes if address in it.engines)
        return next(own, None) or self.find_peer_blocks(address)
