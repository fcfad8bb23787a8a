"""Decides each step for one worker, several steps ahead of the results."""

import sys
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

from octavo_api.columns import ROW_FAILED, ROW_STUCK
from scheduler_service.batching.budget import CHUNKING, StepRoom, TokenBudget
from scheduler_service.batching.gate import Gate
from scheduler_service.batching.pacer import Pacer
from scheduler_service.batching.policies import CapacityPolicy
from scheduler_service.batching.roster import Roster
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.sharing import SpanFinder
from scheduler_service.batching.step import BlockAppends, Progress, StepPlan, StepResult
from scheduler_service.kv.manager import KvManager, PrefixMatch

# How many waiting prompts a step looks past for one that can start.
_MAX_PASSED_OVER = 32

_width = attrgetter("width")


@dataclass(frozen=True)
class PlannerLimits:
    max_batch_size: int
    max_batch_tokens: int
    pipeline_depth: int
    step_target_seconds: float = 0.0
    min_shared_tokens: int = 0
    chunking_policy: str = "first-come"
    max_scored_tokens: int = 128
    max_logit_rows: int = 16
    # After a step of so many decodes and nothing else, one more step may be in flight.
    wide_rows: int | None = None


class Planner(Roster):
    """Sequences come in order of rank for tokens and blocks, so the first running one advances.

    A waiting one is overtaken while the gate holds it. Those of its own priority also pass it
    while another computes its prefix, or the step has no more tokens for prompts of its kind.
    """

    def __init__(
        self, kv: KvManager, limits: PlannerLimits, policy: CapacityPolicy, gate: Gate | None = None
    ) -> None:
        super().__init__(kv, limits.max_batch_size, gate or Gate())
        self._limits = limits
        self._policy = policy
        self._pacer = Pacer(limits.max_batch_tokens, limits.step_target_seconds)
        self._spans = SpanFinder(kv.tokens_per_block, limits.min_shared_tokens)
        self._in_flight: deque[StepPlan] = deque()
        self._last_step = 0
        # Whether a running sequence lacks room in this step, and the waiting one that does.
        self._is_short_of_room = False
        self._blocked: Sequence | None = None

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._in_flight)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is none until something changes."""
        if len(self._in_flight) >= self._limits.pipeline_depth + self._is_wide():
            return None
        if self._policy.pauses_for_priority and (first := self._first_to_outrank()):
            self._pause_for(first)
        step = self._fill_step()
        while not step.grants and self._break_deadlock():
            step = self._fill_step()
        if self._blocked and self._blocked.is_beam:
            self._pass_turn(self._blocked)
        self.kv.cool()
        if not step.grants:
            return None
        if self._limits.min_shared_tokens:
            step.shared_spans = self._spans.find(step.grants)
        for sequence, num_tokens in step.grants.items():
            sequence.num_tokens_in_flight += num_tokens
            sequence.num_steps_in_flight += 1
            sequence.last_step = step.number
        self._last_step = step.number
        self._in_flight.append(step)
        return step

    def reconcile(self, result: StepResult) -> tuple[StepPlan, list[Progress]]:
        """Takes the oldest step's result: true lengths replace the grants."""
        step = self._in_flight.popleft()
        if step.number != result.number:
            raise ValueError(f"expected the result of step {step.number}, got {result.number}")
        self.kv.finish_step(step.number)
        self._gate.on_step_finished(step.number)
        self._pacer.observe(sum(step.grants.values()), result.busy_seconds)
        news, end = [], 0
        columns = (result.epochs, result.num_computed_tokens, result.num_new_tokens)
        rows = zip(step.grants.items(), *columns, strict=True)
        for row, ((sequence, num_granted), epoch, num_computed, num_new) in enumerate(rows):
            fault = num_new if num_new < 0 else 0
            start, end = end, end + num_new - fault
            if epoch != sequence.epoch:
                continue
            sequence.num_tokens_in_flight -= num_granted
            sequence.num_steps_in_flight -= 1
            token_ids, extras = result.token_ids[start:end], result.extras.get(row)
            if num_new or extras:
                logprobs = result.logprobs[start:end]
                news.append(Progress(sequence, token_ids, logprobs, fault, extras))
            if num_new == ROW_FAILED:
                continue
            sequence.num_computed = num_computed
            if sequence.is_steered:
                sequence.num_holds += num_new > 0 or num_new == ROW_STUCK
                # Its last token may be computed again, and a block on offer is never written.
                num_computed = min(num_computed, len(sequence.token_ids) - 1)
            else:
                sequence.token_ids.extend(token_ids)
            self.kv.publish(sequence.blocks, sequence.token_ids, num_computed)
        return step, news

    def _is_wide(self) -> bool:
        if not (self._in_flight and (least := self._limits.wide_rows)):
            return False
        newest = self._in_flight[-1]
        return len(newest.grants) >= least and not newest.context_rows

    def _break_deadlock(self) -> bool:
        """Frees some room, if nothing else ever would."""
        if not (self._is_short_of_room or self._blocked):
            return False
        if self._in_flight or any(sequence.awaited_transfer for sequence in self.running):
            return False
        # Beams that wait for their siblings may hold the very room that those need.
        if held := self._stalled_beams():
            self._pause(held[-1])
        elif self.kv.pins and not any(sequence.num_holds for sequence in self.running):
            self.kv.pins.end_oldest()
        else:
            return False
        return True

    def _pass_turn(self, beam: Sequence) -> None:
        """Once all that its siblings do is wait for it, it gets the room of one."""
        siblings = [sequence for sequence in self.running if sequence.tally is beam.tally]
        if siblings and all(sequence.num_holds for sequence in siblings):
            self._pause(siblings[-1])

    def _stalled_beams(self) -> list[Sequence]:
        """Those held in slots for a sibling that could run. The rest wait only for a client."""
        held = [sequence for sequence in self.running if sequence.num_holds and sequence.is_beam]
        due = {s.tally for s in (*self.running, *self.waiting) if not s.num_holds} if held else ()
        return [sequence for sequence in held if sequence.tally in due]

    def _fill_step(self) -> StepPlan:
        step = StepPlan(self._last_step + 1, [BlockAppends() for _ in self.kv.pools])
        budget, self._is_short_of_room, self._blocked = self._budget(), False, None
        top_priority = first.priority if (first := self._first_to_outrank()) else 0.0
        outranked = []
        # Preemption shortens the list from its end, which the loop has not reached.
        for sequence in self.running:
            if sequence.priority < top_priority and not sequence.is_streaming:
                outranked.append(sequence)
            else:
                self._continue(step, budget, sequence)
        # Blocks that a running sequence waits for must not go to a younger one.
        if not self._is_short_of_room:
            self._admit_waiting(step, budget, top_priority if outranked else 0.0)
        for sequence in outranked:
            self._continue(step, budget, sequence, may_pause=False)
        budget.spend_rest(step.grants)
        for sequence in step.context_rows if self.kv.has_windows else ():
            step.grants[sequence] = self._grow(step, sequence, 1, step.grants[sequence])
        return step

    def _budget(self) -> TokenBudget:
        limits = self._limits
        kinds = [
            s.is_streaming
            for s in self.running
            if s.num_computed + s.num_tokens_in_flight < s.max_len - 1
        ]
        num_streams = sum(kinds)
        num_prompts = len(kinds) - num_streams + min(len(self.waiting), len(self._free_slots))
        room = StepRoom(
            limits.max_batch_tokens,
            self._pacer.prompt_tokens(num_streams, num_prompts),
            self.kv.tokens_per_block,
            limits.max_scored_tokens,
            limits.max_logit_rows,
        )
        return CHUNKING[limits.chunking_policy](room)

    def _continue(
        self, step: StepPlan, budget: TokenBudget, sequence: Sequence, may_pause: bool = True
    ) -> None:
        num_owed, is_streaming = sequence.num_owed(), sequence.is_streaming
        if not (num_owed and (num_tokens := budget.offer(sequence, num_owed, is_streaming))):
            return
        # This runs for every row of every step, so the usual case makes no calls.
        reach = sequence.num_computed + sequence.num_tokens_in_flight + num_tokens
        has_blocks = reach <= sequence.blocks.num_blocks * self.kv.tokens_per_block
        if not (has_blocks and sequence.is_announced):
            # Only under a window can a prompt be short of blocks, and then its chunk shrinks.
            least = num_tokens if is_streaming else 1
            if not self._make_room(sequence, sequence.num_granted + least, may_pause):
                return
            num_tokens = self._grow(step, sequence, least, num_tokens)
        budget.spend(sequence, num_owed, num_tokens, is_streaming)
        step.grants[sequence] = num_tokens
        if not is_streaming:
            step.context_rows.append(sequence)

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
        while may_pause and not has_room(True) and self.running[-1] is not sequence:
            # Waiting for blocks that are about to come free takes no longer than for a victim's.
            if any(map(self._frees_soon, self.running)):
                break
            self._pause(self.running[-1])
        self._is_short_of_room = not has_room(False)
        return not self._is_short_of_room

    def _frees_soon(self, sequence: Sequence) -> bool:
        if sequence.is_fully_granted and not sequence.awaited_transfer:
            return True
        return self.kv.has_windows and any(
            group.first_live(sequence.num_granted) > group.first_live(sequence.num_computed)
            for group in self.kv.groups
        )

    def _first_to_outrank(self) -> Sequence | None:
        """The first that the gate lets through. Asked only if it may outrank a running one."""
        if self.waiting and self.running and self.waiting[0].priority > self.running[-1].priority:
            return next(iter(self._gate.admissible(self.waiting)), None)
        return None

    def _pause_for(self, first: Sequence) -> None:
        """Makes room for it, from sequences of lower priority."""
        while self.running and self.running[-1].priority < first.priority:
            match = self._match(first)
            # How much room it needs is not known until its prefix is there.
            if match.next_hash and match.next_hash in self._coming(first.priority):
                return
            spare = self._policy.spare_blocks(first, self.running, self.kv) or []
            num_tokens = len(first.token_ids)
            has_blocks = self.kv.can_start(match, num_tokens, spare, counts_draining=True)
            if has_blocks and self._has_slots(first, 0):
                return
            self._pause(self.running[-1])

    def _admit_waiting(self, step: StepPlan, budget: TokenBudget, min_priority: float) -> None:
        num_passed_over = num_kept_slots = 0
        coming: set[bytes | None] | None = None
        for sequence in self._gate.admissible(self.waiting):
            if num_passed_over > _MAX_PASSED_OVER or not budget.num_left_for_prompts:
                return
            if sequence.priority < min_priority:
                return
            spare = None
            if self._has_slots(sequence, num_kept_slots):
                spare = self._policy.spare_blocks(sequence, self.running, self.kv)
            if spare is None:
                self._blocked = sequence
                return
            # Matched only now: an admission earlier in this step may have evicted blocks.
            match = self._match(sequence)
            num_owed = len(sequence.token_ids) - match.num_tokens
            if coming is None:
                coming = self._coming(min_priority)
            is_coming = match.next_hash is not None and match.next_hash in coming
            is_early = is_coming and not self._policy.starts_together
            if is_early or not (num_tokens := budget.offer(sequence, num_owed, False)):
                num_passed_over, num_kept_slots = num_passed_over + 1, num_kept_slots + is_early
                # One of lower priority would take its room, only to be paused for it.
                min_priority = sequence.priority
            elif self.kv.can_start(match, len(sequence.token_ids), spare):
                step.add_copies(self._start(sequence, match, step.number))
                coming.add(sequence.blocks.next_hash)
                if not sequence.awaited_transfer:
                    # Part of a block may have been reused too.
                    num_owed = len(sequence.token_ids) - sequence.num_computed
                    num_tokens = self._grow(step, sequence, 1, min(num_tokens, num_owed))
                    budget.spend(sequence, num_owed, num_tokens, False)
                    step.grants[sequence] = num_tokens
                    step.context_rows.append(sequence)
            else:
                self._blocked = sequence
                return

    def _coming(self, min_priority: float) -> set[bytes | None]:
        """Blocks that are being computed. A lower priority might never get the tokens for one."""
        return {
            other.blocks.next_hash
            for other in self.running
            if other.blocks.num_published < len(other.blocks.hashes)
            and other.priority >= min_priority
            and not other.num_holds
        }

    def _has_slots(self, sequence: Sequence, num_kept: int) -> bool:
        """Beams that are yet to fork count too, except that the first to run always has room."""
        num_free = len(self._free_slots) - num_kept
        if num_free <= 0 or not self.running:
            return num_free > 0
        return num_free >= sequence.width + sum(map(_width, self.running)) - len(self.running)

    def _match(self, sequence: Sequence) -> PrefixMatch:
        return self.kv.match(sequence.blocks, sequence.token_ids, sequence.num_scored)
