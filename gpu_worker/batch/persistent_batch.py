"""The persistent batch, which is the host's record of every slot from step to step.

A step is a diff against it, and is checked here before any of it becomes an index on the device.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.attachments import Attachment
from gpu_worker.batch.errors import require
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows, Ints, SequenceRows
from gpu_worker.batch.slot_options import OptionRow, SlotOp, SlotOptions
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_api.wire.limits import MAX_CASCADE_SPANS_PER_ROW, MAX_DRAFT_TOKENS
from octavo_kernels.attention.tiles import CascadeSpan


class PersistentBatch:
    def __init__(
        self,
        limits: Limits,
        vocab_size: int,
        num_valid_ids: int,
        ops: Sequence[SlotOp],
    ) -> None:
        self.attachments: dict[int, Attachment] = {}
        self.position_offsets = np.zeros(limits.max_batch_size, np.int32)
        self._options: dict[int, SlotOptions] = {}
        self._num_valid_ids = num_valid_ids
        self._ops = ops
        self._limits = limits
        self._vocab_size = vocab_size
        self._last_step = 0
        self._is_void = False
        # The two lengths count drafts in flight as accepted, and `_num_unsure` says how many such
        # drafts there are.
        self._epochs, self._num_known, self._num_scheduled, self._num_unsure = np.zeros(
            (4, limits.max_batch_size), np.int32
        )
        self._first_steps = np.zeros(limits.max_batch_size, np.int64)  # of each slot's sequence
        # Another thread appends each result here: the step's number, its slots, their numbers of
        # drafts, and how many of those were accepted.
        self._verdicts: deque[tuple[int, Ints, Ints, Ints]] = deque()
        self._adapter_slots = np.full(limits.max_batch_size, NO_ADAPTER, np.int32)
        # An activated adapter applies only from a position on. This has that position by slot,
        # until the sequence has passed it.
        self._adapter_starts: dict[int, int] = {}
        # This is where each block table ends. Under a sliding window, earlier entries may never
        # have been set.
        self._num_blocks = np.zeros((len(limits.groups), limits.max_batch_size), np.int32)

    def attachment_of(self, sequence: worker_pb2.NewSequence) -> Attachment | None:
        return self.attachments.get(sequence.options.attachment_id)

    def record(
        self,
        step: worker_pb2.StepRequest,
        check: Callable[[worker_pb2.StepRequest], None] | None = None,
    ) -> SequenceRows:
        """Check a step, apply it and return its rows. `check` adds the model states' checks."""
        # A bad step is partly recorded and never reaches the device. So the steps that were already
        # queued behind it would be checked against lengths and blocks that the device lacks.
        require(not self._is_void, "an earlier step was bad")
        self._is_void = True
        rows = self._record(step)
        if check:
            check(step)
        self._is_void = False
        return rows

    def expect_drafts(self, slots: Ints, counts: Ints) -> Callable[[Ints], None]:
        """Count the newest step's drafts as accepted, and return a function that corrects that.

        Any thread may call it with the numbers accepted. If it does so before the scheduler has the
        result, no bound here is above the scheduler's.
        """
        for column in (self._num_known, self._num_scheduled, self._num_unsure):
            column[slots] += counts
        number = self._last_step
        return lambda num_accepted: self._verdicts.append((number, slots, counts, num_accepted))

    def is_unchanged_since(self, step_number: int, slots: Ints) -> NDArray[np.bool_]:
        """Say for each slot whether it still holds the sequence that it held in that step."""
        return self._first_steps[slots] <= step_number

    def _settle(self) -> None:
        while self._verdicts:
            number, slots, counts, num_accepted = self._verdicts.popleft()
            is_there = self.is_unchanged_since(number, slots)
            self._num_unsure[slots] -= counts * is_there
            for column in (self._num_known, self._num_scheduled):
                column[slots] -= (counts - num_accepted) * is_there

    def _record(self, step: worker_pb2.StepRequest) -> SequenceRows:
        limits = self._limits
        require(step.step_number == self._last_step + 1, "step_number is out of order")
        self._last_step += 1
        self._settle()
        for sequence in step.new_sequences:
            self._record_sequence(sequence)
        require(len(step.block_appends) == len(self._num_blocks), "block_appends: one per group")
        for group, counts, appends in zip(
            limits.groups, self._num_blocks, step.block_appends, strict=True
        ):
            if not appends.ByteSize():
                continue
            slots = read_column(appends.slots, "block_appends.slots", limits.max_batch_size)
            indices = read_column(appends.indices, "indices", limits.max_blocks_per_sequence)
            block_ids = read_column(appends.block_ids, "block_ids", group.num_blocks)
            require(len(slots) == len(indices) == len(block_ids), "block_appends is ragged")
            np.maximum.at(counts, slots, indices + 1)
            copies = read_column(appends.copies, "copies", group.num_blocks)
            require(len(copies) % 2 == 0, "copies must come in pairs")
        copies = read_column(step.state_copies, "state_copies", limits.max_batch_size)
        require(len(copies) % 2 == 0, "state_copies must come in pairs")

        return self._record_rows(step)

    def _record_rows(self, step: worker_pb2.StepRequest) -> SequenceRows:
        limits = self._limits
        slots = read_column(step.slots, "slots", limits.max_batch_size)
        scheduled = read_column(step.num_tokens, "num_tokens", limits.max_batch_tokens + 1)
        require(len(set(slots.tolist())) == len(slots) == len(scheduled), "slots: one per row")
        require(scheduled.sum() <= limits.max_batch_tokens, "num_tokens exceeds the step's limit")
        query_lens, num_drafts = scheduled, None
        if step.num_drafts:
            num_drafts = read_column(step.num_drafts, "num_drafts", MAX_DRAFT_TOKENS + 1)
            require(len(num_drafts) == len(slots), "num_drafts: one per row")
            require(len(slots) + num_drafts.sum() <= limits.max_step_picks, "too many drafts")
            query_lens = scheduled - num_drafts
        require((query_lens > 0).all(), "num_tokens holds a 0, or only drafts")
        starts, known = self._num_scheduled[slots], self._num_known[slots]
        room = self._num_blocks[:, slots].min(axis=0) * limits.tokens_per_block
        require((starts + scheduled <= room).all(), "num_tokens exceeds a sequence's blocks")
        context_lens = starts + query_lens
        is_known = (context_lens <= known) & (starts + scheduled <= limits.max_model_len)
        require(is_known.all(), "num_tokens exceeds a sequence's tokens")
        yields = context_lens == known
        require((yields | (scheduled == query_lens)).all(), "drafts must follow all known tokens")
        with_options = self._option_rows(slots, query_lens, context_lens, scheduled - query_lens)
        self._num_scheduled[slots] = context_lens
        self._num_known[slots] = known + yields
        least_lens = context_lens - self._num_unsure[slots]
        spans = self._cascade_spans(step, query_lens, least_lens)
        adapter_slots, nodes = self._adapter_slots[slots], np.zeros_like(slots)
        num_base = self._num_base_tokens(slots, starts)
        if num_base is not None:
            adapter_slots[num_base >= query_lens] = NO_ADAPTER
        rows = HostRows(
            slots, query_lens, context_lens, adapter_slots, nodes, spans, with_options, num_base
        )
        return SequenceRows(rows, self._epochs[slots], least_lens, yields, num_drafts)

    def _num_base_tokens(self, slots: Ints, starts: Ints) -> Ints | None:
        """Count each row's tokens before its adapter's activation, if any row has such tokens."""
        pending = self._adapter_starts
        if not pending or pending.keys().isdisjoint(slots.tolist()):
            return None
        positions = np.array([pending.get(slot, 0) for slot in slots.tolist()], np.int32)
        for slot in slots[(positions > 0) & (positions <= self._num_scheduled[slots])].tolist():
            del pending[slot]
        counts: Ints = np.maximum(positions - starts, 0)
        return counts

    def _option_rows(
        self, slots: Ints, query_lens: Ints, context_lens: Ints, num_drafts: Ints
    ) -> list[OptionRow]:
        if not self._options or self._options.keys().isdisjoint(slots.tolist()):
            return []
        last_positions = context_lens + num_drafts + self.position_offsets[slots]
        require((last_positions <= self._limits.max_model_len).all(), "a position is too high")
        columns = (
            slots,
            context_lens - query_lens,
            context_lens,
            query_lens.cumsum() - query_lens,
            context_lens == self._num_known[slots],
            self._num_unsure[slots],
        )
        rows = [
            OptionRow(row, options, *values)
            for row, (slot, *values) in enumerate(zip(*(c.tolist() for c in columns), strict=True))
            if (options := self._options.get(slot))
        ]
        num_scored = sum(len(row.prompt_part) for row in rows if row.options.asked.scores_prompt)
        require(num_scored <= self._limits.max_scored_tokens, "too many tokens are scored")
        for row in rows if num_drafts.any() else ():
            is_able = not num_drafts[row.row] or row.options.allows_drafts
            require(is_able, "a row's options allow no drafts")
        for row in rows:
            if row.options.ends_with_prompt and row.end >= row.options.num_prompt_tokens:
                del self._options[row.options.slot]
        return rows

    def _cascade_spans(
        self, step: worker_pb2.StepRequest, query_lens: Ints, context_lens: Ints
    ) -> list[CascadeSpan]:
        if not step.cascade_spans:
            return []
        require(self._limits.min_shared_tokens, "cascade_spans: this worker takes none")
        spans = []
        ends, counts = np.zeros((2, len(query_lens)), np.int32)
        for span in step.cascade_spans:
            rows = read_column(span.rows, "cascade_spans.rows", len(query_lens))
            require(0 < len(set(rows.tolist())) == len(rows), "cascade_spans.rows must differ")
            require((ends[rows] == span.start).all(), "cascade_spans must run on from 0")
            require(span.start < span.end, "cascade_spans holds an empty span")
            ends[rows] = span.end
            counts[rows] += 1
            spans.append(CascadeSpan(span.start, span.end, rows))
        require((query_lens[counts > 0] == 1).all(), "cascade_spans: a row has several tokens")
        require((ends < context_lens).all(), "cascade_spans reach past a row's computed tokens")
        require(counts.max() <= MAX_CASCADE_SPANS_PER_ROW, "cascade_spans: a row has too many")
        return spans

    def _record_sequence(self, sequence: worker_pb2.NewSequence) -> None:
        slot = sequence.slot
        is_valid = 0 <= sequence.num_valid_token_ids <= self._vocab_size
        require(is_valid, "num_valid_token_ids is out of range")
        options = self._read_options(sequence) if sequence.HasField("options") else None
        num_virtual = (
            len(options.attachment.embedding_table) if options and options.attachment else 0
        )
        num_tokens = len(
            read_column(sequence.token_ids, "token_ids", self._vocab_size + num_virtual)
        )
        require(options or not sequence.edited_logits, "edited_logits needs options")
        require(0 <= slot < self._limits.max_batch_size, "slot is out of range")
        require(num_tokens <= self._limits.max_model_len, "token_ids exceeds max_model_len")
        require(0 <= sequence.num_computed_tokens < num_tokens, "num_computed_tokens is too high")
        self._adapter_slots[slot] = NO_ADAPTER
        if sequence.HasField("adapter_slot"):
            limit = self._limits.adapters.num_device_slots if self._limits.adapters else 0
            require(0 <= sequence.adapter_slot < limit, f"adapter_slot must be below {limit}")
            self._adapter_slots[slot] = sequence.adapter_slot
        self._adapter_starts.pop(slot, None)
        if sequence.adapter_start > sequence.num_computed_tokens:
            require(sequence.adapter_start < num_tokens, "adapter_start is past the tokens")
            self._adapter_starts[slot] = sequence.adapter_start
        self._epochs[slot] = sequence.epoch
        self._num_known[slot] = num_tokens
        self._num_scheduled[slot] = sequence.num_computed_tokens
        self._num_unsure[slot], self._first_steps[slot] = 0, self._last_step
        self._num_blocks[:, slot] = 0
        self.position_offsets[slot] = options.position_offset if options else 0
        self._options.pop(slot, None)
        if options:
            self._options[slot] = options

    def _read_options(self, sequence: worker_pb2.NewSequence) -> SlotOptions:
        asked, vocab_size = sequence.options, self._vocab_size
        attachment = self.attachment_of(sequence)
        require(attachment or not asked.attachment_id, "attachment_id is unknown")
        num_prompt_tokens, token_ids = asked.num_prompt_tokens, sequence.token_ids
        require(0 < 4 * num_prompt_tokens <= len(token_ids), "num_prompt_tokens is out of range")
        read_column(token_ids[4 * num_prompt_tokens :], "token_ids", vocab_size)
        num_positions = len(attachment.position_ids) if attachment else 0
        require(num_positions in (0, num_prompt_tokens), "position_ids: one per prompt token")
        if attachment and attachment.rotations:
            count, delta = len(attachment.rotations.cos_sin), attachment.rotations.delta
            require(-delta <= count <= num_prompt_tokens, "rotations do not fit")
        require(all(0 <= i < vocab_size for i in asked.end_ids), "end_ids is out of range")
        require(len(sequence.edited_logits) in (0, 4 * vocab_size), "edited_logits is not a row")
        drafts, num_logits = (
            asked.draft_token_ids,
            len(attachment.draft_logits) if attachment else 0,
        )
        require(len(drafts) <= MAX_DRAFT_TOKENS, "draft_token_ids: there are too many")
        num_valid_ids = sequence.num_valid_token_ids or self._num_valid_ids
        require(all(0 <= i < num_valid_ids for i in drafts), "a draft is out of range")
        require(num_logits in (0, len(drafts)), "draft_logits: one row per draft")
        return SlotOptions(sequence, attachment, self._ops, num_valid_ids)


def read_column(data: bytes, name: str, limit: int) -> Ints:
    require(len(data) % 4 == 0, f"{name} is not a column")
    values = unpack_ints(data)
    # Read as unsigned, a negative value exceeds any limit, so one comparison checks both bounds.
    require(not data or values.view(np.uint32).max() < limit, f"{name} must be below {limit}")
    return values
