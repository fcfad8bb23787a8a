"""Runs steps. Everything here happens on one thread, which keeps ahead of the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.batch.attachments import Attachment
from gpu_worker.batch.errors import require
from gpu_worker.batch.graphs import StepGraphs
from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.batch.kv_cache import CacheGroup, allocate_group
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows, with_drafts
from gpu_worker.batch.shapes import StepShape
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.lora.step import LoraStep
from gpu_worker.lora.targets import Targets
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.prompts import PromptWork
from gpu_worker.sampling.results import Drafted, LaunchedStep, Stamp
from gpu_worker.sampling.sampler import Sampler
from gpu_worker.speculation.drafter import DraftContext, Method
from gpu_worker.speculation.drafting import Drafting
from gpu_worker.vision.embedder import ImageEmbedder
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints

Replays = Mapping[StepShape | tuple[int, bool], Callable[[], Tensor]]


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        model: Model,
        method: Method,
        limits: Limits,
        processors: Processors,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.groups = [allocate_group(it, spec.head_dim, dtype, device) for it in limits.groups]
        self.cross_group: CacheGroup | None = None
        self._spec = spec
        self._processors = processors
        self._model = model
        self._device = device
        self._tables = DeviceTables(limits, len(self.groups), device)
        self._inputs = InputBuilder(spec, self.groups, limits, method.has_trees)
        self.states = self._inputs.states
        self._buffer, largest = self._inputs.buffer, self._inputs.largest
        self._logits = torch.empty(largest.rows, spec.vocab_size, dtype=dtype, device=device)
        pools = [it.pool for it in self.groups if method.has_trees]
        self._sampler = Sampler(self._tables, self._buffer, self._logits, processors, pools)
        context = DraftContext(spec, model, limits, self.groups, self._tables)
        self._drafter = method.make(context) if method.make else None
        self._drafting = Drafting(context, self._drafter, method.info.max_draft_tokens)
        self._images = (
            ImageEmbedder(
                model.vision_encoder,
                spec.hidden_size,
                limits.max_batch_tokens,
                limits.max_model_len,
                limits.tokens_per_block,
            )
            if model.vision_encoder
            else None
        )
        self.lora = None
        if limits.adapters:
            targets = Targets(model)
            self.lora = LoraStep(
                targets, limits.adapters, largest, limits.max_scored_tokens, dtype, device
            )
        self._graphs: StepGraphs | None = None
        self.reset(spec.vocab_size)

    def reset(self, num_valid_ids: int) -> None:
        """Forgets every sequence and attachment."""
        vocab_size, names = self._spec.vocab_size, self._processors.names
        self._batch = PersistentBatch(self.limits, vocab_size, num_valid_ids, names)
        self._num_valid_ids = num_valid_ids
        self._tables.reset(num_valid_ids)

    def whole_groups(self) -> list[CacheGroup]:
        """Shaped as a worker of one rank would have them. Their pools may hold no values."""
        return self.groups

    def attach(self, attachment_id: int, attachment: Attachment) -> None:
        self._batch.attachments[attachment_id] = attachment

    def release(self, attachment_ids: Sequence[int]) -> None:
        for attachment_id in attachment_ids:
            if attachment := self._batch.attachments.pop(attachment_id, None):
                # An idle slot may still name it.
                attachment.pieces.clear()

    def warm_up(self) -> None:
        """Runs the largest step on padding: it compiles every kernel and takes the most memory."""
        self._drafting.warm_up()
        if self._images:
            self._images.warm_up()
        for shape in self._inputs.warm_up_shapes():
            self._forward(shape)
            self._observe(shape, self._sampler.sample(shape.rows, False))
        largest = self._inputs.largest
        places = torch.zeros(self.limits.max_scored_tokens, dtype=torch.int64, device=self._device)
        self._forward(largest, PromptWork([], places)).log_softmax(dim=1, dtype=torch.float32)
        self._sampler.warm_up(largest.rows)

    def capture_graphs(self) -> int:
        shapes = self._inputs.graph_shapes()
        self._graphs = StepGraphs(
            shapes, self._try_products, self._forward, self._sampler.sample, bool(self._drafter)
        )
        self._drafting.capture_graphs()
        return len(shapes)

    def launch(self, step: worker_pb2.StepRequest) -> LaunchedStep:
        sequences = self._batch.record(step, self._check)
        started = Stamp(self._device)
        self._tables.apply(step, self._batch.position_offsets)
        for group, appends in zip(self.groups, step.block_appends, strict=True):
            if appends.copies:
                group.copy_blocks(unpack_ints(appends.copies).reshape(-1, 2))
        if step.state_copies:
            self.states.copy(unpack_ints(step.state_copies).reshape(-1, 2))
        rows, drafted = sequences.known, None
        counts = self._drafting.draft(step, sequences)
        if counts is not None and counts.any():
            drafted = Drafted(counts, self._batch.expect_drafts(rows.slots, counts))
            rows = with_drafts(sequences, counts, self.limits.min_shared_tokens)
        outputs = StepOutputs(self._num_valid_ids) if rows.with_options else None
        outcome = self._run(rows, outputs, bool(drafted))
        epochs = sequences.epochs
        launched = LaunchedStep(step.step_number, epochs, outcome, started, outputs, drafted)
        for row in rows.with_options:
            if row.yields and row.options.follows_tokens:
                row.options.read_newest = partial(launched.token_ids, row.row)
        return launched

    def _check(self, step: worker_pb2.StepRequest) -> None:
        require(
            not any(it.HasField("encoding") for it in step.new_sequences), "there is no encoder"
        )

    def _can_replay(self) -> bool:
        return True

    def _write(self, rows: HostRows) -> tuple[StepShape, StepShape, PromptWork | None, Replays]:
        """Uploads the rows. Returns their shape, and the one that they are padded to."""
        exact, tiles = self._inputs.plan(rows)
        prompts = PromptWork.of(
            rows.with_options, self._spec.vocab_size, self._images, self._device
        )
        graphs = self._graphs if self._can_replay() and not prompts else None
        padded = graphs.fit(exact) if graphs else None
        shape, replay = padded or exact, graphs.replay if graphs and padded else {}
        self._buffer.write(shape, rows, tiles)
        if self.lora and exact.has_adapters:
            self.lora.write(shape, rows, prompts.scoring_rows if prompts else [])
        return exact, shape, prompts, replay

    def _run(self, rows: HostRows, outputs: StepOutputs | None, has_drafts: bool) -> Tensor:
        exact, shape, prompts, replay = self._write(rows)
        picking = [row for row in rows.with_options if row.yields]
        read_drafts = self._sampler.fetch_drafts(exact.rows, picking)
        scored = replay[shape]() if replay else self._forward(exact, prompts)
        if outputs and prompts and prompts.scoring_rows:
            outputs.add_prompt_scores(prompts.scoring_rows, scored, self._tables.sequences)

        if outputs and picking:
            outcome = self._sampler.pick(exact.rows, has_drafts, picking, outputs, read_drafts)
        elif sample := replay.get((shape.rows, has_drafts)):
            outcome = sample()
        else:
            outcome = self._sampler.sample(exact.rows, has_drafts)
        self._observe(exact, outcome)
        return outcome

    def _try_products(self, shape: StepShape) -> None:
        """cuBLAS may load or allocate for a new size, which a capture forbids."""
        kinds = {
            (type(it.stored), it.stored.num_bytes, it.num_inputs, *it.widths.values()): it
            for it in self._model.linears()
            if not it.num_experts
        }
        for count in {shape.tokens, shape.rows}:
            for linear in kinds.values():
                linear(self._logits.new_zeros(count, linear.num_inputs), None)
        if self._model.shard.is_last:
            head, logits = self._model.head, self._logits[: shape.rows]
            head(logits.new_zeros(shape.rows, head.num_inputs), None, logits)

    def _bind(self, shape: StepShape, prompts: PromptWork | None) -> ForwardStep:
        tables, edit = self._tables, prompts.edit if prompts else None
        step = self._inputs.bind(shape, tables.sequences, tables.trees, edit)
        if self.lora and shape.has_adapters:
            adapt_tokens, adapt_rows = self.lora.bind()
            step = replace(step, adapt_tokens=adapt_tokens, adapt_rows=adapt_rows)
        return prompts.apply(step) if prompts else step

    def _forward(self, shape: StepShape, prompts: PromptWork | None = None) -> Tensor:
        """Leaves each row's logits in their buffer, and returns those of the scored tokens."""
        step = self._bind(shape, prompts)
        hidden = self._drafter.run_model(step) if self._drafter else self._model.forward(step)
        logits = self._logits[: shape.rows]
        if len(hidden) == shape.rows:
            return self._model.logits(hidden, step, out=logits)[:0]
        together = self._model.logits(hidden, step)
        logits.copy_(together[: shape.rows])
        return together[shape.rows :]

    def _observe(self, shape: StepShape, outcome: Tensor) -> None:
        if self._drafter:
            rows = self._buffer.rows(shape.rows, shape.tokens)
            self._drafter.observe(rows, self._buffer.nodes(shape.rows), outcome[: shape.rows])
