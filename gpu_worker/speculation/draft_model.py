"""Drafts a chain with a smaller model, which samples with the sequence's own noise.

Its KV lies in a pool of its own, under the block ids of the model's first cache group. It prefills
a sequence only once that is to get drafts, so it costs nothing while none is. Under tensor
parallelism, every rank holds the whole draft model.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.groups import DraftKv, GroupPlan, layers_by_cache
from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.batch.kv_cache import allocate_group
from gpu_worker.batch.rows import Ints, SequenceRows
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.speculation.backlog import DraftBacklog
from gpu_worker.speculation.drafter import DraftContext, Drafter, Method, Wanted, weight_bytes
from gpu_worker.speculation.node_pass import RewoundPass, plain_rows
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import worker_pb2
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from octavo_kernels.sampling import find_thresholds, sample

# The first stage reads this many of the newest tokens: the model's own pick, and the draft before
# it, which was made but never read if all were accepted.
_NUM_REREAD = 2


class ModelDrafter(Drafter):
    def __init__(self, context: DraftContext, spec: ModelSpec, model: Model, depth: int) -> None:
        super().__init__(context)
        self.stages = range(depth)
        self._spec, self._model = spec, model
        limits, first = context.limits, context.groups[0]
        if 0 < first.window_tokens < limits.max_model_len:
            raise StartupError(
                "--speculation draft-model needs a model with a full-attention layer, or a "
                f"--max-model-len within the window of {first.window_tokens}"
            )
        groups = [
            allocate_group(
                GroupPlan(layers, cache, 0, limits.tokens_per_block, 0, len(first.pool)),
                first.dtype,
                first.pool.device,
            )
            for cache, layers in layers_by_cache(spec.layer_caches).items()
        ]
        tables = context.tables.sequences
        block_ids = tables.block_ids[:1].expand(len(groups), -1, -1)
        self._pass = RewoundPass(context, InputBuilder(spec, groups, limits, False), block_ids)
        self._backlog = DraftBacklog(limits, first.is_onboarded)

    def follow(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> None:
        self._backlog.follow(step, rows)

    def prepare(self, wanted: Wanted) -> Ints:
        """Prefill up to a step's worth of the tokens that the sequences have gained."""
        fits = wanted.context_lens + wanted.counts <= self._spec.max_positions
        slots = wanted.slots[fits]
        behind = self._backlog.num_unread(slots)
        owed = np.maximum(behind - _NUM_REREAD, 0)
        room = self._context.limits.max_batch_tokens - (owed.cumsum() - owed)
        taken = np.clip(room, 0, owed).astype(np.int32)
        if (reads := taken > 0).any():
            self._read(slots[reads], behind[reads], taken[reads], wanted.context_lens[fits][reads])
        self._backlog.note_read(slots, taken)
        self._backlog.note_drafted(slots[taken == owed], _NUM_REREAD)
        fits[fits] = taken == owed
        return np.where(fits, wanted.counts, 0).astype(np.int32)

    def stages_for(self, count: int) -> range:
        return range(count)

    def load_stage(self, stage: int, wanted: Wanted, num_rows: int) -> None:
        self._pass.load(wanted, [stage + 1] if stage else [0, 1], num_rows)

    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        context, own_ids = self._context, self._pass.trees.token_ids
        tables = context.tables.sequences
        width = 1 if stage else _NUM_REREAD
        if not stage:
            self._pass.rewind()
            own_ids[slots, 1] = tables.token_ids[slots, tables.num_computed[slots]]
        step = self._clamp(self._pass.bind(len(slots) * width))
        last_tokens = step.inputs.last_tokens[width - 1 :: width]
        step = replace(step, inputs=replace(step.inputs, last_tokens=last_tokens))
        logits = self._model.logits(self._model.forward(step), None)
        picks = sample_drafts(context, logits, slots, stage)
        if stage + 1 < len(self.stages):
            own_ids[slots, stage + 2] = picks

    def warm_up(self) -> None:
        builder = self._pass.builder
        for shape in builder.warm_up_shapes():
            step = self._clamp(builder.bind(shape, self._pass.tables, self._pass.trees))
            self._model.forward(step)

    def _read(self, slots: Ints, behind: Ints, counts: Ints, context_lens: Ints) -> None:
        builder, own = self._pass.builder, self._pass.tables
        index, back = upload(np.stack((slots, behind)), own.num_known.device)
        own.num_computed[index] = self._context.tables.sequences.num_known[index] - back
        rows = plain_rows(slots, counts, context_lens)
        shape, plan = builder.plan(rows)
        builder.write(shape, rows, plan)
        self._model.forward(self._clamp(builder.bind(shape, own, self._pass.trees)))

    def _clamp(self, step: ForwardStep) -> ForwardStep:
        """Keep ids inside the draft model's embedding, which may be smaller than the model's."""
        step.inputs.token_ids.clamp_(max=self._spec.vocab_size - 1)
        return step


def sample_drafts(context: DraftContext, logits: Tensor, slots: Tensor, depth: int) -> Tensor:
    """Extend each chain from its node at `depth`, with the noise that the model will use there."""
    sampling, num_known = context.tables.sampling, context.tables.sequences.num_known
    thresholds = find_thresholds(logits, slots, sampling)
    depths = torch.full_like(slots, depth)
    picks, _ = sample(logits, None, thresholds, slots, num_known, sampling, depths)
    # A padding row's pick is undefined, and goes to the spare slot.
    context.tables.trees.token_ids[slots, depth + 1] = picks
    return picks


def draft_model_method(info: SpeculationInfo, spec: ModelSpec, own: Model, model: Model) -> Method:
    share = weight_bytes(own) / weight_bytes(model)
    return Method(
        info,
        partial(ModelDrafter, spec=spec, model=own, depth=info.max_draft_tokens),
        draft_cost=share,
        catch_up_cost=share,
        kv=DraftKv(num_values=sum(cache.values_per_token for cache in spec.layer_caches)),
    )
