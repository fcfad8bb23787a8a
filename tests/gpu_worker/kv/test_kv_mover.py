"""The host pools and the copies."""

import numpy as np
import pytest
import torch

from gpu_worker.kv import host_pool
from gpu_worker.kv.host_pool import HostPool, allocate_host_pools
from gpu_worker.kv.mover import Mover
from octavo_api.v1.worker_pb2 import Transfer
from octavo_api.wire.columns import pack_ints

# A worker never frees its pools. Freed while pinned, their addresses could not be pinned again.
KEPT = []


def start_mover(device_pool, num_host_blocks):
    KEPT.append(HostPool(device_pool, num_host_blocks))
    return Mover(KEPT[-1:])


def move(mover, block_ids, host_block_ids, is_offload):
    ids = {"block_ids": pack_ints(block_ids), "host_block_ids": pack_ints(host_block_ids)}
    return mover.start(Transfer(is_offload=is_offload, **ids))


def test_groups_get_host_bytes_in_proportion():
    pools = allocate_host_pools([torch.empty(10, 6), torch.empty(20, 1)], 1000)
    assert [(pool.num_blocks, pool.block_bytes) for pool in pools] == [(31, 24), (62, 4)]


def test_a_run_is_one_copy_in_whatever_order():
    pool = HostPool(torch.empty(16, 1), 16)
    copies = pool.copies(np.array([7, 6, 5, 8, 1, 2]), np.array([4, 3, 2, 9, 10, 11]), False)
    assert [num_bytes // 4 for _, _, num_bytes in copies] == [2, 3, 1]


@pytest.mark.parametrize("copy_bytes", [3 * 4096, 3000])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_transfers_act_as_block_copies_in_order(monkeypatch, device, copy_bytes):
    monkeypatch.setattr(host_pool, "_MAX_COPY_BYTES", copy_bytes)
    monkeypatch.setattr(host_pool, "_MAX_SLAB_BYTES", 4 * host_pool._MAX_COPY_BYTES)
    random = np.random.default_rng(0)
    on_device, on_host = random.integers(256, size=(40, 4096), dtype=np.uint8), np.zeros((50, 4096))
    mover = start_mover(torch.tensor(on_device, device=device), 50)
    (pool,) = mover.pools
    for _ in range(200):
        count, is_offload = int(random.integers(30)), bool(random.integers(2))
        ids = [random.integers(size - count) + np.arange(count) for size in (40, 50)]
        if random.integers(2):
            ids = [random.integers(size, size=count) for size in (40, 50)]
        move(mover, *ids, is_offload)
        for block_id, host_id in zip(*ids, strict=True):
            if is_offload:
                on_host[host_id] = on_device[block_id]
            else:
                on_device[block_id] = on_host[host_id]
    mover.reset()
    assert (pool.device_pool.cpu().numpy() == on_device).all()
    assert (np.array([pool.block(i) for i in range(50)]) == on_host).all()


@pytest.mark.gpu
def test_scattered_large_blocks_come_back_while_python_is_busy():
    """With -s it prints the rate, to set beside `python -m octavo.bench.copy_rate cuda`."""
    blocks = torch.randint(256, (600, 2 << 20), dtype=torch.uint8, device="cuda:0")
    expected = blocks[:256].cpu()
    mover, random = start_mover(blocks, 600), np.random.default_rng(0)
    block_ids, host_ids = random.permutation(600)[:256], random.permutation(600)[:256]
    move(mover, range(256), host_ids, True)
    job = move(mover, block_ids, host_ids, False)
    while not job.done():
        pass
    print(f"onboarded at {expected.nbytes / job.result() / 1e9:.1f} GB/s")
    assert torch.equal(blocks[block_ids.tolist()].cpu(), expected)
