"""Fills the tree tables with a step's drafts, from a caller, a guess or the drafter."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from gpu_worker.batch.errors import require
from gpu_worker.batch.persistent_batch import read_column
from gpu_worker.batch.rows import Ints, SequenceRows
from gpu_worker.device import cuda_graphs
from gpu_worker.device.transfer import staged, upload
from gpu_worker.speculation.drafter import DraftContext, Drafter, Wanted
from octavo_api.v1 import worker_pb2
from octavo_api.wire.limits import MAX_GUESS_TOKENS
from octavo_kernels.runtime.tensors import PADDING
from octavo_kernels.speculation import place_guesses
from octavo_kernels.speculation.reference.ngrams import GUESS_HEADER_WORDS


class Drafting:
    def __init__(self, context: DraftContext, drafter: Drafter | None, max_drafts: int) -> None:
        self._context = context
        self._drafter = drafter
        self._max_drafts = max_drafts
        self._device = context.groups[0].pool.device
        limits = context.limits
        self._max_rows = min(
            drafter.max_rows if drafter else 0, limits.max_batch_size, limits.max_step_picks // 2
        )
        powers = (1 << bit for bit in range(self._max_rows.bit_length()))
        self._sizes = sorted({*powers, self._max_rows} - {0})
        # The first row holds slots and the second their counts. Each starts on 16 bytes.
        self._wanted = context.zeros(2, -(-self._max_rows // 4) * 4, dtype=torch.int32).fill_(
            PADDING
        )
        self._last_wanted = b""
        self._graphs: dict[tuple[int, int], Callable[[], object]] = {}

    def warm_up(self) -> None:
        self._place_guesses(np.full((1, GUESS_HEADER_WORDS), PADDING, np.int32))
        if self._drafter:
            self._drafter.warm_up()
        for stage in self._each_stage().values():
            stage()

    def capture_graphs(self) -> None:
        """Capture the stages. `warm_up` must already have let cuBLAS load what they need."""
        self._graphs = cuda_graphs.capture(self._each_stage())

    def draft(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> Ints | None:
        """Return each row's number of drafts, at most what was scheduled, or None for no drafts."""
        if self._drafter:
            self._drafter.follow(step, rows)
        if rows.num_drafts is None:
            return None
        known, counts = rows.known, np.zeros_like(rows.num_drafts)
        # A drafter starts from what the sequence's last step left.
        is_own = (known.query_lens == 1) & (rows.least_lens > 1)
        if step.new_sequences:
            is_own &= ~np.isin(known.slots, [sequence.slot for sequence in step.new_sequences])
        if step.guesses:
            guessed = self._write_guesses(step.guesses, known.slots)
            counts[guessed], is_own[guessed] = rows.num_drafts[guessed], False
        for row in known.with_options:
            if given := row.options.asked.draft_token_ids:
                is_own[row.row] = False
                if row.end == row.options.num_prompt_tokens:
                    counts[row.row] = min(rows.num_drafts[row.row], len(given))
                    self._write_chain(row.options.slot, list(given))
        own = np.flatnonzero(is_own & (rows.num_drafts > 0))[: self._max_rows]
        if self._drafter and len(own):
            scheduled = np.minimum(rows.num_drafts[own], self._max_drafts)
            wanted = Wanted(known.slots[own], scheduled, known.context_lens[own])
            counts[own] = self._drafter.prepare(wanted)
            if len(own := own[counts[own] > 0]):
                wanted = Wanted(known.slots[own], counts[own], known.context_lens[own])
                self._run(self._drafter, wanted)
        return counts if counts.any() else None

    def _write_guesses(self, guesses: Sequence[worker_pb2.Guess], slots: Ints) -> list[int]:
        """Write the suffix drafter's drafts, and return their rows."""
        rows = {slot: row for row, slot in enumerate(slots.tolist())}
        size = max(len(guess.token_ids) for guess in guesses)
        require(size <= 4 * MAX_GUESS_TOKENS, "guesses: one is too long")
        packed = np.full((len(guesses), GUESS_HEADER_WORDS + size // 4), PADDING, np.int32)
        for words, guess in zip(packed, guesses, strict=True):
            require(guess.slot in rows and guess.start >= 0, "guesses: one has no place")
            token_ids = read_column(guess.token_ids, "guesses.token_ids", 1 << 31)
            words[:GUESS_HEADER_WORDS] = guess.slot, guess.start
            words[GUESS_HEADER_WORDS:][: len(token_ids)] = token_ids
        self._place_guesses(packed)
        return [rows[guess.slot] for guess in guesses]

    def _place_guesses(self, packed: Ints) -> None:
        tables, vocab_size = self._context.tables, self._context.spec.vocab_size
        place_guesses(tables.sequences, tables.trees, upload(packed, self._device), vocab_size)

    def _write_chain(self, slot: int, token_ids: list[int]) -> None:
        trees, nodes = self._context.tables.trees, slice(1, len(token_ids) + 1)
        chain = upload(np.array([token_ids, range(len(token_ids))], np.int32), self._device)
        trees.token_ids[slot, nodes], trees.parents[slot, nodes] = chain

    def _run(self, drafter: Drafter, wanted: Wanted) -> None:
        size = num_rows = len(wanted.slots)
        if self._device.type == "cuda":
            size = next(size for size in self._sizes if size >= num_rows)
        columns = np.full(self._wanted.shape, PADDING, np.int32)
        columns[:, :num_rows] = wanted.slots, wanted.counts
        # Each upload holds the device up for several microseconds.
        if (packed := columns.tobytes()) != self._last_wanted:
            self._wanted.copy_(staged(columns, self._device), non_blocking=True)
            self._last_wanted = packed
        for stage in drafter.stages_for(int(wanted.counts.max())):
            drafter.load_stage(stage, wanted, size)
            if graph := self._graphs.get((size, stage)):
                graph()
            else:
                drafter.run_stage(stage, *self._wanted[:, :size])

    def _each_stage(self) -> dict[tuple[int, int], Callable[[], object]]:
        """List every stage at every size, largest first, so that later graphs reuse its memory."""
        if not (drafter := self._drafter):
            return {}
        return {
            (size, stage): partial(drafter.run_stage, stage, *self._wanted[:, :size])
            for size in reversed(self._sizes)
            for stage in drafter.stages
        }
