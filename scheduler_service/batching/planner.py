"""Decides each step for one worker, several steps ahead of the results."""

from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from octavo_api.wire.columns import ROW_FAILED, ROW_STUCK
from scheduler_service.batching.budget import CHUNKING, StepRoom, TokenBudget
from scheduler_service.batching.drafts import DraftLimits, DraftPolicy
from scheduler_service.batching.gate import Gate
from scheduler_service.batching.granter import Granter
from scheduler_service.batching.pacer import Pacer
from scheduler_service.batching.policies import CapacityPolicy
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.sharing import SpanFinder
from scheduler_service.batching.stages import StageSpread
from scheduler_service.batching.step import BlockAppends, Progress, StepPlan, StepResult
from scheduler_service.batching.turns import Turns, by_tenant, take_turns
from scheduler_service.kv.manager import KvManager, PrefixMatch

# How many waiting prompts a step looks past for one that can start: of one tenant, and of all.
_MAX_PASSED_OVER = 32
_MAX_PASSED_OVER_IN_ALL = 128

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
    # Likewise after any step of decodes alone, while steps take less than this.
    brief_step_seconds: float = 0.0
    drafts: DraftLimits = field(default_factory=DraftLimits)
    num_stages: int = 1  # of the worker's pipeline


@dataclass(slots=True)
class _Intake:
    """How far a step's admissions have come."""

    blocked: Sequence | None = None  # the waiting one that lacks room
    is_encoder_full: bool = False
    num_passed_over: int = 0
    num_kept_slots: int = 0
    coming: set[bytes | None] = field(default_factory=set)  # of those that it has started


