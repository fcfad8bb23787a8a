"""A peer, which is another scheduler of the same model, and its workers as routing targets."""

import asyncio
import time
from collections.abc import Iterable

import grpc

from octavo_api.discovery.kv_index import KvIndex
from octavo_api.rpc.channels import Credentials, open_async_channel
from octavo_api.v1 import executor_pb2, executor_pb2_grpc
from octavo_api.v1.fleet_pb2 import Advert, WorkerLoad
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.cluster.loans import PeerBlocks
from scheduler_service.cluster.relay import OnError, Relay
from scheduler_service.engine.connection import describe
from scheduler_service.output.request_state import RequestState
from scheduler_service.routing.router import TargetPool

ADAPTER_NAME_CHARS = 16
_POLL_SECONDS = 0.5
_STATUS_TIMEOUT_SECONDS = 4.0
_FORGET_SECONDS = 30.0


class RemoteWorker:
    """A peer's worker. What is known of it comes from adverts and KV events, and lags a little."""

    def __init__(self, peer: "Peer", address: str, index: KvIndex) -> None:
        self.name = f"{peer.advert.name}/{address}"  # This is its name in the KV index.
        blocks = PeerBlocks.address_of(peer=peer.advert.name, worker=address)
        self.exports = PeerBlocks(blocks, lambda _: [peer.stub])
        self.num_requests = 0  # This counts those last reported, and those relayed since.
        self.max_batch_size = 0
        self.adapters: set[str] = set()
        self._peer = peer
        self._index = index

    @property
    def is_draining(self) -> bool:
        return bool(self._peer.problem)

    def cached_tokens(self, hashes: list[bytes]) -> int:
        return self._index.cached_tokens(self.name, hashes)

    def has_adapter(self, digest: str) -> bool:
        return digest[:ADAPTER_NAME_CHARS] in self.adapters

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None:
        """Relays a request. The peer routes it again, with its fresher view of its workers."""
        self.num_requests += 1
        self._peer.num_relayed += 1
        self._peer.relay.submit(state, engine_request)


class Peer:
    """Tracks a peer's workers through its adverts, or through GetStatus while it has no advert."""

    def __init__(
        self,
        advert: Advert,
        credentials: Credentials,
        pool: TargetPool,
        index: KvIndex,
        on_error: OnError,
    ) -> None:
        self.advert = advert
        self.is_advertised = True
        self.problem = ""  # A peer with a problem gets no requests.
        self.num_relayed = 0
        self.workers: dict[str, RemoteWorker] = {}
        self._pool = pool
        self._index = index
        self._channel = open_async_channel(advert.address, credentials)
        self.stub = executor_pb2_grpc.ExecutorStub(self._channel)
        self.relay = Relay(advert.address, self.stub, on_error, self._suspend)
        self._set_workers(advert.workers)

    def update(self, advert: Advert | None) -> None:
        self.is_advertised = advert is not None
        if advert and advert.expires_at != self.advert.expires_at:
            self.advert = advert
            self._set_workers(advert.workers)

    def status(self) -> executor_pb2.PeerStatus:
        return executor_pb2.PeerStatus(
            address=self.advert.address,
            num_workers=0 if self.problem else len(self.workers),
            num_relayed=self.num_relayed,
            problem="it is shutting down" if self.advert.is_leaving else self.problem,
        )

    async def run(self) -> None:
        """Watches the peer, and returns once it is gone."""
        last_heard = time.monotonic()
        try:
            while time.monotonic() < last_heard + _FORGET_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
                if self.is_advertised or await self._ask():
                    last_heard = time.monotonic()
                elif self.advert.is_leaving:
                    break
        finally:
            self._set_workers(())
            self.relay.reset("it is gone")
            await self._channel.close()

    async def _ask(self) -> bool:
        request = executor_pb2.GetStatusRequest()
        try:
            status = await self.stub.GetStatus(request, timeout=_STATUS_TIMEOUT_SECONDS)
            problem = "" if status.name == self.advert.name else "it has restarted"
        except grpc.RpcError as error:
            problem = describe(error)
        if problem:
            self._set_workers(())
            self.problem = problem
            self.relay.reset(problem)
            return False
        self._set_workers(
            WorkerLoad(
                address=w.address, num_requests=w.num_requests, max_batch_size=w.max_batch_size
            )
            for w in status.workers
            if w.is_live and not w.is_draining
        )
        return True

    def _suspend(self) -> None:
        """Stops relaying requests to the peer until it is next heard from."""
        self.problem = "it did not take its last request"

    def _set_workers(self, loads: Iterable[WorkerLoad]) -> None:
        gone, self.workers, self.problem = self.workers, {}, ""
        for load in loads:
            if (worker := gone.pop(load.address, None)) is None:
                worker = RemoteWorker(self, load.address, self._index)
                self._pool.add(worker)
            worker.num_requests, worker.max_batch_size = load.num_requests, load.max_batch_size
            worker.adapters = set(load.adapters)
            self.workers[load.address] = worker
        for worker in gone.values():
            self._pool.remove(worker)
