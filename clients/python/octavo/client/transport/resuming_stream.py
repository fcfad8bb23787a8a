"""Multiplexed requests that outlive their scheduler, for asyncio."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import grpc

from octavo.client.transport.multiplex_stream import MultiplexStream, Receiver
from octavo.client.transport.servers import Attempts, Servers
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, open_async_channel
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest


class Leg:
    """One call, on a connection of its own: behind a balancer, the next may find another server.

    Once retired it gets no new requests, and closes when its last has ended.
    """

    def __init__(self, servers: Servers) -> None:
        self.address = servers.current
        self.is_retired = asyncio.Event()
        self.num_open = 0
        self._channel = open_async_channel(self.address, servers.credentials, OWN_CONNECTION)
        self.stub = ExecutorStub(self._channel)
        self.stream = MultiplexStream(self.stub.Multiplex())
        self._is_over = asyncio.Event()
        self._servers = servers
        self._watcher = asyncio.create_task(self._watch())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the connection open for another kind of call."""
        self.num_open += 1
        try:
            yield
        finally:
            self.num_open -= 1
            self.settle()

    def retire(self) -> None:
        if not self.is_retired.is_set():
            self.is_retired.set()
            self._servers.pass_over(self.address)
        self.settle()

    def settle(self) -> None:
        if self.is_retired.is_set() and not self.num_open:
            self._is_over.set()

    def end(self) -> None:
        self._is_over.set()

    async def run(self) -> None:
        try:
            await self._is_over.wait()
            self._watcher.cancel()
            await self.stream.close()
        finally:
            await self._channel.close()

    async def _watch(self) -> None:
        await self.stream.has_failed.wait()
        self.retire()


@dataclass(slots=True)
class _Entry:
    attempts: Attempts
    receiver: Receiver
    leg: Leg | None = None
    tag: int = 0  # on that leg
    retry: asyncio.TimerHandle | None = None


class ResumingStream:
    """A receiver sees one unbroken run of responses, whichever schedulers they came from."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._numbers = count()
        self._entries: dict[int, _Entry] = {}
        self._legs: dict[Leg, asyncio.Task[None]] = {}
        self._leg: Leg | None = None
        self._failure: OctavoError | None = None

    def leg(self) -> Leg:
        """The one for new requests."""
        if self._leg and self._leg.stream.has_failed.is_set():
            self._leg.retire()
        if not self._leg or self._leg.is_retired.is_set():
            self._leg = leg = Leg(self._servers)
            self._legs[leg] = asyncio.create_task(leg.run())
            self._legs[leg].add_done_callback(lambda _: self._legs.pop(leg))
        return self._leg

    def start(self, request: GenerateRequest, receiver: Receiver) -> int:
        """Returns a number, which the caller must end."""
        if self._failure:
            raise self._failure
        entry = _Entry(Attempts(request, self._servers.resume_seconds), receiver)
        self._send(entry)
        self._entries[number := next(self._numbers)] = entry
        return number

    def end(self, number: int, *, cancels: bool) -> None:
        entry = self._entries.pop(number)
        if entry.retry:
            entry.retry.cancel()
        self._detach(entry, cancels)

    def answer(self, number: int, result: pb.LogitsCallbackResult) -> None:
        if (entry := self._entries.get(number)) and entry.leg:
            entry.leg.stream.post(result)

    async def close(self, error: OctavoError | None = None) -> None:
        """The requests that are still open get the error, and are cancelled."""
        closed = OctavoError(grpc.StatusCode.CANCELLED, "the multiplexed stream was closed")
        self._failure = self._failure or error or closed
        for entry in list(self._entries.values()):
            if entry.retry:
                entry.retry.cancel()
                entry.receiver(self._failure)
        for leg in self._legs:
            leg.stream.fail(self._failure)
            leg.end()
        await asyncio.gather(*self._legs.values())

    def _send(self, entry: _Entry) -> None:
        leg = self.leg()
        entry.tag = leg.stream.start(entry.attempts.request, partial(self._receive, entry))
        entry.leg = leg
        leg.num_open += 1

    def _send_again(self, entry: _Entry) -> None:
        entry.retry = None
        try:
            self._send(entry)
        except OctavoError as error:  # With its output, it has outgrown a message.
            entry.receiver(error)

    def _detach(self, entry: _Entry, cancels: bool) -> None:
        if leg := entry.leg:
            leg.stream.end(entry.tag, cancels=cancels)
            entry.leg = None
            leg.num_open -= 1
            leg.settle()

    def _receive(self, entry: _Entry, news: pb.TaggedResponse | OctavoError) -> None:
        if not isinstance(news, OctavoError):
            if self._servers.resume_seconds:
                if news.HasField("callback") or not news.response.HasField("usage"):
                    entry.attempts.note(news.response)
                else:
                    # It has ended, and a later loss of the stream is not its own.
                    self._detach(entry, cancels=False)
            return entry.receiver(news)
        try:
            if self._failure:
                raise news
            pause = entry.attempts.pause_after(news)
        except OctavoError:
            self._detach(entry, cancels=False)
            return entry.receiver(news)
        assert entry.leg
        entry.leg.retire()
        self._detach(entry, cancels=False)
        entry.retry = asyncio.get_running_loop().call_later(pause, self._send_again, entry)
        return None
