"""Drafts a tree with the layer of EAGLE or EAGLE-3, in a fixed shape or where it is confident."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.sampling.outputs import top_k
from gpu_worker.speculation.choices import DEFAULT_TREE_DRAFTS, MAX_DEPTH, StaticTree, read_tree
from gpu_worker.speculation.drafter import DraftContext, Drafter, Method, Wanted
from gpu_worker.speculation.eagle_layer import EAGLE_FILES, load_eagle_layer
from gpu_worker.speculation.head_files import HeadFiles
from gpu_worker.speculation.layer_drafter import DraftLayer, LayerDrafter
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from octavo_api.wire.limits import MAX_DRAFT_TOKENS

_DEFAULT_TOP_K = 4
_DEFAULT_DEPTH = 5
_SELECT = -1
# This enters the model's digest, so that no stored block is read in another layout of the layer.
_KV_LAYOUT = b"entry i follows the features at i - 1"


class StaticEagle(LayerDrafter):
    """Drafts a tree of a fixed shape, which is also the tree that is verified."""

    def __init__(self, context: DraftContext, layer: DraftLayer, tree: StaticTree) -> None:
        self.stages, parents = range(tree.depth), tree.parents
        children = [tree.level(depth + 1) for depth in self.stages]
        levels = [sorted({parents[n] for n in it}) for it in children]
        super().__init__(context, layer, levels, has_trees=True)
        self._depths_needed = tree.depths_needed
        self._parents = context.indices(parents).int()
        self._pass.trees.parents[:, : len(parents)] = self._parents
        self._children = []
        for nodes, level in zip(children, self._levels, strict=True):
            ranks = [min(tree.paths[node][-1], layer.vocab_size - 1) for node in nodes]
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
        _, best = _best(self._layer, self._extend(stage, slots), width)
        token_ids = best.view(len(slots), -1)[:, places].int()
        for table in (trees.token_ids, self._pass.trees.token_ids):
            table[slots[:, None], nodes] = token_ids


class DynamicEagle(LayerDrafter):
    """EAGLE-2: each level extends its likeliest k candidates, and the likeliest of all are kept."""

    def __init__(
        self, context: DraftContext, layer: DraftLayer, k: int, depth: int, num_drafts: int
    ) -> None:
        self._k, self._num_drafts = k, num_drafts
        self.stages = [*range(len(self._affordable(depth, num_drafts))), _SELECT]
        later = [list(range(1 + k * i, 1 + k * (i + 1))) for i in range(len(self.stages) - 2)]
        super().__init__(context, layer, [[0], *later], has_trees=True)
        # Candidate 0 is the root, and each extended node has the next k, in the order of nodes.
        num_nodes = self._by_node.shape[1]
        size = max(1 + k * num_nodes, 1 + num_drafts)
        self._scores = context.zeros(self.max_rows, size, dtype=torch.float32)
        self._token_ids, self._parents = context.zeros(2, self.max_rows, size, dtype=torch.int64)
        self._candidates = context.zeros(self.max_rows, num_nodes, dtype=torch.int64)  # by node
        self._numbers = context.indices(range(size))

    def stages_for(self, count: int) -> list[int]:
        return [*self._affordable(len(self._levels), count), _SELECT]

    def load_stage(self, stage: int, wanted: Wanted, num_rows: int) -> None:
        if stage != _SELECT:
            super().load_stage(stage, wanted, num_rows)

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
        values, best = _best(self._layer, logits, k)
        logprobs = (values - logits.float().logsumexp(dim=1, keepdim=True)).clamp(max=0)
        totals = scores.gather(1, own)[:, :, None] + logprobs.view(size, -1, k)
        is_lost = totals.isnan() | (nodes > counts[:, None])[:, :, None]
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
        k = self._k
        return range(min(depth, count, 2 + (count - 1) // k, 1 + MAX_DRAFT_TOKENS // k))


def _best(layer: DraftLayer, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k highest logits of each row, and their tokens in the model's vocabulary."""
    values, ids = top_k(logits, k)
    return values, ids if layer.token_ids is None else layer.token_ids[ids]


def eagle_method(settings: WorkerSettings, spec: ModelSpec, model: Model) -> Method:
    files = HeadFiles(settings, EAGLE_FILES, model.embedding.weight)
    layer, most = load_eagle_layer(files, spec, model), settings.max_draft_tokens
    make: Callable[[DraftContext], Drafter]
    if settings.eagle_dynamic_tree:
        depth = settings.eagle_dynamic_tree_depth or _DEFAULT_DEPTH
        k = min(settings.eagle_dynamic_tree_max_top_k or _DEFAULT_TOP_K, layer.vocab_size)
        count = min(most or DEFAULT_TREE_DRAFTS, k + k * k * (depth - 1))
        make = partial(DynamicEagle, layer=layer, k=k, depth=depth, num_drafts=count)
    else:
        limit = MAX_DEPTH if settings.eagle_choices else _DEFAULT_DEPTH
        tree = read_tree("--eagle-choices", settings.eagle_choices, limit, most)
        depth, count = tree.depth, len(tree.paths) - 1
        make = partial(StaticEagle, layer=layer, tree=tree)
    return Method(
        SpeculationInfo(method="eagle", max_draft_tokens=count),
        make,
        has_trees=True,
        draft_cost=depth * layer.pass_cost(model) / count,
        kv=layer.kv(model),
        digest=files.digest() + _KV_LAYOUT,
    )
