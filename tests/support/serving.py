"""Driving a real server from a test."""

import asyncio
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from octavo import AsyncClient, Client

# With the usual window, gRPC itself would buffer megabytes for the reader.
SMALL_WINDOW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 16),
    ("grpc.enable_http_proxy", 0),
]


def random_prompts(lengths, vocab_size, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def generate_all(address, prompts, **options):
    return generate_each(address, [(prompt, options) for prompt in prompts])


def generate_each(address, requests):
    """Sends (prompt, options) pairs at once, on one multiplexed stream."""

    async def run():
        async with AsyncClient(address) as client, client.multiplex() as multiplexer:
            return await asyncio.gather(*(multiplexer.generate(p, **own) for p, own in requests))

    return asyncio.run(run())


def worker_status(address):
    with Client(address) as client:
        return client.status().workers[0]


def wait_for(condition, what, seconds=60):
    """The limit only turns a hang into a failure: no test is timed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


@contextmanager
def gathering(server, num_requests):
    """A LocalServer's worker stands still until the block has sent it so many requests."""
    process = server.workers[0].process

    def resume():
        try:
            wait_for(lambda: worker_status(server.address).num_requests == num_requests, "them all")
        finally:
            process.send_signal(signal.SIGCONT)

    wait_until_idle(server.address)
    process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(resume)
        yield
    resumed.result()


def wait_until_idle(address):
    """Fails unless every request closes and every block comes back."""
    with Client(address) as client:

        def is_idle():
            status = client.status()
            return not status.num_open_requests and all(
                not w.num_running and not w.num_waiting and w.num_free_blocks == w.num_blocks
                for w in status.workers
            )

        wait_for(is_idle, "the server to release everything")
