"""The client's side of the multiplexed stream."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Self, Unpack

from octavo.client.completion import Completion, Logits
from octavo.client.request import Options, Prompt, build_request
from octavo.client.transport.multiplex_wire import LogitsEdit
from octavo.client.transport.resuming_stream import ResumingStream
from octavo.client.transport.servers import Servers
from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb

# Gets a sequence's prompt and output so far, and edits its next logits in place. It may be async.
LogitsCallback = Callable[[list[int], Logits], object]

# After so many bytes, a burst's other requests are built one to a turn of the loop. Its first
# then go out meanwhile.
_MAX_BYTES_PER_TURN = 32 << 10


class Multiplexer:
    """Runs any number of concurrent requests over one call. Use it with `async with`."""

    def __init__(self, servers: Servers, tenant: str) -> None:
        self._stream = ResumingStream(servers)
        self._tenant = tenant
        self._build_lock = asyncio.Lock()
        self._num_built_bytes = 0

    async def generate(
        self,
        prompt: Prompt | None,
        *,
        logits_callback: LogitsCallback | None = None,
        **options: Unpack[Options],
    ) -> Completion:
        pieces = self.stream(prompt, logits_callback=logits_callback, **options)
        async with aclosing(pieces):
            return Completion.join([piece async for piece in pieces])

    async def stream(
        self,
        prompt: Prompt | None,
        *,
        logits_callback: LogitsCallback | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Completion, None]:
        """The request starts at the first `anext`. Closing the generator cancels it."""
        async with self._build_lock:
            if self._num_built_bytes > _MAX_BYTES_PER_TURN:
                self._num_built_bytes = 0
                await asyncio.sleep(0)
            request = build_request(prompt, options, self._tenant)
            self._num_built_bytes += request.ByteSize()
        if logits_callback is not None:
            if request.HasField("logits_processor_name"):
                raise OctavoError.invalid("logits_callback", "cannot join logits_processor_name")
            request.logits_callback = True
        inbox: asyncio.Queue[Completion | OctavoError] = asyncio.Queue()
        edits: asyncio.Queue[LogitsEdit] = asyncio.Queue()

        def receive(news: pb.TaggedResponse | OctavoError) -> None:
            if isinstance(news, OctavoError):
                inbox.put_nowait(news)
            elif news.HasField("callback"):
                edits.put_nowait(LogitsEdit(news.tag, news.callback))
            else:
                for piece in Completion.split(news.response):
                    inbox.put_nowait(piece)

        tag, editor = self._stream.start(request, receive), None
        if logits_callback is not None:
            editor = asyncio.create_task(self._edit(tag, edits, logits_callback))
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
            self._stream.end(tag, cancels=not has_ended)
            if editor:
                editor.cancel()

    async def close(self) -> None:
        """Cancels the requests that are still open."""
        await self._stream.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _edit(
        self, tag: int, edits: asyncio.Queue[LogitsEdit], callback: LogitsCallback
    ) -> None:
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
                self._stream.answer(tag, edit.answer(error))
            else:
                self._stream.answer(tag, edit.answer())
