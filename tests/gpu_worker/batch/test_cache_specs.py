"""Cache groups follow from what each layer declares."""

from types import SimpleNamespace

import pytest
import torch

from gpu_worker.batch.groups import group_layers
from gpu_worker.batch.kv_cache import allocate_group
from gpu_worker.models.base import CacheSpec
from octavo_api.settings.core import WorkerSettings

LOCAL, GLOBAL = CacheSpec(32, 4, 8), CacheSpec(0, 2, 16)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_layers_with_different_head_sizes_get_pools_of_their_own_shapes(kv_dtype):
    spec = SimpleNamespace(layer_caches=(LOCAL, LOCAL, GLOBAL, GLOBAL._replace(head_dim=8), LOCAL))
    plans = group_layers(WorkerSettings(kv_dtype=kv_dtype), spec, 1024, 4)
    pools = [allocate_group(plan, torch.float32, torch.device("cpu")).pool for plan in plans]
    assert [plan.layers for plan in plans] == [(3,), (2,), (0, 1, 4)]
    assert [(pool.shape[3], pool.shape[5]) for pool in pools] == [(2, 8), (2, 16), (4, 8)]
    assert [plan.block_bytes for plan in plans] == [pool.nbytes for pool in pools]
