"""Builds a forward pass's inputs: token ids, positions, slot mapping and attention metadata."""

from torch import Tensor

from gpu_worker.batch.attention_backend import (
    AttentionBackend,
    AttentionPlan,
    ExpandingAttention,
    TiledAttention,
)
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows
from gpu_worker.batch.shapes import StepShape, graph_shapes, largest_shape
from gpu_worker.batch.step_buffer import StepBuffer
from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.models.base import ModelSpec
from octavo_api.wire.limits import MAX_DRAFT_GRAPH_TOKENS
from octavo_kernels.lora.tiles import LORA_TILE_SHAPES
from octavo_kernels.mla.tiles import can_expand
from octavo_kernels.runtime import gather_inputs
from octavo_kernels.runtime.hardware import MATVEC_TOKEN_COUNTS
from octavo_kernels.runtime.tensors import AttentionBatch, Branches, SequenceTables, TreeTables
from octavo_kernels.speculation import trace_branches

_CHAIN_GRAPH_TOKENS = (4, 8, 16, 32, 64, 96, 128, 192, 256, 384)


class InputBuilder:
    """The served model has one builder, and a drafter with attention layers has another.

    A step is planned on the host, written to the step buffer, and then bound. Binding only
    launches kernels that read the buffer, so a CUDA graph can capture it with the forward pass.
    """

    def __init__(
        self,
        spec: ModelSpec,
        groups: list[CacheGroup],
        limits: Limits,
        has_trees: bool,
        has_drafter: bool = False,
        has_prefills: bool = True,
    ) -> None:
        """Without `has_trees`, all drafts form chains, which need no attention mask.

        With a drafter, steps that have drafts get kernels and CUDA graphs of their own.
        """
        dtype, device = groups[0].dtype, groups[0].pool.device
        self._groups = groups
        self._limits = limits
        self._has_trees = has_trees
        self._has_packs = has_trees or has_drafter
        self._layer_blocks = [group.pool.unbind(1) for group in groups]
        ropes = {it: it.cos_sin(limits.max_model_len, device) for it in {*spec.layer_ropes} if it}
        self.cos_sins: list[Tensor | None] = [ropes[it] if it else None for it in spec.layer_ropes]
        kv_shapes = {(it.num_kv_heads, it.head_dim) for it in spec.layer_caches}
        kv_shapes = kv_shapes or {(spec.num_heads, spec.head_dim)}
        self.attention: AttentionBackend
        if has_prefills and spec.has_expandable_latents and can_expand(dtype, device):
            ((_, row_size),) = kv_shapes
            self.attention = ExpandingAttention(spec.num_heads, row_size, limits, dtype, device)
        else:
            is_quantized = groups[0].pool.dtype != dtype
            self.attention = TiledAttention(spec.num_heads, kv_shapes, dtype, device, is_quantized)
        self.largest = largest = largest_shape(limits, self.attention)
        most = map(max, largest.attention, self.for_drafts(largest).attention)
        sections = self.attention.sections(tuple(most))
        self.buffer = StepBuffer(largest.tokens, largest.rows, sections, device)

    def warm_up_shapes(self) -> list[StepShape]:
        """List the largest shape, and the smaller ones that launch kernels of their own."""
        largest = self.largest
        sizes = (*MATVEC_TOKEN_COUNTS, *(tile.max_tokens for tile in LORA_TILE_SHAPES))
        smaller = [size for size in sizes if size < largest.tokens]
        shapes = [
            largest,
            *(largest._replace(tokens=n, rows=min(n, largest.rows)) for n in smaller),
        ]
        return shapes + [self.for_drafts(shape) for shape in shapes if self._has_packs]

    def graph_shapes(self) -> list[StepShape]:
        """Attention over packs is slower, so a step with no drafts has its own graph."""
        shapes = graph_shapes(self._limits, self.attention)
        if not self._has_packs:
            return shapes
        packed = [it for it in shapes if it.rows > 1]
        if not self._has_trees:
            # Chains are drafted by default, so they get few sizes, to keep start-up short.
            sizes = {*_CHAIN_GRAPH_TOKENS, min(self.largest.tokens, MAX_DRAFT_GRAPH_TOKENS)}
            packed = [it for it in packed if it.tokens in sizes]
        return shapes + [self.for_drafts(it) for it in packed]

    def for_drafts(self, shape: StepShape) -> StepShape:
        """Return the shape that a step of the same size has if some of its rows are drafts."""
        if not self._has_packs:
            return shape
        capacity = self.attention.with_packs(shape.attention, shape.rows)
        return shape._replace(attention=capacity, has_trees=self._has_trees)

    def plan(self, rows: HostRows) -> tuple[StepShape, AttentionPlan]:
        """Plan attention for the rows, and return the least shape that holds them too."""
        has_packs = self._has_packs and bool(rows.nodes.any())
        plan, has_trees = self.attention.plan(rows, has_packs), has_packs and self._has_trees
        has_adapters = bool((rows.adapter_slots != NO_ADAPTER).any())
        num_tokens = int(rows.query_lens.sum())
        return StepShape(num_tokens, len(rows.slots), plan.capacity, has_adapters, has_trees), plan

    def write(self, shape: StepShape, rows: HostRows, plan: AttentionPlan) -> None:
        """Upload the rows and their plan, padded to the shape."""
        self.buffer.write(shape.tokens, shape.rows, rows, plan.sections)

    def bind(
        self,
        shape: StepShape,
        tables: SequenceTables,
        trees: TreeTables,
        first_keys: Tensor | None = None,
    ) -> ForwardStep:
        """Gather the inputs of the step that is in the buffer. The result has no adapters yet."""
        metadata = self.attention.metadata(self.buffer, shape.attention)
        rows, nodes = self.buffer.rows(shape.rows, shape.tokens), self.buffer.nodes(shape.rows)
        branches = Branches(trees, nodes, nodes)
        if shape.has_trees:
            branches = trace_branches(trees, rows.slots, nodes)
        inputs = gather_inputs(tables, rows, branches, self._limits.tokens_per_block)
        caches = {}
        for group, layer_blocks, block_ids, slot_mapping in zip(
            self._groups, self._layer_blocks, tables.block_ids, inputs.slot_mapping, strict=True
        ):
            batch = AttentionBatch(
                rows.slots,
                rows.query_starts,
                inputs.context_lens,
                block_ids,
                metadata,
                group.window_tokens,
                group.sink_tokens,
                branches,
                first_keys=first_keys,
            )
            attend = self.attention.bind(batch)
            for layer, blocks in zip(group.layers, layer_blocks, strict=True):
                caches[layer] = LayerCache(blocks, slot_mapping, batch, attend)
        by_layer = [caches[layer] for layer in range(len(caches))]
        return ForwardStep(rows, inputs, by_layer, self.cos_sins)