class Planner(Granter):
    """Sequences come in order of rank for tokens and blocks, so the first running one advances.

    A waiting one is overtaken while the gate holds it. Those of its own priority also pass it
    while another computes its prefix, or the step has no more tokens for prompts of its kind.

    Rank holds within a tenant. Between tenants, the one with the least usage goes first.
    """

    def __init__(
        self, kv: KvManager, limits: PlannerLimits, policy: CapacityPolicy, gate: Gate | None = None
    ) -> None:
        super().__init__(kv, limits.max_batch_size, gate or Gate())
        self._limits = limits
        self._policy = policy
        self._pacer = Pacer(limits.max_batch_tokens, limits.step_target_seconds)
        self._spans = SpanFinder(kv.tokens_per_block, limits.min_shared_tokens)
        self.drafts = DraftPolicy(limits.drafts)
        self._in_flight: deque[StepPlan] = deque()
        self._last_step = 0
        self._was_brief = False
        if limits.num_stages > 1:
            self._spread = StageSpread(min(limits.num_stages, limits.pipeline_depth))
        self._intake = _Intake()

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._in_flight)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is none until something changes."""
        if len(self._in_flight) >= self._limits.pipeline_depth + self._needs_spare_step():
            return None
        self.accounts.line_up(len(self.running) > self._limits.max_batch_tokens)
        if self._policy.pauses_for_priority and (first := self._first_to_outrank()):
            self._pause_for(first)
        step = self._fill_step()
        while not step.grants and self._break_deadlock():
            step = self._fill_step()
        if (blocked := self._intake.blocked) and blocked.is_beam:
            self._pass_turn(blocked)
        if self._limits.min_shared_tokens:
            step.shared_spans = self._spans.find(step.grants)
        for sequence, count in self.drafts.choose(step, self._limits.max_batch_tokens):
            self._add_drafts(step, sequence, count)
        self.kv.cool()
        if not step.grants:
            return None
        for sequence, num_tokens in step.grants.items():
            sequence.num_tokens_in_flight += num_tokens
            sequence.num_steps_in_flight += 1
            sequence.last_step = step.number
        self.accounts.charge(step.grants)
        if step.encodings:
            self.accounts.charge(step.encodings)
        if self._state_sources:
            step.state_sources, self._state_sources = self._state_sources, {}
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
        num_tokens = sum(step.grants.values()) + sum(step.encodings.values())
        self._pacer.observe(num_tokens, result.busy_seconds)
        self._was_brief = result.busy_seconds < self._limits.brief_step_seconds
        if result.num_drafts:
            self.drafts.observe(step, result)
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

    def _needs_spare_step(self) -> bool:
        """Whether the newest step could end before the one before it has been turned around."""
        if not self._in_flight or (newest := self._in_flight[-1]).context_rows:
            return False
        least = self._limits.wide_rows
        return self._was_brief or bool(least and len(newest.grants) >= least)

    def _break_deadlock(self) -> bool:
        """Frees some room, if nothing else ever would."""
        if not (self._is_short_of_room or self._intake.blocked):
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
        budget, self._is_short_of_room, self._intake = self._budget(), False, _Intake()
        fill = self._fill_in_turns if len(self.accounts) > 1 else self._fill_by_rank
        fill(step, budget)
        budget.spend_rest(step.grants)
        step.encodings |= budget.tower.spent()
        for sequence in step.context_rows if self.kv.has_windows else ():
            step.grants[sequence] = self._grow(step, sequence, 1, step.grants[sequence])
        return step

    def _fill_by_rank(self, step: StepPlan, budget: TokenBudget) -> None:
        top_priority = first.priority if (first := self._first_to_outrank()) else 0.0
        outranked = []
        self._claimants = self.running[:]
        # Preemption shortens the list from its end, which the loop has not reached.
        for sequence in self._claimants:
            if sequence.priority < top_priority and not sequence.is_streaming:
                outranked.append(sequence)
            else:
                self._continue(step, budget, sequence)
        for _ in self._admit(step, budget, self._ready(), top_priority if outranked else 0.0):
            pass
        for sequence in outranked:
            self._continue(step, budget, sequence, may_pause=False)

    def _fill_in_turns(self, step: StepPlan, budget: TokenBudget) -> None:
        """Every stream gets its token. Tenants take turns at the rest, and at the free room."""
        deferred = []
        self._claimants = self.accounts.by_claim_to_blocks()
        for sequence in self._claimants:
            # Only here can one be paused for another: later, it may be in the step already.
            if sequence.is_streaming or self._may_run_short(sequence):
                self._continue(step, budget, sequence)
            else:
                deferred.append(sequence)
        prompts, ready = by_tenant(deferred), by_tenant(self._ready())

        line = (
            (account, self._turns(step, budget, tenant, prompts[tenant], ready[tenant]))
            for account in self.accounts.line
            if (tenant := account.tenant) in prompts or (tenant in ready and self._is_admitting)
        )
        self.accounts.advance_to(take_turns(line, budget))

    def _turns(
        self,
        step: StepPlan,
        budget: TokenBudget,
        tenant: str,
        prompts: list[Sequence],
        ready: list[Sequence],
    ) -> Turns:
        """One tenant's prompts, running and waiting, in the order that they have when alone."""
        top_priority = ready[0].priority if ready else 0.0
        outranked = [sequence for sequence in prompts if sequence.priority < top_priority]
        for sequence in prompts[: len(prompts) - len(outranked)]:
            self._continue(step, budget, sequence, may_pause=False)
            yield False
        yield from self._admit(step, budget, ready, top_priority if outranked else 0.0)
        for sequence in outranked:
            self._continue(step, budget, sequence, may_pause=False)
            yield False
        # It still has the least usage, so what its chunks left is not yet for other tenants.
        budget.spend_rest(step.grants, tenant)

    def _ready(self) -> list[Sequence]:
        return [] if self._is_short_of_room else self._gate.admissible(self.accounts.queues())

    def _budget(self) -> TokenBudget:
        limits = self._limits
        kinds = [
            s.is_streaming
            for s in self.running
            if s.num_computed + s.num_tokens_in_flight < s.max_len - 1
        ]
        num_streams = sum(kinds)
        if self._spread:
            self._spread.begin_step(num_streams)
        num_prompts = len(kinds) - num_streams + min(len(self.waiting), len(self._free_slots))
        room = StepRoom(
            limits.max_batch_tokens,
            self._pacer.prompt_tokens(num_streams, num_prompts),
            self.kv.tokens_per_block,
            limits.max_scored_tokens,
            limits.max_logit_rows,
        )
        return CHUNKING[limits.chunking_policy](room)

    def _first_to_outrank(self) -> Sequence | None:
        """The next to start. The gate is asked only if it may outrank one of its tenant's."""
        accounts = self.accounts
        if not any(account.running and account.is_outranked for account in accounts.line):
            return None
        # Room that another tenant made for its own would go to the one whose turn it is.
        ready = by_tenant(self._gate.admissible(accounts.queues()))
        return next((ready[a.tenant][0] for a in accounts.line if a.tenant in ready), None)

    def _pause_for(self, first: Sequence) -> None:
        """Makes room for it, from its tenant's sequences of lower priority."""
        own = self.accounts.of(first).running
        while own and own[-1].priority < first.priority:
            match = self._match(first)
            # How much room it needs is not known until its prefix is there.
            if match.next_hash and match.next_hash in self._coming(first, first.priority):
                return
            spare = self._policy.spare_blocks(first, self.running, self.kv) or []
            num_tokens = len(first.token_ids)
            has_blocks = self.kv.can_start(match, num_tokens, spare, counts_draining=True)
            if has_blocks and self._has_slots(first, 0):
                return
            self._pause(own[-1])

    def _admit(
        self, step: StepPlan, budget: TokenBudget, ready: list[Sequence], min_priority: float
    ) -> Turns:
        """Starts one tenant's sequences."""
        coming: set[bytes | None] | None = None
        intake, num_passed_over = self._intake, 0
        for sequence in ready:
            if not (self._is_admitting and budget.num_left_for_prompts):
                return
            if num_passed_over > _MAX_PASSED_OVER or sequence.priority < min_priority:
                return
            spare = None
            if self._has_slots(sequence, intake.num_kept_slots):
                spare = self._policy.spare_blocks(sequence, self.running, self.kv)
            if spare is None:
                intake.blocked = sequence
                return
            # Matched only now: an admission earlier in this step may have evicted blocks.
            match = self._match(sequence)
            num_owed = len(sequence.token_ids) - match.num_tokens
            if coming is None:
                coming = self._coming(sequence, min_priority)
            wanted = match.next_hash
            is_coming = wanted is not None and (wanted in coming or wanted in intake.coming)
            is_early = is_coming and not self._policy.starts_together
            num_encoded = 0 if match.cross_hits else sequence.blocks.num_encoder_tokens
            if not (is_early or budget.can_encode(num_encoded)):
                intake.is_encoder_full = True
                return
            if is_early or not (num_tokens := budget.offer(sequence, num_owed, False)):
                num_passed_over += 1
                intake.num_passed_over += 1
                intake.num_kept_slots += is_early
                # One of lower priority would take its room, only to be paused for it.
                min_priority = sequence.priority
            elif self.kv.can_start(match, len(sequence.token_ids), spare):
                step.add_copies(self._start(sequence, match, step.number))
                intake.coming.add(sequence.blocks.next_hash)
                if num_encoded:
                    budget.spend_on_encoder(num_encoded)
                    step.encodings[sequence] = num_encoded
                if not sequence.awaited_transfer:
                    # Part of a block may have been reused too.
                    num_owed = len(sequence.token_ids) - sequence.num_computed
                    num_tokens = self._grow(step, sequence, 1, min(num_tokens, num_owed))
                    budget.spend(sequence, num_owed, num_tokens, False)
                    step.grants[sequence] = num_tokens
                    step.context_rows.append(sequence)
                yield True
            else:
                intake.blocked = sequence
                return

    @property
    def _is_admitting(self) -> bool:
        """Room that one sequence waits for must not go to another, which has less claim to it."""
        if self._is_short_of_room or self._intake.blocked or self._intake.is_encoder_full:
            return False
        return self._intake.num_passed_over <= _MAX_PASSED_OVER_IN_ALL

    def _coming(self, sequence: Sequence, min_priority: float) -> set[bytes | None]:
        """Blocks that are being computed, and that it may wait for.

        A lower priority might never get the tokens for one. Nor might another tenant's sequence,
        which counts only while it advances.
        """
        tenant = sequence.share.tenant
        return {
            other.blocks.next_hash
            for other in self.running
            if (other.blocks.num_published < len(other.blocks.hashes) or other.blocks.is_cross_due)
            and not other.num_holds
            and (
                other.priority >= min_priority
                if other.share.tenant == tenant
                else other.last_step == self._last_step
            )
        }

    def _has_slots(self, sequence: Sequence, num_kept: int) -> bool:
        """Beams that are yet to fork count too, except that the first to run always has room."""
        num_free = len(self._free_slots) - num_kept
        if num_free <= 0 or not self.running:
            return num_free > 0
        return num_free >= sequence.width + sum(map(_width, self.running)) - len(self.running)

    def _match(self, sequence: Sequence) -> PrefixMatch:
        return self.kv.match(
            sequence.blocks, sequence.token_ids, sequence.num_scored, sequence.must_encode
        )
