"""Runs a model's encoder over each sequence's whole input, in the step that the sequence joins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpu_worker.batch.errors import require
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch, read_column
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.encoders import EncoderSpec
from gpu_worker.runner.model_states.base import Forward, ModelState, Prepared
from gpu_worker.runner.model_states.cross_tables import CrossTables
from gpu_worker.runner.model_states.encoder_pass import EncoderInput, EncoderPass
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints


class EncoderState(ModelState):
    """Encodes new sequences' inputs, and returns the outputs or embeddings that they ask for."""

    def __init__(self, spec: EncoderSpec, limits: Limits, encoder: EncoderPass) -> None:
        self._spec = spec
        self._config = spec.encoder
        self._limits = limits
        self._encoder = encoder

    def check(self, step: worker_pb2.StepRequest, batch: PersistentBatch) -> None:
        limits, config, slots = self._limits, self._config, set(unpack_ints(step.slots).tolist())
        num_blocks = limits.cross.num_blocks if limits.cross else 0
        for sequence in step.new_sequences:
            own, attachment = sequence.encoding, batch.attachment_of(sequence)
            require(0 < own.num_tokens <= limits.max_encoder_tokens, "encoding.num_tokens is wrong")
            count = len(read_column(own.block_ids, "encoding.block_ids", num_blocks))
            needed = -(-own.num_tokens // limits.tokens_per_block) * bool(num_blocks)
            require(count == needed, "encoding.block_ids must hold the encoder's output")
            require(0 <= own.language < (len(config.languages) or 1), "no such encoding.language")
            mask_bytes = attachment.cross_attention_mask.size if attachment else 0
            require(mask_bytes % own.num_tokens == 0, "cross_attention_mask is ragged")
            require(own.runs or num_blocks, "with no decoder, the encoder must run")
            if not own.runs:
                continue
            require(sequence.slot in slots, "a sequence whose encoder runs needs a row")
            count = len(read_column(own.token_ids, "encoding.token_ids", self._spec.vocab_size))
            size = attachment.encoder_features.size if attachment else 0
            if config.feature_size:
                fits = size == config.num_frames * config.feature_size
                fits &= own.num_tokens == config.max_tokens
            else:
                width = self._spec.hidden_size
                fits = own.num_tokens * width == (size or count * width)
            require(fits, "encoding.num_tokens is not the length of its input")
        total = sum(it.encoding.num_tokens for it in step.new_sequences if it.encoding.runs)
        require(total <= limits.max_batch_tokens, "the encoder's tokens exceed the step's limit")

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        if not (sequences := [it for it in step.new_sequences if it.encoding.runs]):
            return Prepared(rows)
        by_slot = {slot: row for row, slot in enumerate(rows.slots.tolist())}
        due = [(it, by_slot[it.slot]) for it in sequences]
        inputs = [self._input(it, batch, int(rows.adapter_slots[row])) for it, row in due]
        for has_features in sorted({it.features is not None for it in inputs}):
            own = [i for i, it in enumerate(inputs) if (it.features is not None) == has_features]
            hidden, bound = self._encoder.run([inputs[i] for i in own])
            if outputs is None:
                continue
            parts = hidden.split([len(inputs[i].token_ids) for i in own])
            asked = [(due[i][0].options, due[i][1]) for i in own]
            for (options, row), part in zip(asked, parts, strict=True):
                if options.returns_encoder_output:
                    outputs.add_encoded("encoder_output", [row], part[None])
            if any(options.returns_embedding for options, _ in asked):
                wanting = [row if options.returns_embedding else None for options, row in asked]
                outputs.add_encoded("embedding", wanting, self._encoder.model.pool(hidden, bound))
        return Prepared(rows)

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        for inputs in self._dummy_inputs(shapes):
            hidden, bound = self._encoder.run(inputs, is_warm_up=True)
            if self._config.embedding_size:
                self._encoder.model.pool(hidden, bound)

    def _input(
        self, sequence: worker_pb2.NewSequence, batch: PersistentBatch, adapter_slot: int
    ) -> EncoderInput:
        own, attachment = sequence.encoding, batch.attachment_of(sequence)
        token_ids, features = unpack_ints(own.token_ids), None
        if attachment and attachment.encoder_features.size:
            width = self._config.feature_size or self._spec.hidden_size
            features = attachment.encoder_features.reshape(-1, width)
            token_ids = np.zeros(own.num_tokens, np.int32)
        block_ids = unpack_ints(own.block_ids)
        return EncoderInput(token_ids, features, block_ids, adapter_slot, own.language)

    def _dummy_inputs(self, shapes: Sequence[StepShape]) -> Iterator[list[EncoderInput]]:
        """Yield inputs that fill each shape. They have no blocks, so they write nothing."""
        config, longest = self._config, self._limits.max_encoder_tokens
        frames = np.zeros((config.num_frames, config.feature_size), np.float32)
        features, no_blocks = frames if frames.size else None, np.zeros(0, np.int32)
        for shape in shapes:
            count, rest = divmod(shape.tokens, longest)
            lengths = [longest] * count + [rest] * bool(rest and not config.feature_size)
            if lengths := lengths[: self._limits.max_batch_size]:
                yield [EncoderInput(np.zeros(n, np.int32), features, no_blocks) for n in lengths]


class CrossAttentionState(ModelState):
    """Lets a decoder attend to the keys and values that its encoder wrote."""

    def __init__(self, limits: Limits, group: CacheGroup) -> None:
        self.cross_group = group
        self._tables = CrossTables(limits, group.pool)

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        self._tables.add_sequences(step)
        # Self-attention and cross-attention share one plan, which must suit the longer context.
        context_lens = np.maximum(rows.context_lens, self._tables.lengths(rows.slots))
        return Prepared(replace(rows, context_lens=context_lens), self._tables.edit_for(rows))

    def bind(self, step: ForwardStep) -> ForwardStep:
        return replace(step, cross=self._tables.bind(step))

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        forward(shapes[0], [partial(self._tables.restrict, [], [])])
