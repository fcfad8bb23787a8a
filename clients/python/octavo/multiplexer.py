"""The client's side of the multiplexed stream."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from itertools import count
from typing import Self, Unpack

import grpc

from octavo.completion import Completion
from octavo.request import Options, Prompt, build_request, octavo_errors
from octavo_api.errors import OctavoError
from octavo_api.limits import MAX_MESSAGE_BYTES
from octavo_api.v1 import executor_pb2 as pb

# Small, so that the server starts on a burst's first requests while the rest travel.
_BATCH_BYTES = 256 << 10
_CLOSE_SECONDS = 1.0


class Multiplexer:
    """Runs any number of concurrent requests over one call. Use it with `async with`."""

    def __init__(
        self,
        call: grpc.aio.StreamStreamCall[pb.MultiplexRequest, pb.MultiplexResponse],
        tenant: str,
    ) -> None:
        self._call = call
        self._tenant = tenant
        self._tags = count()
        self._inboxes: dict[int, asyncio.Queue[Completion | OctavoError]] = {}
        # Requests to start, and tags to cancel.
        self._outbox: deque[pb.TaggedRequest | int] = deque()
        self._has_mail = asyncio.Event()
        self._failure: OctavoError | None = None
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        async with aclosing(self.stream(prompt, **options)) as pieces:
            return Completion.join([piece async for piece in pieces])

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        """The request starts at the first `anext`. Closing the generator cancels it."""
        if self._failure:
            raise self._failure
        request = build_request(prompt, options, self._tenant)
        # gRPC would end the whole stream over one message that is too large.
        if request.ByteSize() > MAX_MESSAGE_BYTES - 2 * _BATCH_BYTES:
            message = f"prompt: the request exceeds the message limit of {MAX_MESSAGE_BYTES} bytes"
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "prompt")
        tag = next(self._tags)
        inbox = self._inboxes[tag] = asyncio.Queue()
        self._post(pb.TaggedRequest(tag=tag, request=request))
        has_ended = False
        try:
            while not has_ended:
                piece = await inbox.get()
                if isinstance(piece, OctavoError):
                    has_ended = True
                    raise piece
                has_ended = piece.usage is not None
                yield piece
        finally:
            del self._inboxes[tag]
            if not has_ended:
                self._post(tag)

    async def close(self) -> None:
        """Cancels the requests that are still open."""
        self._fail(OctavoError(grpc.StatusCode.CANCELLED, "the multiplexed stream was closed"))
        try:
            if not self._inboxes:
                # gRPC finishes a cancelled call later, and logs errors if its loop has closed.
                self._has_mail.set()
                await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)
        finally:
            self._call.cancel()
            for task in self._tasks:
                task.cancel()
        await asyncio.wait(self._tasks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _post(self, item: pb.TaggedRequest | int) -> None:
        self._outbox.append(item)
        self._has_mail.set()

    async def _write(self) -> None:
        # If the call has failed, the reader gets the reason.
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            while self._outbox or not self._failure:
                await self._has_mail.wait()
                message, num_bytes = pb.MultiplexRequest(), 0
                while self._outbox and num_bytes < _BATCH_BYTES:
                    item = self._outbox.popleft()
                    if isinstance(item, int):
                        message.cancel_tags.append(item)
                    else:
                        message.starts.append(item)
                        num_bytes += item.ByteSize()
                if not self._outbox:
                    self._has_mail.clear()
                if message.starts or message.cancel_tags:
                    await self._call.write(message)
            await self._call.done_writing()

    async def _read(self) -> None:
        try:
            with octavo_errors():
                async for message in self._call:
                    for tagged in message.responses:
                        self._deliver(tagged)
        except OctavoError as error:
            self._fail(error)
        finally:
            self._fail(OctavoError(grpc.StatusCode.UNAVAILABLE, "the multiplexed stream ended"))

    def _deliver(self, tagged: pb.TaggedResponse) -> None:
        inbox = self._inboxes.get(tagged.tag)
        if inbox is not None and tagged.HasField("error"):
            inbox.put_nowait(OctavoError.from_proto(tagged.error))
        elif inbox is not None:
            for piece in Completion.split(tagged.response):
                inbox.put_nowait(piece)

    def _fail(self, error: OctavoError) -> None:
        if self._failure is None:
            self._failure = error
            for inbox in self._inboxes.values():
                inbox.put_nowait(error)
