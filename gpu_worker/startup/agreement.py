"""Exchanges what the ranks must agree on before they can serve as one worker."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict

from gpu_worker.distributed.world import World
from gpu_worker.loading.config import Config
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import executor_pb2, worker_pb2

# These may differ between machines.
_LOCAL_SETTINGS = ("device", "device_ids")


def require_same_model(
    world: World, settings: WorkerSettings, config: Config, info: worker_pb2.GetInfoResponse
) -> None:
    """Refuse to start if the ranks differ, as torchrun's separate command lines allow."""
    if world.place.size == 1:
        return
    values = {k: v for k, v in asdict(settings).items() if k not in _LOCAL_SETTINGS}
    facts = {"--" + name.replace("_", "-"): value for name, value in values.items()}
    config_bytes = json.dumps(config.values, sort_keys=True).encode()
    facts["config.json's digest"] = hashlib.sha256(config_bytes).hexdigest()[:16]
    # Steps are tiled by the card's size, and a stage's ranks must pad theirs alike.
    facts["the model of card"] = info.device_name
    world.require_same(facts)


def all_modules(
    world: World, own: Sequence[worker_pb2.AdapterModule]
) -> list[worker_pb2.AdapterModule]:
    """Gather every stage's adapter modules, in the model's order."""
    parts = world.gather(worker_pb2.AdapterCapacity(modules=own).SerializeToString())
    by_stage = map(worker_pb2.AdapterCapacity.FromString, reversed(parts[:: world.shard.tp]))
    return [module for stage in by_stage for module in stage.modules]


def unused_by_all(world: World, unused: Sequence[str]) -> list[str]:
    return sorted(set(unused).intersection(*world.gather_json(unused)))


def describe_world(world: World) -> executor_pb2.WorldConfig:
    """Describe the layout of the ranks. This returns once every rank has called it."""
    indices = world.gather_json(world.device.index)
    return executor_pb2.WorldConfig(
        tensor_parallelism=world.shard.tp,
        pipeline_parallelism=world.shard.pp,
        device_ids=indices if world.device.type == "cuda" else [],
    )
