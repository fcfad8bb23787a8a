"""Lets a service and a child process of its own call each other's methods.

Arguments and results are pickled. That is safe because the two ends are a socket pair which no
other process can reach, and what clients send crosses it only as data.
"""

import asyncio
import inspect
import os
import pickle
import select
import socket
import struct
import subprocess
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Self, cast

from octavo_api.runtime import process

_ENDED = "another process of the service has ended"
_LENGTH = struct.Struct("<Q")
# A message has a call's number, a method and its arguments. A notice's number is 0, and an answer
# has no method.
_Message = tuple[int, str, Any]


class Link(asyncio.Protocol):
    """One end. The other end's notices and calls reach the methods of `receiver`, in order.

    A method that raises has a bug, so that ends the link.
    """

    def __init__(self, receiver: object) -> None:
        self.is_closed = asyncio.Event()
        self._receiver = receiver
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unwritten: list[bytes] = []
        self._numbers = count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def connect(self, end: socket.socket) -> Self:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)
        return self

    def notify(self, method: str, *arguments: object) -> None:
        """Has the other end run a method. Once the link has closed, this does nothing."""
        self._send((0, method, arguments))

    async def call(self, method: str, *arguments: object) -> Any:
        """Returns the method's result, or raises ConnectionError if the link closes first."""
        if self.is_closed.is_set():
            raise ConnectionError(_ENDED)
        number = next(self._numbers)
        self._calls[number] = answer = asyncio.get_running_loop().create_future()
        self._send((number, method, arguments))
        return await answer

    async def closes_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.is_closed.wait(), seconds)
        return self.is_closed.is_set()

    def block_until_heard(self) -> None:
        """Stops the whole event loop until the other end sends something or closes."""
        if self._transport and not self._transport.is_closing():
            poller = select.poll()
            poller.register(self._transport.get_extra_info("socket").fileno(), select.POLLIN)
            poller.poll()

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._write()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            if (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]) > len(unread):
                return
            message = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            self._receive(*message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed.set()
        while self._calls:
            if not (answer := self._calls.popitem()[1]).done():
                answer.set_exception(ConnectionError(_ENDED))

    def _receive(self, number: int, method: str, payload: Any) -> None:
        if not method:
            if not (answer := self._calls.pop(number)).done():
                answer.set_result(payload)
        elif inspect.iscoroutine(result := getattr(self._receiver, method)(*payload)):
            task = asyncio.create_task(self._answer_later(number, result))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif number:
            self._send((number, "", result))

    async def _answer_later(self, number: int, job: Awaitable[object]) -> None:
        try:
            result = await job
        except Exception:
            self.close()
            raise
        if number:
            self._send((number, "", result))

    def _send(self, message: _Message) -> None:
        """Queues a message, so that all those of one turn of the event loop share a write."""
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._write)
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unwritten += (_LENGTH.pack(len(data)), data)

    def _write(self) -> None:
        if self._transport:
            parts, self._unwritten = self._unwritten, []
            if parts and not self._transport.is_closing():
                self._transport.write(b"".join(parts))


def start_child(
    package: str, values: Mapping[str, Any], descriptors: Sequence[int] = ()
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Starts a package as a service, and returns it with the parent's end of their link.

    The child inherits `descriptors`, and gets its own end from `parent_end`.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        launch = process.environment({**values, "link": theirs.fileno()}, is_supervised=False)
        child = subprocess.Popen(
            process.command(package),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *descriptors],
            env=os.environ | launch,
            # Ctrl-C in a terminal is for the parent, which ends its children in order.
            process_group=0,
        )
    return child, ours


def parent_end(values: Mapping[str, Any]) -> socket.socket:
    """Returns a child's end of the link to its parent."""
    end = socket.socket(fileno=values["link"])
    end.set_inheritable(False)
    return end
