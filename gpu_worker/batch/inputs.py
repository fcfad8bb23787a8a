"""A model's KV pools and recurrent state, and what takes a pass of rows to them."""

from collections.abc import Callable

from torch import Tensor

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows
from gpu_worker.batch.shapes import StepShape, graph_shapes, largest_shape
from gpu_worker.batch.states import States
from gpu_worker.batch.step_buffer import StepBuffer
from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.models.base import ModelSpec
from octavo_kernels.attention import bind_attention
from octavo_kernels.attention.tiles import HostTiles, TilePlanner
from octavo_kernels.lora.tiles import LORA_TILE_SHAPES
from octavo_kernels.runtime import gather_inputs
from octavo_kernels.runtime.hardware import MATVEC_TOKEN_COUNTS
from octavo_kernels.runtime.tensors import (
    AttentionBatch,
    Branches,
    SequenceTables,
    StepInputs,
    TreeTables,
)
from octavo_kernels.speculation import trace_branches


class InputBuilder:
    """The served model has one, and so has a drafter that attends."""

    def __init__(
        self, spec: ModelSpec, groups: list[CacheGroup], limits: Limits, has_trees: bool
    ) -> None:
        """Without `has_trees`, all drafts lie in chains, which need no mask."""
        pool = groups[0].pool
        self._groups = groups
        self._has_trees = has_trees
        self._layer_blocks = [group.pool.unbind(1) for group in groups]
        ropes = {
            it: it.cos_sin(limits.max_model_len, pool.device) for it in {*spec.layer_ropes} if it
        }
        self.cos_sins: list[Tensor | None] = [ropes[it] if it else None for it in spec.layer_ropes]
        dtype, num_kv_heads = groups[0].dtype, min(spec.layer_kv_heads, default=spec.num_heads)
        self.states = States(spec.states, limits.max_batch_size, dtype, pool.device)
        self.tile_planner = TilePlanner(
            spec.num_heads, num_kv_heads, spec.head_dim, dtype, pool.device
        )
        self.largest = largest_shape(limits, self.tile_planner)._replace(has_trees=has_trees)
        self._limits = limits
        self.buffer = StepBuffer(self.largest, self.tile_planner.queries_per_tile, pool.device)

    def warm_up_shapes(self) -> list[StepShape]:
        """The largest, and those smaller ones that have kernels of their own."""
        largest = self.largest
        sizes = (*MATVEC_TOKEN_COUNTS, *(tile.max_tokens for tile in LORA_TILE_SHAPES))
        smaller = [size for size in sizes if size < largest.tokens]
        shapes = [
            largest,
            *(largest._replace(tokens=n, rows=min(n, largest.rows)) for n in smaller),
        ]
        return shapes + [shape._replace(has_trees=False) for shape in shapes if self._has_trees]

    def graph_shapes(self) -> list[StepShape]:
        """Attention with a tree's mask is slower, so a step with no drafts has its own graph."""
        shapes = graph_shapes(self._limits, self.tile_planner)
        return shapes + [shape._replace(has_trees=True) for shape in shapes if self._has_trees]

    def plan(self, rows: HostRows) -> tuple[StepShape, HostTiles]:
        """The least shape that holds the rows, and their attention's tiles."""
        trees = rows.slots if self._has_trees and rows.nodes.any() else None
        tiles = self.tile_planner.plan(rows.query_lens, rows.context_lens, rows.shared_spans, trees)
        shape = StepShape(
            int(rows.query_lens.sum()),
            len(rows.slots),
            len(tiles.prefill),
            len(tiles.decode),
            len(tiles.merges),
            int(tiles.shared[:, 1].sum()),
            bool((rows.adapter_slots != NO_ADAPTER).any()),
            trees is not None,
        )
        return shape, tiles

    def bind(
        self,
        shape: StepShape,
        tables: SequenceTables,
        trees: TreeTables,
        edit: Callable[[StepInputs], StepInputs] | None = None,
    ) -> ForwardStep:
        """The pass that is in the buffer, with no adapters."""
        tiles = self.buffer.tiles(shape)
        rows, nodes = self.buffer.rows(shape.rows, shape.tokens), self.buffer.nodes(shape.rows)
        branches = Branches(trees, nodes, nodes)
        if shape.has_trees:
            branches = trace_branches(trees, rows.slots, nodes)
        inputs = gather_inputs(tables, rows, branches, self._limits.tokens_per_block)
        if edit:
            inputs = edit(inputs)
        caches = {}
        for group, layer_blocks, block_ids, slot_mapping in zip(
            self._groups, self._layer_blocks, tables.block_ids, inputs.slot_mapping, strict=True
        ):
            batch = AttentionBatch(
                rows.slots,
                rows.query_starts,
                inputs.context_lens,
                block_ids,
                tiles,
                group.window_tokens,
                group.sink_tokens,
                branches,
            )
            attend = bind_attention(batch)
            for layer, blocks in zip(group.layers, layer_blocks, strict=True):
                caches[layer] = LayerCache(blocks, slot_mapping, batch, attend)
        by_layer = [caches[layer] for layer in range(len(caches))]
        return ForwardStep(
            rows,
            inputs,
            by_layer,
            self.cos_sins,
            None,
            None,
            None,
            None,
            self.states.pools,
        )
