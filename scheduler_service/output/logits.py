"""Queues for the large outputs, logits and encoder outputs, that a client has yet to take."""

from collections import deque
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import grpc

from octavo_api.errors import OctavoError
from octavo_api.runtime.quota import TenantQuota
from octavo_api.v1 import response_pb2 as pb

_CHUNK_BYTES = 1 << 20


class Backlog:
    """Counts the bytes of one tenant's unread logits, against a limit that all tenants share."""

    def __init__(self, limit: int) -> None:
        self.quota = TenantQuota(limit)
        self.tenant = ""

    def of_tenant(self, tenant: str) -> "Backlog":
        other = copy(self)
        other.tenant = tenant
        return other

    @property
    def num_bytes(self) -> int:
        return self.quota.held_by(self.tenant)


class LogitsQueue:
    def __init__(self, backlog: Backlog, width: int, field: str = "logits") -> None:
        """`width` is the length of a row, and `field` is the field of a response that gets them."""
        self._field = field
        self.row_bytes = 4 * width
        self._backlog = backlog
        self.chunks: deque[tuple[int | None, memoryview]] = deque()
        self._num_reserved = 0

    def reserve(self, num_bytes: int) -> None:
        backlog = self._backlog
        if num_bytes and not backlog.quota.has_room(backlog.tenant, num_bytes):
            message = (
                f"output: {num_bytes} more bytes of {self._field} would exceed the tenant's share "
                f"of max_unread_logits_bytes, which is {backlog.quota.limit}"
            )
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "output")
        self._adjust(num_bytes)

    def put(self, index: int | None, rows: bytes) -> None:
        """Queues a sequence's rows, or the prompt's if `index` is None. Call `reserve` first."""
        size, view = max(_CHUNK_BYTES // self.row_bytes, 1) * self.row_bytes, memoryview(rows)
        self.chunks += ((index, view[start : start + size]) for start in range(0, len(rows), size))

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        """Moves chunks into the response until they reach the limit, and returns their size."""
        num_bytes = 0
        while self.chunks and num_bytes < max_bytes:
            index, data = self.chunks.popleft()
            chunks = getattr(response, self._field)
            chunks.add(index=index, data=bytes(data), num_rows=len(data) // self.row_bytes)
            num_bytes += len(data)
        self._adjust(-num_bytes)
        return num_bytes

    def close(self) -> None:
        self.chunks.clear()
        self._adjust(-self._num_reserved)

    def _adjust(self, num_bytes: int) -> None:
        self._num_reserved += num_bytes
        self._backlog.quota.add(self._backlog.tenant, num_bytes)


class Pooled(NamedTuple):
    """The embeddings of a request's inputs, or their scores and the names of the labels."""

    embedding: bytes = b""
    scores: bytes = b""
    labels: Sequence[str] = ()


class EncoderResults:
    """Holds an encoder's output, and an embedding or scores, for a request that returns them."""

    def __init__(self, backlog: Backlog, hidden_size: int) -> None:
        self._rows = LogitsQueue(backlog, hidden_size, "encoder_output")
        self._pooled: Pooled | None = None

    def __bool__(self) -> bool:
        """Says whether anything is unsent."""
        return bool(self._rows.chunks or self._pooled)

    def put(self, rows: bytes, pooled: Pooled | None = None) -> None:
        """Queues the results, or raises OctavoError if the tenant's backlog has no room."""
        self._rows.reserve(len(rows))
        self._rows.put(None, rows)
        self._pooled = pooled

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        num_bytes = self._rows.move(response, max_bytes)
        if pooled := self._pooled:
            response.embedding, response.scores = pooled.embedding, pooled.scores
            response.labels.extend(pooled.labels)
            num_bytes += len(pooled.embedding) + len(pooled.scores)
            self._pooled = None
        return num_bytes

    def close(self) -> None:
        self._rows.close()
