"""Runs on rank 0, and relays the scheduler's messages to the other ranks in their order."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import TypeVar

from google.protobuf.message import Message

from gpu_worker.distributed.calls import Calls, together
from gpu_worker.distributed.link import NO_DATA, Bytes, Frame, Kind, RankLink
from gpu_worker.distributed.world import World
from octavo_api.v1 import stats_pb2
from octavo_api.v1 import worker_pb2 as pb

T = TypeVar("T")


class Followers:
    """Call each method on the event loop, together with the same call to rank 0's own parts.

    A method that takes rank 0's job returns one that ends once every rank's has ended.
    """

    def __init__(self, world: World) -> None:
        self.calls = Calls()
        self.memory: dict[int, stats_pb2.MemoryCounters] = {}  # by rank, as last reported
        self._links = world.links.values()
        self._bulk_links = world.bulk_links.values()
        self._has_stages = world.shard.pp > 1
        world.on_frame = self._hear

    def reset(self, request: pb.LeaseRequest) -> None:
        """Start the other ranks' resets, which `calls.wait` then waits for."""
        self._call(self._links, Kind.RESET, request)

    def attach(self, request: pb.AttachRequest) -> list[Future[Bytes]]:
        # Only rank 0 samples, so no other rank needs to compile the grammar.
        plain = pb.AttachRequest()
        plain.CopyFrom(request)
        plain.ClearField("guide")
        return self._call(self._links, Kind.ATTACH, plain)

    def release(self, fencing_token: int, attachment_ids: list[int]) -> None:
        release = pb.StepRequest(fencing_token=fencing_token, released_attachments=attachment_ids)
        self._tell(Kind.RELEASE, release)

    def step(self, step: pb.StepRequest) -> None:
        self._tell(Kind.STEP, step)

    def needs(self, result: pb.StepResponse) -> bool:
        """Say whether the other ranks depend on this result, for its tokens or accepted drafts."""
        return self._has_stages or bool(result.num_drafts)

    def result(self, result: pb.StepResponse) -> None:
        """Relay a result before the scheduler gets it, and so before any step that follows it."""
        brief = pb.StepResponse(
            step_number=result.step_number,
            num_computed_tokens=result.num_computed_tokens,
            num_new_tokens=result.num_new_tokens,
            token_ids=result.token_ids,
        )
        self._tell(Kind.RESULT, brief)

    def transfer(self, transfer: pb.Transfer, own: Future[T]) -> Future[T]:
        return together(own, self._call(self._links, Kind.TRANSFER, transfer))

    def connect_source(self, pools: pb.SharePoolsResponse, own: Future[T]) -> Future[T]:
        return together(own, self._call(self._links, Kind.CONNECT_SOURCE, pools))

    def read_source(self, request: pb.PullBlocksRequest, own: Future[T]) -> Future[T]:
        return together(own, self._call(self._links, Kind.READ_SOURCE, request))

    def disconnect_source(self, fencing_token: int) -> None:
        self._tell(Kind.DISCONNECT_SOURCE, pb.SharePoolsRequest(fencing_token=fencing_token))

    def put_adapter(self, host_pages: bytes, data: Bytes, own: Future[T]) -> Future[T]:
        request = pb.PutAdapterRequest(host_pages=host_pages)
        return together(own, self._call(self._bulk_links, Kind.PUT_ADAPTER, request, data))

    def ensure_adapter(self, request: pb.EnsureAdapterRequest, own: Future[T]) -> Future[T]:
        return together(own, self._call(self._bulk_links, Kind.ENSURE_ADAPTER, request))

    def _tell(self, kind: Kind, message: Message) -> None:
        frame = Frame(kind, message.SerializeToString())
        for link in self._links:
            link.send(frame)

    def _call(
        self, links: Iterable[RankLink], kind: Kind, message: Message, data: Bytes = NO_DATA
    ) -> list[Future[Bytes]]:
        frame = Frame(kind, message.SerializeToString(), data)
        return [self.calls.start(link, frame) for link in links]

    def _hear(self, rank: int, frame: Frame) -> None:
        if frame.kind == Kind.MEMORY:
            self.memory[rank] = stats_pb2.MemoryCounters.FromString(frame.message)
        else:
            self.calls.finish(rank, frame)
