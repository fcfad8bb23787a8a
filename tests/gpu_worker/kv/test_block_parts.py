from itertools import product

import numpy as np
import pytest
import torch

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.shard import Shard
from gpu_worker.kv.block_parts import matching_runs, pieces_of

LAYOUTS = [(1, 1), (2, 1), (8, 1), (2, 2), (1, 3)]


@pytest.mark.parametrize(("theirs", "ours"), list(product(LAYOUTS, LAYOUTS)))
def test_each_rank_gets_its_own_layers_and_heads_from_any_other_layout(theirs, ours):
    pool = torch.randint(0, 256, (1, 3, 2, 4, 2, 4), dtype=torch.uint8)
    group = CacheGroup(0, (0, 1, 2), pool, 0, torch.uint8, 0)

    def ranks(tp, pp):
        return [Shard(tp, pp, rank) for rank in range(tp * pp)]

    def part(shard):
        return pool[0, list(shard.layers(3))][:, :, list(shard.share(4))].numpy().reshape(-1)

    sources = ranks(*theirs)
    for shard in ranks(*ours):
        received = np.full(len(part(shard)), -1)
        found = matching_runs(pieces_of(group, shard, 3), [pieces_of(group, s, 3) for s in sources])
        for rank, runs in found.items():
            for own, other, size in runs:
                assert (received[own : own + size] == -1).all()
                received[own : own + size] = part(sources[rank])[other : other + size]
        assert (received == part(shard)).all()
