"""Holds the messages that engine processes have written for a client, until it takes them."""

from collections import deque
from collections.abc import Callable
from itertools import count

from octavo_api.v1.executor_pb2 import MultiplexResponse
from octavo_api.v1.response_pb2 import GenerateResponse
from scheduler_service.output.relayed import append_response

_MAX_JOINED_BYTES = 256 << 10

_numbers = count()


class ClientStream:
    """One call of a client: a multiplexed stream, or a call that carries a single request.

    Serialised messages merge when their bytes are joined, so those of different engine processes
    share a write at no cost for each token. Two from one process stay apart, because a client reads
    a message's responses before its columns, and a request's output would then be out of order.
    """

    def __init__(self, on_output: Callable[[], None], is_multiplexed: bool) -> None:
        self.number = next(_numbers)
        self.is_multiplexed = is_multiplexed
        self.accepts_columns = False
        self.num_sources = 0  # This counts the engine processes that have requests of the stream.
        self.messages: deque[bytes] = deque()
        self._on_output = on_output
        # These wrote the newest message. If there is none, nothing may join it.
        self._last_sources: set[object] = set()
        self._num_taken = 0
        # Each callback is due once that many messages have been taken.
        self._on_taken: deque[tuple[int, Callable[[], None]]] = deque()

    def put(self, source: object, message: bytes) -> None:
        messages, sources = self.messages, self._last_sources
        may_join = messages and sources and source not in sources
        if may_join and len(messages[-1]) + len(message) <= _MAX_JOINED_BYTES:
            messages[-1] += message
            sources.add(source)
        else:
            messages.append(message)
            self._last_sources = {source}
            self._on_output()

    def seal(self) -> None:
        """Keeps later messages apart from those so far, as a request that changes source needs."""
        self._last_sources = set()

    def when_taken(self, callback: Callable[[], None]) -> None:
        """Calls back once the client has taken the messages so far, or has gone."""
        self._on_taken.append((self._num_taken + len(self.messages), callback))
        self._count_taken(0)

    def take(self) -> MultiplexResponse:
        message = MultiplexResponse.FromString(self.messages.popleft())
        self._count_taken(1)
        return message

    def close(self) -> None:
        self._count_taken(len(self.messages))
        self.messages.clear()

    def move(self, response: GenerateResponse, max_bytes: int) -> int:
        """Moves the output of a call's single request into a response, and returns its size."""
        num_bytes, messages = 0, self.messages
        while messages and (not num_bytes or num_bytes + len(messages[0]) <= max_bytes):
            num_bytes += len(messages[0])
            for tagged in self.take().responses:
                append_response(response, tagged.response)
        return num_bytes

    def _count_taken(self, num_messages: int) -> None:
        self._num_taken += num_messages
        while self._on_taken and self._on_taken[0][0] <= self._num_taken:
            self._on_taken.popleft()[1]()
