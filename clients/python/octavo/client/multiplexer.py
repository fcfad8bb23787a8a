"""Runs many requests over one gRPC call, for asyncio programs."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Self, Unpack

from octavo.client.completion import Completion, Logits
from octavo.client.request import Options, Prompt, build_request
from octavo.client.transport.failover import FailoverTransport
from octavo.client.transport.multiplex_call import Outcome, PendingLogits
from octavo.client.transport.servers import Servers
from octavo_api.errors import OctavoError

# A callback gets a sequence's prompt and output so far, and edits its next logits in place. It may
# be async.
LogitsCallback = Callable[[list[int], Logits], object]

# After building this many bytes of requests, yield to the event loop, so that the first requests of
# a burst are sent while the rest are being built.
_MAX_BYTES_PER_TURN = 32 << 10


class Multiplexer:
    """Runs any number of concurrent requests over one gRPC call.

    Get one from `AsyncClient.multiplex`, and use it with `async with`.
    """

    def __init__(self, servers: Servers, tenant: str) -> None:
        self._transport = FailoverTransport(servers)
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
        """Returns the whole completion of a prompt. The arguments are those of `stream`."""
        options["in_bulk"] = True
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
        """Yields the completion of a prompt in pieces, as it is generated.

        The request starts when the first piece is asked for. Closing the generator cancels it.
        `logits_callback` may edit the logits of each token before it is sampled.
        """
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
        # A deque and a future cost less for each token than an asyncio.Queue.
        inbox: deque[Completion | OctavoError] = deque()
        loop = asyncio.get_running_loop()
        arrival: asyncio.Future[None] = loop.create_future()
        pending: asyncio.Queue[PendingLogits] = asyncio.Queue()

        def receive(outcome: Outcome) -> None:
            if isinstance(outcome, tuple):
                token_ids, text = outcome
                inbox.append(Completion(text, token_ids))
            elif isinstance(outcome, OctavoError):
                inbox.append(outcome)
            elif outcome.HasField("callback"):
                pending.put_nowait(PendingLogits(outcome.tag, outcome.callback))
            else:
                inbox.extend(Completion.split(outcome.response))
            if not arrival.done():
                arrival.set_result(None)

        tag, callback_task = self._transport.start(request, receive), None
        if logits_callback is not None:
            callback_task = asyncio.create_task(self._run_callbacks(tag, pending, logits_callback))
        has_ended = False
        try:
            while not has_ended:
                while not inbox:
                    await (arrival := loop.create_future())
                piece = inbox.popleft()
                if isinstance(piece, OctavoError):
                    has_ended = True
                    raise piece
                has_ended = piece.usage is not None
                yield piece
        finally:
            self._transport.end(tag, cancels=not has_ended)
            if callback_task:
                callback_task.cancel()

    async def close(self) -> None:
        """Cancels the requests that are still open."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run_callbacks(
        self, tag: int, pending: asyncio.Queue[PendingLogits], callback: LogitsCallback
    ) -> None:
        """Answers a request's logits callbacks.

        This is a task of its own, so that the request goes on while nobody reads its pieces.
        """
        while True:
            item = await pending.get()
            outcome: object
            try:
                if inspect.iscoroutinefunction(callback):
                    outcome = callback(item.token_ids, item.logits)
                else:
                    # On the loop, a slow function would hold up every request's responses.
                    outcome = await asyncio.to_thread(callback, item.token_ids, item.logits)
                if inspect.isawaitable(outcome):
                    await outcome
            except Exception as error:  # The caller's code may raise anything.
                self._transport.answer(tag, item.answer(error))
            else:
                self._transport.answer(tag, item.answer())
