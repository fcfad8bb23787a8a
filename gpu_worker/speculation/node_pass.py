"""Runs a drafter's own attention layers over some nodes of each sequence's tree."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.batch.rows import NO_ADAPTER, HostRows, Ints
from gpu_worker.batch.shapes import StepShape
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.speculation.drafter import DraftContext, Wanted
from octavo_kernels.runtime.tensors import TreeTables


class NodePass:
    """The drafter has a tree of its own, whose nodes take the KV slots of the model's nodes."""

    # The root of the drafter's tree lies this many tokens before the model's.
    _lag = 0

    def __init__(
        self,
        context: DraftContext,
        builder: InputBuilder,
        block_ids: Tensor,
        first_keys: Tensor | None = None,
    ) -> None:
        self.builder = builder
        self.trees = TreeTables(*(table.clone() for table in vars(context.tables.trees).values()))
        tables = context.tables.sequences
        no_offsets = torch.zeros_like(tables.position_offsets)
        self.tables = replace(tables, block_ids=block_ids, position_offsets=no_offsets)
        self._first_keys = first_keys

    def load(self, wanted: Wanted, nodes: list[int], num_rows: int) -> None:
        """Upload a row for each node. One that has no KV slot repeats its sequence's root."""
        own = np.array(nodes, np.int32)
        own = np.where(own <= wanted.counts[:, None] + self._lag, own, 0).ravel()
        slots = wanted.slots.repeat(len(nodes))
        context_lens = wanted.context_lens.repeat(len(nodes)) + own
        rows = plain_rows(slots, np.ones_like(slots), context_lens)
        rows = replace(rows, nodes=own)
        shape = self._shape(num_rows * len(nodes))
        self.builder.write(shape, rows, self.builder.attention.plan(rows, shape.has_trees))

    def bind(self, num_tokens: int) -> ForwardStep:
        return self.builder.bind(self._shape(num_tokens), self.tables, self.trees, self._first_keys)

    def _shape(self, num_tokens: int) -> StepShape:
        capacity = self.builder.attention.capacity(num_tokens, num_tokens, 0, has_cascade=False)
        return self.builder.for_drafts(StepShape(num_tokens, num_tokens, capacity))


class RewoundPass(NodePass):
    """Roots the drafter's tree at the last computed token, so that it can read that one again."""

    _lag = 1

    def __init__(self, context: DraftContext, builder: InputBuilder, block_ids: Tensor) -> None:
        super().__init__(context, builder, block_ids)
        ends = self.tables.num_computed
        self.tables = replace(self.tables, num_known=ends, num_computed=torch.zeros_like(ends))

    def rewind(self) -> None:
        """Move each sequence back to its tree's root, before a step's first pass."""
        torch.sub(self.tables.num_known, 1, out=self.tables.num_computed)


def plain_rows(slots: Ints, query_lens: Ints, context_lens: Ints) -> HostRows:
    adapter_slots = np.full_like(slots, NO_ADAPTER)
    return HostRows(slots, query_lens, context_lens, adapter_slots, np.zeros_like(slots))
