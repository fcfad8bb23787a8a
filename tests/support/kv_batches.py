"""Hand-made KV event batches. A block's hash is one letter."""

from octavo_api.v1 import kv_pb2 as pb


def stored(letters, event_id=0, group=0):
    blocks = [pb.KvBlock(hash=letter.encode(), num_tokens=4, priority=35) for letter in letters]
    return pb.KvEvent(event_id=event_id, group=group, stored=pb.KvStored(blocks=blocks))


def removed(letters, event_id):
    return pb.KvEvent(event_id=event_id, removed={"hashes": [each.encode() for each in letters]})


def batch(*events, **fields):
    next_id = events[-1].event_id + 1 if events else 1
    defaults = {"format_version": 1, "worker": "w", "epoch": 5, "next_event_id": next_id}
    return pb.KvEventBatch(events=events, **defaults | fields)


def snapshot(*events, groups=({},), **fields):
    created = pb.KvCreated(groups=groups, tokens_per_block=4)
    return batch(*events, created=created, snapshot_part=0, **{"ends_snapshot": True} | fields)


def letters(index, worker="w"):
    cache = index.workers.get(worker)
    return cache and "".join(sorted(block_hash.decode() for _, block_hash in cache.blocks))
