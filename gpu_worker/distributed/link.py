"""An ordered stream of frames each way between rank 0 and one other rank."""

import queue
import threading
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
NO_DATA: Bytes = np.empty(0, np.uint8)
_HEARTBEAT_SECONDS = 5.0


class Kind(IntEnum):
    """Says what a frame asks for or reports. The comments name the message that it carries."""

    HEARTBEAT = auto()
    # Rank 0 sends these.
    RESET = auto()  # LeaseRequest
    ATTACH = auto()  # AttachRequest
    STEP = auto()  # StepRequest
    RESULT = auto()  # StepResponse
    RELEASE = auto()  # StepRequest, with only its released attachments
    TRANSFER = auto()  # Transfer
    PUT_ADAPTER = auto()  # PutAdapterRequest, and the file as data
    ENSURE_ADAPTER = auto()  # EnsureAdapterRequest
    READ_BLOCKS = auto()  # ReadBlocksRequest
    WRITE_BLOCKS = auto()  # ReadBlocksRequest, and this rank's part of them as data
    CONNECT_SOURCE = auto()  # SharePoolsResponse
    READ_SOURCE = auto()  # PullBlocksRequest
    DISCONNECT_SOURCE = auto()  # SharePoolsRequest
    # The other ranks send these.
    DONE = auto()  # nothing, and any result as data
    FAILED = auto()  # why that call failed
    FATAL = auto()  # why the rank cannot go on
    MEMORY = auto()  # MemoryCounters


class Frame(NamedTuple):
    kind: Kind
    message: bytes = b""
    data: Bytes = NO_DATA  # contiguous
    call: int = 0  # if not 0, a DONE or a FAILED with this number answers it


class RankLink:
    """Sending never blocks. `on_frame` and `on_loss` run on the link's own threads."""

    def __init__(
        self,
        peer: int,
        group: "dist.ProcessGroup",
        tag: int,
        on_frame: Callable[[int, Frame], None],
        on_loss: Callable[[int], None],
    ) -> None:
        self._peer = peer
        self._group = group
        self._tag = tag
        self._on_frame = on_frame
        self._on_loss = on_loss
        # The steps, transfers and calls that a scheduler may have in flight bound this queue.
        self._outbox: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        for turn in (self._send_one, self._receive_one):
            threading.Thread(target=self._repeat, args=(turn,), name="link", daemon=True).start()

    def send(self, frame: Frame) -> None:
        self._outbox.put(frame)

    def _repeat(self, turn: Callable[[], None]) -> None:
        try:
            while True:
                turn()
        except RuntimeError:  # The connection has closed, or the group's timeout has passed.
            pass
        finally:
            self._on_loss(self._peer)

    def _send_one(self) -> None:
        try:
            frame = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
        except queue.Empty:
            frame = Frame(Kind.HEARTBEAT)
        header = np.array([frame.kind, frame.call, len(frame.message), frame.data.size], np.int64)
        for part in (header, np.frombuffer(bytearray(frame.message), np.uint8), frame.data):
            if part.size:
                dist.send(torch.from_numpy(part), self._peer, self._group, self._tag)

    def _receive_one(self) -> None:
        kind, call, message_bytes, data_bytes = self._receive(32).view(np.int64).tolist()
        message = self._receive(message_bytes).tobytes()
        if kind != Kind.HEARTBEAT:
            self._on_frame(self._peer, Frame(Kind(kind), message, self._receive(data_bytes), call))

    def _receive(self, num_bytes: int) -> Bytes:
        data = np.empty(num_bytes, np.uint8)
        if num_bytes:
            dist.recv(torch.from_numpy(data), self._peer, self._group, self._tag)
        return data
