"""Tracks an Executor's requests from when they get an id until their last response is taken."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import grpc

from octavo.executor.errors import ExecutorError
from octavo.executor.result import Response
from octavo.executor.result_builder import ResultBuilder
from octavo_api.errors import OctavoError


@dataclass(frozen=True, slots=True)
class OpenRequest:
    result_builder: ResultBuilder
    client_id: int | None
    post_processor_name: str | None


class RequestTable:
    """The open requests and the responses that are ready. Threads may share it."""

    def __init__(self, max_queue_size: int | None) -> None:
        self._max_queue_size = max_queue_size or 0
        self._changed = threading.Condition()
        self._last_id = 0
        self._open: dict[int, OpenRequest] = {}
        # The server has not yet responded to these open requests. They count against
        # max_queue_size.
        self._queued: set[int] = set()
        self._ready: dict[int, list[Response]] = {}
        self.failure: OctavoError | None = None

    def require_alive(self) -> None:
        if self.failure:
            raise ExecutorError(self.failure.code, self.failure.message)

    def require_room(self, num_requests: int) -> None:
        with self._changed:
            self.require_alive()
            if 0 < self._max_queue_size < len(self._queued) + num_requests:
                message = (
                    f"max_queue_size: {num_requests} requests do not fit beside the "
                    f"{len(self._queued)} in a queue of {self._max_queue_size}"
                )
                raise ExecutorError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "max_queue_size")

    def open(self, entries: Sequence[OpenRequest]) -> list[int]:
        with self._changed:
            self.require_room(len(entries))
            ids = [self._last_id + 1 + offset for offset in range(len(entries))]
            self._last_id += len(entries)
            self._open.update(zip(ids, entries, strict=True))
            self._queued.update(ids)
            return ids

    def is_open(self, request_id: int) -> bool:
        with self._changed:
            return request_id in self._open

    def mark_started(self, request_id: int) -> OpenRequest | None:
        """Records that the server has responded to a request, and returns it if it is open."""
        with self._changed:
            self._queued.discard(request_id)
            return self._open.get(request_id)

    def find(self, request_ids: Iterable[int]) -> list[OpenRequest | None]:
        """Returns each request, or None for one that is not open."""
        with self._changed:
            return list(map(self._open.get, request_ids))

    def deliver(self, responses: Sequence[Response]) -> None:
        with self._changed:
            for response in responses:
                request_id = response.request_id
                if request_id in self._open:
                    self._ready.setdefault(request_id, []).append(response)
                    if response.has_error() or response.result.is_final:
                        del self._open[request_id]
                        self._queued.discard(request_id)
            self._changed.notify_all()

    def fail(self, error: OctavoError) -> None:
        """Ends every open request with the error. Later requests get the first such error."""
        with self._changed:
            self.failure = self.failure or error
            self.deliver(
                [
                    Response.from_error(id, error, entry.client_id)
                    for id, entry in self._open.items()
                ]
            )

    def count_ready(self, request_id: int | None) -> int:
        with self._changed:
            if request_id is None:
                return sum(map(len, self._ready.values()))
            return len(self._ready.get(request_id, ()))

    def take_all(self, timeout: float | None) -> list[Response]:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self.failure, timeout)
            ready, self._ready = self._ready, {}
        return [response for responses in ready.values() for response in responses]

    def take(self, request_id: int, timeout: float | None) -> list[Response]:
        with self._changed:
            if not self._changed.wait_for(
                lambda: request_id in self._ready or request_id not in self._open, timeout
            ):
                return []
            if responses := self._ready.pop(request_id, None):
                return responses
        message = f"request {request_id} is unknown, or its final response was already taken"
        return [Response.from_error(request_id, OctavoError(grpc.StatusCode.NOT_FOUND, message))]
