"""Returns a causal model's embeddings and scores, from the step that ends each prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.errors import require
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.pooling import HeadWeights, Pooler, finish_pooling, pool_chunk
from gpu_worker.runner.model_states.base import ModelState, Prepared
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2


class PoolingState(ModelState):
    """A sequence that is pooled is an ordinary prefill, whose one sampled token nobody reads."""

    def __init__(
        self,
        pooler: Pooler,
        head_of: Callable[[int], HeadWeights] | None,
        limits: Limits,
        hidden_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`head_of` gives the classification head of the adapter in a slot."""
        self._pooler, self._plan, self._head_of = pooler, pooler.plan, head_of
        # A model that also generates keeps its hidden states only in the steps that pool, so
        # that its CUDA graphs have no copy in them.
        self._always_keeps = self._plan.config.is_pooling_only
        num_scored = limits.max_scored_tokens * self._plan.config.reads_every_token
        shape = (limits.max_step_picks + num_scored, hidden_size)
        self._hidden = torch.empty(shape, dtype=dtype, device=device)
        # By slot, these are the totals for each mode of a prompt's chunks so far.
        self._totals: dict[int, list[Tensor]] = {}

    def check(self, step: worker_pb2.StepRequest, batch: PersistentBatch) -> None:
        for sequence in step.new_sequences:
            if sequence.options.returns_embedding:
                require(bool(self._plan.modes), "the model gives no embeddings")

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        if self._always_keeps or not rows.with_options:
            return Prepared(rows)
        asked = (row.options.asked for row in rows.prefills_with_options)
        needs_hidden = any(it.returns_embedding or it.returns_scores for it in asked)
        return Prepared(rows, self._keeping_hidden if needs_hidden else None)

    def bind(self, step: ForwardStep) -> ForwardStep:
        return self._keeping_hidden(step) if self._always_keeps else step

    def add_outputs(self, rows: HostRows, logits: Tensor, outputs: StepOutputs) -> None:
        ended = [row for row in rows.prefills_with_options if row.yields]
        if self._plan.config.reads_every_token:
            self._embed_every_token(rows, outputs)
        elif own := [row.row for row in ended if row.options.asked.returns_embedding]:
            last = self._select(self._hidden, own)
            outputs.add_encoded("embedding", own, self._pooler.embed(lambda _: last))
        if own := [row.row for row in ended if row.options.asked.returns_label_score]:
            first, *others = (logits[:, it] for it in self._plan.label_token_ids)
            scores = self._select(first, own) - sum(self._select(it, own) for it in others)
            outputs.add_encoded("scores", own, scores[:, None])
        if own := [row.row for row in ended if row.options.asked.returns_scores]:
            last, slots = self._select(self._hidden, own), rows.adapter_slots[own].tolist()
            for places, scores in self._pooler.classify(
                last, dict(enumerate(slots)), self._head_of
            ):
                outputs.add_encoded("scores", [own[it] for it in places], scores)

    def _keeping_hidden(self, step: ForwardStep) -> ForwardStep:
        return replace(step, kept_hidden=self._hidden)

    def _embed_every_token(self, rows: HostRows, outputs: StepOutputs) -> None:
        """Such a prompt is scored, so its tokens' hidden states follow those of the rows."""
        start = len(rows.slots)
        for row in rows.scored:
            end = start + len(row.prompt_part)
            if row.options.asked.returns_embedding:
                self._add_chunk(row, self._hidden[start:end], outputs)
            start = end

    def _add_chunk(self, row: OptionRow, hidden: Tensor, outputs: StepOutputs) -> None:
        modes, slot = self._plan.modes, row.options.slot
        before: Sequence[Tensor | None] = (
            self._totals.pop(slot) if row.start else [None] * len(modes)
        )
        totals = [pool_chunk(*it, hidden, row.start) for it in zip(modes, before, strict=True)]
        if not row.yields:
            self._totals[slot] = totals
            return
        embedding = self._pooler.embed(
            lambda mode: finish_pooling(mode, totals[modes.index(mode)][None], row.end)
        )
        outputs.add_encoded("embedding", [row.row], embedding)

    def _select(self, values: Tensor, rows: list[int]) -> Tensor:
        return values.index_select(0, upload(np.array(rows, np.int64), values.device)).float()
