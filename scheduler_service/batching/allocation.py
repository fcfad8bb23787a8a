"""Allocates KV blocks for a running sequence's scheduled tokens, preempting others if need be."""

import sys

from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan


class BlockAllocator:
    """Allocates the KV blocks of one step, and preempts sequences when there are too few."""

    def __init__(self, queues: RequestQueues, step: StepPlan) -> None:
        # A sequence that lacks blocks preempts those at the end of this list, which shortens it.
        self.preemption_order = queues.tenants.preemption_order()
        # Once a running sequence has gone without a block, no later one may take any.
        self.is_short_of_blocks = False
        self._queues = queues
        self._kv = queues.kv
        self._step = step

    def make_room(self, sequence: Sequence, may_preempt: bool) -> bool:
        """Tells whether there are blocks for at least the sequence's shortest next chunk."""
        if not self._needs_block(sequence):
            return True
        if self.is_short_of_blocks:
            return False
        victims = self.preemption_order
        while may_preempt and not self._has_room(sequence, True) and victims[-1] is not sequence:
            # Waiting for blocks that are about to come free takes no longer than for a victim's.
            if any(map(self._frees_blocks_soon, self._queues.running)):
                break
            self._queues.preempt(victims.pop())
        self.is_short_of_blocks = not self._has_room(sequence, False)
        return not self.is_short_of_blocks

    def allocate(self, sequence: Sequence, least: int, most: int) -> int:
        """Allocates for as many more tokens as there are blocks for, and returns that number.

        There must be room for `least`. The rest leave a block for each other running sequence.
        """
        kv, step = self._kv, self._step
        blocks, start, before = sequence.blocks, sequence.num_scheduled, kv.num_allocations
        if self._needs_copy(sequence):
            step.add_copies(kv.copy_on_write(blocks, sequence.num_computed, step.number))
        if sequence.whole_spans:
            least = max(least, sequence.shortest_chunk(start))
        if most > least:
            num_kept = sys.maxsize if self.is_short_of_blocks else len(self._queues.running) - 1
            most = min(most, kv.max_tokens(blocks, num_kept) - start)
            most = max(sequence.longest_chunk(start, most), least)
        kv.grow(blocks, start + most)
        sequence.stats.count_allocations(before, kv.num_allocations)
        step.announce(sequence)
        return most

    def extend(self, sequence: Sequence, least: int, most: int) -> int:
        """Does as `allocate` does for a sequence that is in the step, if it lacks the blocks."""
        if sequence.num_scheduled + most <= sequence.blocks.num_blocks * self._kv.tokens_per_block:
            return most
        return self.allocate(sequence, least, most)

    def may_run_short(self, prefill: Sequence) -> bool:
        """Whether a prefill needs a block to advance, and the others could leave it none."""
        return self._needs_block(prefill) and not self._kv.has_room(
            prefill.blocks, _least_end(prefill), len(self._queues.running)
        )

    def _needs_block(self, sequence: Sequence) -> bool:
        is_full = _least_end(sequence) > sequence.blocks.num_blocks * self._kv.tokens_per_block
        return is_full or self._needs_copy(sequence)

    def _needs_copy(self, sequence: Sequence) -> bool:
        """Whether the sequence is about to write a block that it shares with another beam."""
        blocks, position = sequence.blocks, sequence.num_computed
        return not sequence.is_announced and self._kv.is_shared(blocks, position)

    def _has_room(self, sequence: Sequence, counts_draining: bool) -> bool:
        return self._kv.has_room(
            sequence.blocks,
            _least_end(sequence),
            self._needs_copy(sequence),
            counts_draining=counts_draining,
        )

    def _frees_blocks_soon(self, sequence: Sequence) -> bool:
        if sequence.is_fully_scheduled and not sequence.awaited_transfer:
            return True
        return self._kv.frees_blocks(sequence.num_computed, sequence.num_scheduled)


def _least_end(sequence: Sequence) -> int:
    """Returns how many tokens the sequence must have blocks for, to advance at all."""
    start = sequence.num_scheduled
    return start + (sequence.shortest_chunk(start) if sequence.whole_spans else 1)
