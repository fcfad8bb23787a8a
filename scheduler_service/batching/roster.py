"""Where each sequence is: in a slot, in the queue, or parked."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from operator import attrgetter

from scheduler_service.batching.accounts import Accounts
from scheduler_service.batching.gate import Gate
from scheduler_service.batching.sequence import NO_SLOT, Sequence, Tally
from scheduler_service.kv.manager import Copies, KvManager, PrefixMatch

# A held sequence gives up its slot at the tick after this many.
IDLE_TICKS = 4
# More serials than a roster ever gives out.
_HEAD_START = 1 << 60

_rank = attrgetter("rank")


class Roster:
    """The calls that a sequence's owner makes, and the moves that the planner makes."""

    def __init__(self, kv: KvManager, num_slots: int, gate: Gate) -> None:
        self.kv = kv
        # Both in order of rank: by priority, and then by age. Accounts have each tenant's part.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.parked: set[Sequence] = set()  # held, and without a slot
        self.accounts = Accounts()
        self.num_preemptions = 0
        self.on_change: Callable[[], None] = lambda: None
        self._gate = gate
        self._free_slots = list(reversed(range(num_slots)))
        self._serials = count()
        # For the next step: by a twin's slot, the slot whose recurrent state it needs.
        self._state_sources: dict[int, int] = {}

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that it fits the pool alone."""
        sequence.rank = (-sequence.priority, next(self._serials), 0)
        self.accounts.join(sequence)
        self._enqueue(sequence)
        self._gate.on_add(sequence)
        self.on_change()

    def adopt(self, sequence: Sequence, goes_first: bool = True) -> None:
        """Takes it from another roster: as if it had been paused here, or else as a newcomer.

        A steady flow of sequences that go first would starve the rest, and their adapters.
        As for `add`, the caller has checked that it fits the pool alone, and has set
        `blocks.num_public_blocks` for this worker's block size.
        """
        _unseat(sequence)
        sequence.adapter_slot, sequence.is_announced = None, False
        sequence.last_step = sequence.last_drafted_step = sequence.num_idle_ticks = 0
        sequence.blocks.clear()
        sequence.blocks.hashes = []
        has_begun = goes_first and sequence.tally.num_cached_tokens is not None
        serial = next(self._serials) - _HEAD_START * (goes_first + has_begun)
        sequence.rank = (-sequence.priority, serial, 0)
        self.accounts.join(sequence)
        self._set_aside(sequence)
        if has_begun:
            self._gate.on_add_paused(sequence)
        else:
            self._gate.on_add(sequence)
        self.on_change()

    def remove(self, sequence: Sequence) -> None:
        """The one way out, whether it ended, failed or was cancelled."""
        if result := sequence.kv_result:
            blocks = sequence.blocks
            if sequence.pin_seconds:
                pin = self.kv.pin(blocks, sequence.token_ids, sequence.pin_seconds)
                result.pin_id, result.num_pinned_blocks = pin
            for table in blocks.tables if sequence.returns_block_ids else ():
                result.block_tables.add(block_ids=table)
        if sequence.slot != NO_SLOT:
            self._vacate(sequence)
        elif sequence.num_holds:
            self.parked.remove(sequence)
        else:
            self._dequeue(sequence)
        self.accounts.leave(sequence)
        self._gate.on_remove(sequence)
        self.on_change()

    def hold(self, sequence: Sequence) -> None:
        """It gets no further step until each hold is released."""
        if sequence.slot == NO_SLOT and not sequence.num_holds:
            self._dequeue(sequence)
            self.parked.add(sequence)
        sequence.num_holds += 1

    def release(self, sequence: Sequence) -> None:
        sequence.num_holds -= 1
        sequence.num_idle_ticks = 0
        if sequence.slot == NO_SLOT and not sequence.num_holds:
            self.parked.remove(sequence)
            self._enqueue(sequence)
        self.on_change()

    def steer(self, sequence: Sequence, token_id: int) -> None:
        """Gives a steered sequence, which is held for it, its next token."""
        sequence.token_ids.append(token_id)
        sequence.is_announced, sequence.width, sequence.edited_logits = False, 1, b""
        self.release(sequence)

    def repick(self, sequence: Sequence, edited_logits: bytes) -> None:
        """Has a steered sequence compute its last token again, and pick from these logits."""
        sequence.num_computed = min(sequence.num_computed, len(sequence.token_ids) - 1)
        sequence.is_announced, sequence.edited_logits = False, edited_logits
        self.release(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """A twin of a steered sequence, held as it is. They share blocks until either writes."""
        twin = replace(
            parent,
            token_ids=parent.token_ids[:],
            blocks=parent.blocks.without_tables(),
            rank=(*parent.rank[:2], next(self._serials)),
            slot=NO_SLOT,
            num_holds=1,
            num_computed=0,
        )
        self.accounts.join(twin)
        self._gate.on_add_paused(twin)
        if parent.slot != NO_SLOT and self._free_slots:
            self.kv.share(parent.blocks, twin.blocks)
            self._seat(twin, parent.num_computed)
            if self.kv.has_state:
                self._state_sources[twin.slot] = parent.slot
        else:
            self.parked.add(twin)
        return twin

    def tick(self) -> None:
        """Marks time for the sequences that are held in their slots."""
        for sequence in [sequence for sequence in self.running if sequence.num_holds]:
            sequence.num_idle_ticks += 1
            if sequence.num_idle_ticks > IDLE_TICKS:
                self._pause(sequence)
                self.on_change()

    def finish_transfer(self, number: int) -> None:
        for sequence in self.running:
            if 0 < sequence.awaited_transfer <= number:
                sequence.awaited_transfer = 0
                self.kv.publish(sequence.blocks, sequence.token_ids, sequence.num_computed)
        self.on_change()

    def _start(self, sequence: Sequence, match: PrefixMatch, step_number: int) -> Copies:
        self._dequeue(sequence)
        kv, tally = self.kv, sequence.tally
        num_reused, num_missed = kv.num_reused, kv.num_missed
        with self._counting(tally):
            start = kv.start(sequence.blocks, match, sequence.token_ids, step_number)
        if tally.num_cached_tokens is None:
            tally.num_cached_tokens = min(start.num_tokens, sequence.num_prompt_tokens)
            tally.num_reused_blocks = kv.num_reused - num_reused
            tally.num_missed_blocks = kv.num_missed - num_missed
            tally.num_onboarded_blocks = sum(map(len, match.on_host))
            tally.num_cached_encoder_tokens = sequence.blocks.num_encoder_tokens * bool(
                match.cross_hits
            )
        self._seat(sequence, start.num_tokens)
        sequence.awaited_transfer = start.transfer
        return start.copies

    @contextmanager
    def _counting(self, tally: Tally) -> Iterator[None]:
        """Charges it with the blocks that are allocated meanwhile."""
        total, new = self.kv.num_allocations
        yield
        later_total, later_new = self.kv.num_allocations
        tally.num_allocated_blocks += later_total - total
        tally.num_new_blocks += later_new - new

    def _seat(self, sequence: Sequence, num_computed: int) -> None:
        sequence.slot = self._free_slots.pop()
        sequence.num_computed, sequence.is_announced = num_computed, False
        insort(self.running, sequence, key=_rank)
        insort(self.accounts.of(sequence).running, sequence, key=_rank)
        self._gate.on_start(sequence)

    def _pause(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._set_aside(sequence)
        self.num_preemptions += 1
        sequence.tally.num_preemptions += 1

    def _set_aside(self, sequence: Sequence) -> None:
        if sequence.num_holds:
            self.parked.add(sequence)
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_rank)
        insort(self.accounts.of(sequence).waiting, sequence, key=_rank)

    def _dequeue(self, sequence: Sequence) -> None:
        _delete(self.waiting, sequence)
        _delete(self.accounts.of(sequence).waiting, sequence)

    def _vacate(self, sequence: Sequence) -> None:
        _delete(self.running, sequence)
        _delete(self.accounts.of(sequence).running, sequence)
        self._gate.on_pause(sequence)
        self.kv.release(sequence.blocks, sequence.token_ids, sequence.last_step)
        # The slot is free at once: the worker edits its tables in step order.
        self._free_slots.append(sequence.slot)
        _unseat(sequence)


def _unseat(sequence: Sequence) -> None:
    sequence.slot = NO_SLOT
    sequence.epoch += 1
    sequence.awaited_transfer = 0
    sequence.num_computed = sequence.num_tokens_in_flight = sequence.num_steps_in_flight = 0


def _delete(sequences: list[Sequence], sequence: Sequence) -> None:
    index = bisect_left(sequences, sequence.rank, key=_rank)
    assert sequences[index] is sequence
    del sequences[index]
