"""Keeps writes to many streams from delaying the workers' next steps."""

import asyncio
from collections import deque

# This many writes are about a millisecond of gRPC's work.
_PASSES_PER_TURN = 8


class WriteThrottle:
    """Lets a few tasks write in each iteration of the event loop, in order of arrival.

    A step wakes the handler of each of its streams. If they all wrote at once, the next step's
    result would wait behind them. A handler that waits here has more tokens to send when it runs.
    """

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._is_turning = False

    def wait(self) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        self._waiting.append(passed := loop.create_future())
        if not self._is_turning:
            self._is_turning = True
            loop.call_soon(self._turn)
        return passed

    def _turn(self) -> None:
        for _ in range(min(len(self._waiting), _PASSES_PER_TURN)):
            if not (passed := self._waiting.popleft()).cancelled():
                passed.set_result(None)
        self._is_turning = bool(self._waiting)
        if self._is_turning:
            asyncio.get_running_loop().call_soon(self._turn)
