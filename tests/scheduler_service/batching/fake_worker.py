"""A worker that speaks the step protocol and keeps numbers in place of KV.

A cell of a block is a hash of the salt and of every token up to its own, and a new token is a
hash of all the cells that its row reads. So any wrong cell changes the output.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from zlib import crc32

from octavo_api.columns import ROW_FAILED, pack_floats, pack_ints, unpack_ints
from octavo_api.v1 import worker_pb2

VOCAB_SIZE = 8
STEP_SECONDS, TOKEN_SECONDS = 0.01, 0.0001
_REJECTED_DRAFT = -1
_NOT_A_NUMBER = -2


@dataclass(frozen=True)
class Script:
    """What the model does for one request. The wire's seed says which script a slot follows."""

    salt: str = ""
    # Requests with equal prompts and variants give equal outputs.
    variant: int = 0
    max_step_tokens: int = 1
    # Whether it may compute fewer tokens than it is granted, down to none.
    falls_short: bool = False
    # The first position whose KV is not finite.
    fails_at: int | None = None


def undisturbed_run(script, prompt, num_tokens):
    """The (token, log-probability) pairs of a run with no blocks, batches or steps."""
    token_ids, cells, output = list(prompt), [], []
    while len(output) < num_tokens:
        cells.append(_next_cell(script, cells, token_ids[len(cells)]))
        if len(cells) == len(token_ids):
            output.append(_sample(script, cells))
            token_ids.append(output[-1][0])
    return output


def _next_cell(script, cells, token_id):
    return hash((cells[-1] if cells else crc32(script.salt.encode()), token_id))


def _sample(script, cells):
    # The log-probability carries 20 more bits of the hash, which float32 holds exactly.
    digest = hash((script.variant, *cells)) >> 8
    return digest % VOCAB_SIZE, -float(digest // VOCAB_SIZE % 2**20)


@dataclass
class _Slot:
    script: Script
    epoch: int
    token_ids: list
    num_computed: int
    tables: list


@dataclass
class _Step:
    # Both of (group, block) pairs.
    touched: set = field(default_factory=set)
    written: set = field(default_factory=set)
    response: worker_pb2.StepResponse | None = None


class FakeWorker:
    """Until a step is answered, it counts as still using its blocks."""

    def __init__(self, limits, tokens_per_block, group_sizes, seed=0):
        self.scripts = []
        self.in_flight = deque()
        self._limits = limits
        self._block_size = tokens_per_block
        self._pools = [[[None] * tokens_per_block for _ in range(size)] for size in group_sizes]
        self._slots = {}
        self._last_step = 0
        self._random = random.Random(seed)

    def submit(self, message):
        self._last_step += 1
        assert message.step_number == self._last_step, "steps are not consecutive"
        assert len(self.in_flight) < self._limits.pipeline_depth, "the pipeline is too deep"
        slots, grants = _ints(message.slots), _ints(message.num_tokens)
        assert len(set(slots)) == len(slots), "a slot has two rows"
        assert all(0 <= slot < self._limits.max_batch_size for slot in slots), "no such slot"
        assert min(grants) > 0, "a row has no tokens"
        assert sum(grants) <= self._limits.max_batch_tokens, "the step is over its budget"
        self._edit_tables(message)

        step = _Step()
        rows = [self._slots[slot] for slot in slots]
        for span in message.shared_spans:
            members = [rows[row] for row in _ints(span.rows)]
            assert all(row.num_computed >= span.end for row in members), "a span is unwritten"
            keys = {tuple(self._read(step, row)[span.start : span.end]) for row in members}
            assert len(keys) == 1, "the rows of a span differ"
        outputs = [self._run_row(step, *row) for row in zip(rows, grants, strict=True)]
        pairs = [pair for output in outputs for pair in output or ()]
        step.response = worker_pb2.StepResponse(
            step_number=message.step_number,
            epochs=pack_ints([row.epoch for row in rows]),
            num_computed_tokens=pack_ints([row.num_computed for row in rows]),
            num_new_tokens=pack_ints([ROW_FAILED if o is None else len(o) for o in outputs]),
            token_ids=pack_ints([token_id for token_id, _ in pairs]),
            logprobs=pack_floats([logprob for _, logprob in pairs]),
            busy_seconds=STEP_SECONDS + TOKEN_SECONDS * sum(grants),
        )
        self.in_flight.append(step)

    def answer(self):
        return self.in_flight.popleft().response

    def _edit_tables(self, message):
        for new in message.new_sequences:
            token_ids = _ints(new.token_ids)
            assert new.num_computed_tokens < len(token_ids), "no token is left to give logits"
            tables = [[] for _ in self._pools]
            self._slots[new.slot] = _Slot(
                self.scripts[new.seed], new.epoch, token_ids, new.num_computed_tokens, tables
            )
        assert len(message.block_appends) == len(self._pools), "a cache group is missing"
        for group, appends in enumerate(message.block_appends):
            columns = map(_ints, (appends.slots, appends.indices, appends.block_ids))
            for slot, index, block in zip(*columns, strict=True):
                self._append_block(self._slots[slot], group, index, block)

    def _append_block(self, row, group, index, block):
        assert index == len(row.tables[group]), "a block table has a gap"
        row.tables[group].append(block)
        if index < row.num_computed // self._block_size:
            is_busy = any((group, block) in step.written for step in self.in_flight)
            assert not is_busy, "a block is shared while a step in flight writes it"
        else:
            is_busy = any((group, block) in step.touched for step in self.in_flight)
            assert not is_busy, "a block is reused while a step in flight touches it"
            self._pools[group][block] = [None] * self._block_size

    def _run_row(self, step, row, num_granted):
        """The row's new (token, log-probability) pairs, or None if it failed."""
        script, start = row.script, row.num_computed
        room = min(map(len, row.tables)) * self._block_size
        assert start + num_granted <= room, "a grant goes past the row's blocks"
        num_tokens = num_granted
        if script.falls_short and self._random.random() < 0.5:
            num_tokens = self._random.randrange(num_granted)

        cells, output = self._read(step, row), []
        for position in range(start, start + num_tokens):
            cells.append(_next_cell(script, cells, row.token_ids[position]))
            if script.fails_at is not None and position >= script.fails_at:
                cells[-1] = _NOT_A_NUMBER
            if len(cells) == len(row.token_ids):
                output.append(_sample(script, cells))
                row.token_ids.append(output[-1][0])
        assert len(output) <= script.max_step_tokens, "a grant is over the row's own limit"
        row.num_computed = len(cells)
        self._write(
            step, row, start, cells[start:] + [_REJECTED_DRAFT] * (num_granted - num_tokens)
        )
        return None if _NOT_A_NUMBER in cells else output

    def _read(self, step, row):
        copies = []
        for group, (pool, table) in enumerate(zip(self._pools, row.tables, strict=True)):
            blocks = table[: -(-row.num_computed // self._block_size)]
            step.touched.update((group, block) for block in blocks)
            copies.append([cell for block in blocks for cell in pool[block]][: row.num_computed])
        assert all(None not in copy for copy in copies), "a row reads an unwritten block"
        assert all(copy == copies[0] for copy in copies), "the cache groups disagree"
        return copies[0]

    def _write(self, step, row, start, cells):
        for group, (pool, table) in enumerate(zip(self._pools, row.tables, strict=True)):
            for position, cell in enumerate(cells, start):
                index, offset = divmod(position, self._block_size)
                pool[table[index]][offset] = cell
                step.written.add((group, table[index]))
        step.touched |= step.written


def _ints(column):
    return unpack_ints(column).tolist()
