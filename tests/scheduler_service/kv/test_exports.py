import time
from array import array

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from scheduler_service.batching.sequence import Sequence
from scheduler_service.engine.exports import Exports
from scheduler_service.kv.manager import KvManager

BLOCK, HOST_BLOCKS, HOLD_SECONDS = 4, 8, 1000


def computed(num_blocks, transport=""):
    """A worker that has just computed a prompt."""
    group = CacheGroup(num_blocks=16, num_host_blocks=HOST_BLOCKS)
    kv = KvManager(b"root", BLOCK, [group], KvCacheSettings())
    tokens = array("i", range(num_blocks * BLOCK + 1))
    sequence = Sequence(tokens, len(tokens), len(tokens) + 1)
    kv.start(sequence.blocks, kv.match(sequence.blocks, tokens), tokens, 1)
    kv.publish(sequence.blocks, tokens, len(tokens))
    return kv, Exports("worker", 1, transport, kv, HOLD_SECONDS, lambda: None), sequence


def test_unclaimed_blocks_expire_but_not_under_a_reader():
    kv, exports, sequence = computed(3)
    host, claim = kv.groups[0].host, exports.hold(sequence)
    kv.refresh(time.monotonic())
    assert exports.has("", claim.hold_id)
    assert host.num_free == HOST_BLOCKS - 3
    with exports.lend(sequence.blocks.hashes, False) as loan:
        (lent,) = loan.blocks
        kv.refresh(time.monotonic() + HOLD_SECONDS)
        assert not exports.has("", claim.hold_id)
        host.check(lent.values())
        assert len(lent) == 3
    claim.release()
    host.check([])


def test_a_prompt_too_large_to_hold_is_lent_as_far_as_it_fits():
    kv, exports, sequence = computed(HOST_BLOCKS + 2)
    assert exports.hold(sequence).hold_id == 0
    with exports.lend(sequence.blocks.hashes, False) as loan:
        (lent,) = loan.blocks
        assert list(lent) == sequence.blocks.hashes[:HOST_BLOCKS]
    kv.groups[0].host.check([])


def test_a_brief_hold_keeps_blocks_on_the_device_and_copies_none_to_the_host():
    kv, exports, sequence = computed(3, "nixl")
    claim = exports.hold(sequence, is_brief=True)
    kv.release(sequence.blocks, sequence.token_ids, 0)
    assert (kv.pools[0].num_free, kv.transfers.last_number) == (16 - 3, 0)
    claim.release()
    kv.check([])
    assert kv.pools[0].num_free == 16
