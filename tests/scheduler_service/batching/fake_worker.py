"""A worker that speaks the step protocol, around the fake model."""

import random
from collections import deque
from dataclasses import dataclass, field

from octavo_api.v1 import kv_pb2, worker_pb2
from octavo_api.wire.columns import (
    ROW_FAILED,
    ROW_STUCK,
    pack_floats,
    pack_ints,
    unpack_floats,
    unpack_ints,
)
from tests.scheduler_service.batching.fake_model import (
    VOCAB_SIZE,
    Script,
    cells_of,
    logits_of,
    next_cell,
    ranked,
)

STEP_SECONDS, TOKEN_SECONDS = 0.01, 0.0001
_REJECTED_DRAFT = -1
_NOT_A_NUMBER = -2


@dataclass
class _Slot:
    script: Script
    epoch: int
    token_ids: list
    cells: list  # what its blocks should hold
    tables: list  # by group, from a place to a block
    options: worker_pb2.SequenceOptions
    edited_logits: list
    fault: int = 0

    @property
    def num_computed(self):
        return len(self.cells)


@dataclass
class _Step:
    response: worker_pb2.StepResponse
    # Both of (group, block) pairs.
    touched: set = field(default_factory=set)
    written: set = field(default_factory=set)
    num_scored: int = 0
    num_logit_rows: int = 0


class FakeWorker:
    """Until a step is answered, it counts as still using its blocks."""

    def __init__(self, limits, tokens_per_block, groups, seed=0):
        self.scripts = []
        self.in_flight = deque()
        self._limits = limits
        self._block_size = tokens_per_block
        self._groups = [group for group in groups if group.kind != kv_pb2.CACHE_KIND_STATE]
        # Recurrent state is the last cell that a slot computed. Its snapshots are the last pool.
        self._states = {} if len(self._groups) < len(groups) else None
        self.pools = [[[None] * tokens_per_block for _ in range(g.num_blocks)] for g in groups]
        self._slots = {}
        self._last_step = self._num_last_rows = 0
        self._random = random.Random(seed)

    def submit(self, message):
        self._last_step += 1
        assert message.step_number == self._last_step, "steps are not consecutive"
        follows_wide = self._num_last_rows >= (self._limits.wide_rows or float("inf"))
        depth = self._limits.pipeline_depth + (
            2 if self._limits.brief_step_seconds else follows_wide
        )
        assert len(self.in_flight) < depth, "the pipeline is too deep"
        slots, counts = _ints(message.slots), _ints(message.num_tokens)
        self._num_last_rows = len(slots)
        assert len(set(slots)) == len(slots), "a slot has two rows"
        assert all(0 <= slot < self._limits.max_batch_size for slot in slots), "no such slot"
        assert min(counts) > 0, "a row has no tokens"
        assert sum(counts) <= self._limits.max_batch_tokens, "the step is over its budget"
        step = _Step(worker_pb2.StepResponse(step_number=message.step_number))
        self._edit_tables(message)
        for group, appends in enumerate(message.block_appends):
            self._copy_blocks(step, group, _ints(appends.copies))

        rows = [self._slots[slot] for slot in slots]
        if self._states is not None:
            self._read_states(step, message, slots)
        for span in message.cascade_spans:
            members = [rows[row] for row in _ints(span.rows)]
            assert all(row.num_computed >= span.end for row in members), "a span is unwritten"
            keys = {tuple(self._read(step, row)[span.start : span.end]) for row in members}
            assert len(keys) == 1, "the rows of a span differ"
        drafts = _ints(message.num_drafts) or [0] * len(rows)
        outputs = [self._run_row(step, i, rows[i], counts[i], drafts[i]) for i in range(len(rows))]
        if self._states is not None:
            self._write_states(step, message, slots)
        step.response.num_drafts = message.num_drafts
        assert step.num_scored <= self._limits.max_scored_tokens, "too many tokens are scored"
        assert step.num_logit_rows <= self._limits.max_logit_rows, "too many rows of logits"
        _fill_columns(step.response, rows, outputs)
        step.response.busy_seconds = STEP_SECONDS + TOKEN_SECONDS * sum(counts)
        self.in_flight.append(step)

    def answer(self):
        return self.in_flight.popleft().response

    def _edit_tables(self, message):
        for new in message.new_sequences:
            token_ids = _ints(new.token_ids)
            assert new.num_computed_tokens < len(token_ids), "no token is left to give logits"
            self._slots[new.slot] = _Slot(
                self.scripts[new.seed],
                new.epoch,
                token_ids,
                cells_of(self.scripts[new.seed], token_ids[: new.num_computed_tokens]),
                [{} for _ in self._groups],
                new.options,
                unpack_floats(new.edited_logits).tolist(),
            )
        assert len(message.block_appends) == len(self._groups), "a cache group is missing"
        for group, appends in enumerate(message.block_appends):
            columns = map(_ints, (appends.slots, appends.indices, appends.block_ids))
            for slot, index, block in zip(*columns, strict=True):
                self._append_block(self._slots[slot], group, index, block)

    def _append_block(self, row, group, index, block):
        row.tables[group][index] = block
        if index * self._block_size < row.num_computed:
            is_busy = any((group, block) in step.written for step in self.in_flight)
            assert not is_busy, "a block is shared while a step in flight writes it"
        else:
            self._overwrite(group, block, [None] * self._block_size)

    def _copy_blocks(self, step, group, copies):
        sources, targets = copies[::2], copies[1::2]
        assert len(set(targets) - set(sources)) == len(targets), "the order of copies matters"
        for source, target in zip(sources, targets, strict=True):
            self._overwrite(group, target, self.pools[group][source][:])
            step.touched.add((group, source))
            step.written.add((group, target))

    def _read_states(self, step, message, slots):
        states, group = self._states, len(self._groups)
        states |= {target: states.get(source) for source, target in _pairs(message.state_copies)}
        for block, slot in _pairs(message.state_restores):
            is_busy = any((group, block) in other.written for other in self.in_flight)
            assert not is_busy, "a snapshot is restored while a step in flight writes it"
            (states[slot],) = self.pools[group][block]
            step.touched.add((group, block))
        for slot in slots:
            cells = self._slots[slot].cells
            assert not cells or states[slot] == cells[-1], "a row continues from a wrong state"

    def _write_states(self, step, message, slots):
        group = len(self._groups)
        self._states |= {slot: self._slots[slot].cells[-1] for slot in slots}
        for slot, block in _pairs(message.state_saves):
            assert (group, block) not in step.touched, "a snapshot is saved over one in use"
            self._overwrite(group, block, [self._states[slot]])
            step.written.add((group, block))
            step.touched.add((group, block))

    def _overwrite(self, group, block, cells):
        is_busy = any((group, block) in step.touched for step in self.in_flight)
        assert not is_busy, "a block is reused while a step in flight touches it"
        self.pools[group][block] = cells

    def _run_row(self, step, number, row, num_scheduled, num_drafts):
        """The row's new (token, log-probability) pairs."""
        script, start = row.script, row.num_computed
        room = (min(map(max, row.tables)) + 1) * self._block_size
        assert start + num_scheduled <= room, "a row goes past the row's blocks"
        num_tokens = 0 if row.fault else num_scheduled
        assert num_drafts <= script.max_drafts, "its drafts are over the row's own limit"
        if script.falls_short and num_tokens:
            num_tokens -= self._random.randint(0, num_drafts)

        cells, output, extras = self._read(step, row), [], worker_pb2.RowOutput()
        for position in range(start, start + num_tokens):
            cells.append(next_cell(script, cells, row.token_ids[position]))
            if script.fails_at is not None and position >= script.fails_at:
                cells[-1] = _NOT_A_NUMBER
            if row.options.scores_prompt and position < row.options.num_prompt_tokens:
                _score(step, row, cells, extras)
            if len(cells) == len(row.token_ids):
                output += _pick(step, row, cells, extras)
        assert len(output) <= 1 + num_drafts, "a row goes past the known tokens"
        row.cells = cells
        self._write(
            step, row, start, cells[start:] + [_REJECTED_DRAFT] * (num_scheduled - num_tokens)
        )
        if extras.ByteSize():
            extras.row = number
            step.response.row_outputs.append(extras)
        if _NOT_A_NUMBER in cells:
            row.fault = ROW_FAILED
        return [] if row.fault else output

    def _read(self, step, row):
        """Checks the cells that its next token sees, and returns them all."""
        for group, (spec, table) in enumerate(zip(self._groups, row.tables, strict=True)):
            first = row.num_computed - spec.window_tokens + 1 if spec.window_tokens else 0
            for position, cell in enumerate(row.cells):
                is_seen = position >= first or position < spec.sink_tokens
                if is_seen and spec.kind != kv_pb2.CACHE_KIND_EMPTY:
                    index, offset = divmod(position, self._block_size)
                    step.touched.add((group, table[index]))
                    assert self.pools[group][table[index]][offset] == cell, "a wrong cell is read"
        return row.cells[:]

    def _write(self, step, row, start, cells):
        for group, (pool, table) in enumerate(zip(self.pools, row.tables, strict=False)):
            for position, cell in enumerate(cells, start):
                index, offset = divmod(position, self._block_size)
                pool[table[index]][offset] = cell
                step.written.add((group, table[index]))
        step.touched |= step.written


