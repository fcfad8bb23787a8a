"""Runners for models with an encoder, which runs first in the step that a sequence joins."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.cross_tables import CrossTables
from gpu_worker.batch.errors import require
from gpu_worker.batch.kv_cache import allocate_group
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import read_column
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.encoders import EncoderSpec, WithEncoder
from gpu_worker.runner.encoder_pass import EncoderPass, Input
from gpu_worker.runner.runner import Runner
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.prompts import PromptWork
from gpu_worker.sampling.results import LaunchedStep
from gpu_worker.speculation.drafter import Method
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints


class _EncoderRunner(Runner):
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
        super().__init__(spec, model, method, limits, processors, dtype, device)
        assert isinstance(spec, EncoderSpec) and isinstance(model, WithEncoder)
        self._config, self._with_encoder = spec.encoder, model
        if limits.cross:
            self.cross_group = allocate_group(limits.cross, spec.head_dim, dtype, device)
        pool = self.cross_group.pool if self.cross_group else None
        self._pass = EncoderPass(spec, model, limits, pool, self.lora, dtype, device)
        self._new: list[worker_pb2.NewSequence] = []

    def launch(self, step: worker_pb2.StepRequest) -> LaunchedStep:
        self._new = list(step.new_sequences)
        return super().launch(step)

    def _check(self, step: worker_pb2.StepRequest) -> None:
        limits, config, slots = self.limits, self._config, set(unpack_ints(step.slots).tolist())
        num_blocks = limits.cross.num_blocks if limits.cross else 0
        for sequence in step.new_sequences:
            own, attachment = sequence.encoding, self._batch.attachment_of(sequence)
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

    def _encode(self, rows: HostRows, outputs: StepOutputs | None) -> None:
        by_slot = {slot: row for row, slot in enumerate(rows.slots.tolist())} if self._new else {}
        due = [(it, by_slot[it.slot]) for it in self._new if it.encoding.runs]
        inputs = [self._input(it, int(rows.adapter_slots[row])) for it, row in due]
        for has_features in {it.features is not None for it in inputs}:
            own = [i for i, it in enumerate(inputs) if (it.features is not None) == has_features]
            hidden, step = self._pass.run([inputs[i] for i in own])
            if outputs is None:
                continue
            parts = hidden.split([len(inputs[i].token_ids) for i in own])
            asked = [(due[i][0].options, due[i][1]) for i in own]
            for (options, row), part in zip(asked, parts, strict=True):
                if options.returns_encoder_output:
                    outputs.add_encoded("encoder_output", [row], part[None])
            if any(options.returns_embedding for options, _ in asked):
                wanting = [row if options.returns_embedding else None for options, row in asked]
                outputs.add_encoded("embedding", wanting, self._with_encoder.pool(hidden, step))

    def _input(self, sequence: worker_pb2.NewSequence, adapter_slot: int) -> Input:
        own, attachment = sequence.encoding, self._batch.attachment_of(sequence)
        token_ids, features = unpack_ints(own.token_ids), None
        if attachment and attachment.encoder_features.size:
            width = self._config.feature_size or self._spec.hidden_size
            features = attachment.encoder_features.reshape(-1, width)
            token_ids = np.zeros(own.num_tokens, np.int32)
        return Input(token_ids, features, unpack_ints(own.block_ids), adapter_slot, own.language)

    def _warm_up_encoder(self) -> None:
        for inputs in self._made_up_inputs():
            hidden, step = self._pass.run(inputs, is_warm_up=True)
            if self._config.embedding_size:
                self._with_encoder.pool(hidden, step)

    def _made_up_inputs(self) -> Iterator[list[Input]]:
        """For each size of step that has kernels of its own."""
        config, longest = self._config, self.limits.max_encoder_tokens
        for shape in self._inputs.warm_up_shapes():
            count, rest = divmod(shape.tokens, longest)
            lengths = [longest] * count + [rest] * bool(rest and not config.feature_size)
            features = np.zeros((config.num_frames, config.feature_size), np.float32)
            inputs = [
                Input(
                    np.zeros(n, np.int32),
                    features if features.size else None,
                    np.zeros(0, np.int32),
                )
                for n in lengths[: self.limits.max_batch_size]
            ]
            if inputs:
                yield inputs


class EncoderOnlyRunner(_EncoderRunner):
    """A sequence has one token, which yields nothing and only carries the results."""

    def warm_up(self) -> None:
        self._warm_up_encoder()

    def capture_graphs(self) -> int:
        return 0

    def _run(self, rows: HostRows, outputs: StepOutputs | None, has_drafts: bool) -> Tensor:
        self._encode(rows, outputs)
        outcome = torch.zeros(len(rows.slots), 4, dtype=torch.int32, device=self._device)
        outcome[:, 0] = 1
        return outcome


class EncoderDecoderRunner(_EncoderRunner):
    @cached_property
    def _cross(self) -> CrossTables:
        assert self.cross_group
        return CrossTables(self.limits, self.cross_group.pool)

    def warm_up(self) -> None:
        super().warm_up()
        self._cross.has_mask = True
        self._forward(self._inputs.largest)
        self._cross.has_mask = False
        self._warm_up_encoder()

    def _run(self, rows: HostRows, outputs: StepOutputs | None, has_drafts: bool) -> Tensor:
        self._encode(rows, outputs)
        self._cross.write(self._new, rows.with_options)
        # Both attentions take the same tiles, which are cut for the longer context.
        context_lens = np.maximum(rows.context_lens, self._cross.lengths[rows.slots])
        return super()._run(replace(rows, context_lens=context_lens), outputs, has_drafts)

    def _can_replay(self) -> bool:
        return self._cross.is_plain

    def _bind(self, shape: StepShape, prompts: PromptWork | None) -> ForwardStep:
        step = super()._bind(shape, prompts)
        return replace(step, cross=self._cross.bind(step))
