"""The Multiplex RPC, which sends a step's tokens for many requests in one message."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1 import request_pb2, response_pb2
from octavo_api.wire.multiplex import NewTokens, write_columns
from scheduler_service.admission.input_processor import InputProcessor
from scheduler_service.output.request_state import RESPONSE_BYTES, RequestState
from scheduler_service.output.sequence_output import PLAIN_TOKEN_BYTES

# Together with RESPONSE_BYTES, this keeps a message under a default client's 4 MiB.
_MAX_MESSAGE_RESPONSES = 1024
# With this many refusals unread, the stream stops reading requests.
_MAX_UNSENT_REFUSALS = 1024


class MultiplexSession:
    """Serves one multiplexed stream. Each request on it is known by the client's tag."""

    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs
        self._open: dict[int, RequestState] = {}
        self._tags_with_output: dict[int, None] = {}
        self._refusals: asyncio.Queue[pb.TaggedResponse] = asyncio.Queue(_MAX_UNSENT_REFUSALS)
        self._changed = asyncio.Event()
        self._accepts_columns = False

    async def run(
        self,
        messages: AsyncIterator[pb.MultiplexRequest],
        send: Callable[[pb.MultiplexResponse], Awaitable[None]],
    ) -> None:
        reader = asyncio.create_task(self._read(messages))
        reader.add_done_callback(lambda _: self._changed.set())
        try:
            while True:
                self._changed.clear()
                if self._tags_with_output or not self._refusals.empty():
                    message = self._take_message()
                    if message.responses or message.HasField("token_columns"):
                        await send(message)
                elif reader.done() and (reader.exception() or not self._open):
                    return reader.result()
                else:
                    await self._changed.wait()
        finally:
            reader.cancel()
            for state in self._open.values():
                self._inputs.close(state)

    async def _read(self, messages: AsyncIterator[pb.MultiplexRequest]) -> None:
        async for message in messages:
            self._accepts_columns |= message.accepts_token_columns
            for start in message.starts:
                if error := self._start(start):
                    await self._refusals.put(pb.TaggedResponse(tag=start.tag, error=error))
                    self._changed.set()
                # Yielding here keeps a large batch of requests from delaying the workers' steps.
                await asyncio.sleep(0)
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
            self._open[start.tag] = self._inputs.open(request, partial(self._note, start.tag))
        except OctavoError as refusal:
            return refusal.to_proto()
        return None

    def _note(self, tag: int) -> None:
        # `run` waits only while there is no output, so only the first tag has to wake it.
        if not self._tags_with_output:
            self._changed.set()
        self._tags_with_output[tag] = None

    def _take_message(self) -> pb.MultiplexResponse:
        message = pb.MultiplexResponse()
        while not self._refusals.empty():
            message.responses.append(self._refusals.get_nowait())
        room, rows = RESPONSE_BYTES, dict[int, NewTokens]()
        for tag in list(self._tags_with_output)[:_MAX_MESSAGE_RESPONSES]:
            del self._tags_with_output[tag]
            state = self._open[tag]
            if self._accepts_columns and (row := state.take_tokens(room // PLAIN_TOKEN_BYTES)):
                rows[tag] = row
                room -= PLAIN_TOKEN_BYTES * len(row[0])
            else:
                room = self._add_responses(message, tag, room)
            if room <= 0:
                break
        if rows:
            write_columns(rows, message.token_columns)
        return message

    def _add_responses(self, message: pb.MultiplexResponse, tag: int, room: int) -> int:
        """Adds what is due for one request, and returns the bytes of room that are left."""
        state = self._open[tag]
        if state.has_response:
            room -= state.take_response(message.responses.add(tag=tag).response, room)
        callbacks = state.callbacks.unsent if state.callbacks else None
        while callbacks and room > 0:
            room -= message.responses.add(tag=tag, callback=callbacks.popleft()).ByteSize()
        if callbacks or state.has_response:
            self._tags_with_output[tag] = None
        elif state.has_ended:
            if state.error:
                message.responses.add(tag=tag, error=state.error.to_proto())
            self._inputs.close(self._open.pop(tag))
        return room
