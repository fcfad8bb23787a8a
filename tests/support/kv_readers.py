"""Reading a server's KV events from a test."""

import threading
from contextlib import closing, suppress

from octavo import Client, KvIndex, OctavoError
from tests.support.redis import poll_until


def fresh_snapshot(address):
    """The cache of the server's one worker."""
    index = KvIndex()
    with Client(address) as client, closing(client.kv_events()) as batches:
        while not index.workers:
            index.apply(next(batches))
    (cache,) = index.workers.values()
    return cache


def is_exact(index, address):
    return list(index.workers.values()) == [fresh_snapshot(address)]


def wait_until_exact(reader, address):
    poll_until(reader, lambda: is_exact(reader.index, address), "Redis to have the exact state")


class Watcher:
    """Follows the RPC on a thread."""

    def __init__(self, address):
        self.index, self.batches = KvIndex(), []
        self._client = Client(address)
        stream = self._client.kv_events()
        self._take(next(stream))
        self._thread = threading.Thread(target=self._follow, args=[stream])
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.close()
        self._thread.join()

    def _take(self, batch):
        self.batches.append(batch)
        self.index.apply(batch)

    def _follow(self, stream):
        with suppress(OctavoError):
            for batch in stream:
                self._take(batch)
