import pytest

from scheduler_service.kv.block_pool import BlockPool
from scheduler_service.kv.manager import KvManager, SequenceBlocks


def cache(pool, hashes, last_step=0):
    blocks = pool.allocate(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks, last_step)
    return blocks


def test_empty_blocks_go_first_and_then_the_oldest_prefix_from_its_leaf():
    pool = BlockPool(5)
    old, new = cache(pool, [b"a", b"ab"]), cache(pool, [b"x", b"xy"])
    assert pool.allocate(1)[0] not in old + new
    assert pool.num_cached == 4
    assert pool.allocate(4) == [old[1], old[0], new[1], new[0]]
    assert pool.num_cached == 0


def test_leaves_still_go_first_after_draining():
    pool = BlockPool(3)
    blocks = cache(pool, [b"a", b"ab", b"abc"], last_step=1)
    pool.finish_step(1)
    assert pool.allocate(3) == blocks[::-1]


def test_a_shared_block_drains_until_the_last_step_of_any_owner():
    pool = BlockPool(1)
    blocks = cache(pool, [b"a"], last_step=3)
    pool.share(blocks)
    pool.release(blocks, last_step=1)
    pool.finish_step(2)
    assert (pool.num_free, pool.num_draining) == (0, 1)
    pool.finish_step(3)
    assert (pool.num_free, pool.num_draining) == (1, 0)


def test_a_second_copy_of_a_cached_block_is_not_kept():
    pool = BlockPool(2)
    first, second = cache(pool, [b"a"]), cache(pool, [b"a"])
    assert pool.allocate(1) == second
    assert pool.match([b"a"]) == first


def test_a_match_ends_at_the_first_missing_block():
    pool = BlockPool(2)
    blocks = cache(pool, [b"a", b"abc"])
    assert pool.match([b"a", b"ab", b"abc"]) == blocks[:1]


def test_the_check_notices_a_leak():
    pool = BlockPool(2)
    blocks = pool.allocate(2)
    with pytest.raises(AssertionError, match="owner counts"):
        pool.check(blocks[:1])


def test_a_prefix_counts_only_as_far_as_every_group_has_it():
    kv, token_ids = KvManager(b"root", 2, [8, 4]), list(range(7))
    blocks = SequenceBlocks()
    kv.start(blocks, kv.match(blocks, token_ids), len(token_ids))
    kv.publish(blocks, token_ids, len(token_ids))
    kv.release(blocks, last_step=0)
    assert kv.match(SequenceBlocks(), token_ids).num_tokens == 6
    kv.grow(SequenceBlocks(tables=[[], []]), 2)
    assert [pool.num_cached for pool in kv.pools] == [3, 2]
    assert kv.match(SequenceBlocks(), token_ids).num_tokens == 4


def test_a_block_that_is_reused_goes_to_the_back_of_the_eviction_order():
    pool = BlockPool(3)
    first, second, third = (cache(pool, [name])[0] for name in (b"a", b"b", b"c"))
    pool.share([second])
    assert pool.num_free_among([first, second, third]) == pool.num_free == 2
    pool.release([second], last_step=0)
    pool.check([])
    assert pool.allocate(3) == [first, third, second]
