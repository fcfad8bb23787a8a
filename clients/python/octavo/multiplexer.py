"""The client's side of the multiplexed stream."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import Self, Unpack

import grpc

from octavo.completion import Completion, Logits
from octavo.multiplex_wire import LogitsEdit, Mail, check_size, take_message
from octavo.request import Options, Prompt, build_request, octavo_errors
from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb

_CLOSE_SECONDS = 1.0

# Gets a sequence's prompt and output so far, and edits its next logits in place. It may be async.
LogitsCallback = Callable[[list[int], Logits], object]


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
        self._edits: dict[int, asyncio.Queue[LogitsEdit]] = {}
        self._outbox: deque[Mail] = deque()
        self._has_mail = asyncio.Event()
        self._failure: OctavoError | None = None
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    async def generate(
        self,
        prompt: Prompt,
        *,
        logits_callback: LogitsCallback | None = None,
        **options: Unpack[Options],
    ) -> Completion:
        pieces = self.stream(prompt, logits_callback=logits_callback, **options)
        async with aclosing(pieces):
            return Completion.join([piece async for piece in pieces])

    async def stream(
        self,
        prompt: Prompt,
        *,
        logits_callback: LogitsCallback | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Completion, None]:
        """The request starts at the first `anext`. Closing the generator cancels it."""
        if self._failure:
            raise self._failure
        request = build_request(prompt, options, self._tenant)
        if logits_callback is not None:
            if request.HasField("logits_processor_name"):
                raise OctavoError.invalid("logits_callback", "cannot join logits_processor_name")
            request.logits_callback = True
        check_size(request)
        tag = next(self._tags)
        inbox = self._inboxes[tag] = asyncio.Queue()
        editor = None
        if logits_callback is not None:
            edits = self._edits[tag] = asyncio.Queue()
            editor = asyncio.create_task(self._edit(edits, logits_callback))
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
            if editor:
                del self._edits[tag]
                editor.cancel()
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

    def _post(self, item: Mail) -> None:
        self._outbox.append(item)
        self._has_mail.set()

    async def _edit(self, edits: asyncio.Queue[LogitsEdit], callback: LogitsCallback) -> None:
        """A task of its own, so that the request goes on while its pieces are not being read."""
        while True:
            edit = await edits.get()
            outcome: object
            try:
                if inspect.iscoroutinefunction(callback):
                    outcome = callback(edit.token_ids, edit.logits)
                else:
                    # On the loop, a slow function would hold up every request's responses.
                    outcome = await asyncio.to_thread(callback, edit.token_ids, edit.logits)
                if inspect.isawaitable(outcome):
                    await outcome
            except Exception as error:  # The caller's code may raise anything.
                self._post(edit.answer(error))
            else:
                self._post(edit.answer())

    async def _write(self) -> None:
        # If the call has failed, the reader gets the reason.
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            while self._outbox or not self._failure:
                await self._has_mail.wait()
                message = take_message(self._outbox)
                if not self._outbox:
                    self._has_mail.clear()
                if message.starts or message.cancel_tags or message.callback_results:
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
        if inbox is None:
            return
        if tagged.HasField("error"):
            inbox.put_nowait(OctavoError.from_proto(tagged.error))
        elif tagged.HasField("callback"):
            self._edits[tagged.tag].put_nowait(LogitsEdit(tagged.tag, tagged.callback))
        else:
            for piece in Completion.split(tagged.response):
                inbox.put_nowait(piece)

    def _fail(self, error: OctavoError) -> None:
        if self._failure is None:
            self._failure = error
            for inbox in self._inboxes.values():
                inbox.put_nowait(error)
