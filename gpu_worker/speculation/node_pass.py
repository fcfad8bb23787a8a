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
from octavo_kernels.runtime.tensors import SequenceTables, TreeTables


class NodePass:
    """A drafter's tree is rooted at the last computed token, one before the model's root.

    So its node n takes the KV slot of the model's node n - 1, for which there is a block.
    """

    def __init__(
        self, context: DraftContext, builder: InputBuilder, token_ids: Tensor, block_ids: Tensor
    ) -> None:
        self.builder = builder
        self.trees = TreeTables(*(table.clone() for table in vars(context.tables.trees).values()))
        self._num_computed = context.tables.sequences.num_computed
        starts, no_offsets = (torch.zeros_like(self._num_computed) for _ in range(2))
        self.tables = SequenceTables(token_ids, self._num_computed, starts, block_ids, no_offsets)

    def load(self, wanted: Wanted, nodes: list[int], num_rows: int) -> None:
        """Upload a row for each node. One that has no KV slot repeats its sequence's root."""
        own = np.array(nodes, np.int32)
        own = np.where(own <= wanted.counts[:, None] + 1, own, 0).ravel()
        slots = wanted.slots.repeat(len(nodes))
        context_lens = wanted.context_lens.repeat(len(nodes)) + own
        rows = plain_rows(slots, np.ones_like(slots), context_lens)
        rows = replace(rows, nodes=own)
        shape = self._shape(num_rows * len(nodes))
        self.builder.write(shape, rows, self.builder.attention.plan(rows, shape.has_trees))

    def rewind(self) -> None:
        """Move each sequence back to its tree's root, before a step's first pass."""
        torch.sub(self._num_computed, 1, out=self.tables.num_computed)

    def bind(self, num_tokens: int) -> ForwardStep:
        return self.builder.bind(self._shape(num_tokens), self.tables, self.trees)

    def _shape(self, num_tokens: int) -> StepShape:
        capacity = self.builder.attention.capacity(num_tokens, num_tokens, 0, has_cascade=False)
        return self.builder.for_drafts(StepShape(num_tokens, num_tokens, capacity))


def plain_rows(slots: Ints, query_lens: Ints, context_lens: Ints) -> HostRows:
    adapter_slots = np.full_like(slots, NO_ADAPTER)
    return HostRows(slots, query_lens, context_lens, adapter_slots, np.zeros_like(slots))
