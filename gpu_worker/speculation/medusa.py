"""Drafts a tree with Medusa's heads. Head h guesses the token h + 1 after the model's pick."""

import re
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.sampling.outputs import top_k
from gpu_worker.speculation.choices import StaticTree, read_tree
from gpu_worker.speculation.drafter import (
    DraftContext,
    Drafter,
    Method,
    kept_rows,
    last_slots,
    weight_bytes,
)
from gpu_worker.speculation.head_files import HeadFiles
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from octavo_kernels.runtime.tensors import StepRows

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_BLOCK = re.compile(r"(medusa_heads?\.|)(\d+)\.(\d+)\.linear\.weight")
_DEFAULT_SHAPE = (4, 1)


class _Head:
    def __init__(self, blocks: list[Linear], projection: Linear) -> None:
        self._blocks, self._projection = blocks, projection
        self.num_bytes = sum(it.stored.num_bytes for it in (*blocks, projection))

    def __call__(self, x: Tensor) -> Tensor:
        for block in self._blocks:
            x = x + F.silu(block(x, None))
        return self._projection(x, None)


class MedusaDrafter(Drafter):
    def __init__(self, context: DraftContext, heads: list[_Head], tree: StaticTree) -> None:
        super().__init__(context)
        self.stages = range(tree.depth)
        self._heads = heads
        self._depths_needed = tree.depths_needed
        self._parents = context.indices(tree.parents).int()
        levels = [tree.level(depth + 1) for depth in self.stages]
        ranks = [[min(tree.paths[n][-1], context.spec.vocab_size - 1) for n in it] for it in levels]
        self._levels = [
            (context.indices(nodes), context.indices(own), max(own) + 1)
            for nodes, own in zip(levels, ranks, strict=True)
        ]
        self._by_row = context.zeros(context.limits.max_step_picks, context.spec.hidden_size)
        self._by_slot = context.zeros(context.num_slots, context.spec.hidden_size)

    def stages_for(self, count: int) -> range:
        return range(self._depths_needed[count])

    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        trees, (nodes, ranks, width) = self._context.tables.trees, self._levels[stage]
        if not stage:
            trees.parents[slots, : len(self._parents)] = self._parents
        _, token_ids = top_k(self._heads[stage](self._by_slot[slots]), width)
        trees.token_ids[slots[:, None], nodes] = token_ids[:, ranks].int()

    def run_model(self, step: ForwardStep) -> Tensor:
        hidden, num_rows = super().run_model(step), len(step.inputs.context_lens)
        self._by_row[:num_rows] = hidden[:num_rows]
        return hidden

    def observe(self, rows: StepRows, nodes: Tensor, outcome: Tensor) -> None:
        slots = last_slots(self._context, rows, kept_rows(nodes, outcome), outcome)
        self._by_slot[slots] = self._by_row[: len(nodes)]


def medusa_method(settings: WorkerSettings, spec: ModelSpec, model: Model) -> Method:
    files = HeadFiles(settings, _FILES, model.embedding.weight)
    found = [match for name in files.names if (match := _BLOCK.fullmatch(name))]
    if settings.random_weights:
        config = files.config
        prefix = ""
        num_heads = config.get("medusa_num_heads", int, _DEFAULT_SHAPE[0])
        num_blocks = config.get("medusa_num_layers", int, _DEFAULT_SHAPE[1])
    elif found:
        # Published configs are often wrong about these, so the tensors decide.
        prefix = found[0][1]
        num_heads, num_blocks = (1 + max(int(match[i]) for match in found) for i in (2, 3))
    else:
        raise StartupError(f"{settings.draft_model} has no Medusa tensor such as 0.0.linear.weight")
    tree = read_tree(
        "--medusa-choices", settings.medusa_choices, num_heads, settings.max_draft_tokens
    )

    size, heads = spec.hidden_size, []
    for index in range(tree.depth):
        load = partial(Linear.load, files.weights, f"{prefix}{index}.", size)
        names = [f"{block}.linear" for block in range(num_blocks)]
        blocks = [
            load({name: size}, has_bias=files.has(f"{prefix}{index}.{name}.bias")) for name in names
        ]
        projection = model.head
        if files.has(f"{prefix}{index}.{num_blocks}.weight"):
            projection = load({str(num_blocks): spec.vocab_size}, has_bias=False)
        heads.append(_Head(blocks, projection))
    num_drafts = len(tree.paths) - 1
    return Method(
        SpeculationInfo(method="medusa", max_draft_tokens=num_drafts),
        partial(MedusaDrafter, heads=heads, tree=tree),
        has_trees=True,
        draft_cost=sum(head.num_bytes for head in heads) / weight_bytes(model) / num_drafts,
    )
