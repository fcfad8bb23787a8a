"""Gathers the output of many requests into the messages of one multiplexed stream."""

from collections.abc import Callable

from octavo_api.v1 import executor_pb2 as pb
from octavo_api.wire.multiplex import NewTokens, write_columns
from scheduler_service.output.request_state import RESPONSE_BYTES, RequestState
from scheduler_service.output.sequence_output import PLAIN_TOKEN_BYTES

# Together with RESPONSE_BYTES, this keeps a message under a default client's 4 MiB.
_MAX_MESSAGE_RESPONSES = 1024

# This is given a request that has ended and has nothing more to send, with its tag and the message
# that is being filled.
OnDone = Callable[[int, RequestState, pb.MultiplexResponse], None]


class MultiplexedOutput:
    def __init__(self, on_output: Callable[[], None], on_done: OnDone) -> None:
        """`on_output` is called when there is output to take, and there was none before."""
        self.open: dict[int, RequestState] = {}
        self.tags_with_output: dict[int, None] = {}
        self.accepts_columns = False
        self._on_output = on_output
        self._on_done = on_done

    def note(self, tag: int) -> None:
        """Notes that a request may have output to take."""
        if not self.tags_with_output:
            self._on_output()
        self.tags_with_output[tag] = None

    def fill(self, message: pb.MultiplexResponse) -> None:
        """Moves as much output into the message as it has room for."""
        room, rows, tags = RESPONSE_BYTES, dict[int, NewTokens](), self.tags_with_output
        for tag in list(tags)[:_MAX_MESSAGE_RESPONSES]:
            del tags[tag]
            state = self.open[tag]
            if self.accepts_columns and (row := state.take_tokens(room // PLAIN_TOKEN_BYTES)):
                rows[tag] = row
                room -= PLAIN_TOKEN_BYTES * len(row[0])
            else:
                room = self._add_responses(message, tag, room)
            if room <= 0:
                break
        if rows:
            write_columns(rows, message.token_columns)

    def _add_responses(self, message: pb.MultiplexResponse, tag: int, room: int) -> int:
        """Adds what is due for one request, and returns the bytes of room that are left."""
        state = self.open[tag]
        if state.has_response:
            room -= state.take_response(message.responses.add(tag=tag).response, room)
        callbacks = state.callbacks.unsent if state.callbacks else None
        while callbacks and room > 0:
            room -= message.responses.add(tag=tag, callback=callbacks.popleft()).ByteSize()
        if callbacks or state.has_response:
            self.tags_with_output[tag] = None
        elif state.has_ended:
            self._on_done(tag, self.open.pop(tag), message)
        return room
