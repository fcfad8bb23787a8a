"""Relays requests to a peer scheduler, all on one multiplexed stream."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.wire.multiplex import OutgoingItem, fill_message
from octavo_api.wire.resume import has_logits
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.connection import describe
from scheduler_service.output.request_state import RequestState

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub

_Stream = grpc.aio.StreamStreamCall[pb.MultiplexRequest, pb.MultiplexResponse]
# This is called with a request that the peer refused or failed, or that was lost with the peer.
OnError = Callable[[RequestState, EngineRequest, OctavoError], None]

logger = logging.getLogger(__name__)


class _OpenRequest:
    """A request that the peer is running, or is about to be sent. It is also its `RelayHandle`."""

    def __init__(
        self, relay: "Relay", tag: int, state: RequestState, engine_request: EngineRequest
    ) -> None:
        self.state, self.engine_request = state, engine_request
        self.output = state.run_at_peer(self, engine_request.first.num_prompt_tokens)
        self._relay, self._tag = relay, tag

    def cancel(self) -> None:
        self._relay.cancel(self._tag)

    def answer(self, result: pb.LogitsCallbackResult) -> None:
        self._relay.answer(self._tag, result)


class Relay:
    """The stream to one peer. The open requests and their callbacks bound what waits to be sent."""

    def __init__(
        self,
        address: str,
        stub: "ExecutorAsyncStub",
        on_error: OnError,
        on_loss: Callable[[], None],
    ) -> None:
        self._address = address
        self._stub = stub
        self._on_error = on_error
        self._on_loss = on_loss
        self._tags = count(1)
        self._open: dict[int, _OpenRequest] = {}
        self._starts: dict[int, pb.TaggedRequest] = {}
        self._cancels: set[int] = set()
        self._answers: list[pb.LogitsCallbackResult] = []
        self._has_outgoing = asyncio.Event()
        self._last_problem = ""
        self._task: asyncio.Task[None] | None = None

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None:
        tag = next(self._tags)
        self._starts[tag] = pb.TaggedRequest(tag=tag, request=state.request)
        request = self._starts[tag].request
        request.traceparent = state.traceparent or request.traceparent
        # These names were resolved here, and may mean something else to the peer.
        request.is_relayed, request.request_id, request.model = True, "", ""
        adapter, origin = engine_request.first.adapter, request.resume.origin
        if adapter and not request.lora.files:
            request.lora.digest = adapter.digest
        if adapter and not (has_logits(request) or request.lora.files or origin.adapter_digest):
            origin.seed, origin.adapter_digest = engine_request.first.sampling.seed, adapter.digest
            origin.model_digest = state.model.digest
        self._open[tag] = _OpenRequest(self, tag, state, engine_request)

        def forget() -> None:
            if self._open.pop(tag, None) and self._starts.pop(tag, None) is None:
                self._cancels.add(tag)
                self._has_outgoing.set()

        state.on_end = forget
        self._has_outgoing.set()
        self._task = self._task or asyncio.create_task(self._run())

    def cancel(self, tag: int) -> None:
        if tag in self._starts:
            self._open[tag].output.lose_peer()
        else:
            self._cancels.add(tag)
            self._has_outgoing.set()

    def answer(self, tag: int, result: pb.LogitsCallbackResult) -> None:
        self._answers.append(own := pb.LogitsCallbackResult())
        own.CopyFrom(result)
        own.tag = tag
        self._has_outgoing.set()

    def reset(self, problem: str) -> None:
        """Ends the stream and hands its requests back. The next request opens a new stream."""
        if self._task:
            self._task.cancel()
        requests, self._open, self._task = self._open, {}, None
        self._starts, self._cancels, self._answers = {}, set(), []
        message = f"lost scheduler {self._address}: {problem}"
        for relayed in requests.values():
            self._hand_back(relayed, OctavoError(grpc.StatusCode.UNAVAILABLE, message))

    async def _run(self) -> None:
        stream = self._stub.Multiplex()
        writer, problem = asyncio.create_task(self._write(stream)), "it ended the stream"
        try:
            async for message in stream:
                for tagged in message.responses:
                    self._deliver(tagged)
        except grpc.RpcError as error:
            problem = describe(error)
        finally:
            writer.cancel()
            stream.cancel()
            if self._task is asyncio.current_task():
                self._task = None
                if problem != self._last_problem:
                    logger.warning("lost scheduler %s: %s", self._address, problem)
                self._last_problem = problem
                self._on_loss()
                self.reset(problem)

    async def _write(self, stream: _Stream) -> None:
        # If the stream has ended, the reader gets the reason.
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            while await self._has_outgoing.wait():
                message = fill_message(self._take_outgoing())
                if not (self._answers or self._starts):
                    self._has_outgoing.clear()
                await stream.write(message)

    def _take_outgoing(self) -> Iterator[OutgoingItem]:
        """Yields what is due. Starts are kept apart so that a cancel can withdraw an unsent one."""
        while self._cancels:
            yield self._cancels.pop()
        while self._answers:
            yield self._answers.pop()
        while self._starts:
            yield self._starts.pop(next(iter(self._starts)))

    def _deliver(self, tagged: pb.TaggedResponse) -> None:
        if (relayed := self._open.get(tagged.tag)) is None:
            return
        if tagged.HasField("response"):
            if tagged.response.HasField("usage"):
                del self._open[tagged.tag]
            relayed.output.accept(tagged.response)
        elif tagged.HasField("callback"):
            relayed.output.accept_callback(tagged.callback)
        else:
            del self._open[tagged.tag]
            error = OctavoError.from_proto(tagged.error)
            if error.code == grpc.StatusCode.UNAVAILABLE:
                self._on_loss()
            self._hand_back(relayed, error)

    def _hand_back(self, relayed: _OpenRequest, error: OctavoError) -> None:
        relayed.output.lose_peer()
        if not relayed.state.has_ended:
            self._on_error(relayed.state, relayed.engine_request, error)
