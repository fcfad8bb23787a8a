"""The publisher and the reader around a real Redis, with caches that the tests script."""

import asyncio
import logging
import secrets
import threading
import traceback
from collections import deque
from contextlib import contextmanager, suppress

import pytest

from octavo import OctavoError
from octavo.redis_events import RedisEvents
from octavo_api.discovery.adverts import open_redis
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import SettingsError
from octavo_api.settings.kv import KvCacheSettings
from scheduler_service.events import redis_publisher, redis_streams
from tests.support.kv_batches import batch, letters, removed, snapshot, stored
from tests.support.redis import PASSWORD, RedisServer, poll_until
from tests.support.serving import wait_for


class Feed:
    """One worker's cache. Its snapshots have two parts."""

    def __init__(self, cached):
        self.cached, self.next_id, self.num_snapshots = cached, 1, 0
        self._queue, self._lock = deque(), threading.Lock()

    def replace(self, cached):
        with self._lock:
            self._queue.append(
                batch(removed(self.cached, self.next_id), stored(cached, self.next_id + 1))
            )
            self.cached, self.next_id = cached, self.next_id + 2

    def close(self):
        self._queue.append(batch(is_closed=True))

    @contextmanager
    def subscribe(self):
        self.resync()
        yield self

    def resync(self, worker=None):
        with self._lock:
            common = {"next_event_id": self.next_id}
            first = snapshot(stored(self.cached[:1]), ends_snapshot=False, **common)
            last = batch(stored(self.cached[1:]), snapshot_part=1, ends_snapshot=True, **common)
            self._queue = deque([first, last])
            self.num_snapshots += 1

    async def get(self):
        while not self._queue:
            await asyncio.sleep(0.001)
        return self._queue.popleft()


@contextmanager
def publishing(feed, url, **settings):
    loop = asyncio.new_event_loop()
    chosen, name = KvCacheSettings(redis=url, **settings), secrets.token_hex(4)
    task = loop.create_task(redis_publisher.publish(feed, chosen, name))
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    thread.start()
    try:
        yield feed
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
        with suppress(asyncio.CancelledError):
            task.result()


