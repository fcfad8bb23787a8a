"""The model runner. It launches each step from one thread, which keeps ahead of the device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.batch.attachments import Attachment
from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.layout import whole_group, whole_snapshots
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows, with_drafts
from gpu_worker.batch.shapes import StepShape
from gpu_worker.batch.steady_decodes import SteadyDecodes
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.device import cuda_graphs
from gpu_worker.device.events import DeviceEvent
from gpu_worker.lora.step import LoraStep
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.runner.collectives import Collectives
from gpu_worker.runner.graphs import StepGraphs
from gpu_worker.runner.model_states.base import ModelState, StepEdit
from gpu_worker.runner.results import LaunchedStep
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.sampler import Sampler, rows_with_ops
from gpu_worker.speculation.drafter import DraftContext, Method
from gpu_worker.speculation.drafting import Drafting
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints

# A graph with room for more rows than this often has few in use, so it leaves out the output head.
_MAX_HEAD_ROWS = 256


class Runner:
    """Runs every kind of model on every layout of ranks. What differs is in its collaborators."""

    def __init__(
        self,
        spec: ModelSpec,
        model: Model,
        limits: Limits,
        groups: list[CacheGroup],
        lora: LoraStep | None,
        model_states: Sequence[ModelState],
        collectives: Collectives,
        speculation: Method,
        processors: Processors,
    ) -> None:
        """`spec`, `model` and `groups` are this rank's share. `limits` are the whole worker's."""
        self.limits = limits
        self.groups = groups
        self.lora = lora
        self.model_states = model_states
        self._spec = spec
        self._model = model
        self._collectives = collectives
        self._device = device = groups[0].pool.device
        self._tables = tables = DeviceTables(limits, len(groups), device)
        self._has_drafts = bool(speculation.info.method)
        self._inputs = InputBuilder(spec, groups, limits, speculation.has_trees, self._has_drafts)
        shape = (self._inputs.largest.rows, spec.vocab_size)
        self._logits = torch.empty(shape, dtype=groups[0].dtype, device=device)
        self._head_inputs = self._logits.new_empty(len(self._logits), spec.hidden_size)
        pools = [it.pool for it in groups if speculation.has_trees]
        self._sampler = Sampler(tables, self._inputs.buffer, self._logits, processors, pools)
        context = DraftContext(spec, model, limits, groups, tables)
        self._drafter = speculation.make(context) if speculation.make else None
        self._drafting = Drafting(context, self._drafter, speculation.info.max_draft_tokens)
        self._graphs: StepGraphs | None = None
        self._steady = SteadyDecodes[tuple[StepShape, StepShape | None]]()
        self._graph_edits = [it.graph_edit for it in model_states if it.graph_edit]
        self.reset(spec.vocab_size)

    @property
    def cross_group(self) -> CacheGroup | None:
        return next((it.cross_group for it in self.model_states if it.cross_group), None)

    @property
    def slot_pools(self) -> list[Tensor]:
        return [pool for state in self.model_states for pool in state.slot_pools]

    @property
    def listed_groups(self) -> list[CacheGroup]:
        """The paged groups and then any of state snapshots, as the scheduler numbers them."""
        snapshots = (it.snapshot_group for it in self.model_states if it.snapshot_group)
        return [*self.groups, *snapshots]

    def whole_groups(self) -> list[CacheGroup]:
        """Describe the listed groups as a worker of one rank holds them. Only shapes are valid."""
        paged = [whole_group(*pair) for pair in zip(self.groups, self.limits.groups, strict=True)]
        states, tp = self._spec.states, self._model.shard.tp
        return paged + [whole_snapshots(it, states, tp) for it in self.listed_groups[len(paged) :]]

    def reset(self, num_valid_ids: int) -> None:
        """Forget every sequence and attachment."""
        vocab_size, ops = self._spec.vocab_size, self._sampler.ops
        self._batch = PersistentBatch(self.limits, vocab_size, num_valid_ids, ops)
        self._tables.reset(num_valid_ids)
        self._collectives.reset()

    def attach(self, attachment_id: int, attachment: Attachment) -> None:
        self._batch.attachments[attachment_id] = attachment

    def release(self, attachment_ids: Sequence[int]) -> None:
        for attachment_id in attachment_ids:
            if attachment := self._batch.attachments.pop(attachment_id, None):
                # An idle slot may still refer to the attachment, and would keep its images alive.
                attachment.pieces.clear()

    def warm_up(self) -> None:
        """Run steps of padding, which compile every kernel and reach the peak use of memory."""
        shapes = self._inputs.warm_up_shapes()
        if self._spec.has_decoder:
            self._drafting.warm_up()
            for shape in shapes:
                self._forward(shape)
                self._observe(shape, self._sampler.sample(shape.rows, False))
                if self.lora:
                    # With no adapter in the step, layers take other kernels, which fuse more.
                    self._forward(shape._replace(has_adapters=False))
                if shape.tokens <= self.limits.max_graph_tokens:
                    # Capture does this too, but would compile the kernels one at a time.
                    self._warm_up_matmuls(shape)
            self._sampler.warm_up(shapes[0].rows)
        for state in self.model_states:
            state.warm_up(shapes, self._forward)

    def capture_graphs(self) -> int:
        """Capture the CUDA graphs after `warm_up`, and return the number of step shapes."""
        pool = cuda_graphs.new_pool()
        shapes = self._inputs.graph_shapes() if self._spec.has_decoder else []
        if shapes:
            forward, sample = self._forward_in_graph, self._sampler.sample
            self._graphs = StepGraphs(
                shapes, self._warm_up_matmuls, forward, sample, self._has_drafts, pool
            )
            self._drafting.capture_graphs()
        return len(shapes) + sum(it.capture_graphs(pool) for it in self.model_states)

    def launch(self, step: worker_pb2.StepRequest) -> LaunchedStep:
        """Check a step and queue all of its work on the device, without waiting for any of it."""
        batch = self._batch
        sequences = batch.record(step, self._check)
        started = DeviceEvent(self._device)
        if step.new_sequences:
            self._steady.forget()
        self._tables.apply(step, batch.position_offsets)
        for group, appends in zip(self.groups, step.block_appends, strict=True):
            if appends.copies:
                group.copy_blocks(unpack_ints(appends.copies).reshape(-1, 2))

        rows, settle = sequences.known, None
        num_drafts = self._drafting.draft(step, sequences)
        if num_drafts is not None:
            self._collectives.share_drafts(self._tables.trees, rows.slots, num_drafts)
            settle = batch.expect_drafts(rows.slots, num_drafts)
            rows = with_drafts(sequences, num_drafts, self.limits.min_shared_tokens)

        outputs = StepOutputs() if rows.with_options else None
        edits = []
        for state in self.model_states:
            rows, edit = state.prepare(step, batch, rows, outputs)
            if edit:
                edits.append(edit)
        if self._spec.has_decoder:
            outcome = self._run_decoder(rows, edits, outputs, num_drafts is not None)
        else:
            outcome = self._sampler.skip(len(rows.slots))
        for state in self.model_states:
            state.finish(step)

        number = step.step_number
        settle = self._collectives.expect_result(number, sequences.known.slots, settle)
        launched = LaunchedStep(
            number, sequences.epochs, outcome, started, outputs, num_drafts, settle
        )
        for row in rows.with_options:
            if row.yields and row.options.follows_tokens:
                row.options.read_newest = partial(launched.token_ids, row.row)
        return launched

    def take_result(self, result: worker_pb2.StepResponse) -> None:
        """Apply a result of rank 0, which every rank of a worker hears between the same steps."""
        self._collectives.take_result(result, self._batch, self._tables)

    def _check(self, step: worker_pb2.StepRequest) -> None:
        for state in self.model_states:
            state.check(step, self._batch)

    def _run_decoder(
        self,
        rows: HostRows,
        edits: Sequence[StepEdit],
        outputs: StepOutputs | None,
        has_drafts: bool,
    ) -> Tensor:
        """Launch the forward pass and the sampler, and return the sampler's outcome."""
        upload = partial(self._upload, rows, edits)
        exact, padded = self._steady.upload_once(None if edits else rows, upload)
        graphs, shape = self._graphs if padded else None, padded or exact
        with_ops = rows_with_ops(rows.with_options)
        read_drafts = self._sampler.fetch_drafts(exact.rows, with_ops)

        self._collectives.receive_hidden(exact.tokens, shape.tokens)
        scored = graphs.forward(shape) if graphs else self._forward(exact, edits)
        self._collectives.send_hidden(exact.tokens)
        if graphs and shape.rows > _MAX_HEAD_ROWS and self._model.shard.is_last:
            # The adapters' tiles were cut for many rows, so this must not look like a small step.
            count = max(exact.rows, _MAX_HEAD_ROWS * exact.has_adapters)
            adapt = self.lora.bind()[1] if self.lora and exact.has_adapters else None
            self._model.logits(self._head_inputs[:count], adapt, out=self._logits[:count])

        if self._model.shard.rank:
            outcome = self._sampler.adopt(has_drafts, *self._collectives.receive_picks(exact.rows))
        else:
            if outputs and rows.scored:
                outputs.add_prompt_scores(rows.scored, scored, self._tables.sequences)
            if outputs:
                for state in self.model_states:
                    state.add_outputs(rows, self._logits, outputs)
            if outputs and with_ops:
                outcome = self._sampler.sample_with_ops(
                    exact.rows, has_drafts, with_ops, outputs, read_drafts
                )
            elif graphs and (replay := graphs.sampler(exact.rows, has_drafts)):
                outcome = replay()
            else:
                outcome = self._sampler.sample(exact.rows, has_drafts)
            self._collectives.send_picks(outcome, exact.rows)
        self._observe(exact, outcome)
        return outcome

    def _upload(
        self, rows: HostRows, edits: Sequence[StepEdit]
    ) -> tuple[StepShape, StepShape | None]:
        """Plan and upload the rows. Return their own shape, and that of any graph that they fit."""
        exact, plan = self._inputs.plan(rows)
        padded = None
        if self._graphs and all(it in self._graph_edits for it in edits):
            padded = self._graphs.fit(exact._replace(has_edits=bool(edits)))
        self._inputs.write(padded or exact, rows, plan)
        if self.lora and exact.has_adapters:
            self.lora.write(padded or exact, rows)
        return exact, padded

    def _forward_in_graph(self, shape: StepShape) -> Tensor:
        edits = self._graph_edits if shape.has_edits else ()
        return self._forward(shape, edits, has_head=shape.rows <= _MAX_HEAD_ROWS)

    def _forward(
        self, shape: StepShape, edits: Sequence[StepEdit] = (), has_head: bool = True
    ) -> Tensor:
        """Leave each row's logits in their buffer, and return those of any scored prompt tokens."""
        step = self._inputs.bind(shape, self._tables.sequences, self._tables.trees)
        step = self._collectives.bind(step)
        if self.lora and shape.has_adapters:
            adapt_tokens, adapt_rows = self.lora.bind()
            step = replace(step, adapt_tokens=adapt_tokens, adapt_rows=adapt_rows)
        for state in self.model_states:
            step = state.bind(step)
        for edit in edits:
            step = edit(step)

        hidden = self._drafter.run_model(step) if self._drafter else self._model.forward(step)
        logits = self._logits[: shape.rows]
        if not self._model.shard.is_last:
            self._collectives.keep_hidden(hidden)
            return logits[:0]
        if (kept := step.kept_hidden) is not None:
            kept[: len(hidden)].copy_(hidden[: len(kept)])
        if not has_head:
            self._head_inputs[: shape.rows].copy_(hidden)
            return logits[:0]
        if len(hidden) == shape.rows:
            return self._model.logits(hidden, step.adapt_rows, out=logits)[:0]
        together = self._model.logits(hidden, step.adapt_rows)
        logits.copy_(together[: shape.rows])
        return together[shape.rows :]

    def _observe(self, shape: StepShape, outcome: Tensor) -> None:
        if self._drafter:
            buffer = self._inputs.buffer
            rows, nodes = buffer.rows(shape.rows, shape.tokens), buffer.nodes(shape.rows)
            self._drafter.observe(rows, nodes, outcome[: shape.rows])

    def _warm_up_matmuls(self, shape: StepShape) -> None:
        """Run each matmul once, since cuBLAS may allocate for a new size and capture forbids it."""
        linears = self._model.linears() + (self._drafter.linears() if self._drafter else [])
        kinds = {
            (type(it.stored), it.stored.num_bytes, it.num_inputs, *it.widths.values()): it
            for it in linears
            if not it.num_experts
        }
        for count in {shape.tokens, shape.rows}:
            for linear in kinds.values():
                linear(self._logits.new_zeros(count, linear.num_inputs), None)
        if self._model.shard.is_last:
            head, logits = self._model.head, self._logits[: shape.rows]
            head(logits.new_zeros(shape.rows, head.num_inputs), None, logits)
