"""The scheduler's Multiplex call, for programs that use threads instead of asyncio."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import grpc

from octavo.client.transport.errors import octavo_errors
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.wire.multiplex import OutgoingItem, take_message

_CLOSE_SECONDS = 1.0


class ThreadedMultiplexCall:
    """One Multiplex call, which any thread may post to. It does not fail over."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._outbox: deque[OutgoingItem] = deque()
        self._changed = threading.Condition()
        self._has_ended = False
        self._channel = open_channel(address, credentials)
        self._call = ExecutorStub(self._channel).Multiplex(self._messages())
        self._reader: threading.Thread | None = None

    def listen(
        self,
        on_message: Callable[[pb.MultiplexResponse], None],
        on_end: Callable[[OctavoError], None],
    ) -> None:
        """Starts the thread that reads responses. Both callbacks run on that thread."""
        self._reader = threading.Thread(
            target=self._read, args=(on_message, on_end), name="octavo-responses", daemon=True
        )
        self._reader.start()

    def post(self, items: Iterable[OutgoingItem]) -> None:
        """Queues requests, cancellations or callback results to be sent."""
        with self._changed:
            if not self._has_ended:
                self._outbox.extend(items)
                self._changed.notify()

    def close(self) -> None:
        self._call.cancel()
        if self._reader and self._reader is not threading.current_thread():
            # The wait has a limit, because the garbage collector may call this while holding a lock
            # that the reader needs.
            self._reader.join(_CLOSE_SECONDS)
        self._channel.close()

    def _messages(self) -> Iterator[pb.MultiplexRequest]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._outbox or self._has_ended)
                if self._has_ended:
                    return
                message = take_message(self._outbox)
            message.accepts_token_columns = True
            yield message

    def _read(
        self,
        on_message: Callable[[pb.MultiplexResponse], None],
        on_end: Callable[[OctavoError], None],
    ) -> None:
        failure = OctavoError(grpc.StatusCode.UNAVAILABLE, "the stream to the server ended")
        try:
            with octavo_errors():
                for message in self._call:
                    on_message(message)
        except OctavoError as error:
            failure = OctavoError(error.code, f"the stream to the server was lost: {error}")
        finally:
            self._call.cancel()
            with self._changed:
                self._has_ended = True
                self._outbox.clear()
                self._changed.notify()
            on_end(failure)
