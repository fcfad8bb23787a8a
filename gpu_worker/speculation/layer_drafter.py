"""Drafts with one decoder layer over the model's hidden states, as EAGLE, EAGLE-3 and MTP do.

The layer's input at place i is token i and the model's *features* at place i - 1. Its output
stands in for the features at place i, and gives the logits of token i + 1. Its KV for that input
is kept at place i, where the authors keep it at i - 1. So an entry depends on no later token, and
a block that tenants share holds nothing from beyond its own end. Place 0 has no entry.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.groups import DraftKv, GroupPlan
from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.batch.kv_cache import allocate_group
from gpu_worker.batch.rows import SequenceRows
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import Linear
from gpu_worker.loading.weights import HEAD
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.speculation.drafter import (
    DraftContext,
    Drafter,
    Wanted,
    kept_rows,
    last_slots,
    weight_bytes,
)
from gpu_worker.speculation.node_pass import NodePass
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_kernels.runtime.tensors import PADDING, StepRows

# This bounds the memory of a stage's logits.
_MAX_STAGE_ROWS = 256


class DraftLayer(ABC):
    """Holds a drafter's layer, which is tensor-parallel like the served model."""

    # Whether its KV is one more layer in the model's blocks, which offloading and transfers then
    # carry. Otherwise it lies beside them, on the device alone, and changes no block's hash.
    is_in_blocks = True

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        """`spec` describes the layer alone, for all ranks."""
        self.spec = spec
        self.embedding: Embedding = model.embedding
        self.head: Linear = model.head
        # If the head has a reduced vocabulary, this has the model's id for each of its tokens.
        self.token_ids: Tensor | None = None

    @property
    def vocab_size(self) -> int:
        """Count the tokens that the head can draft."""
        return self.head.cuts[HEAD].num_outputs

    @abstractmethod
    def linears(self) -> list[Linear]:
        """List the linear layers, other than the head."""

    @abstractmethod
    def write_kv(self, embeddings: Tensor, features: Tensor, step: ForwardStep) -> None:
        """Write the KV of these inputs, and compute nothing else."""

    @abstractmethod
    def __call__(
        self, embeddings: Tensor, features: Tensor, step: ForwardStep
    ) -> tuple[Tensor, Tensor]:
        """Return the next features and the head's input. This may overwrite its arguments."""

    def run_model(self, model: Model, step: ForwardStep) -> tuple[Tensor, Tensor]:
        """Return what the model's forward pass does, and the features of every token."""
        inputs = step.inputs
        every = torch.arange(len(inputs.token_ids), device=inputs.token_ids.device)
        whole = replace(step, inputs=replace(inputs, last_tokens=every))
        hidden = model.forward(replace(whole, adapt_rows=step.adapt_tokens))
        return hidden.index_select(0, inputs.last_tokens), hidden

    def pass_cost(self, model: Model) -> float:
        """Return the share of a step's weights that one pass of the layer reads."""
        return sum(it.stored.num_bytes for it in (*self.linears(), self.head)) / weight_bytes(model)

    def kv(self, model: Model) -> DraftKv:
        if self.is_in_blocks:
            return DraftKv(layer_kv_heads=self.spec.num_kv_heads)
        return DraftKv(num_values=self.spec.share_of(model.shard).layer_caches[0].values_per_token)


