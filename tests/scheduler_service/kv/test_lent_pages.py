"""Adapter pages that hold KV until an adapter needs them, on the real planner."""

from random import Random

import pytest

from octavo_api.v1 import worker_pb2
from scheduler_service.kv.lent_pages import LentPages
from scheduler_service.peft.cache import cache as adapter_cache
from scheduler_service.peft.cache.cache import AdapterCache
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.peft.cache_simulation import make_adapter

BLOCK, OWN_BLOCKS, NUM_PAGES = 4, 8, 6


def lending_simulation(page_bytes, block_bytes=10, seed=0):
    """Every page is lent, and each step is checked for blocks that overlap an adapter."""
    cache = AdapterCache(20, NUM_PAGES, NUM_PAGES)
    num_blocks = OWN_BLOCKS + NUM_PAGES * page_bytes // block_bytes
    simulation = Simulation(
        group_sizes=[num_blocks], tokens_per_block=BLOCK, cache=cache, seed=seed
    )
    layout = worker_pb2.LentPages(
        num_pages=NUM_PAGES, page_bytes=page_bytes, first_block=OWN_BLOCKS, block_bytes=block_bytes
    )
    cache.lend(LentPages(simulation.kv.groups[0], layout))
    plan, pool = simulation.planner.plan, simulation.kv.pools[0]

    def checked_plan():
        step = plan()
        pages = (page for it in cache.device.residents.values() for page in it.pages)
        places = (at for page in pages for at in range(page * page_bytes, (page + 1) * page_bytes))
        for block in {OWN_BLOCKS + at // block_bytes for at in places} & {*range(num_blocks)}:
            assert pool.is_free(block) and not pool.index.hashes[block]
        cache.device.check()
        return step

    simulation.planner.plan = checked_plan
    return simulation


def test_unused_pages_hold_kv():
    simulation = lending_simulation(page_bytes=20)
    requests = [simulation.add([i + 1] * 20, 4) for i in range(3)]
    simulation.finish()
    assert simulation.kv.pools[0].num_cached > OWN_BLOCKS
    assert len(simulation.steps[0].scheduled_tokens) == len(requests)


@pytest.mark.parametrize("page_bytes", [7, 10, 33])
@pytest.mark.parametrize("seed", range(4))
def test_adapters_get_their_pages_back_from_a_busy_pool(page_bytes, seed):
    random, simulation = Random(seed), lending_simulation(page_bytes, seed=seed)
    adapters = [make_adapter(name, size) for name, size in zip("abc", (1, 3, 6), strict=True)]
    for adapter in [None] * 6 + [*adapters, None] * 3:
        prompt = random.choices(range(1, 8), k=random.randint(5, 20))
        simulation.add(prompt, random.randint(1, 9), adapter=adapter)
    simulation.finish()
    assert not simulation.live
    assert simulation.kv.pools[0].num_blocks == OWN_BLOCKS


@pytest.mark.parametrize("page_bytes", [7, 10, 33])
def test_the_pages_of_a_stale_adapter_hold_kv_again(page_bytes, monkeypatch):
    monkeypatch.setattr(adapter_cache, "STALE_STEPS", 8)
    monkeypatch.setattr(adapter_cache, "_STEPS_BETWEEN_SWEEPS", 2)
    simulation = lending_simulation(page_bytes)
    pool, rare, busy = simulation.kv.pools[0], make_adapter("rare", 4), make_adapter("busy", 2)
    num_blocks = pool.num_blocks
    for _ in range(2):
        simulation.add([1, 2], 2, adapter=rare)
        simulation.add([1, 2], 2, adapter=busy)
        simulation.finish()
        assert pool.num_blocks == OWN_BLOCKS
        simulation.add([3, 4], 20, adapter=busy)
        simulation.finish()
        assert OWN_BLOCKS < pool.num_blocks < num_blocks
        simulation.add([5, 6], 20)
        simulation.finish()
        assert pool.num_blocks == num_blocks


def test_a_pin_on_lent_blocks_does_not_keep_an_adapter_out_for_ever():
    simulation = lending_simulation(page_bytes=40)
    pool = simulation.kv.pools[0]
    blocks = pool.allocate(pool.num_blocks)
    assert simulation.kv.pins.add("", [blocks[-2:]], 1e9)
    pool.release(blocks, 0)
    simulation.add([1, 2], 2, adapter=make_adapter("a", NUM_PAGES))
    simulation.finish()
    assert not simulation.live and not simulation.kv.pins