def _score(step, row, cells, extras):
    logits = logits_of(row.script, cells)
    step.num_scored += 1
    if not extras.HasField("first_scored"):
        extras.first_scored = len(cells) - 1
    if len(cells) < row.options.num_prompt_tokens:
        extras.prompt_logprobs += pack_floats([logits[row.token_ids[len(cells)]]])
    if row.options.returns_context_logits:
        step.num_logit_rows += 1
        extras.context_logits += pack_floats(logits)


def _pick(step, row, cells, extras):
    logits = logits_of(row.script, cells)
    if row.options.returns_logits:
        step.num_logit_rows += 1
        extras.logits = pack_floats(logits)
    if row.token_ids[-1] == row.script.dead_end:
        row.fault = ROW_STUCK
        return []
    choices, row.edited_logits = ranked(row.edited_logits or logits), []
    if count := min(row.options.num_candidates, VOCAB_SIZE):
        token_ids, logprobs = zip(*choices[:count], strict=True)
        extras.candidates.width, extras.candidates.token_ids = count, pack_ints(token_ids)
        extras.candidate_scores = extras.candidates.logprobs = pack_floats(logprobs)
    row.token_ids.append(choices[0][0])
    return choices[:1]


def _fill_columns(response, rows, outputs):
    pairs = [pair for output in outputs for pair in output]
    counts = [row.fault or len(output) for row, output in zip(rows, outputs, strict=True)]
    response.epochs = pack_ints([row.epoch for row in rows])
    response.num_computed_tokens = pack_ints([row.num_computed for row in rows])
    response.num_new_tokens = pack_ints(counts)
    response.token_ids = pack_ints([token_id for token_id, _ in pairs])
    response.logprobs = pack_floats([logprob for _, logprob in pairs])


def _ints(column):
    return unpack_ints(column).tolist()


def _pairs(column):
    return unpack_ints(column).reshape(-1, 2).tolist()
