"""Host pools that grow on demand."""

import pytest
import torch

from gpu_worker.kv import host_growth, host_pool
from gpu_worker.kv.host_growth import HostGrowth
from gpu_worker.kv.host_pool import growing_host_pools

MIB = 1 << 20


@pytest.fixture
def pools(monkeypatch):
    """Each has slabs of 4 blocks. The first may reach 48 blocks, and the second 16."""
    monkeypatch.setattr(host_pool, "_MAX_COPY_BYTES", MIB)
    monkeypatch.setattr(host_pool, "_GROWING_SLAB_BYTES", 4 * MIB)
    monkeypatch.setattr(host_growth, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(host_growth, "memory_limit", lambda: (1000 * MIB, "machine"))
    monkeypatch.setattr(host_growth, "free_memory", lambda: 1000 * MIB)
    return growing_host_pools([torch.empty(n, MIB, dtype=torch.uint8) for n in (6, 2)], 64 * MIB)


def grow(growth, *wanted):
    growth.request(wanted).result()
    return growth.sizes()


def test_pools_grow_by_slabs_up_to_their_shares_and_keep_their_contents(pools):
    growth = HostGrowth(pools, 64 * MIB, lambda: 0)
    assert growth.sizes() == [0, 0]
    assert grow(growth, 5, 0) == [8, 0]
    pools[0].block(7)[:2] = b"kv"
    assert grow(growth, 1000, 1000) == [48, 16]
    assert pools[0].block(7)[:2] == b"kv"


def test_the_adapter_cache_counts_against_the_same_limit(pools):
    assert grow(HostGrowth(pools, 64 * MIB, lambda: 48 * MIB), 1000, 1000) == [12, 4]


def test_growth_waits_while_the_host_is_short_of_memory(pools, monkeypatch):
    growth = HostGrowth(pools, 64 * MIB, lambda: 0)
    with monkeypatch.context() as short:
        short.setattr(host_growth, "free_memory", lambda: 152 * MIB)
        assert grow(growth, 4, 4) == [0, 0]
    assert grow(growth, 4, 4) == [4, 4]


def test_a_failure_to_pin_leaves_a_smaller_pool(pools, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("cannot allocate memory")

    growth = HostGrowth(pools, 64 * MIB, lambda: 0)
    assert grow(growth, 4, 0) == [4, 0]
    monkeypatch.setattr("mmap.mmap", fail)
    assert grow(growth, 8, 4) == [4, 0]
