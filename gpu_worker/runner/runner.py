"""Runs steps. Everything here happens on one thread, which keeps ahead of the device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.lora.step import LoraStep
from gpu_worker.lora.targets import Targets
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.options.attachments import Attachment
from gpu_worker.options.outputs import StepOutputs
from gpu_worker.options.picker import Picker
from gpu_worker.options.processors import Processors
from gpu_worker.options.prompts import PromptWork
from gpu_worker.options.slot import OptionRow
from gpu_worker.runner.graphs import StepGraphs
from gpu_worker.runner.kv_cache import allocate_group
from gpu_worker.runner.ledger import NO_ADAPTER, Ledger
from gpu_worker.runner.limits import Limits
from gpu_worker.runner.results import LaunchedStep, Stamp
from gpu_worker.runner.shapes import StepShape, graph_shapes, largest_shape
from gpu_worker.runner.step_buffer import StepBuffer
from gpu_worker.runner.tables import DeviceTables
from octavo_api.columns import unpack_ints
from octavo_api.v1 import worker_pb2
from octavo_kernels.attention_tiles import TilePlanner
from octavo_kernels.backend import kernels_for
from octavo_kernels.hardware import MATVEC_TOKEN_COUNTS
from octavo_kernels.lora_tiles import LORA_TILE_SHAPES
from octavo_kernels.tensors import AttentionBatch


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        model: Model,
        limits: Limits,
        processors: Processors,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.groups = [allocate_group(it, spec.head_dim, dtype, device) for it in limits.groups]
        self._spec = spec
        self._processors = processors
        self._model = model
        self._device = device
        self._kernels = kernels_for(device)
        self._layer_blocks = [group.pool.unbind(1) for group in self.groups]
        ropes = {it: it.cos_sin(limits.max_model_len, device) for it in {*spec.layer_ropes} if it}
        self._cos_sins = [ropes[it] if it else None for it in spec.layer_ropes]
        self._tables = DeviceTables(limits, len(self.groups), device)
        self._tile_planner = TilePlanner(
            spec.num_heads, min(spec.layer_kv_heads), spec.head_dim, dtype, device
        )
        self._largest = largest_shape(limits, self._tile_planner)
        self._buffer = StepBuffer(self._largest, self._tile_planner.queries_per_tile, device)
        self._logits = torch.empty(self._largest.rows, spec.vocab_size, dtype=dtype, device=device)
        self._picker = Picker(self._kernels, self._tables, processors)
        self.lora = None
        if limits.adapters:
            targets = Targets(model, len(spec.layer_windows))
            self.lora = LoraStep(
                targets,
                limits.adapters,
                self._largest,
                limits.max_scored_tokens,
                self._kernels,
                dtype,
                device,
            )
        self._graphs: StepGraphs | None = None
        self.reset(spec.vocab_size)

    def reset(self, num_valid_ids: int) -> None:
        """Forgets every sequence and attachment."""
        vocab_size, names = self._spec.vocab_size, self._processors.names
        self._ledger = Ledger(self.limits, vocab_size, num_valid_ids, names)
        self._num_valid_ids = num_valid_ids
        self._tables.reset(num_valid_ids)

    def attach(self, attachment_id: int, attachment: Attachment) -> None:
        self._ledger.attachments[attachment_id] = attachment

    def release(self, attachment_ids: Sequence[int]) -> None:
        for attachment_id in attachment_ids:
            self._ledger.attachments.pop(attachment_id, None)

    def rehearse(self) -> None:
        """Runs the largest step on padding: it compiles every kernel and takes the most memory."""
        largest = self._largest
        self._forward(largest)
        self._sample(largest.rows)
        places = torch.zeros(self.limits.max_scored_tokens, dtype=torch.int64, device=self._device)
        self._forward(largest, PromptWork([], places)).log_softmax(dim=1, dtype=torch.float32)
        self._picker.rehearse(self._logits, self._buffer.rows(largest.rows, 0).slots)
        # Smaller steps have kernels of their own.
        for size in (*MATVEC_TOKEN_COUNTS, *(tile.max_tokens for tile in LORA_TILE_SHAPES)):
            if size < largest.tokens:
                self._forward(largest._replace(tokens=size, rows=min(size, largest.rows)))

    def capture_graphs(self) -> int:
        shapes = graph_shapes(self.limits, self._tile_planner)
        self._graphs = StepGraphs(shapes, self._try_products, self._forward, self._sample)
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
        started = Stamp(self._device)
        prompts = PromptWork.of(rows.with_options, self._spec.vocab_size, self._device)
        graphs = None if prompts else self._graphs
        padded = graphs.fit(exact) if graphs else None
        shape = padded or exact

        self._tables.apply(step, self._ledger.position_offsets)
        for group, appends in zip(self.groups, step.block_appends, strict=True):
            if appends.copies:
                group.copy_blocks(unpack_ints(appends.copies).reshape(-1, 2))
        self._buffer.write(shape, rows, tiles)
        if self.lora and exact.has_adapters:
            self.lora.write(shape, rows, prompts.scoring_rows if prompts else [])
        outputs = StepOutputs(self._num_valid_ids) if rows.with_options else None
        if graphs and padded:
            graphs.forward[padded]()
        else:
            scored = self._forward(exact, prompts)
            if outputs and prompts and prompts.scoring_rows:
                outputs.add_prompt_scores(prompts.scoring_rows, scored, self._tables.sequences)

        picking = [row for row in rows.with_options if row.yields]
        if outputs and picking:
            outcome = self._pick(exact.rows, picking, outputs)
        else:
            outcome = graphs.sample[shape.rows]() if graphs and padded else self._sample(exact.rows)
        launched = LaunchedStep(step.step_number, rows.epochs, outcome, started, outputs)
        for row in picking:
            if row.options.follows_tokens:
                row.options.read_newest = partial(launched.token_id, row.row)
        return launched

    def _try_products(self, shape: StepShape) -> None:
        """cuBLAS may load or allocate for a new size, which a capture forbids."""
        head = self._model.head
        kinds = {(it.num_inputs, *it.widths.values()): it for it in self._model.linears()}
        for count in {shape.tokens, shape.rows}:
            for linear in kinds.values():
                linear(self._logits.new_zeros(count, linear.num_inputs), None)
        head(self._logits.new_zeros(shape.rows, head.num_inputs), None, self._logits[: shape.rows])

    def _forward(self, shape: StepShape, prompts: PromptWork | None = None) -> Tensor:
        """Leaves each row's logits in their buffer, and returns those of the scored tokens."""
        tables, tiles = self._tables.sequences, self._buffer.tiles(shape)
        rows = self._buffer.rows(shape.rows, shape.tokens)
        inputs = self._kernels.gather_inputs(tables, rows, self.limits.tokens_per_block)
        if prompts:
            inputs = prompts.edit(inputs)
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
                group.sink_tokens,
            )
            attend = self._kernels.bind_attention(batch)
            for layer, blocks in zip(group.layers, layer_blocks, strict=True):
                caches[layer] = LayerCache(blocks, kv_places, attend)
        by_layer = [caches[layer] for layer in range(len(caches))]
        adapt = self.lora.bind() if self.lora and shape.has_adapters else (None, None)
        virtual_tokens = prompts.virtual_tokens if prompts else None
        step = ForwardStep(self._kernels, inputs, by_layer, self._cos_sins, *adapt, virtual_tokens)
        hidden, logits = self._model.forward(step), self._logits[: shape.rows]
        if len(hidden) == shape.rows:
            return self._model.logits(hidden, step, out=logits)[:0]
        together = self._model.logits(hidden, step)
        logits.copy_(together[: shape.rows])
        return together[shape.rows :]

    def _pick(self, num_rows: int, picking: list[OptionRow], outputs: StepOutputs) -> Tensor:
        rows = self._buffer.rows(num_rows, 0)
        picks = self._picker.pick(self._logits[:num_rows], rows.slots, picking, outputs)
        return self._kernels.advance_sequences(self._tables.sequences, rows, *picks)

    def _sample(self, num_rows: int) -> Tensor:
        # A row in mid-prompt is sampled too, and not advanced: that checks its KV for NaN.
        tables, rows = self._tables.sequences, self._buffer.rows(num_rows, 0)
        logits, sampling = self._logits[:num_rows], self._tables.sampling
        cutoffs = self._kernels.find_cutoffs(logits, rows.slots, sampling)
        token_ids, logprobs = self._kernels.sample(
            logits, None, cutoffs, rows.slots, tables.num_known, sampling
        )
        return self._kernels.advance_sequences(tables, rows, token_ids, logprobs)
