"""The peer registry: which schedulers are peers, and what their workers have cached."""

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NoReturn

import grpc

from octavo_api.discovery.adverts import AdvertStore, advertised_address
from octavo_api.discovery.redis_events import RedisEvents
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.backoff import Backoff
from octavo_api.settings.core import SchedulerSettings
from octavo_api.settings.fleet import FleetSettings
from octavo_api.v1.executor_pb2 import PeerStatus
from octavo_api.v1.fleet_pb2 import Advert
from scheduler_service.cluster.directory import Directory
from scheduler_service.cluster.loans import PeerBlocks
from scheduler_service.cluster.peer import Peer, RemoteWorker
from scheduler_service.cluster.worker_pool import WorkerPool
from scheduler_service.engine.connection import describe
from scheduler_service.model.model_info import ModelInfo
from scheduler_service.routing.dispatcher import Dispatcher
from scheduler_service.routing.router import is_landmark

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub

_CALL_SECONDS = 4.0
_POLL_SECONDS = 0.5
_RETRY_SECONDS = (0.25, 2.0)
_HINTS_PER_TURN = 512

logger = logging.getLogger(__name__)


def own_advert(name: str, settings: FleetSettings, listening: str) -> Advert:
    return Advert(name=name, address=advertised_address(settings.advertise_address, listening))


class PeerRegistry:
    def __init__(
        self,
        own: Advert,
        settings: SchedulerSettings,
        credentials: Credentials,
        worker_pool: WorkerPool,
        model_info: ModelInfo,
        dispatcher: Dispatcher,
        on_change: Callable[[], None],
    ) -> None:
        url, prefix = settings.redis or "", settings.redis_prefix
        advert_store = AdvertStore(url, prefix, logger)
        self.directory = Directory(
            advert_store,
            own,
            worker_pool,
            model_info,
            self._update_peers,
            lambda: dispatcher.is_live,
        )
        self._events = RedisEvents(url, prefix)
        self._credentials = credentials
        self._dispatcher = dispatcher
        self._pool = dispatcher.router.remote
        self._on_change = on_change
        self._was_live = False
        self._peers: dict[str, Peer] = {}  # Peers are keyed by name.
        self._tasks = asyncio.TaskGroup()
        dispatcher.disaggregator.find_peers_hold = self._find_hold

    def status(self) -> list[PeerStatus]:
        mismatches = self.directory.mismatches.items()
        return [
            # A restarted peer has a new name, so only the latest at each address is shown.
            *{peer.advert.address: peer.status() for peer in self._peers.values()}.values(),
            *(PeerStatus(address=address, problem=problem) for address, problem in mismatches),
        ]

    async def ask_all(self, method: str, request: object) -> tuple[list[Any], list[str]]:
        """Makes a call to every peer. Returns the answers, and why any live peer gave none."""
        answers, problems = [], []

        async def ask(peer: Peer) -> None:
            try:
                answers.append(await getattr(peer.stub, method)(request, timeout=_CALL_SECONDS))
            except grpc.RpcError as error:
                if peer.workers:
                    problems.append(f"{peer.advert.address}: {describe(error)}")

        await asyncio.gather(*map(ask, self._peers.values()))
        return answers, problems

    def find_blocks(self, address: str) -> PeerBlocks | None:
        return PeerBlocks(address, self._find_stubs) if PeerBlocks.is_address(address) else None

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._follow_events())
            await self.directory.run()

    def _find_hold(self, tenant: str, hold_id: int) -> PeerBlocks | None:
        return self.find_blocks(PeerBlocks.address_of(tenant=tenant, hold_id=hold_id))

    def _find_stubs(self, name: str) -> list["ExecutorAsyncStub"]:
        """Returns the stub of the named peer, or for an empty name those of all with workers."""
        return [it.stub for own, it in self._peers.items() if it.workers and name in ("", own)]

    def _update_peers(self, adverts: list[Advert]) -> None:
        by_name = {advert.name: advert for advert in adverts}
        for name, peer in self._peers.items():
            peer.update(by_name.pop(name, None))
        for name, advert in by_name.items():
            logger.info("scheduler %s is a peer", advert.address)
            self._peers[name] = Peer(
                advert,
                self._credentials,
                self._pool,
                self._events.index,
                self._dispatcher.take_back,
            )
            self._tasks.create_task(self._watch_peer(name))
        if self._was_live != self._pool.is_live:
            self._was_live = not self._was_live
            self._on_change()

    async def _watch_peer(self, name: str) -> None:
        await self._peers[name].run()
        logger.info("scheduler %s has left", self._peers.pop(name).advert.address)

    def _workers(self) -> dict[str, RemoteWorker]:
        return {w.name: w for peer in self._peers.values() for w in peer.workers.values()}

    async def _follow_events(self) -> NoReturn:
        backoff = Backoff(*_RETRY_SECONDS)
        while True:
            workers = self._workers()
            if not (workers or self._events.index.workers):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            try:
                # A snapshot takes long to apply, so a thread keeps it from delaying the workers'
                # steps.
                hints = await asyncio.to_thread(self._read_hints, workers.keys())
            except OctavoError:  # The directory logs that Redis is away.
                await asyncio.sleep(backoff.next_pause())
                continue
            for count, (name, block_hash) in enumerate(hints, 1):
                if workers[name] in self._pool:
                    self._pool.hint(block_hash, workers[name])
                if count % _HINTS_PER_TURN == 0:
                    await asyncio.sleep(0)

    def _read_hints(self, names: Collection[str]) -> list[tuple[str, bytes]]:
        return [
            (batch.worker, block.hash)
            for batch in self._events.poll(names)
            for event in batch.events
            for block in event.stored.blocks
            if is_landmark(block.hash) or not block.parent_hash
        ]
