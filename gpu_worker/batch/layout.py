"""Works out what one rank holds of the whole model's cache groups."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_worker.batch.groups import GroupPlan, Groups
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.shard import Shard
from gpu_worker.models.base import StateShape


def own_group(group: GroupPlan, shard: Shard, num_layers: int) -> GroupPlan:
    """Cut a group down to the rank's KV heads and layers, which may be none.

    `num_layers` counts the whole model's attention layers, and the rank numbers its own from 0.
    A drafter's layer comes after them all, on the last stage. `block_bytes` stays as it was.
    """
    own = shard.layers(num_layers)
    layers = tuple(
        layer - own.start
        for layer in group.layers
        if layer in own or (layer >= num_layers and shard.is_last)
    )
    cache = group.cache._replace(num_kv_heads=len(shard.share(group.cache.num_kv_heads)))
    return replace(group, layers=layers, cache=cache)


def at_most_cost(groups: Groups, shard: Shard, num_layers: int) -> Groups:
    """Lower each group's `block_bytes` to the most that any one rank holds of a block."""

    def cost(group: GroupPlan, stage: int) -> int:
        if not group.layers:
            return group.block_bytes
        own = own_group(group, shard.of_rank(stage * shard.tp), num_layers)
        model_bytes = group.block_bytes - group.draft_model_bytes
        head_bytes = model_bytes // (len(group.layers) * group.cache.num_kv_heads)
        # Every rank holds the whole of a draft model.
        return len(own.layers) * own.cache.num_kv_heads * head_bytes + group.draft_model_bytes

    return tuple(
        replace(group, block_bytes=max(cost(group, stage) for stage in range(shard.pp)))
        for group in groups
    )


def whole_group(group: CacheGroup, plan: GroupPlan) -> CacheGroup:
    """Describe a rank's group as a worker of one rank would hold it. Only shapes are valid."""
    heads = (plan.cache.kv_factor, plan.cache.num_kv_heads)
    shape = (plan.num_blocks, len(plan.layers), *heads, *group.pool.shape[4:])
    if shape == group.pool.shape:
        return replace(group, layers=plan.layers)
    return replace(group, layers=plan.layers, pool=group.pool.new_empty(shape, device="meta"))


def whole_snapshots(group: CacheGroup, own_states: Sequence[StateShape], tp: int) -> CacheGroup:
    """Do as `whole_group` does, for a rank's group of state snapshots."""
    states = tuple(it.joined(tp) for it in own_states)
    shape = (len(group.pool), sum(it.num_bytes(group.dtype) for it in states))
    pool = group.pool if tp == 1 else group.pool.new_empty(shape, device="meta")
    return replace(group, pool=pool, states=states)
