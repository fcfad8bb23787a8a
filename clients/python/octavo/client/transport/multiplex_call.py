"""The scheduler's Multiplex call, in which many requests share one gRPC call under tags."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

import grpc
import numpy as np

from octavo.client.transport.errors import octavo_errors
from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.columns import pack_floats, unpack_floats
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from octavo_api.wire.multiplex import (
    MAX_REQUEST_BYTES,
    NewTokens,
    OutgoingItem,
    fill_message,
    read_columns,
)

_MAX_CAUSE_CHARS = 400
_CLOSE_SECONDS = 1.0

Call = grpc.aio.StreamStreamCall[pb.MultiplexRequest, pb.MultiplexResponse]
Outcome = pb.TaggedResponse | NewTokens | OctavoError
# A receiver must not keep the response, which would keep the whole message that it came in alive.
Receiver = Callable[[Outcome], None]


def check_size(request: GenerateRequest) -> None:
    """Refuses a request that is too large, over which gRPC would end the whole call."""
    if request.ByteSize() > MAX_REQUEST_BYTES:
        message = f"prompt: the request exceeds the message limit of {MAX_MESSAGE_BYTES} bytes"
        raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "prompt")


class PendingLogits:
    """Logits that the server has sent for a callback to edit in place, and is waiting for."""

    def __init__(self, tag: int, callback: pb.LogitsCallback) -> None:
        self.tag = tag
        self.token_ids = callback.token_ids[:]
        self.logits = unpack_floats(callback.logits).astype(np.float32)
        self._callback_id = callback.callback_id

    def answer(self, error: BaseException | None = None) -> pb.LogitsCallbackResult:
        """Returns the message with the edited logits, or with the callback's error."""
        result = pb.LogitsCallbackResult(tag=self.tag, callback_id=self._callback_id)
        if error is None:
            result.logits = pack_floats(self.logits)
        else:
            cause = f"{type(error).__name__}: {error}"[:_MAX_CAUSE_CHARS]
            # A lone surrogate, as from a file name, cannot go in a message.
            result.error = cause.encode(errors="replace").decode()
        return result


class MultiplexCall:
    """One Multiplex call for asyncio. It passes each response to its request's receiver."""

    def __init__(self, call: Call) -> None:
        self.has_failed = asyncio.Event()
        self._call = call
        self._tags = count()
        self._receivers: dict[int, Receiver] = {}
        self._outbox: deque[OutgoingItem | tuple[int, GenerateRequest]] = deque()
        self._has_mail = asyncio.Event()
        self._failure: OctavoError | None = None
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    def start(self, request: GenerateRequest, receiver: Receiver) -> int:
        """Queues a request and returns its tag, which the caller must later pass to `end`.

        The request is copied only as it is sent, so the caller must not change it meanwhile.
        """
        if self._failure:
            raise self._failure
        check_size(request)
        tag = next(self._tags)
        self._receivers[tag] = receiver
        self.post((tag, request))
        return tag

    def end(self, tag: int, *, cancels: bool) -> None:
        del self._receivers[tag]
        if cancels:
            self.post(tag)

    def post(self, item: OutgoingItem | tuple[int, GenerateRequest]) -> None:
        self._outbox.append(item)
        self._has_mail.set()

    def fail(self, error: OctavoError) -> None:
        """Gives the error to every open request, and raises it for any that starts later."""
        if self._failure is None:
            self._failure = error
            self.has_failed.set()
            for receiver in list(self._receivers.values()):
                receiver(error)

    async def close(self) -> None:
        """Cancels the requests that are still open."""
        self.fail(OctavoError(grpc.StatusCode.CANCELLED, "the multiplexed stream was closed"))
        try:
            if not self._receivers:
                # gRPC finishes a cancelled call later, and logs errors if its loop has closed.
                self._has_mail.set()
                await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)
        finally:
            self._call.cancel()
            for task in self._tasks:
                task.cancel()
        await asyncio.wait(self._tasks)

    async def _write(self) -> None:
        # If the call has failed, the reader gets the reason.
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            while self._outbox or not self._failure:
                await self._has_mail.wait()
                message = fill_message(self._take_mail())
                if not self._outbox:
                    self._has_mail.clear()
                if message.starts or message.cancel_tags or message.callback_results:
                    message.accepts_token_columns = True
                    await self._call.write(message)
            await self._call.done_writing()

    def _take_mail(self) -> Iterator[OutgoingItem]:
        """Leaves out requests that ended while they waited, such as the rest of a failed batch."""
        while self._outbox:
            if not isinstance(item := self._outbox.popleft(), tuple):
                yield item
            elif item[0] in self._receivers:
                yield pb.TaggedRequest(tag=item[0], request=item[1])

    async def _read(self) -> None:
        try:
            with octavo_errors():
                async for message in self._call:
                    for tagged in message.responses:
                        if receiver := self._receivers.get(tagged.tag):
                            is_error = tagged.HasField("error")
                            receiver(OctavoError.from_proto(tagged.error) if is_error else tagged)
                    for tag, row in read_columns(message.token_columns):
                        if receiver := self._receivers.get(tag):
                            receiver(row)
        except OctavoError as error:
            self.fail(error)
        finally:
            self.fail(OctavoError(grpc.StatusCode.UNAVAILABLE, "the multiplexed stream ended"))
