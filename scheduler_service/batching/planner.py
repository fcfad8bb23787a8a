"""Decides each step for one worker, several steps ahead of the results."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from octavo_api.columns import ROW_FAILED
from scheduler_service.batching.budget import TokenBudget
from scheduler_service.batching.gate import Gate
from scheduler_service.batching.pacer import Pacer
from scheduler_service.batching.policies import CapacityPolicy, static_batch
from scheduler_service.batching.sequence import NO_SLOT, Sequence
from scheduler_service.batching.sharing import SpanFinder
from scheduler_service.batching.step import BlockAppends, Progress, StepPlan, StepResult
from scheduler_service.kv.manager import KvManager, PrefixMatch

# How many waiting prompts a step looks past for one that can start.
_MAX_PASSED_OVER = 32

_arrival = attrgetter("arrival")


@dataclass(frozen=True)
class PlannerLimits:
    max_batch_size: int
    max_batch_tokens: int
    pipeline_depth: int
    step_target_seconds: float = 0.0
    min_shared_tokens: int = 0


class Planner:
    """Older sequences come first for tokens and blocks, so the oldest running one advances.

    A waiting one is overtaken only while the gate holds it, while another computes its prefix,
    or if it is a long prompt behind another.
    """

    def __init__(
        self, kv: KvManager, limits: PlannerLimits, policy: CapacityPolicy, gate: Gate | None = None
    ) -> None:
        self.kv = kv
        # Both oldest first.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.num_preemptions = 0
        self._limits = limits
        self._policy = policy
        self._gate = gate or Gate()
        self._pacer = Pacer(limits.max_batch_tokens, limits.step_target_seconds)
        self._spans = SpanFinder(kv.tokens_per_block, limits.min_shared_tokens)
        self._free_slots = list(reversed(range(limits.max_batch_size)))
        self._in_flight: deque[StepPlan] = deque()
        self._last_step = 0
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that it fits the pool alone."""
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)
        self._gate.on_add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, whether it ended, failed or was cancelled."""
        if sequence.slot == NO_SLOT:
            _delete(self.waiting, sequence)
        else:
            self._vacate(sequence)
        self._gate.on_remove(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is none until something changes."""
        if len(self._in_flight) >= self._limits.pipeline_depth:
            return None
        step = StepPlan(self._last_step + 1, [BlockAppends() for _ in self.kv.pools])
        budget = self._budget()
        if self._continue_running(step, budget):
            self._admit_waiting(step, budget)
        budget.spend_rest(step.grants)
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
        for (sequence, num_granted), epoch, num_computed, num_new in zip(
            step.grants.items(),
            result.epochs,
            result.num_computed_tokens,
            result.num_new_tokens,
            strict=True,
        ):
            start, end = end, end + max(num_new, 0)
            if epoch != sequence.epoch:
                continue
            sequence.num_tokens_in_flight -= num_granted
            sequence.num_steps_in_flight -= 1
            if num_new == ROW_FAILED:
                news.append(Progress(sequence, [], [], True))
                continue
            sequence.num_computed = num_computed
            if num_new:
                token_ids = result.token_ids[start:end]
                sequence.token_ids.extend(token_ids)
                news.append(Progress(sequence, token_ids, result.logprobs[start:end], False))
            self.kv.publish(sequence.blocks, sequence.token_ids, num_computed)
        return step, news

    def _budget(self) -> TokenBudget:
        kinds = [s.is_streaming for s in self.running if not s.is_fully_granted]
        num_streams = sum(kinds)
        num_prompts = len(kinds) - num_streams + min(len(self.waiting), len(self._free_slots))
        prompt_tokens = self._pacer.prompt_tokens(num_streams, num_prompts)
        return TokenBudget(self._limits.max_batch_tokens, prompt_tokens)

    def _continue_running(self, step: StepPlan, budget: TokenBudget) -> bool:
        """Returns False if a sequence is left waiting for blocks, which younger must not take."""
        has_room = True
        # Preemption shortens the list from its end, which the loop has not reached.
        for sequence in self.running:
            num_owed, is_streaming = sequence.num_owed(), sequence.is_streaming
            num_tokens = budget.offer(num_owed, is_streaming=is_streaming)
            if not num_tokens:
                continue
            blocks = sequence.blocks
            num_missing = self.kv.blocks_for(sequence.num_granted + num_tokens) - blocks.num_blocks
            if num_missing > 0:
                has_room = has_room and self._make_room(sequence, num_missing)
                if not has_room:
                    continue
                self.kv.grow(blocks, num_missing)
                _announce_blocks(step, sequence, blocks.num_blocks - num_missing)
            step.grants[sequence] = num_tokens
            budget.spend(sequence, num_owed, num_tokens, is_streaming=is_streaming)
        return has_room

    def _make_room(self, sequence: Sequence, num_blocks: int) -> bool:
        while self.kv.num_free_soon < num_blocks and self.running[-1] is not sequence:
            # Waiting for one that is about to end takes no longer than for a victim to drain.
            if any(other.is_fully_granted for other in self.running):
                break
            youngest = self.running[-1]
            self._vacate(youngest)
            insort(self.waiting, youngest, key=_arrival)
            self.num_preemptions += 1
        return self.kv.num_free >= num_blocks

    def _admit_waiting(self, step: StepPlan, budget: TokenBudget) -> None:
        num_passed_over = num_held_slots = 0
        coming: set[bytes | None] | None = None
        for sequence in self._gate.admissible(self.waiting):
            if len(self._free_slots) <= num_held_slots or num_passed_over > _MAX_PASSED_OVER:
                return
            num_spare = self._policy(sequence, self.running, self.kv)
            if num_spare is None or not budget.num_left_for_prompts:
                return
            # Matched only now: an admission earlier in this step may have evicted blocks.
            match = self.kv.match(sequence.blocks, sequence.token_ids)
            num_owed = len(sequence.token_ids) - match.num_tokens
            num_tokens = budget.offer(num_owed)
            if coming is None:
                coming = {other.blocks.next_hash for other in self.running}
            # A static batch starts together or not at all.
            if match.next_hash and match.next_hash in coming and self._policy is not static_batch:
                num_held_slots, num_tokens = num_held_slots + 1, 0
            if not num_tokens:
                num_passed_over += 1
                continue
            if not self.kv.can_start(match, len(sequence.token_ids), num_spare):
                return
            _delete(self.waiting, sequence)
            self._start(step, sequence, match)
            coming.add(match.next_hash)
            step.grants[sequence] = num_tokens
            budget.spend(sequence, num_owed, num_tokens)

    def _start(self, step: StepPlan, sequence: Sequence, match: PrefixMatch) -> None:
        # All known tokens get their blocks now, so a half-computed prompt never waits for room.
        self.kv.start(sequence.blocks, match, len(sequence.token_ids))
        sequence.slot = self._free_slots.pop()
        sequence.num_computed = match.num_tokens
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(match.num_tokens, sequence.num_prompt_tokens)
        insort(self.running, sequence, key=_arrival)
        self._gate.on_start(sequence)
        step.new_sequences.append(sequence)
        _announce_blocks(step, sequence, 0)

    def _vacate(self, sequence: Sequence) -> None:
        _delete(self.running, sequence)
        self._gate.on_pause(sequence)
        self.kv.release(sequence.blocks, sequence.last_step)
        # The slot is free at once: the worker edits its tables in step order.
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT
        sequence.epoch += 1
        sequence.num_computed = sequence.num_tokens_in_flight = sequence.num_steps_in_flight = 0


def _announce_blocks(step: StepPlan, sequence: Sequence, first: int) -> None:
    for appends, table in zip(step.block_appends, sequence.blocks.tables, strict=True):
        appends.slots += [sequence.slot] * (len(table) - first)
        appends.indices += range(first, len(table))
        appends.block_ids += table[first:]


def _delete(sequences: list[Sequence], sequence: Sequence) -> None:
    index = bisect_left(sequences, sequence.arrival, key=_arrival)
    assert sequences[index] is sequence
    del sequences[index]
