"""Serving goes on, and the events recover, whatever happens to Redis or the worker (F27, F29)."""

import itertools

from octavo import Client
from octavo.redis_events import RedisEvents
from tests.support.kv_readers import wait_until_exact
from tests.support.programs import bound_socket, start_scheduler, start_worker
from tests.support.redis import RedisServer, poll_until
from tests.support.serving import generate_all, random_prompts, wait_for, wait_until_idle

SEEDS = itertools.count()


def serve_some(address):
    prompts = random_prompts([70] * 8, 320, next(SEEDS))
    completions = generate_all(address, prompts, max_tokens=3, ignore_eos=True)
    assert [len(completion.token_ids) for completion in completions] == [3] * 8
    wait_until_idle(address)


def outlast_redis(scheduler, address, redis, reader):
    scheduler.wait_for_line("cannot publish KV events")
    serve_some(address)
    redis.start()
    wait_until_exact(reader, address)

    redis.freeze()
    for _ in range(3):
        serve_some(address)
    redis.thaw()
    wait_until_exact(reader, address)

    redis.client.flushall()
    with RedisEvents(redis.url) as late:
        wait_until_exact(late, address)

    redis.stop()
    serve_some(address)
    redis.start()
    wait_until_exact(reader, address)


def test_the_index_recovers_from_each_loss(plain_model, tmp_path):
    flags = ("--kv-blocks", 32)
    with (
        RedisServer(tmp_path) as redis,
        RedisEvents(redis.url) as reader,
        start_worker(plain_model, *flags) as worker,
        start_scheduler(
            worker_address := worker.wait_until_ready(), "--redis", redis.url
        ) as scheduler,
    ):
        address = scheduler.wait_until_ready()
        outlast_redis(scheduler, address, redis, reader)

        ((name, before),) = reader.index.workers.items()
        worker.process.kill()
        poll_until(reader, lambda: not reader.index.workers, "the dead worker to be dropped")
        port = worker_address.rpartition(":")[2]
        with start_worker(plain_model, *flags, port=port), Client(address) as client:
            wait_for(lambda: client.status().workers[0].is_live, "a new lease")
            serve_some(address)
            wait_until_exact(reader, address)
            assert reader.index.workers[name].epoch > before.epoch
        assert "s3cret" not in scheduler.output
        assert "Traceback" not in scheduler.output


def test_a_malformed_url_stops_the_scheduler():
    with bound_socket() as holder:
        worker = f"127.0.0.1:{holder.getsockname()[1]}"
        with start_scheduler(worker, "--redis", "redis://:s3cret@") as scheduler:
            assert scheduler.wait() == 1
            assert "error: --redis must be" in scheduler.output
            assert "s3cret" not in scheduler.output
