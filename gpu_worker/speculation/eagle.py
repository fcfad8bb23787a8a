"""Drafts a tree with EAGLE: one decoder layer over the model's hidden states.

Its input at place i is the hidden state there and token i + 1, and its output stands in for the
next hidden state. Its KV is one more layer in the model's own blocks, so reuse, offloading and
transfers carry it. The last entry of a reused prefix may have seen another next token, which
costs a little acceptance at most.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.sampling.outputs import top_k
from gpu_worker.speculation.choices import StaticTree
from gpu_worker.speculation.drafter import DraftContext, Drafter, Wanted, kept_rows, last_slots
from gpu_worker.speculation.eagle_layer import EagleLayer
from gpu_worker.speculation.node_pass import NodePass
from octavo_api.runtime.process import StartupError
from octavo_api.wire.limits import MAX_DRAFT_TOKENS
from octavo_kernels.attention import rope_and_write_kv
from octavo_kernels.runtime.tensors import PADDING, StepRows

# This bounds the memory of a stage's logits.
_MAX_STAGE_ROWS = 256
_SELECT = -1


class _Eagle(Drafter):
    def __init__(self, context: DraftContext, layer: EagleLayer, levels: list[list[int]]) -> None:
        """For each stage, `levels` lists the nodes of the drafter's own tree that it extends."""
        super().__init__(context)
        most, width = min(_MAX_STAGE_ROWS, context.limits.max_step_picks), max(map(len, levels))
        if width > most:
            raise StartupError(
                f"--speculation eagle: its tree extends {width} nodes at once, which needs a "
                f"--max-batch-tokens of at least that, not {context.limits.max_batch_tokens}"
            )
        self.max_rows = min(self.max_rows, most // width)
        self._layer, self._levels = layer, levels
        self._nodes = [context.indices(nodes) for nodes in levels]
        number, size = len(context.spec.layer_windows), context.spec.hidden_size
        index, group = next((i, it) for i, it in enumerate(context.groups) if number in it.layers)
        pool = group.pool.narrow(1, group.layers.index(number), 1)
        if group.window_tokens == 1:
            raise StartupError("--speculation eagle needs a window of at least 2 tokens")
        # The drafter's root is one token back, from where a whole window would reach a freed block.
        own = replace(group, window_tokens=max(group.window_tokens - 1, 0), layers=(0,), pool=pool)
        tables = context.tables.sequences
        self._blocks, self._block_ids = pool[:, 0], tables.block_ids[index]
        spec = layer.spec.share_of(context.model.shard)
        builder = InputBuilder(spec, [own], context.limits, True)
        self._pass = NodePass(context, builder, tables.token_ids[:, 1:], self._block_ids[None])
        self._by_token = context.zeros(context.limits.max_batch_tokens, size)
        self._by_slot = context.zeros(context.num_slots, size)
        # This holds the layer's output for each row, at each node that it has extended.
        self._by_node = context.zeros(self.max_rows, 1 + max(map(max, levels)), size)

    def load_stage(self, stage: int, wanted: Wanted, num_rows: int) -> None:
        if stage != _SELECT:
            self._pass.load(wanted, self._levels[stage], num_rows)

    def run_model(self, step: ForwardStep) -> Tensor:
        """Run the model and keep every token's hidden state, not only those that get logits."""
        inputs = step.inputs
        every = torch.arange(len(inputs.token_ids), device=inputs.token_ids.device)
        whole = replace(step, inputs=replace(inputs, last_tokens=every))
        hidden = super().run_model(replace(whole, adapt_rows=step.adapt_tokens))
        self._by_token[: len(hidden)] = hidden
        return hidden.index_select(0, inputs.last_tokens)

    def observe(self, rows: StepRows, nodes: Tensor, outcome: Tensor) -> None:
        """Write the layer's KV for the tokens that stay, now that each one's next is known."""
        context, own_rows = self._context, rows.token_rows
        hidden, size = self._by_token[: len(own_rows)], context.limits.tokens_per_block
        ends, is_kept = rows.query_starts[1:], kept_rows(nodes, outcome)
        self._by_slot[last_slots(context, rows, is_kept, outcome)] = hidden[(ends - 1).clamp(min=0)]

        offsets = torch.where(is_kept, outcome[:, 0] - ends, -(1 << 30))
        numbers = torch.arange(len(own_rows), dtype=torch.int32, device=own_rows.device)
        places, slots = offsets[own_rows] + numbers, rows.slots[own_rows]
        stays = (places >= 0) & (own_rows >= 0)
        places = places * stays
        slot_mapping = self._block_ids[slots, places // size] * size + places % size
        x = self._pair(self._pass.tables.token_ids[slots, places], hidden)
        rope_and_write_kv(
            self._layer.keys_values(x, None),
            places,
            torch.where(stays, slot_mapping, PADDING),
            self._blocks,
            self._pass.builder.cos_sins[0],
            None,
        )

    def _extend(self, stage: int, slots: Tensor) -> Tensor:
        """Return the logits after each of the stage's nodes, [rows * nodes, vocabulary]."""
        nodes, outputs = self._nodes[stage], self._by_node[: len(slots)]
        if stage:
            parents = self._pass.trees.parents[slots[:, None], nodes]
            hidden = outputs.take_along_dim(parents[:, :, None].long(), dim=1).flatten(0, 1)
        else:
            self._pass.rewind()
            hidden = self._by_slot[slots]
        step = self._pass.bind(len(hidden))
        # `observe` has already written the root's KV, in a block that others may share.
        is_root = self._pass.builder.buffer.nodes(len(hidden)) == 0
        step.inputs.slot_mapping.masked_fill_(is_root, PADDING)
        hidden = self._layer(self._pair(step.inputs.token_ids, hidden), step)
        outputs[:, nodes] = hidden.unflatten(0, (len(slots), -1))
        return self._context.model.head(hidden, None)

    def _pair(self, token_ids: Tensor, hidden: Tensor) -> Tensor:
        # A prompt may hold virtual tokens, which the embedding lacks.
        known = token_ids.clamp(0, self._context.spec.vocab_size - 1)
        return torch.cat((self._context.model.embedding(known, None), hidden), dim=1)


class StaticEagle(_Eagle):
    """Drafts a tree of a fixed shape, which is also the tree that is verified."""

    def __init__(self, context: DraftContext, layer: EagleLayer, tree: StaticTree) -> None:
        self.stages, parents = range(tree.depth), tree.parents
        children = [tree.level(depth + 1) for depth in self.stages]
        super().__init__(context, layer, [sorted({parents[n] for n in it}) for it in children])
        self._depths_needed = tree.depths_needed
        self._parents = context.indices(parents).int()
        self._pass.trees.parents[:, : len(parents)] = self._parents
        self._children = []
        for nodes, level in zip(children, self._levels, strict=True):
            ranks = [min(tree.paths[node][-1], context.spec.vocab_size - 1) for node in nodes]
            width = max(ranks) + 1
            places = [
                level.index(parents[n]) * width + r for n, r in zip(nodes, ranks, strict=True)
            ]
            self._children.append((context.indices(nodes), context.indices(places), width))

    def stages_for(self, count: int) -> range:
        return range(self._depths_needed[count])

    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        trees, (nodes, places, width) = self._context.tables.trees, self._children[stage]
        if not stage:
            trees.parents[slots, : len(self._parents)] = self._parents
        _, best = top_k(self._extend(stage, slots), width)
        token_ids = best.view(len(slots), -1)[:, places].int()
        for table in (trees.token_ids, self._pass.trees.token_ids):
            table[slots[:, None], nodes] = token_ids


class DynamicEagle(_Eagle):
    """EAGLE-2: each level extends its likeliest k candidates, and the likeliest of all are kept."""

    def __init__(
        self, context: DraftContext, layer: EagleLayer, k: int, depth: int, num_drafts: int
    ) -> None:
        self._k, self._num_drafts = k, num_drafts
        self.stages = [*range(len(self._affordable(depth, num_drafts))), _SELECT]
        later = [list(range(1 + k * i, 1 + k * (i + 1))) for i in range(len(self.stages) - 2)]
        super().__init__(context, layer, [[0], *later])
        # Candidate 0 is the root, and each extended node has the next k, in the order of nodes.
        num_nodes = self._by_node.shape[1]
        size = max(1 + k * num_nodes, 1 + num_drafts)
        self._scores = context.zeros(self.max_rows, size, dtype=torch.float32)
        self._token_ids, self._parents = context.zeros(2, self.max_rows, size, dtype=torch.int64)
        self._candidates = context.zeros(self.max_rows, num_nodes, dtype=torch.int64)  # by node
        self._numbers = context.indices(range(size))

    def stages_for(self, count: int) -> list[int]:
        return [*self._affordable(len(self._levels), count), _SELECT]

    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        size, k = len(slots), self._k
        scores, token_ids, parents = (
            self._scores[:size],
            self._token_ids[:size],
            self._parents[:size],
        )
        if stage == _SELECT:
            # No child beats its parent, and in a tie the stable sort keeps the parent first.
            order = scores.argsort(dim=1, descending=True, stable=True)
            ranks = torch.empty_like(order).scatter_(1, order, self._numbers.expand_as(order))
            kept, trees = order[:, : 1 + self._num_drafts], self._context.tables.trees
            trees.token_ids[slots, : kept.shape[1]] = token_ids.gather(1, kept).int()
            trees.parents[slots, : kept.shape[1]] = ranks.gather(1, parents.gather(1, kept)).int()
            return
        if not stage:
            scores.fill_(-torch.inf)[:, 0].zero_()
            parents.zero_()
        first, nodes = self._levels[stage][0], self._nodes[stage]
        own = self._candidates[:size, first : first + len(nodes)]
        logits = self._extend(stage, slots)
        values, best = top_k(logits, k)
        logprobs = (values - logits.float().logsumexp(dim=1, keepdim=True)).clamp(max=0)
        totals = scores.gather(1, own)[:, :, None] + logprobs.view(size, -1, k)
        is_lost = totals.isnan() | (nodes > counts[:, None] + 1)[:, :, None]
        new = slice(1 + k * first, 1 + k * (first + len(nodes)))
        scores[:, new] = totals.masked_fill(is_lost, -torch.inf).flatten(1)
        token_ids[:, new] = best.view(size, -1)
        parents[:, new] = own[:, :, None].expand(-1, -1, k).flatten(1)
        if stage + 1 < len(self._levels):
            chosen, later = scores[:, new].topk(k).indices, self._nodes[stage + 1]
            self._candidates[:size, later] = chosen + new.start
            trees = self._pass.trees
            trees.token_ids[slots[:, None], later] = token_ids[:, new].gather(1, chosen).int()
            trees.parents[slots[:, None], later] = (first + chosen // k).int()

    def _affordable(self, depth: int, count: int) -> range:
        """Return the levels that a step of `count` drafts has room for.

        A level needs a KV slot for its likeliest node, and room in the tree tables for all k.
        """
        return range(min(depth, count, 2 + count // self._k, 1 + MAX_DRAFT_TOKENS // self._k))
