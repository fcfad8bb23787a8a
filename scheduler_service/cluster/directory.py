"""Advertises this scheduler in Redis, reads the other adverts, and takes its share of workers."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from octavo_api.discovery.adverts import BEAT_SECONDS, AdvertStore, is_reachable
from octavo_api.v1.fleet_pb2 import Advert, WorkerLoad
from scheduler_service.cluster.peer import ADAPTER_NAME_CHARS
from scheduler_service.cluster.shares import share_out
from scheduler_service.cluster.worker_pool import WorkerPool
from scheduler_service.engine.interface import Engine
from scheduler_service.model.model_info import ModelInfo
from scheduler_service.model.traits import mismatch

_MAX_ADAPTERS = 256
# Adverts lag, so a worker is given up only when this many rounds in a row call for it.
_ROUNDS_TO_GIVE_UP = 3
# After this many rounds, any scheduler may lease a worker that its intended holder has not.
_ROUNDS_TO_CLAIM = 10

logger = logging.getLogger(__name__)


class Directory:
    """Decides which workers to lease, and which schedulers are peers.

    While Redis is away, the scheduler wants every worker that it knows of, and the workers' leases
    settle who gets each.
    """

    def __init__(
        self,
        advert_store: AdvertStore,
        own: Advert,
        worker_pool: WorkerPool,
        model_info: ModelInfo,
        on_peers: Callable[[list[Advert]], None],
        can_serve: Callable[[], bool],
    ) -> None:
        # This maps each scheduler of another model to how it differs.
        self.mismatches: dict[str, str] = {}
        self._advert_store = advert_store
        self._own = own
        self._worker_pool = worker_pool
        self._model_info = model_info
        self._on_peers = on_peers
        self._can_serve = can_serve
        # Each advert is kept until it would have expired, so that an emptied Redis changes nothing.
        self._seen: dict[tuple[str, str], tuple[Advert, float]] = {}
        self._rounds_misplaced: dict[str, int] = {}

    async def run(self) -> NoReturn:
        try:
            while True:
                is_current = await self._exchange()
                self._apply_adverts(is_current)
                await asyncio.sleep(BEAT_SECONDS)
        finally:
            await self._advert_store.close()

    async def announce(self) -> None:
        async with self._advert_store.visit():
            await self._advert_store.post("schedulers", self._advert())

    def _advert(self) -> Advert:
        advert = Advert(
            name=self._own.name, address=self._own.address, traits=self._model_info.peer_traits
        )
        advert.is_leaving = self._worker_pool.is_draining
        for address, worker in () if advert.is_leaving else self._worker_pool.all.items():
            if worker.info:
                advert.usable_workers.append(address)
            if (engine := worker.engine) and not engine.is_draining:
                advert.workers.append(
                    WorkerLoad(
                        address=address,
                        num_requests=engine.num_requests,
                        max_batch_size=engine.info.max_batch_size,
                        adapters=_adapters_of(engine),
                    )
                )
        return advert

    async def _exchange(self) -> bool:
        """Posts this scheduler's advert and reads all others. Returns False if Redis is away."""
        async with self._advert_store.visit():
            now = await self._advert_store.post("schedulers", self._advert())
            for role in ("workers", "schedulers"):
                for advert in await self._advert_store.read(role, now):
                    deadline = time.monotonic() + advert.expires_at - now
                    self._seen[role, advert.address] = advert, deadline
            return True
        return False

    def _apply_adverts(self, is_current: bool) -> None:
        now, own = time.monotonic(), self._own
        self._seen = {key: entry for key, entry in self._seen.items() if entry[1] > now}
        addresses, others = set(), []
        for (role, address), (advert, _) in self._seen.items():
            if role == "workers" and not advert.is_leaving:
                addresses.add(address)
            elif role == "schedulers" and address != own.address and advert.traits:
                others.append(advert)
        peers = self._find_peers(others)
        for advert in peers if self._model_info.traits else others:
            # Workers on Unix sockets belong to an `octavo serve`, and end when it does.
            held = (w.address for w in advert.workers if not w.address.startswith("unix:"))
            addresses.update(address for address in held if is_reachable(address, advert.host))
        self._worker_pool.list_advertised(addresses)
        self._on_peers(peers)
        self._take_share([peer for peer in peers if not peer.is_leaving], is_current)

    def _find_peers(self, others: list[Advert]) -> list[Advert]:
        """Returns the schedulers that serve the same model, and records how the others differ."""
        if not (traits := self._model_info.peer_traits):
            return []
        mismatches = {a.address: problem for a in others if (problem := mismatch(a.traits, traits))}
        for address, problem in mismatches.items() - self.mismatches.items():
            logger.warning("scheduler %s is no peer: %s", address, problem)
        self.mismatches = mismatches
        return [advert for advert in others if advert.address not in mismatches]

    def _take_share(self, peers: list[Advert], is_current: bool) -> None:
        peers = [_as_seen_from_here(peer) for peer in peers]
        roles = {a: m.info.role or "both" for a, m in self._worker_pool.all.items() if m.info}
        owners = share_out([self._advert(), *peers], roles) if is_current else {}
        holders = {worker.address: peer.address for peer in peers for worker in peer.workers}
        # A scheduler with nowhere to send a request does not wait for a dead peer's advert to
        # expire.
        wants_all = not (is_current and peers and self._can_serve())
        misplaced, self._rounds_misplaced = self._rounds_misplaced, {}
        for address, worker in self._worker_pool.all.items():
            worker.holder = holders.get(address, "")
            is_ours = owners.get(address, self._own.name) == self._own.name
            # A worker that has not been checked yet may be in another scheduler's share.
            worker.is_wanted = wants_all or (is_ours and address in owners)
            engine = worker.engine
            if is_ours or worker.holder or (engine and engine.is_draining):
                continue
            self._rounds_misplaced[address] = num_rounds = misplaced.get(address, 0) + 1
            if not engine:
                worker.is_wanted |= num_rounds >= _ROUNDS_TO_CLAIM
            elif num_rounds >= _ROUNDS_TO_GIVE_UP:
                logger.info("giving worker %s to scheduler %s", address, owners[address])
                engine.drain()


def _adapters_of(engine: Engine) -> list[str]:
    return [digest[:ADAPTER_NAME_CHARS] for digest in list(engine.device_adapters)[-_MAX_ADAPTERS:]]


def _as_seen_from_here(peer: Advert) -> Advert:
    """Renames another machine's loopback workers, which are not ours even at the same address."""

    def rename(address: str) -> str:
        return address if is_reachable(address, peer.host) else f"{peer.host}/{address}"

    return Advert(
        name=peer.name,
        address=peer.address,
        workers=[WorkerLoad(address=rename(worker.address)) for worker in peer.workers],
        usable_workers=map(rename, peer.usable_workers),
    )
