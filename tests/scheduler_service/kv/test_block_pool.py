from unittest.mock import Mock

import pytest

from scheduler_service.kv.block_pool import BlockPool, Retention, Watcher


def make_pool(num_blocks):
    return BlockPool(num_blocks, Mock(Watcher))


def cache(pool, hashes, last_step=0, retentions=None):
    blocks = pool.allocate(len(hashes))
    retentions = retentions or [()] * len(hashes)
    for block, block_hash, retention in zip(blocks, hashes, retentions, strict=True):
        pool.cache(block, block_hash, (b"", b"", b"", ""), Retention(*retention))
    pool.release(blocks, last_step)
    return blocks


def test_empty_blocks_go_first_and_then_the_oldest_prefix_from_its_leaf():
    pool = make_pool(5)
    old, new = cache(pool, [b"a", b"ab"]), cache(pool, [b"x", b"xy"])
    assert pool.allocate(1)[0] not in old + new
    assert pool.num_cached == 4
    assert pool.allocate(4) == [old[1], old[0], new[1], new[0]]
    assert pool.num_cached == 0


def test_leaves_still_go_first_after_draining():
    pool = make_pool(3)
    blocks = cache(pool, [b"a", b"ab", b"abc"], last_step=1)
    pool.finish_step(1)
    assert pool.allocate(3) == blocks[::-1]


def test_a_shared_block_drains_until_the_last_step_of_any_owner():
    pool = make_pool(1)
    blocks = cache(pool, [b"a"], last_step=3)
    pool.share(blocks)
    pool.release(blocks, last_step=1)
    pool.finish_step(2)
    assert (pool.num_free, pool.num_draining) == (0, 1)
    pool.finish_step(3)
    assert (pool.num_free, pool.num_draining) == (1, 0)


def test_the_check_notices_a_leak():
    pool = make_pool(2)
    blocks = pool.allocate(2)
    with pytest.raises(AssertionError, match="owner counts"):
        pool.check(blocks[:1])


def test_a_block_that_is_reused_goes_to_the_back_of_the_eviction_order():
    pool = make_pool(3)
    first, second, third = (cache(pool, [name])[0] for name in (b"a", b"b", b"c"))
    pool.share([second])
    assert pool.num_free == 2
    pool.release([second], last_step=0)
    pool.check([])
    assert pool.allocate(3) == [first, third, second]


def test_the_lowest_priority_goes_first_but_not_before_an_empty_block():
    pool = make_pool(5)
    blocks = [cache(pool, [bytes([p])], retentions=[(p,)])[0] for p in (100, 35, 0, 36)]
    assert pool.allocate(5) == [4, blocks[2], blocks[1], blocks[3], blocks[0]]


def test_a_parent_outlasts_a_child_of_a_higher_priority():
    pool = make_pool(4)
    chain = cache(pool, [b"a", b"ab", b"abc"], retentions=[(10,), (90,), (20,)])
    other = cache(pool, [b"x"])
    assert pool.allocate(4) == [chain[2], *other, chain[1], chain[0]]


@pytest.mark.parametrize(("now", "has_expired"), [(14.9, False), (15, True)])
def test_a_priority_runs_out_so_long_after_its_release(now, has_expired):
    pool = make_pool(2)
    pool.refresh(10)
    brief = cache(pool, [b"a"], retentions=[(90, 5)])
    lasting = cache(pool, [b"x"], retentions=[(50,)])
    pool.refresh(now)
    assert pool.priorities[brief[0]] == (35 if has_expired else 90)
    assert pool.allocate(1) == (brief if has_expired else lasting)


def test_a_use_starts_a_duration_afresh():
    pool = make_pool(1)
    blocks = cache(pool, [b"a"], retentions=[(90, 5)])
    pool.share(blocks)
    pool.refresh(100)
    pool.release(blocks, last_step=0)
    pool.refresh(104)
    assert pool.retention(blocks[0]) == (90, 1)


def test_leaves_still_go_first_after_their_priority_has_run_out():
    pool = make_pool(3)
    blocks = cache(pool, [b"a", b"ab", b"abc"], retentions=[(), (90, 5), (90, 5)])
    pool.refresh(5)
    assert pool.allocate(3) == blocks[::-1]
