"""Multiplexes requests for asyncio, and resumes them on another scheduler after a failure."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import grpc

from octavo.client.transport.multiplex_call import MultiplexCall, Outcome, Receiver
from octavo.client.transport.servers import RetryState, Servers
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, open_async_channel
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest


class Connection:
    """One Multiplex call on a gRPC channel of its own.

    Channels are not shared, so that behind a load balancer the next connection may reach another
    scheduler. A retired connection gets no new requests, and closes when its last has ended.
    """

    def __init__(self, servers: Servers) -> None:
        self.address = servers.current
        self.is_retired = asyncio.Event()
        self.num_open = 0
        self._channel = open_async_channel(self.address, servers.credentials, OWN_CONNECTION)
        self.stub = ExecutorStub(self._channel)
        self.call = MultiplexCall(self.stub.Multiplex())
        self._is_over = asyncio.Event()
        self._servers = servers
        self._watcher = asyncio.create_task(self._watch())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the connection open while the block makes another call on its stub."""
        self.num_open += 1
        try:
            yield
        finally:
            self.num_open -= 1
            self.close_if_idle()

    def retire(self) -> None:
        if not self.is_retired.is_set():
            self.is_retired.set()
            self._servers.fail_over(self.address)
        self.close_if_idle()

    def close_if_idle(self) -> None:
        if self.is_retired.is_set() and not self.num_open:
            self._is_over.set()

    def end(self) -> None:
        self._is_over.set()

    async def run(self) -> None:
        try:
            await self._is_over.wait()
            self._watcher.cancel()
            await self.call.close()
        finally:
            await self._channel.close()

    async def _watch(self) -> None:
        await self.call.has_failed.wait()
        self.retire()


@dataclass(slots=True)
class _OpenRequest:
    retries: RetryState
    receiver: Receiver
    connection: Connection | None = None
    # This is the request's tag on that connection.
    tag: int = 0
    retry: asyncio.TimerHandle | None = None


class FailoverTransport:
    """Gives each request one unbroken run of responses, whichever schedulers produce them."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._numbers = count()
        self._entries: dict[int, _OpenRequest] = {}
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._connection: Connection | None = None
        self._failure: OctavoError | None = None

    @property
    def num_open(self) -> int:
        return len(self._entries)

    def connection(self) -> Connection:
        """Returns the connection for new requests, and opens one if the last was retired."""
        if self._connection and self._connection.call.has_failed.is_set():
            self._connection.retire()
        if not self._connection or self._connection.is_retired.is_set():
            self._connection = connection = Connection(self._servers)
            self._connections[connection] = asyncio.create_task(connection.run())
            self._connections[connection].add_done_callback(
                lambda _: self._connections.pop(connection)
            )
        return self._connection

    def start(self, request: GenerateRequest, receiver: Receiver) -> int:
        """Sends a request and returns its number, which the caller must later pass to `end`."""
        if self._failure:
            raise self._failure
        entry = _OpenRequest(RetryState(request, self._servers.resume_seconds), receiver)
        self._send(entry)
        self._entries[number := next(self._numbers)] = entry
        return number

    def end(self, number: int, *, cancels: bool) -> None:
        entry = self._entries.pop(number)
        if entry.retry:
            entry.retry.cancel()
        self._detach(entry, cancels)

    def answer(self, number: int, result: pb.LogitsCallbackResult) -> None:
        if (entry := self._entries.get(number)) and entry.connection:
            entry.connection.call.post(result)

    async def close(self, error: OctavoError | None = None) -> None:
        """Cancels the open requests, whose receivers get `error`, and closes every connection."""
        closed = OctavoError(grpc.StatusCode.CANCELLED, "the multiplexed stream was closed")
        self._failure = self._failure or error or closed
        for entry in list(self._entries.values()):
            if entry.retry:
                entry.retry.cancel()
                entry.receiver(self._failure)
        for connection in self._connections:
            connection.call.fail(self._failure)
            connection.end()
        await asyncio.gather(*self._connections.values())

    def _send(self, entry: _OpenRequest) -> None:
        connection = self.connection()
        entry.tag = connection.call.start(entry.retries.request, partial(self._receive, entry))
        entry.connection = connection
        connection.num_open += 1

    def _send_again(self, entry: _OpenRequest) -> None:
        """Resumes a request. With its output so far added, it may no longer fit in a message."""
        entry.retry = None
        try:
            self._send(entry)
        except OctavoError as error:
            entry.receiver(error)

    def _detach(self, entry: _OpenRequest, cancels: bool) -> None:
        if connection := entry.connection:
            connection.call.end(entry.tag, cancels=cancels)
            entry.connection = None
            connection.num_open -= 1
            connection.close_if_idle()

    def _receive(self, entry: _OpenRequest, outcome: Outcome) -> None:
        if isinstance(outcome, tuple):
            entry.retries.note_tokens(*outcome)
            return entry.receiver(outcome)
        if not isinstance(outcome, OctavoError):
            if self._servers.resume_seconds:
                if outcome.HasField("callback") or not outcome.response.HasField("usage"):
                    entry.retries.note(outcome.response)
                else:
                    # The request has ended, so it must not be resumed if the call is lost later.
                    self._detach(entry, cancels=False)
            return entry.receiver(outcome)
        try:
            if self._failure:
                raise outcome
            pause = entry.retries.pause_after(outcome)
        except OctavoError:
            self._detach(entry, cancels=False)
            return entry.receiver(outcome)
        assert entry.connection
        entry.connection.retire()
        self._detach(entry, cancels=False)
        entry.retry = asyncio.get_running_loop().call_later(pause, self._send_again, entry)
        return None
