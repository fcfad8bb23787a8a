"""KV events as llm-d and Dynamo read them, through real ZeroMQ sockets."""

import asyncio
from array import array

import msgpack
import pytest
import zmq
import zmq.asyncio

from octavo_api.runtime.process import StartupError
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1 import kv_pb2 as pb
from scheduler_service.batching.sequence import Sequence
from scheduler_service.events.feed import EventFeed
from scheduler_service.events.prefix_tree import PrefixTree
from scheduler_service.events.zmq_publisher import publish
from scheduler_service.kv.manager import KvManager

BLOCK, TOPIC = 4, "kv@10.0.0.1@tiny"


class Router:
    """Names each block by all the tokens up to its end, and needs its parent first."""

    def __init__(self):
        self.prefixes = {}

    def take(self, events):
        for kind, *fields in events:
            if kind == "AllBlocksCleared":
                self.prefixes.clear()
            elif kind == "BlockRemoved":
                for block_hash in fields[0]:
                    del self.prefixes[block_hash]
            else:
                (block_hash,), parent, token_ids, size, _, medium, adapter = fields
                assert (kind, size, len(token_ids), medium) == ("BlockStored", BLOCK, BLOCK, "GPU")
                assert 1 << 63 <= block_hash < 1 << 64
                before = self.prefixes[parent] if parent else (adapter,)
                self.prefixes[block_hash] = (*before, *token_ids)
        return set(self.prefixes.values())


def compute(kv, token_ids):
    tokens = array("i", token_ids)
    sequence = Sequence(tokens, len(tokens), len(tokens) + 1)
    kv.start(sequence.blocks, kv.match(sequence.blocks, tokens), tokens, 1)
    kv.publish(sequence.blocks, tokens, len(tokens))
    kv.release(sequence.blocks, tokens, 0)


def test_a_late_reader_learns_what_any_worker_has_and_then_follows_it(tmp_path):
    endpoint = f"ipc://{tmp_path}/events"
    settings = KvCacheSettings(
        kv_event_tokens=True, kv_events_endpoint=endpoint, kv_events_topic=TOPIC
    )
    first, second = (None, *range(4)), (None, *range(8))

    async def run(socket):
        feed, router, numbers = EventFeed(), Router(), []
        caches = {
            it: KvManager(b"r", BLOCK, [pb.CacheGroup(num_blocks=8)], settings) for it in "ab"
        }
        for (worker, kv), length in zip(caches.items(), (10, 6), strict=True):
            feed.open(worker, 1, kv)
            compute(kv, range(length))
        publishing = asyncio.create_task(publish(feed, settings))
        await asyncio.sleep(0.05)
        socket.connect(endpoint)
        socket.subscribe("kv@")

        async def expect(prefixes):
            while True:
                topic, number, payload = await socket.recv_multipart()
                at, events, rank = msgpack.unpackb(payload)
                assert (topic.decode(), len(number), type(at), rank) == (TOPIC, 8, float, 0)
                numbers.append(int.from_bytes(number, "big"))
                if router.take(events) == prefixes:
                    return

        await expect({first, second})
        feed.close("a")
        await expect({first})
        caches["b"].reset()
        feed.flush("b")
        await expect(set())
        assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        publishing.cancel()

    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
        asyncio.run(asyncio.wait_for(run(socket), 30))


def test_a_block_is_announced_only_while_those_before_it_are():
    tree, router = PrefixTree({"digest": "tuned"}), Router()
    created = pb.KvCreated(groups=[pb.CacheGroup()], tokens_per_block=BLOCK)

    def stored(number, parent):
        block = pb.KvBlock(hash=number, parent_hash=parent, adapter_digest="digest")
        block.num_tokens, block.token_ids[:] = BLOCK, number * BLOCK
        return pb.KvEventBatch(events=[pb.KvEvent(stored=pb.KvStored(blocks=[block]))])

    removed = pb.KvEventBatch(events=[pb.KvEvent(removed=pb.KvRemoved(hashes=[b"\1"]))])
    both = {("tuned", 1, 1, 1, 1), ("tuned", 1, 1, 1, 1, 2, 2, 2, 2)}
    batches = [stored(b"\2", b"\1"), stored(b"\1", b""), removed, stored(b"\1", b"")]
    assert not router.take(tree.apply(pb.KvEventBatch(created=created)))
    assert [router.take(tree.apply(batch)) for batch in batches] == [set(), both, set(), both]


@pytest.mark.parametrize(
    ("has_tokens", "problem"), [(False, "needs --kv-event-tokens"), (True, "cannot use")]
)
def test_settings_that_cannot_work_are_refused(has_tokens, problem):
    settings = KvCacheSettings(kv_event_tokens=has_tokens, kv_events_endpoint="5557")
    with pytest.raises(StartupError, match=problem):
        asyncio.run(publish(EventFeed(), settings))
