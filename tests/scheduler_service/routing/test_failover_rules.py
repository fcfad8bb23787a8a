"""Whom Failover moves, keeps waiting and gives up."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc

from scheduler_service.engine.driver import Displaced
from scheduler_service.routing.failover import Failover


class Request:
    local = SimpleNamespace(sequences=())

    def __init__(self):
        self.num_output_tokens, self.has_ended, self.error = 0, False, None
        self.num_generated = 0

    def fail(self, error):
        self.has_ended, self.error = True, error


@asynccontextmanager
async def running(submit, has_own_worker, can_relay, wait_seconds):
    failover = Failover(submit, has_own_worker, can_relay, wait_seconds)
    task = asyncio.create_task(failover.run())
    async with asyncio.timeout(60):
        yield failover
    task.cancel()


async def until(holds):
    while not holds():
        await asyncio.sleep(0.001)


def bounce(request, is_suspect, wait_seconds, num_tokens=0):
    """A peer takes it and loses it, for as long as it is passed on. Returns how often."""
    tries = []

    async def run():
        def submit(*_):
            tries.append(None)
            request.num_output_tokens = num_tokens
            failover.take([Displaced(request, None, is_suspect)], "the peer is lost")

        async with running(submit, lambda: False, lambda _: True, wait_seconds) as failover:
            submit()
            await until(lambda: request.has_ended)

    asyncio.run(run())
    return len(tries)


def test_tokens_that_are_made_again_do_not_clear_a_suspect():
    request = Request()
    assert bounce(request, True, 60, num_tokens=20) == 3
    assert request.error.code == grpc.StatusCode.ABORTED


def test_a_peer_that_refuses_every_call_is_not_tried_for_ever():
    request = Request()
    assert bounce(request, False, 0.05) > 1
    assert request.error.code == grpc.StatusCode.UNAVAILABLE
    assert "the peer is lost" in request.error.message


def test_a_request_that_no_peer_can_take_waits_for_an_own_worker():
    tied, free, moved, workers = Request(), Request(), [], []

    async def run():
        def submit(request, engine_request):
            moved.append(request)

        async with running(submit, lambda: bool(workers), lambda it: it is free, 60) as failover:
            failover.take([Displaced(it, None, True) for it in (tied, free)], "lost")
            await until(lambda: moved)
            assert moved == [free] and not tied.has_ended
            workers.append(None)
            await until(lambda: tied in moved)

    asyncio.run(run())