def wait_until_read(reader, *caches):
    def read():
        return sorted(letters(reader.index, worker) for worker in reader.index.workers)

    poll_until(reader, lambda: read() == list(caches), f"the reader to hold {caches}")


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(redis_publisher, "_WRITE_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(redis_publisher, "_RETRY_SECONDS", (0.02, 0.02))
    monkeypatch.setattr(redis_publisher, "_WRITE_TIMEOUT_SECONDS", 1)


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server.start()


@pytest.mark.parametrize("place", [0, 1, 2, 3])
def test_a_deleted_entry_is_repaired_while_nothing_else_happens(redis, place):
    with publishing(Feed("ab"), redis.url) as feed, RedisEvents(redis.url) as early:
        for cached in ("ab", "cd"):
            wait_until_read(early, cached)
            feed.replace({"ab": "cd", "cd": "ef"}[cached])
        wait_until_read(early, "ef")
        (key,) = redis.stream_keys()
        assert redis.client.xdel(key, redis.client.xrange(key)[place][0])
        with RedisEvents(redis.url + "?protocol=3") as late:
            wait_until_read(late, "ef")
            feed.replace("gh")
            wait_until_read(late, "gh")
        wait_until_read(early, "gh")


@pytest.mark.parametrize("options", ["decode_responses=True", "db=0&encoding=utf-16&protocol=3"])
def test_a_url_written_for_a_program_that_stores_text(redis, options):
    url = f"{redis.url}?{options}"
    with publishing(Feed("ab"), url) as feed, RedisEvents(url) as reader:
        wait_until_read(reader, "ab")
        feed.replace("cd")
        wait_until_read(reader, "cd")


def test_only_a_workers_consecutive_changes_are_joined():
    a, b, c = (stored(letter, event_id) for event_id, letter in enumerate("abc", 1))
    other, again = batch(a, worker="other"), snapshot(next_event_id=3)
    batches = [batch(a), other, batch(b), again, batch(c)]
    assert redis_publisher._coalesce(batches) == [batch(a, b), other, again, batch(c)]
    assert batches[0] == batch(a)


def test_a_full_stream_is_cut_back_to_a_snapshot(redis):
    with publishing(Feed("ab"), redis.url, redis_stream_bytes=1024, redis_prefix="mine") as feed:
        (key,) = wait_for(redis.stream_keys, "a stream")
        assert key.startswith(b"mine:kv:v1:events:")
        for cached in ["cd", "ef"] * 100:
            feed.replace(cached)
        with RedisEvents(redis.url, "mine") as reader:
            wait_until_read(reader, "ef")

        def num_bytes():
            return sum(len(fields[b"batch"]) for _, fields in redis.client.xrange(key))

        wait_for(lambda: feed.num_snapshots > 1 and num_bytes() <= 1024, "a cut")


def test_a_snapshot_over_the_limit_is_kept_and_not_repeated(redis):
    with (
        publishing(Feed("ab"), redis.url, redis_stream_bytes=1) as feed,
        RedisEvents(redis.url) as reader,
    ):
        wait_until_read(reader, "ab")
        feed.replace("c")
        wait_until_read(reader, "c")
        assert feed.num_snapshots == 1


def test_equal_addresses_do_not_collide_and_the_dead_expire(redis, monkeypatch):
    monkeypatch.setattr(redis_streams, "EXPIRY_SECONDS", 2)
    with publishing(Feed("ab"), redis.url) as feed, RedisEvents(redis.url) as reader:
        with publishing(Feed("xy"), redis.url):
            wait_until_read(reader, "ab", "xy")
        wait_until_read(reader, "ab")
        feed.close()
        wait_until_read(reader)
        wait_for(lambda: not redis.client.keys(), "every key to expire")


def test_it_outlasts_a_redis_that_stops_answering(redis, caplog):
    with publishing(Feed("ab"), redis.url) as feed, RedisEvents(redis.url) as reader:
        wait_until_read(reader, "ab")
        redis.freeze()
        feed.replace("cd")
        wait_for(lambda: "TimeoutError" in caplog.text, "the publisher to give up a write")
        redis.thaw()
        wait_until_read(reader, "cd")


def test_tls(tmp_path):
    with RedisServer(tmp_path, tls=True) as redis:
        redis.start()
        with publishing(Feed("ab"), redis.url), RedisEvents(redis.url) as reader:
            wait_until_read(reader, "ab")
        untrusting = RedisEvents(redis.url.partition("?")[0])
        with untrusting, pytest.raises(OctavoError, match="certificate"):
            untrusting.poll()


def test_a_wrong_password_is_reported_and_not_shown(redis, caplog):
    caplog.set_level(logging.INFO)
    url = redis.url.replace("s3cret", "s3cret-wrong")
    with publishing(Feed("ab"), url) as feed:
        wait_for(lambda: "cannot publish" in caplog.text, "a warning")
    with RedisEvents(url) as reader, pytest.raises(OctavoError, match="password") as refusal:
        reader.poll()
    assert "s3cret" not in caplog.text + str(refusal.value)
    assert feed.num_snapshots == 0


@pytest.mark.parametrize(
    "url",
    [
        "host.invalid:6379",
        "http://host.invalid",
        "redis://",
        f"redis://:{PASSWORD}@host.invalid",
        "redis://user:1#s3cret@host.invalid",
        "redis://:s3cret@host.invalid/first",
        "redis://:s3cret@host.invalid?nonsense=1",
        "redis://:s3cret@host.invalid?db=x",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartupError, match="--redis must be") as refusal:
        open_redis(url)
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))
    with pytest.raises(SettingsError, match="--redis must be"):
        RedisEvents(url)
