"""Gives a running sequence its tokens for a step, and the blocks that they need."""

import sys

from scheduler_service.batching.budget import TokenBudget
from scheduler_service.batching.gate import Gate
from scheduler_service.batching.roster import Roster
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.stages import StageSpread
from scheduler_service.batching.step import StepPlan
from scheduler_service.kv.manager import KvManager


class Granter(Roster):
    def __init__(self, kv: KvManager, num_slots: int, gate: Gate) -> None:
        super().__init__(kv, num_slots, gate)
        # This step's running sequences. One that lacks blocks takes them from the last.
        self._claimants: list[Sequence] = []
        # Whether a running sequence lacks room in this step.
        self._is_short_of_room = False
        self._spread: StageSpread | None = None

    def _continue(
        self, step: StepPlan, budget: TokenBudget, sequence: Sequence, may_pause: bool = True
    ) -> None:
        num_owed, is_streaming = sequence.num_owed(), sequence.is_streaming
        if not (num_owed and (num_tokens := budget.offer(sequence, num_owed, is_streaming))):
            return
        if self._spread and is_streaming and not self._spread.takes(sequence, step):
            return
        # This runs for every row of every step, so the usual case makes no calls.
        reach = sequence.num_computed + sequence.num_tokens_in_flight + num_tokens
        has_blocks = reach <= sequence.blocks.num_blocks * self.kv.tokens_per_block
        if not (has_blocks and sequence.is_announced):
            # Only under a window can a prompt be short of blocks, and then its chunk shrinks.
            if not self._make_room(sequence, sequence.num_granted + 1, may_pause):
                return
            num_tokens = self._grow(step, sequence, 1, num_tokens)
        budget.spend(sequence, num_owed, num_tokens, is_streaming)
        step.grants[sequence] = num_tokens
        if not is_streaming:
            step.context_rows.append(sequence)

    def _add_drafts(self, step: StepPlan, sequence: Sequence, count: int) -> None:
        """As many as its length and the free blocks allow: nobody is paused for a draft."""
        num_known, granted = step.grants[sequence], sequence.num_granted
        num_tokens = min(num_known + count, sequence.max_len - 1 - granted)
        if granted + num_tokens > sequence.blocks.num_blocks * self.kv.tokens_per_block:
            num_tokens = self._grow(step, sequence, num_known, num_tokens)
        if num_tokens > num_known:
            step.grants[sequence], step.drafts[sequence] = num_tokens, num_tokens - num_known

    def _grow(self, step: StepPlan, sequence: Sequence, least: int, most: int) -> int:
        """Gives it blocks for as many more tokens as it may have, and returns that number.

        It also gets a copy of the block that it will write, if a twin has that too.
        """
        kv, blocks, granted = self.kv, sequence.blocks, sequence.num_granted
        with self._counting(sequence.tally):
            if self._needs_copy(sequence):
                step.add_copies(kv.unshare(blocks, sequence.num_computed, step.number))
            if most > least:
                num_kept = sys.maxsize if self._is_short_of_room else len(self.running) - 1
                most = max(min(most, kv.reach(blocks, num_kept) - granted), least)
            kv.grow(blocks, granted + most)
        step.announce(sequence)
        return most

    def _needs_copy(self, sequence: Sequence) -> bool:
        blocks, position = sequence.blocks, sequence.num_computed
        return not sequence.is_announced and self.kv.is_shared(blocks, position)

    def _make_room(self, sequence: Sequence, reach: int, may_pause: bool) -> bool:
        def has_room(counts_draining: bool) -> bool:
            # Asked anew each time: a victim may have been its last twin.
            num_copies = self._needs_copy(sequence)
            return self.kv.has_room(
                sequence.blocks, reach, num_copies, counts_draining=counts_draining
            )

        if self.kv.blocks_for(reach) <= sequence.blocks.num_blocks and not self._needs_copy(
            sequence
        ):
            return True
        if self._is_short_of_room:
            return False
        while may_pause and not has_room(True) and self._claimants[-1] is not sequence:
            # Waiting for blocks that are about to come free takes no longer than for a victim's.
            if any(map(self._frees_soon, self.running)):
                break
            self._pause(self._claimants.pop())
        self._is_short_of_room = not has_room(False)
        return not self._is_short_of_room

    def _frees_soon(self, sequence: Sequence) -> bool:
        if sequence.is_fully_granted and not sequence.awaited_transfer:
            return True
        return self.kv.has_windows and any(
            group.first_live(sequence.num_granted) > group.first_live(sequence.num_computed)
            for group in self.kv.groups
        )

    def _may_run_short(self, prompt: Sequence) -> bool:
        """Whether it needs a block to advance, and the others could leave it none."""
        reach = prompt.num_granted + 1
        if self.kv.blocks_for(reach) <= prompt.blocks.num_blocks and not self._needs_copy(prompt):
            return False
        return not self.kv.has_room(prompt.blocks, reach, len(self.running))
