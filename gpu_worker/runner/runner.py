"""Runs steps. Everything here happens on one thread, and none of it waits for the device."""

import torch
from torch import Tensor

from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.lora.step import LoraStep
from gpu_worker.lora.targets import Targets
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.runner.graphs import StepGraphs
from gpu_worker.runner.kv_cache import allocate_groups
from gpu_worker.runner.ledger import NO_ADAPTER, Ledger
from gpu_worker.runner.limits import Limits
from gpu_worker.runner.results import LaunchedStep, Stamp
from gpu_worker.runner.shapes import StepShape, graph_shapes, largest_shape
from gpu_worker.runner.step_buffer import StepBuffer
from gpu_worker.runner.tables import DeviceTables
from octavo_api.v1 import worker_pb2
from octavo_kernels.attention_tiles import TilePlanner
from octavo_kernels.backend import kernels_for
from octavo_kernels.lora_tiles import LORA_TILE_SHAPES
from octavo_kernels.tensors import AttentionBatch


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        model: Model,
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.groups = allocate_groups(
            spec, limits.num_blocks, limits.tokens_per_block, dtype, device
        )
        self._spec = spec
        self._model = model
        self._device = device
        self._kernels = kernels_for(device)
        self._layer_blocks = [group.pool.unbind(1) for group in self.groups]
        self._cos_sin = spec.rope.cos_sin(limits.max_model_len, device) if spec.rope else None
        self._tables = DeviceTables(limits, len(self.groups), device)
        self._tile_planner = TilePlanner(
            spec.num_heads, spec.num_kv_heads, spec.head_dim, dtype, device
        )
        self._largest = largest_shape(limits, self._tile_planner)
        self._buffer = StepBuffer(self._largest, device)
        self._logits = torch.empty(self._largest.rows, spec.vocab_size, dtype=dtype, device=device)
        self.lora = None
        if limits.adapters:
            targets = Targets(model, len(spec.layer_windows))
            self.lora = LoraStep(
                targets, limits.adapters, self._largest, self._kernels, dtype, device
            )
        self._graphs: StepGraphs | None = None
        self.reset(spec.vocab_size)

    def reset(self, num_valid_ids: int) -> None:
        """Forgets every sequence."""
        self._ledger = Ledger(self.limits, len(self.groups), self._spec.vocab_size)
        self._tables.reset(num_valid_ids)

    def rehearse(self) -> None:
        """Runs the largest step on padding: it compiles every kernel and takes the most memory."""
        largest = self._largest
        self._forward(largest)
        self._sample(largest.rows)
        # Smaller steps have adapter kernels of their own.
        for tile in LORA_TILE_SHAPES if self.lora else ():
            if (size := tile.max_tokens) < largest.tokens:
                self._forward(largest._replace(tokens=size, rows=min(size, largest.rows)))

    def capture_graphs(self) -> int:
        shapes = graph_shapes(self.limits, self._tile_planner)
        self._graphs = StepGraphs(shapes, self._forward, self._sample)
        return len(shapes)

    def launch(self, step: worker_pb2.StepRequest) -> LaunchedStep:
        rows = self._ledger.record(step)
        tiles = self._tile_planner.plan(rows.query_lens, rows.context_lens, rows.shared_spans)
        exact = StepShape(
            int(rows.query_lens.sum()),
            len(rows.slots),
            len(tiles.prefill),
            len(tiles.decode),
            len(tiles.merges),
            int(tiles.shared[:, 1].sum()),
            bool((rows.adapter_slots != NO_ADAPTER).any()),
        )
        padded = self._graphs.fit(exact) if self._graphs else None

        started = Stamp(self._device)
        self._tables.apply(step)
        self._buffer.write(padded or exact, rows, tiles)
        if self.lora and exact.has_adapters:
            self.lora.write(padded or exact, rows)
        if self._graphs and padded:
            self._graphs.forward[padded]()
            outcome = self._graphs.sample[padded.rows]()
        else:
            self._forward(exact)
            outcome = self._sample(exact.rows)
        return LaunchedStep(step.step_number, rows.epochs, outcome, started)

    def _forward(self, shape: StepShape) -> None:
        tables, tiles = self._tables.sequences, self._buffer.tiles(shape)
        rows = self._buffer.rows(shape.rows, shape.tokens)
        inputs = self._kernels.gather_inputs(tables, rows, self.limits.tokens_per_block)
        caches = {}
        for group, layer_blocks, block_ids, kv_places in zip(
            self.groups, self._layer_blocks, tables.block_ids, inputs.kv_places, strict=True
        ):
            batch = AttentionBatch(
                rows.slots,
                rows.query_starts,
                inputs.context_lens,
                block_ids,
                tiles,
                group.window_tokens,
            )
            attend = self._kernels.bind_attention(batch)
            for layer, blocks in zip(group.layers, layer_blocks, strict=True):
                caches[layer] = LayerCache(blocks, kv_places, attend)
        by_layer = [caches[layer] for layer in range(len(caches))]
        adapt = self.lora.bind() if self.lora and shape.has_adapters else (None, None)
        step = ForwardStep(self._kernels, inputs, by_layer, self._cos_sin, *adapt)
        self._model.head(self._model.forward(step), step.adapt_rows, out=self._logits[: shape.rows])

    def _sample(self, num_rows: int) -> Tensor:
        # A row in mid-prompt is sampled too, and not advanced: that checks its KV for NaN.
        tables, rows = self._tables.sequences, self._buffer.rows(num_rows, 0)
        logits, sampling = self._logits[:num_rows], self._tables.sampling
        cutoffs = self._kernels.find_cutoffs(logits, rows.slots, sampling)
        token_ids, logprobs = self._kernels.sample(
            logits, None, cutoffs, rows.slots, tables.num_known, sampling
        )
        return self._kernels.advance_sequences(tables, rows, token_ids, logprobs)
