"""An engine as the rest of the scheduler sees it, whichever process it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from octavo_api.v1 import adapter_pb2, executor_pb2, worker_pb2
from scheduler_service.adapter import Adapter
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.exports import BlockHolder, Claim
from scheduler_service.output.request_state import RequestState


class Displaced(NamedTuple):
    """A request that has lost its worker, and needs another."""

    state: RequestState
    engine_request: EngineRequest
    # A request is a suspect if it was in a step when the worker died, and so may have killed it.
    is_suspect: bool


class Successor(Protocol):
    """Takes a request over after its first token, with a claim on its prompt's blocks."""

    def submit(self, state: RequestState, engine_request: EngineRequest, claim: Claim) -> None: ...


# This returns None if the request should go on where it is.
ChooseSuccessor = Callable[[], Successor | None]


class Engine(ABC):
    """Runs the requests of one worker, for the length of one lease."""

    exports: BlockHolder

    def __init__(self, address: str, info: worker_pb2.GetInfoResponse) -> None:
        self.address = address
        self.info = info
        self.role = info.role or "both"
        self.max_batch_size = info.max_batch_size
        self.has_host_pool = any(group.num_host_blocks for group in info.cache_groups)
        self.is_draining = False

    def drain(self) -> None:
        """Stops the engine from getting new requests. `run` returns once it has none."""
        self.is_draining = True

    def has_adapter(self, digest: str) -> bool:
        return digest in self.device_adapters

    @property
    @abstractmethod
    def num_requests(self) -> int: ...

    @property
    @abstractmethod
    def device_adapters(self) -> Collection[str]:
        """The digests of the adapters on the worker's device."""

    @abstractmethod
    def cached_tokens(self, hashes: list[bytes]) -> int: ...

    @abstractmethod
    def status(self) -> executor_pb2.WorkerStatus: ...

    @abstractmethod
    def submit(
        self,
        state: RequestState,
        engine_request: EngineRequest,
        claim: Claim | None = None,
        choose_successor: ChooseSuccessor | None = None,
    ) -> None:
        """Takes a request, which may have started on another worker.

        It is queued once the worker has its attachment, and has fetched the claim's KV blocks.
        """

    @abstractmethod
    def prefetch(self, adapter: Adapter) -> None:
        """Loads an adapter into the worker's host cache, if that has room to spare."""

    @abstractmethod
    async def residency(self, digests: list[str]) -> dict[str, adapter_pb2.AdapterResidency]:
        """Says where the worker caches each of those adapters that it knows."""

    @abstractmethod
    async def reset_device_adapters(self) -> int:
        """Drops the adapters that no request uses from the device, and returns their number."""

    @abstractmethod
    async def unpin(self, tenant: str, pin_id: int) -> bool: ...

    @abstractmethod
    async def reset_prefix_cache(self) -> None: ...

    @abstractmethod
    async def run(self) -> None:
        """Returns once the engine has drained, or raises if the worker or the engine is lost.

        In either case, call `evacuate` afterwards.
        """

    @abstractmethod
    def evacuate(self) -> list[Displaced]:
        """Gives up all of the engine's requests, oldest first."""
