"""Rank 0's calls to the other ranks, and their answers."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from itertools import count
from typing import TypeVar

from gpu_worker.distributed.link import Bytes, Frame, Kind, RankLink

T = TypeVar("T")


class Calls:
    def __init__(self) -> None:
        self._numbers = count(1)
        self._open: dict[int, Future[Bytes]] = {}

    def start(self, link: RankLink, frame: Frame) -> Future[Bytes]:
        number = next(self._numbers)
        self._open[number] = answer = _running(Future[Bytes]())
        link.send(frame._replace(call=number))
        return answer

    def finish(self, rank: int, frame: Frame) -> None:
        answer = self._open.pop(frame.call)
        if frame.kind == Kind.DONE:
            answer.set_result(frame.data)
        else:
            answer.set_exception(RuntimeError(f"rank {rank}: {frame.message.decode()}"))

    def wait(self) -> None:
        """Block until every call that has started is answered."""
        wait(self._open.copy().values())


def together(own: Future[T], others: Sequence[Future[Bytes]]) -> Future[T]:
    """Join the ranks' jobs. The result is rank 0's, unless it succeeded and another rank failed."""
    joint, lock, waited = _running(Future[T]()), threading.Lock(), {own, *others}

    def count_in(done: Future[T] | Future[Bytes]) -> None:
        with lock:
            waited.remove(done)
            if waited:
                return
        if error := own.exception() or next(filter(None, map(Future.exception, others)), None):
            joint.set_exception(error)
        else:
            joint.set_result(own.result())

    own.add_done_callback(count_in)
    for other in others:
        other.add_done_callback(count_in)
    return joint


def _running(future: Future[T]) -> Future[T]:
    """Mark a future as running, so that it cannot be cancelled once other ranks have begun."""
    future.set_running_or_notify_cancel()
    return future
