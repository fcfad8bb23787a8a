"""The Multiplex RPC, which sends a step's tokens for many requests in one message."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1 import request_pb2, response_pb2
from scheduler_service.admission.input_processor import InputProcessor
from scheduler_service.output.forwarded import ClientStream
from scheduler_service.output.multiplexed import MultiplexedOutput
from scheduler_service.output.request_state import RequestState

# With this many refusals unread, the stream stops reading requests.
_MAX_UNSENT_REFUSALS = 1024
# A busy stream with several engine processes pauses between writes, so that their messages share
# one. It pauses a millisecond for this many open requests, up to the limit.
_REQUESTS_PER_PAUSE_MS = 32
_MAX_PAUSE_MS = 4
# A burst's requests are started for this long before the steps get a turn. If the steps had a turn
# after each request, they would take the burst a few requests at a time.
_START_SECONDS = 0.001


class MultiplexSession:
    """Serves one multiplexed stream. Each request on it is known by the client's tag."""

    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs
        self._refusals: asyncio.Queue[pb.TaggedResponse] = asyncio.Queue(_MAX_UNSENT_REFUSALS)
        self._changed = asyncio.Event()
        self._output = MultiplexedOutput(self._changed.set, self._close)
        self._open = self._output.open
        self._stream = ClientStream(self._changed.set, is_multiplexed=True)

    async def run(
        self,
        messages: AsyncIterator[pb.MultiplexRequest],
        send: Callable[[pb.MultiplexResponse], Awaitable[None]],
    ) -> None:
        stream, reader = self._stream, asyncio.create_task(self._read(messages))
        reader.add_done_callback(lambda _: self._changed.set())
        try:
            while True:
                self._changed.clear()
                if self._output.tags_with_output or stream.messages or not self._refusals.empty():
                    for message in self._take_messages():
                        await send(message)
                    pause_ms = min(len(self._open) // _REQUESTS_PER_PAUSE_MS, _MAX_PAUSE_MS)
                    if pause_ms and stream.num_sources > 1:
                        await asyncio.sleep(pause_ms / 1000)
                elif reader.done() and (reader.exception() or not self._open):
                    return reader.result()
                else:
                    await self._changed.wait()
        finally:
            reader.cancel()
            for state in self._open.values():
                self._inputs.close(state)
            stream.close()

    async def _read(self, messages: AsyncIterator[pb.MultiplexRequest]) -> None:
        async for message in messages:
            if message.accepts_token_columns:
                self._output.accepts_columns = self._stream.accepts_columns = True
            turn_end = time.monotonic() + _START_SECONDS
            for start in message.starts:
                if error := self._start(start):
                    await self._refusals.put(pb.TaggedResponse(tag=start.tag, error=error))
                    self._changed.set()
                if time.monotonic() > turn_end:
                    await asyncio.sleep(0)
                    turn_end = time.monotonic() + _START_SECONDS
            for tag in self._open.keys() & message.cancel_tags:
                self._open[tag].finish(response_pb2.FINISH_REASON_CANCELLED)
            for result in message.callback_results:
                if state := self._open.get(result.tag):
                    state.answer(result)

    def _start(self, start: pb.TaggedRequest) -> pb.RequestError | None:
        if start.tag in self._open:
            message = f"tag: {start.tag} belongs to an open request"
            error = OctavoError(grpc.StatusCode.ALREADY_EXISTS, message, "tag").to_proto()
            error.is_duplicate_tag = True
            return error
        # A reference to part of a message would keep all of it in memory, while only the part
        # counts against max_open_bytes.
        request = request_pb2.GenerateRequest()
        request.CopyFrom(start.request)
        try:
            on_output = partial(self._output.note, start.tag)
            self._open[start.tag] = self._inputs.open(request, on_output, self._stream, start.tag)
        except OctavoError as refusal:
            return refusal.to_proto()
        return None

    def _take_messages(self) -> Iterator[pb.MultiplexResponse]:
        """Yields what engine processes have written so far, and then this process's own output.

        The former are taken one at a time, so that those which wait still count as unread.
        """
        own = pb.MultiplexResponse()
        while not self._refusals.empty():
            own.responses.append(self._refusals.get_nowait())
        self._output.fill(own)
        self._stream.seal()
        for _ in range(len(self._stream.messages)):
            yield self._stream.take()
        if own.responses or own.HasField("token_columns"):
            yield own

    def _close(self, tag: int, state: RequestState, message: pb.MultiplexResponse) -> None:
        if state.error:
            message.responses.add(tag=tag, error=state.error.to_proto())
        self._inputs.close(state)
