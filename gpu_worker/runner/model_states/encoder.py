"""Runs a model's encoder over each sequence's whole input, in the step that the sequence joins."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_worker.batch.errors import require
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch, read_column
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.cuda_graphs import GraphPool
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.pooling import HeadWeights, pool_rows
from gpu_worker.models.encoders import EncoderSpec
from gpu_worker.runner.model_states.base import Forward, ModelState, Prepared
from gpu_worker.runner.model_states.cross_tables import CrossTables
from gpu_worker.runner.model_states.encoder_pass import EncoderInput, EncoderPass
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints


class _Due(NamedTuple):
    """What a step encodes for one sequence, with that sequence's row and options."""

    input: EncoderInput
    row: int
    options: worker_pb2.SequenceOptions

    def cut(self, count: int) -> tuple["_Due", "_Due"]:
        """Split the sequence's inputs after this many of them."""
        whole = self.input
        tokens = np.split(whole.token_ids, [whole.lengths[:count].sum()])
        head, tail = (
            self._replace(input=whole._replace(token_ids=ids, lengths=lengths))
            for ids, lengths in zip(tokens, np.split(whole.lengths, [count]), strict=True)
        )
        return head, tail


def _passes(due: Sequence[_Due], max_inputs: int) -> Iterator[list[_Due]]:
    """A sequence may hold several inputs, so a step may have more of them than a pass has rows."""
    part: list[_Due] = []
    room = max_inputs
    for one in due:
        while len(one.input.lengths) > room:
            if room:
                head, one = one.cut(room)
                part.append(head)
            yield part
            part, room = [], max_inputs
        part.append(one)
        room -= len(one.input.lengths)
    yield part


class EncoderState(ModelState):
    """Encodes new sequences' inputs, and returns the outputs or embeddings that they ask for."""

    def __init__(
        self,
        spec: EncoderSpec,
        limits: Limits,
        encoder: EncoderPass,
        head_of: Callable[[int], HeadWeights] | None,
    ) -> None:
        """`head_of` gives the classification head of the adapter in a slot."""
        self._pooler, self._head_of = encoder.model.pooler, head_of
        self._spec = spec
        self._config = spec.encoder
        self._limits = limits
        self._encoder = encoder

    def check(self, step: worker_pb2.StepRequest, batch: PersistentBatch) -> None:
        limits, config, slots = self._limits, self._config, set(unpack_ints(step.slots).tolist())
        num_blocks = limits.cross.num_blocks if limits.cross else 0
        for sequence in step.new_sequences:
            own, attachment = sequence.encoding, batch.attachment_of(sequence)
            lengths = read_column(own.lengths, "encoding.lengths", limits.max_encoder_tokens + 1)
            if len(lengths):
                fits = lengths.min() > 0 and lengths.sum() == own.num_tokens
                fits &= not (num_blocks or sequence.options.returns_encoder_output or attachment)
                require(fits, "encoding.lengths does not fit the sequence")
            else:
                fits = 0 < own.num_tokens <= limits.max_encoder_tokens
                require(fits, "encoding.num_tokens is wrong")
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
            count = len(read_column(own.token_ids, "encoding.token_ids", self._spec.num_input_ids))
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
        by_kind: dict[bool, list[_Due]] = defaultdict(list)
        for sequence in sequences:
            row, options = by_slot[sequence.slot], sequence.options
            one = self._input(sequence, batch, int(rows.adapter_slots[row]))
            by_kind[one.features is not None].append(_Due(one, row, options))
        for _, due in sorted(by_kind.items()):
            for part in _passes(due, self._limits.max_batch_size):
                self._run_pass(part, outputs)
        return Prepared(rows)

    def capture_graphs(self, pool: GraphPool) -> int:
        return self._encoder.capture_graphs(pool)

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        for inputs in self._dummy_inputs(shapes):
            hidden, bound = self._encoder.run(inputs, is_warm_up=True)
            if self._pooler:
                for mode in (*self._pooler.plan.modes, self._pooler.head.mode):
                    pool_rows(hidden, bound, mode)

    def _run_pass(self, due: Sequence[_Due], outputs: StepOutputs | None) -> None:
        hidden, bound = self._encoder.run([it.input for it in due])
        if outputs is None:
            return
        if any(it.options.returns_encoder_output for it in due):
            parts = hidden.split([len(it.input.token_ids) for it in due])
            for it, part in zip(due, parts, strict=True):
                if it.options.returns_encoder_output:
                    outputs.add_encoded("encoder_output", [it.row], part[None])
        if not (pooler := self._pooler):
            return
        pool = partial(pool_rows, hidden, bound)
        owners = [it for it in due for _ in range(len(it.input.lengths))]
        if any(it.options.returns_embedding for it in due):
            wanting = [it.row if it.options.returns_embedding else None for it in owners]
            outputs.add_encoded("embedding", wanting, pooler.embed(pool))
        if any(it.options.returns_scores for it in due):
            slots = {
                place: it.input.adapter_slot
                for place, it in enumerate(owners)
                if it.options.returns_scores
            }
            for places, logits in pooler.classify(pool(pooler.head.mode), slots, self._head_of):
                outputs.add_encoded("scores", [owners[place].row for place in places], logits)

    def _input(
        self, sequence: worker_pb2.NewSequence, batch: PersistentBatch, adapter_slot: int
    ) -> EncoderInput:
        own, attachment = sequence.encoding, batch.attachment_of(sequence)
        token_ids, features = unpack_ints(own.token_ids), None
        if attachment and attachment.encoder_features.size:
            width = self._config.feature_size or self._spec.hidden_size
            features = attachment.encoder_features.reshape(-1, width)
            token_ids = np.zeros(own.num_tokens, np.int32)
        lengths = unpack_ints(own.lengths) if own.lengths else np.array([len(token_ids)], np.int32)
        block_ids = unpack_ints(own.block_ids)
        return EncoderInput(token_ids, lengths, features, block_ids, adapter_slot, own.language)

    def _dummy_inputs(self, shapes: Sequence[StepShape]) -> Iterator[list[EncoderInput]]:
        """Yield inputs that fill each shape. They have no blocks, so they write nothing."""
        config, longest = self._config, self._limits.max_encoder_tokens
        frames = np.zeros((config.num_frames, config.feature_size), np.float32)
        features, no_blocks = frames if frames.size else None, np.zeros(0, np.int32)
        for shape in shapes:
            count, rest = divmod(shape.tokens, longest)
            lengths = [longest] * count + [rest] * bool(rest and not config.feature_size)
            if lengths := lengths[: self._limits.max_batch_size]:
                yield [
                    EncoderInput(
                        np.zeros(n, np.int32), np.array([n], np.int32), features, no_blocks
                    )
                    for n in lengths
                ]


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
