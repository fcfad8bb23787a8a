"""Chooses a runner's collaborators from the parts of its model and the layout of its ranks."""

import torch
from torch import Tensor

from gpu_worker.batch.groups import GroupPlan
from gpu_worker.batch.kv_cache import CacheGroup, allocate_group
from gpu_worker.batch.layout import own_group
from gpu_worker.batch.lent_pages import allocate_shared
from gpu_worker.batch.limits import Limits
from gpu_worker.distributed.world import World
from gpu_worker.lora.step import LoraStep
from gpu_worker.lora.targets import Targets
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.encoders import EncoderSpec, WithEncoder
from gpu_worker.runner.collectives import Collectives, PipelineParallel, TensorParallel
from gpu_worker.runner.model_states.base import ModelState
from gpu_worker.runner.model_states.encoder import CrossAttentionState, EncoderState
from gpu_worker.runner.model_states.encoder_pass import EncoderPass
from gpu_worker.runner.model_states.plain import PlainState
from gpu_worker.runner.model_states.pooling import PoolingState
from gpu_worker.runner.model_states.recurrent import RecurrentState
from gpu_worker.runner.model_states.vision import VisionState
from gpu_worker.runner.runner import Runner
from gpu_worker.sampling.processors import Processors
from gpu_worker.speculation.drafter import Method


def build_runner(
    spec: ModelSpec,
    model: Model,
    speculation: Method,
    processors: Processors,
    dtype: torch.dtype,
    world: World,
    limits: Limits,
) -> Runner:
    """Allocate this rank's pools and make its runner. `spec` and `limits` cover all ranks."""
    shard, device = world.shard, world.device

    def allocate(plan: GroupPlan, memory: Tensor | None = None) -> CacheGroup:
        own = own_group(plan, shard, len(spec.layer_windows))
        return allocate_group(own, dtype, device, memory)

    kv_memory, adapter_memory = allocate_shared(limits, device)
    groups = [allocate(limits.groups[0], kv_memory), *map(allocate, limits.groups[1:])]
    cross_group = allocate(limits.cross) if limits.cross else None
    lora = (
        LoraStep(Targets(model), limits, dtype, device, adapter_memory) if limits.adapters else None
    )
    own_spec = spec.share_of(shard)
    states = _model_states(own_spec, model, limits, cross_group, lora, dtype, device)
    collectives = Collectives()
    if shard.pp > 1:
        collectives = PipelineParallel(world, limits.max_batch_tokens, spec.hidden_size, dtype)
    elif shard.is_split:
        collectives = TensorParallel(world)
    return Runner(
        own_spec, model, limits, groups, lora, states, collectives, speculation, processors
    )


def _model_states(
    spec: ModelSpec,
    model: Model,
    limits: Limits,
    cross_group: CacheGroup | None,
    lora: LoraStep | None,
    dtype: torch.dtype,
    device: torch.device,
) -> list[ModelState]:
    states: list[ModelState] = []
    head_of = lora.saved_classifiers.weights if lora else None
    if spec.has_decoder:
        states.append(PlainState(spec.vocab_size, limits, dtype, device))
    if spec.has_decoder and model.pooler:
        states.append(PoolingState(model.pooler, head_of, limits, spec.hidden_size, dtype, device))
    if spec.vision:
        states.append(VisionState(spec, model.vision_encoder, limits, dtype, device))
    if spec.states:
        states.append(RecurrentState(spec.states, limits, dtype, device, spec.max_drafts))
    if isinstance(spec, EncoderSpec):
        assert isinstance(model, WithEncoder)
        cross_pool = cross_group.pool if cross_group else None
        encoder = EncoderPass(spec, model, limits, cross_pool, lora, dtype, device)
        states.append(EncoderState(spec, limits, encoder, head_of))
    if cross_group:
        states.append(CrossAttentionState(limits, cross_group))
    return states
