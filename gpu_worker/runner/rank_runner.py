"""The runner of one rank among several. Each is given the same steps."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.layout import own_group, own_spec
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.transfer import upload
from gpu_worker.distributed.world import World
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.runner.runner import Replays, Runner
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.prompts import PromptWork
from gpu_worker.sampling.results import LaunchedStep
from gpu_worker.speculation.drafter import Method
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints

# The column of an outcome that holds the picks.
_TOKEN_IDS = 2


class RankRunner(Runner):
    """Only rank 0 samples. The others learn its picks from it, or with stages from a later step.

    Whatever passes between stages, and the picks, go outside graphs and without padding. So only
    the ranks of one stage must pad alike, which they do from equal limits and equal cards.
    """

    def __init__(
        self,
        spec: ModelSpec,
        model: Model,
        method: Method,
        limits: Limits,
        processors: Processors,
        dtype: torch.dtype,
        world: World,
    ) -> None:
        self._world, self._shard = world, world.shard
        self._whole_plans, num_layers = limits.groups, len(spec.layer_windows)
        groups = tuple(own_group(it, world.shard, num_layers) for it in limits.groups)
        own, limits = own_spec(spec, world.shard), replace(limits, groups=groups)
        super().__init__(own, model, method, limits, processors, dtype, world.device)
        # What a stage receives, and then what it sends.
        num_tokens = limits.max_batch_tokens if world.shard.pp > 1 else 0
        self._hidden = self._logits.new_zeros(num_tokens, spec.hidden_size)
        self._newest_token_ids = b""

    def whole_groups(self) -> list[CacheGroup]:
        groups = []
        for group, plan in zip(self.groups, self._whole_plans, strict=True):
            heads = (plan.kv_factor, plan.num_kv_heads)
            shape = (plan.num_blocks, len(plan.layers), *heads, *group.pool.shape[4:])
            pool = group.pool.new_empty(shape, device="meta")
            groups.append(replace(group, layers=plan.layers, pool=pool))
        return groups

    def launch(self, step: worker_pb2.StepRequest) -> LaunchedStep:
        self._newest_token_ids = step.newest_token_ids
        return super().launch(step)

    def _run(self, rows: HostRows, outputs: StepOutputs | None, has_drafts: bool) -> Tensor:
        shard = self._shard
        if shard.rank == 0:
            outcome = super()._run(rows, outputs, has_drafts)
            self._share_picks(outcome[: len(rows.slots), _TOKEN_IDS].clone())
            return outcome
        if shard.is_first and self._newest_token_ids:
            self._write_newest_tokens(rows)
        exact, shape, prompts, replay = self._write(rows)
        if replay:
            replay[shape]()
        else:
            self._forward(exact, prompts)
        if not shard.is_last:
            dist.send(self._hidden[: exact.tokens], shard.rank - shard.tp, self._world.pipeline)
        token_ids = torch.zeros(exact.rows, dtype=torch.int32, device=self._device)
        return self._sampler.adopt(self._share_picks(token_ids))

    def _share_picks(self, token_ids: Tensor) -> Tensor:
        """With stages, only the first reads tokens, and it cannot wait for them."""
        if self._shard.pp == 1:
            dist.broadcast(token_ids, 0, self._shard.peers)
        return token_ids

    def _write_newest_tokens(self, rows: HostRows) -> None:
        token_ids = unpack_ints(self._newest_token_ids)
        columns = (rows.slots, rows.context_lens - rows.query_lens, token_ids)
        edits = np.stack(columns, axis=1, dtype=np.int64)[token_ids >= 0]
        slots, places, values = upload(edits, self._device).unbind(1)
        self._tables.sequences.token_ids[slots, places] = values.int()

    def _write(self, rows: HostRows) -> tuple[StepShape, StepShape, PromptWork | None, Replays]:
        exact, shape, prompts, replay = super()._write(rows)
        shard = self._shard
        if not shard.is_first:
            # Padding would otherwise go round the layers step after step, and overflow.
            self._hidden[exact.tokens : shape.tokens].zero_()
            dist.recv(self._hidden[: exact.tokens], shard.rank + shard.tp, self._world.pipeline)
        return exact, shape, prompts, replay

    def _bind(self, shape: StepShape, prompts: PromptWork | None) -> ForwardStep:
        step = super()._bind(shape, prompts)
        if self._shard.is_first:
            return step
        return replace(step, stage_input=self._hidden[: shape.tokens])

    def _forward(self, shape: StepShape, prompts: PromptWork | None = None) -> Tensor:
        if self._shard.is_last:
            return super()._forward(shape, prompts)
        self._hidden[: shape.tokens].copy_(self._model.forward(self._bind(shape, prompts)))
        return self._logits[:0]
