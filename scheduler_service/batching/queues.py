"""The request queues: whether each sequence is running in a slot, waiting, or parked."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from operator import attrgetter

from scheduler_service.batching.adapter_admission import AdapterAdmission
from scheduler_service.batching.fairness import FairQueues
from scheduler_service.batching.sequence import NO_SLOT, Sequence
from scheduler_service.kv.manager import Copies, KvManager
from scheduler_service.kv.match import PrefixMatch

# A sequence that has been held for more than this many ticks gives up its slot.
IDLE_TICKS = 4
# Subtracting this from a serial number puts a sequence before all that arrive in the usual way.
_HEAD_START = 1 << 60

_order = attrgetter("scheduling_order")


class RequestQueues:
    """Requests add, hold, fork and remove their sequences. The planner starts and preempts them."""

    def __init__(self, kv: KvManager, num_slots: int, adapters: AdapterAdmission) -> None:
        self.kv = kv
        # Both lists are in scheduling order: by priority, and then by age.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.parked: set[Sequence] = set()  # held, and without a slot
        self.tenants = FairQueues()
        self.num_preemptions = 0
        # This is called whenever there may be a new step to plan.
        self.on_change: Callable[[], None] = lambda: None
        # This is called with a beam and a fork of it that has got a slot.
        self.on_fork: Callable[[Sequence, Sequence], None] = lambda parent, child: None
        # These are called with a new sequence, and with one that is about to be removed.
        self.on_add: Callable[[Sequence], None] = lambda sequence: None
        self.on_remove: list[Callable[[Sequence], None]] = []
        self._adapters = adapters
        self._free_slots = list(reversed(range(num_slots)))
        self._serials = count()

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence. The caller has checked that it fits the pools alone."""
        sequence.scheduling_order = (-sequence.priority, next(self._serials), 0)
        self.tenants.join(sequence)
        self._enqueue(sequence)
        self._adapters.on_add(sequence)
        self.on_add(sequence)
        self.on_change()

    def move_up(self, sequence: Sequence, serial: int) -> None:
        """Orders a sequence that has no slot as if it had arrived with an earlier one."""
        if serial >= sequence.scheduling_order[1]:
            return
        if not sequence.num_holds:
            self._dequeue(sequence)
        sequence.num_places_gained += sequence.scheduling_order[1] - serial
        self._adapters.reorder(sequence, (-sequence.priority, serial, next(self._serials)))
        self._set_aside(sequence)

    def adopt(self, sequence: Sequence, goes_first: bool = True) -> None:
        """Takes a sequence from another worker, as if it had been preempted here or as a newcomer.

        A steady flow of sequences that go first would starve the rest, and their adapters.
        As for `add`, the caller has checked that it fits the pools alone, and has set
        `blocks.num_public_blocks` for this worker's block size.
        """
        _forget_slot(sequence)
        sequence.adapter_slot = None
        sequence.last_step = sequence.last_drafted_step = sequence.num_idle_ticks = 0
        sequence.num_places_gained = 0
        sequence.blocks.clear()
        sequence.blocks.hashes = []
        has_begun = goes_first and sequence.stats.num_cached_tokens is not None
        serial = next(self._serials) - _HEAD_START * (goes_first + has_begun)
        sequence.scheduling_order = (-sequence.priority, serial, 0)
        self.tenants.join(sequence)
        self._set_aside(sequence)
        if has_begun:
            self._adapters.on_add_paused(sequence)
        else:
            self._adapters.on_add(sequence)
        self.on_add(sequence)
        self.on_change()

    def remove(self, sequence: Sequence) -> None:
        """Removes a sequence, whether it ended, failed or was cancelled."""
        for listener in self.on_remove:
            listener(sequence)
        if result := sequence.kv_result:
            blocks = sequence.blocks
            if sequence.pin_seconds:
                pin = self.kv.pin(blocks, sequence.token_ids, sequence.pin_seconds)
                result.pin_id, result.num_pinned_blocks = pin
            for table in blocks.tables[: len(self.kv.paged)] if sequence.returns_block_ids else ():
                result.block_tables.add(block_ids=table)
        if sequence.slot != NO_SLOT:
            self._free_slot(sequence)
        elif sequence.num_holds:
            self.parked.remove(sequence)
        else:
            self._dequeue(sequence)
        self.tenants.leave(sequence)
        self._adapters.on_remove(sequence)
        self.on_change()

    def hold(self, sequence: Sequence) -> None:
        """Keeps a sequence out of further steps until each of its holds is released."""
        if sequence.slot == NO_SLOT and not sequence.num_holds:
            self._dequeue(sequence)
            self.parked.add(sequence)
        sequence.num_holds += 1
        sequence.steady_end = 0

    def release(self, sequence: Sequence) -> None:
        sequence.num_holds -= 1
        sequence.num_idle_ticks = 0
        if sequence.slot == NO_SLOT and not sequence.num_holds:
            self.parked.remove(sequence)
            self._enqueue(sequence)
        self.on_change()

    def choose_token(self, sequence: Sequence, token_id: int) -> None:
        """Appends the host-chosen token that a sequence is being held for, and releases it."""
        sequence.token_ids.append(token_id)
        sequence.is_announced, sequence.width, sequence.edited_logits = False, 1, b""
        self.release(sequence)

    def resample(self, sequence: Sequence, edited_logits: bytes) -> None:
        """Has a held sequence compute its last token again, and sample from these logits."""
        sequence.num_computed = min(sequence.num_computed, len(sequence.token_ids) - 1)
        sequence.is_announced, sequence.edited_logits = False, edited_logits
        self.release(sequence)

    def rewrite(self, sequence: Sequence, num_kept: int, token_ids: Iterable[int]) -> None:
        """Replaces the end of a sequence's tokens. It restarts from the prefix cache."""
        if sequence.slot != NO_SLOT:
            self._free_slot(sequence)
            self._set_aside(sequence)
        del sequence.token_ids[num_kept:]
        del sequence.blocks.hashes[num_kept // self.kv.tokens_per_block :]
        sequence.token_ids.extend(token_ids)
        self.on_change()

    def fork(self, parent: Sequence) -> Sequence:
        """Copies a beam that is held for its next token. The two share blocks, copy-on-write."""
        child = replace(
            parent,
            token_ids=parent.token_ids[:],
            blocks=parent.blocks.without_tables(),
            scheduling_order=(*parent.scheduling_order[:2], next(self._serials)),
            slot=NO_SLOT,
            is_announced=False,
            num_holds=1,
            num_computed=0,
        )
        self.tenants.join(child)
        self._adapters.on_add_paused(child)
        if parent.slot != NO_SLOT and self._free_slots:
            self.kv.fork(parent.blocks, child.blocks)
            self._take_slot(child, parent.num_computed)
            self.on_fork(parent, child)
        else:
            self.parked.add(child)
        return child

    def tick(self) -> None:
        """Counts idle time, and preempts the sequences that have been held for too long."""
        for sequence in [sequence for sequence in self.running if sequence.num_holds]:
            sequence.num_idle_ticks += 1
            if sequence.num_idle_ticks > IDLE_TICKS:
                self.preempt(sequence)
                self.on_change()

    def finish_transfer(self, number: int) -> None:
        """Lets the sequences run whose blocks have now come from the host."""
        for sequence in self.running:
            if 0 < sequence.awaited_transfer <= number:
                sequence.awaited_transfer = 0
                self.kv.publish(sequence.blocks, sequence.token_ids, sequence.num_computed)
        self.on_change()

    def start(self, sequence: Sequence, match: PrefixMatch, step_number: int) -> Copies:
        """Gives a waiting sequence a slot and its cached prefix. The step must make the copies."""
        self._dequeue(sequence)
        kv, stats, blocks = self.kv, sequence.stats, sequence.blocks
        before = kv.num_allocations
        start = kv.start(blocks, match, sequence.token_ids, step_number)
        stats.count_allocations(before, kv.num_allocations)
        if stats.num_cached_tokens is None:
            stats.num_cached_tokens = min(start.num_tokens, sequence.num_prompt_tokens)
            stats.num_reused_blocks = len(kv.paged) * kv.blocks_for(start.num_tokens)
            num_known = len(kv.paged) * kv.blocks_for(len(sequence.token_ids))
            stats.num_missed_blocks = num_known - stats.num_reused_blocks
            stats.num_onboarded_blocks = sum(len(hit.on_host) for hit in match.hits)
            stats.num_cached_encoder_tokens = blocks.num_encoder_tokens - match.num_encoder_tokens
        elif sequence.later_prompts and not sequence.epoch:
            stats.num_cached_tokens += min(start.num_tokens, sequence.num_prompt_tokens)
        self._take_slot(sequence, start.num_tokens)
        sequence.awaited_transfer = start.transfer
        return start.copies

    def preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's slot and blocks. It will recompute what is then no longer cached."""
        self._free_slot(sequence)
        self._set_aside(sequence)
        self.num_preemptions += 1
        sequence.stats.num_preemptions += 1

    def _take_slot(self, sequence: Sequence, num_computed: int) -> None:
        sequence.slot, sequence.num_computed = self._free_slots.pop(), num_computed
        insort(self.running, sequence, key=_order)
        insort(self.tenants.of(sequence).running, sequence, key=_order)
        self._adapters.on_start(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        _delete(self.running, sequence)
        _delete(self.tenants.of(sequence).running, sequence)
        self._adapters.on_pause(sequence)
        self.kv.release(sequence.blocks, sequence.token_ids, sequence.last_step)
        # The slot is free at once, because the worker edits its tables in step order.
        self._free_slots.append(sequence.slot)
        _forget_slot(sequence)

    def _set_aside(self, sequence: Sequence) -> None:
        if sequence.num_holds:
            self.parked.add(sequence)
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_order)
        insort(self.tenants.of(sequence).waiting, sequence, key=_order)

    def _dequeue(self, sequence: Sequence) -> None:
        _delete(self.waiting, sequence)
        _delete(self.tenants.of(sequence).waiting, sequence)


def _forget_slot(sequence: Sequence) -> None:
    sequence.slot, sequence.is_announced = NO_SLOT, False
    sequence.epoch += 1
    sequence.awaited_transfer = sequence.steady_end = 0
    sequence.num_computed = sequence.num_tokens_in_flight = sequence.num_steps_in_flight = 0


def _delete(sequences: list[Sequence], sequence: Sequence) -> None:
    index = bisect_left(sequences, sequence.scheduling_order, key=_order)
    assert sequences[index] is sequence
    del sequences[index]
