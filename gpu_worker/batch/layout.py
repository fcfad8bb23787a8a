"""From the whole model's sizes to one rank's. Only arithmetic."""

from dataclasses import replace

from gpu_worker.batch.groups import GroupPlan, Groups
from gpu_worker.distributed.shard import Shard
from gpu_worker.models.base import ModelSpec
from octavo_api.runtime.process import StartupError


def check_split(spec: ModelSpec, shard: Shard) -> None:
    tp, num_layers = shard.tp, spec.num_layers
    if shard.pp > num_layers:
        raise StartupError(f"--pp {shard.pp} exceeds the model's {num_layers} layers")
    for count, what in ((spec.num_heads, "attention heads"), (spec.mlp_size, "MLP channels")):
        if count % tp:
            raise StartupError(f"--tp {tp} does not divide the model's {count} {what}")
    for count in spec.layer_kv_heads:
        if count % tp and tp % count:
            raise StartupError(
                f"--tp {tp} neither divides the model's {count} KV heads nor is a multiple of them"
            )
    if shard.of_rank(tp - 1).vocabulary(spec.vocab_size).start >= spec.vocab_size:
        raise StartupError(f"--tp {tp} leaves a rank none of the {spec.vocab_size} token ids")


def own_spec(spec: ModelSpec, shard: Shard) -> ModelSpec:
    """What the rank's attention sees: its own heads, and its own layers numbered from 0."""
    layers = shard.layers(len(spec.layer_windows))
    return replace(
        spec,
        num_heads=spec.num_heads // shard.tp,
        layer_kv_heads=tuple(len(shard.share(spec.layer_kv_heads[i])) for i in layers),
        layer_windows=tuple(spec.layer_windows[i] for i in layers),
        layer_ropes=tuple(spec.layer_ropes[i] for i in layers),
    )


def own_group(group: GroupPlan, shard: Shard, num_layers: int) -> GroupPlan:
    """Numbered as in `own_spec`. It may have no layers, and it keeps its `block_bytes`."""
    own = shard.layers(num_layers)
    layers = tuple(layer - own.start for layer in group.layers if layer in own)
    return replace(group, layers=layers, num_kv_heads=len(shard.share(group.num_kv_heads)))


def at_most_cost(groups: Groups, shard: Shard, num_layers: int) -> Groups:
    """With each one's `block_bytes` cut to the most that any rank holds of a block."""
    if shard.tp * shard.pp == 1:
        return groups

    def cost(group: GroupPlan, stage: int) -> int:
        own = own_group(group, shard.of_rank(stage * shard.tp), num_layers)
        head_bytes = group.block_bytes // (len(group.layers) * group.num_kv_heads)
        return len(own.layers) * own.num_kv_heads * head_bytes

    return tuple(
        replace(group, block_bytes=max(cost(group, stage) for stage in range(shard.pp)))
        for group in groups
    )