class LayerDrafter(Drafter):
    """Keeps the layer's KV up to date in every step. A subclass chooses which nodes to extend."""

    def __init__(
        self, context: DraftContext, layer: DraftLayer, levels: list[list[int]], has_trees: bool
    ) -> None:
        """For each stage, `levels` lists the nodes of the drafter's own tree that it extends."""
        super().__init__(context)
        limits, spec = context.limits, layer.spec.share_of(context.model.shard)
        most, width = min(_MAX_STAGE_ROWS, limits.max_step_picks), max(map(len, levels))
        if width > most:
            raise StartupError(
                f"--speculation eagle: its tree extends {width} nodes at once, which needs a "
                f"--max-batch-tokens of at least that, not {limits.max_batch_tokens}"
            )
        self.max_rows = min(self.max_rows, most // width)
        self._layer, self._levels, self._has_trees = layer, levels, has_trees
        self._nodes = [context.indices(nodes) for nodes in levels]

        # The layer uses the block tables and the window of the group that it joins, or the first's.
        number = len(context.spec.layer_windows)
        index = next((i for i, it in enumerate(context.groups) if number in it.layers), 0)
        group = context.groups[index]
        if layer.is_in_blocks:
            pool = group.pool.narrow(1, group.layers.index(number), 1)
            self._group = replace(group, layers=(0,), pool=pool)
        else:
            cache = spec.layer_caches[0]._replace(window_tokens=group.window_tokens)
            plan = GroupPlan((0,), cache, 0, limits.tokens_per_block, 0, len(group.pool))
            self._group = allocate_group(plan, group.dtype, group.pool.device)
        builder = InputBuilder(spec, [self._group], limits, has_trees, has_prefills=False)
        tables = context.tables.sequences
        self._first_keys = torch.ones_like(tables.num_computed)
        block_ids = tables.block_ids[index : index + 1]
        self._pass = NodePass(context, builder, block_ids, self._first_keys)
        self._neighbour = group.layers[0]  # a layer whose KV has the same slots

        # The features of each slot's last computed token come first, and then those of a step.
        size, num_slots = spec.hidden_size, context.num_slots
        self._features = context.zeros(num_slots + limits.max_batch_tokens, size)
        self._by_slot, self._by_token = self._features[:num_slots], self._features[num_slots:]
        self._token_numbers = context.indices(range(limits.max_batch_tokens)).int()
        # This holds the layer's output for each row, at each node that it has extended.
        self._by_node = context.zeros(self.max_rows, 1 + max(map(max, levels)), size)

    def linears(self) -> list[Linear]:
        return self._layer.linears()

    def follow(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> None:
        starts = {it.slot: it.num_computed_tokens for it in step.new_sequences}
        first_keys = dict.fromkeys(starts, 1)
        if not self._layer.is_in_blocks:
            first_keys |= self._follow_blocks(step.block_appends[0], starts)
        if first_keys:
            columns = np.array([[*first_keys], [*first_keys.values()]], np.int32)
            slots, keys = upload(columns, self._features.device)
            self._first_keys[slots] = keys
            # A cached prefix comes with no features, and the slot still has another sequence's.
            self._by_slot.index_fill_(0, slots.long(), 0)

    def _follow_blocks(
        self, appends: worker_pb2.BlockAppends, starts: dict[int, int]
    ) -> dict[int, int]:
        """Return the first key of each new sequence whose prefix lacks some of the layer's KV.

        Beside a block that came from the host lies the KV of whichever sequence had it before.
        """
        if not (appends.slots or appends.copies):
            return {}
        context, columns = self._context, (appends.slots, appends.indices, appends.block_ids)
        is_onboarded, size = context.groups[0].is_onboarded, context.limits.tokens_per_block
        slots, indices, blocks = map(unpack_ints, columns)
        num_cached = np.zeros(context.num_slots, np.int32)
        num_cached[[*starts]] = [*starts.values()]
        is_reused = indices * size < num_cached[slots]
        is_onboarded[blocks[~is_reused]] = False
        if appends.copies:
            pairs = unpack_ints(appends.copies).reshape(-1, 2)
            self._group.copy_blocks(pairs)
            is_onboarded[pairs[:, 1]] = is_onboarded[pairs[:, 0]]
        lacks, ends = is_reused & is_onboarded[blocks], np.zeros_like(num_cached)
        np.maximum.at(ends, slots[lacks], (indices[lacks] + 1) * size)
        return {slot: min(int(ends[slot]), start) for slot, start in starts.items() if ends[slot]}

    def load_stage(self, stage: int, wanted: Wanted, num_rows: int) -> None:
        self._pass.load(wanted, self._levels[stage], num_rows)

    def run_model(self, step: ForwardStep) -> Tensor:
        """Run the model, and write the layer's KV for the step's tokens, drafts included."""
        hidden, features = self._layer.run_model(self._context.model, step)
        self._by_token[: len(features)] = features
        rows, inputs, numbers = step.rows, step.inputs, self._token_numbers[: len(features)]
        starts, ends = rows.query_starts[:-1], rows.query_starts[1:]
        cache = step.caches[self._neighbour]
        assert cache.batch.branches
        nodes, before = cache.batch.branches.nodes, starts - 1
        if self._has_trees:
            parents = self._context.tables.trees.parents[rows.slots, nodes]
            before = starts - (nodes - parents)
        # A row's first token follows its slot's last, or its parent if it is a draft.
        offset = len(self._by_slot)
        firsts = torch.where(nodes > 0, before + offset, rows.slots)
        is_first = starts[rows.token_rows] == numbers
        sources = torch.where(is_first, firsts[rows.token_rows], numbers + (offset - 1))
        # The model's own positions may be an image's, or a caller's.
        positions = (inputs.context_lens - ends)[rows.token_rows] + numbers
        positions.clamp_(0, self._context.limits.max_model_len - 1)
        own = replace(
            step,
            inputs=replace(inputs, positions=positions),
            caches=[replace(cache, blocks=self._group.pool[:, 0])],
            cos_sins=self._pass.builder.cos_sins,
            adapt_tokens=None,
        )
        self._layer.write_kv(own.embed(self._layer.embedding), self._features[sources], own)
        return hidden

    def observe(self, rows: StepRows, nodes: Tensor, outcome: Tensor) -> None:
        slots = last_slots(self._context, rows, kept_rows(nodes, outcome), outcome)
        self._by_slot[slots] = self._by_token[rows.query_starts[1:] - 1]

    def _extend(self, stage: int, slots: Tensor) -> Tensor:
        """Return the logits after each of the stage's nodes, [rows * nodes, head's vocabulary]."""
        nodes, outputs = self._nodes[stage], self._by_node[: len(slots)]
        step = self._pass.bind(len(slots) * len(nodes))
        if stage:
            parents = self._pass.trees.parents[slots[:, None], nodes]
            features = outputs.take_along_dim(parents[:, :, None].long(), dim=1).flatten(0, 1)
            # A node that has no KV slot repeats the root, whose KV it must not overwrite.
            is_root = self._pass.builder.buffer.nodes(len(features)) == 0
            step.inputs.slot_mapping.masked_fill_(is_root, PADDING)
        else:
            features = self._by_slot[slots]
        # A prompt may end with a virtual token, which the embedding lacks.
        token_ids = step.inputs.token_ids.clamp(0, self._context.spec.vocab_size - 1)
        features, hidden = self._layer(self._layer.embedding(token_ids, None), features, step)
        outputs[:, nodes] = features.unflatten(0, (len(slots), -1))
        return self._layer.head(hidden, None)
