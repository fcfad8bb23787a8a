"""The continuous batching loop, which plans each of one worker's steps ahead of the results."""

from dataclasses import dataclass, field
from functools import partial

from octavo_api.wire.columns import ROW_FAILED, ROW_STUCK
from scheduler_service.batching.adapter_admission import AdapterAdmission
from scheduler_service.batching.admission import Admission, preempt_lower_priorities
from scheduler_service.batching.allocation import BlockAllocator
from scheduler_service.batching.beams import make_room_for_beam, stalled_beams
from scheduler_service.batching.budget import CHUNKING, TokenBudget
from scheduler_service.batching.cascade import CascadeFinder
from scheduler_service.batching.conversations import ConversationLimits, Conversations
from scheduler_service.batching.drafts import DraftLimits, DraftPolicy
from scheduler_service.batching.fairness import TenantWork
from scheduler_service.batching.pacer import Pacer
from scheduler_service.batching.pipeline import MicroBatches, StepsInFlight
from scheduler_service.batching.policies import CapacityPolicy
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.resources import step_resources
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import BlockAppends, Guess, Progress, StepPlan, StepResult
from scheduler_service.kv.manager import KvManager

# This makes a `Progress` from all of its fields in a third of the time that its constructor takes.
_make_progress = partial(tuple.__new__, Progress)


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
    # One more step may be in flight after a step of decodes alone that has this many rows, or
    # while steps take less than this long.
    wide_rows: int | None = None
    brief_step_seconds: float = 0.0
    drafts: DraftLimits = field(default_factory=DraftLimits)
    num_stages: int = 1  # of the worker's pipeline parallelism
    conversations: ConversationLimits = field(default_factory=ConversationLimits)


class Planner:
    """Spends each step's token budget on the tokens that sequences know and have not computed.

    Within a tenant, sequences get tokens and blocks in scheduling order, so the first running one
    always advances. Between tenants, the one with the least usage goes first.
    """

    # These four belong to the step that is being planned.
    _step: StepPlan
    _budget: TokenBudget
    _allocator: BlockAllocator
    _admission: Admission

    def __init__(
        self,
        kv: KvManager,
        limits: PlannerLimits,
        policy: CapacityPolicy,
        adapters: AdapterAdmission | None = None,
    ) -> None:
        self.kv = kv
        self._limits = limits
        self._policy = policy
        self._adapters = adapters or AdapterAdmission()
        self.queues = RequestQueues(kv, limits.max_batch_size, self._adapters)
        self._conversations = Conversations(self.queues, limits.conversations)
        self.drafts = DraftPolicy(limits.drafts)
        self.queues.on_remove.append(self.drafts.remove)
        self._resources = step_resources(
            self.queues, limits.max_scored_tokens, limits.max_logit_rows
        )
        self._draft_resources = [it for it in self._resources if it.limits_drafts]
        self._pacer = Pacer(limits.max_batch_tokens, limits.step_target_seconds)
        self._cascades = CascadeFinder(kv.tokens_per_block, limits.min_shared_tokens)
        self._in_flight = StepsInFlight(
            limits.pipeline_depth, limits.wide_rows, limits.brief_step_seconds
        )
        self._micro_batches = None
        if limits.num_stages > 1:
            self._micro_batches = MicroBatches(min(limits.num_stages, limits.pipeline_depth))

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def num_preemptions(self) -> int:
        return self.queues.num_preemptions

    def plan(self) -> StepPlan | None:
        """Returns the next step, or None if there is none until something changes."""
        if self._in_flight.is_full:
            return None
        queues, limits = self.queues, self._limits
        self._conversations.begin_step()
        queues.tenants.sort(decodes_compete=len(queues.running) > limits.max_batch_tokens)
        if self._policy.preempts_for_priority:
            self._preempt_for_priority()
        step = self._fill_step()
        while not step.scheduled_tokens and self._break_deadlock():
            step = self._fill_step()
        if (blocked := self._admission.blocked) and blocked.is_beam:
            make_room_for_beam(queues, blocked)
        if step.scheduled_tokens:
            self._finish_step(step)
        self.kv.offload_eagerly()
        return step if step.scheduled_tokens else None

    def reconcile(self, result: StepResult) -> tuple[StepPlan, list[Progress]]:
        """Takes the oldest step's result, whose true lengths replace the scheduled ones."""
        step = self._in_flight.finish(result)
        self.kv.finish_step(step.number)
        self._adapters.on_step_finished(step.number)
        num_tokens = sum(step.scheduled_tokens.values()) + sum(step.encodings.values())
        self._pacer.observe(num_tokens, result.busy_seconds)
        self.drafts.observe(step, result)
        outputs: list[Progress] = []
        end, size, follows_tokens = 0, self.kv.tokens_per_block, self.kv.follows_tokens
        all_ids, all_logprobs, all_extras = result.token_ids, result.logprobs, result.extras
        columns = (result.epochs, result.num_computed_tokens, result.num_new_tokens)
        rows = zip(step.scheduled_tokens.items(), *columns, strict=True)
        for row, ((sequence, num_scheduled), epoch, num_computed, num_new) in enumerate(rows):
            fault = num_new if num_new < 0 else 0
            start, end = end, end + num_new - fault
            if epoch != sequence.epoch:
                continue
            sequence.num_tokens_in_flight -= num_scheduled
            sequence.num_steps_in_flight -= 1
            token_ids, extras = all_ids[start:end], all_extras.get(row) if all_extras else None
            if num_new or extras:
                logprobs = all_logprobs[start:end]
                outputs.append(_make_progress((sequence, token_ids, logprobs, fault, extras)))
            if num_new == ROW_FAILED:
                continue
            sequence.num_computed = num_computed
            if sequence.has_host_chosen_tokens:
                sequence.num_holds += num_new > 0 or num_new == ROW_STUCK
                # Its last token may be computed again, and a cached block must never be written.
                num_computed = min(num_computed, len(sequence.token_ids) - 1)
            else:
                sequence.token_ids.fromlist(token_ids)
            blocks = sequence.blocks
            if follows_tokens or num_computed // size > blocks.num_published:
                self.kv.publish(blocks, sequence.token_ids, num_computed)
            else:
                blocks.num_written = num_computed
        return step, outputs

    def _preempt_for_priority(self) -> None:
        """Makes room for the next sequence to start, if its tenant runs any of lower priority."""
        tenants = self.queues.tenants
        if not any(queue.running and queue.has_priority_inversion for queue in tenants.by_usage):
            return
        # Room that another tenant made for its own sequence would go to the one whose turn it is.
        ready = tenants.split(self._adapters.admissible(tenants.waiting()))
        if first := next((ready[q.tenant][0] for q in tenants.by_usage if q.tenant in ready), None):
            preempt_lower_priorities(self.queues, self._policy, first, self._in_flight.last_number)

    def _fill_step(self) -> StepPlan:
        """Gives every decode its token, and shares the rest by weighted fair queuing."""
        self._begin_step()
        tenants, allocator = self.queues.tenants, self._allocator
        budget, scheduled_tokens, deferred = self._budget, self._step.scheduled_tokens, []
        # Only this loop preempts, and only sequences that it has not reached.
        for sequence in allocator.preemption_order:
            if (
                sequence.num_computed + sequence.num_tokens_in_flight < sequence.steady_end
                and sequence.num_steps_in_flight < sequence.max_steps_in_flight
                and budget.num_left
            ):
                budget.num_left -= 1
                scheduled_tokens[sequence] = 1
            elif sequence.is_decode:
                self._schedule_decode(sequence)
            elif not self._has_rivals(sequence) or allocator.may_run_short(sequence):
                self._schedule_prefill(sequence, may_preempt=True)
            else:
                deferred.append(sequence)

        ready = [] if allocator.is_short_of_blocks else self._adapters.admissible(tenants.waiting())
        prefills, candidates = tenants.split(deferred), tenants.split(ready)
        work = (
            (
                queue,
                self._serve_tenant(tenant, prefills.get(tenant, []), candidates.get(tenant, [])),
            )
            for queue in tenants.by_usage
            if (tenant := queue.tenant) in prefills
            or (tenant in candidates and self._admission.is_open)
        )
        tenants.serve_by_usage(work, self._budget)

        self._budget.spend_rest()
        for chunk in self._budget.chunks:
            num_tokens = allocator.extend(chunk.sequence, 1, chunk.num_tokens)
            self._step.scheduled_tokens[chunk.sequence] = num_tokens
        return self._step

    def _begin_step(self) -> None:
        queues, limits = self.queues, self._limits
        are_decodes = [
            sequence.steady_end > 0 or sequence.is_decode
            for sequence in queues.running
            if sequence.num_computed + sequence.num_tokens_in_flight < sequence.max_len - 1
        ]
        num_decodes = sum(are_decodes)
        num_starts = min(len(queues.waiting), queues.num_free_slots)
        if self._micro_batches:
            self._micro_batches.begin_step(num_decodes)
        self._step = step = StepPlan(
            self._in_flight.last_number + 1, [BlockAppends() for _ in self.kv.paged]
        )
        self._budget = CHUNKING[limits.chunking_policy](
            limits.max_batch_tokens,
            self._pacer.prefill_tokens(num_decodes, len(are_decodes) - num_decodes + num_starts),
            self.kv.tokens_per_block,
            self._resources,
        )
        self._allocator = BlockAllocator(queues, step)
        self._admission = Admission(
            queues, self._policy, self._conversations, step, self._budget, self._allocator
        )

    def _has_rivals(self, prefill: Sequence) -> bool:
        """Whether another tenant, or a higher priority that waits, may be due its tokens first."""
        waiting = self.queues.waiting
        return len(self.queues.tenants) > 1 or bool(
            waiting and waiting[0].priority > prefill.priority
        )

    def _serve_tenant(
        self, tenant: str, prefills: list[Sequence], candidates: list[Sequence]
    ) -> TenantWork:
        """Serves one tenant's running prefills and waiting sequences, in order of priority."""
        top_priority = candidates[0].priority if candidates else 0.0
        overtaken = [sequence for sequence in prefills if sequence.priority < top_priority]
        for sequence in prefills[: len(prefills) - len(overtaken)]:
            self._schedule_prefill(sequence, may_preempt=False)
            yield False
        yield from self._admission.admit(candidates, top_priority if overtaken else 0.0)
        for sequence in overtaken:
            self._schedule_prefill(sequence, may_preempt=False)
            yield False
        # The tenant still has the least usage, so what its chunks left is not yet for the others.
        self._budget.spend_rest(tenant)

    def _schedule_decode(self, sequence: Sequence) -> None:
        """Schedules a decode that is not steady, and notes how far it will be from now on."""
        budget = self._budget
        if not (budget.num_left and sequence.num_owed()):
            return
        if self._micro_batches and not self._micro_batches.takes(sequence, self._step):
            return
        resources = budget.resources_of_decode(sequence) if sequence.options else ()
        for resource in resources:
            if not resource.fits_decode(sequence):
                return
        position = sequence.num_computed + sequence.num_tokens_in_flight
        has_block = position < sequence.blocks.num_blocks * self.kv.tokens_per_block
        if not (has_block and sequence.is_announced):
            if not self._allocator.make_room(sequence, may_preempt=True):
                return
            self._allocator.allocate(sequence, 1, 1)
        for resource in resources:
            resource.spend_on_decode(sequence)
        budget.num_left -= 1
        self._step.scheduled_tokens[sequence] = 1
        if not (resources or self._micro_batches or sequence.has_host_chosen_tokens):
            room = sequence.blocks.num_blocks * self.kv.tokens_per_block
            sequence.steady_end = min(room, sequence.max_len - 1)

    def _schedule_prefill(self, sequence: Sequence, may_preempt: bool) -> None:
        if not sequence.num_owed():
            return
        chunk = self._budget.new_chunk(sequence, sequence.num_scheduled)
        num_tokens = self._budget.allowance(chunk)
        if num_tokens and self._allocator.make_room(sequence, may_preempt):
            # A cache that allocates step by step may have blocks for only part of the chunk.
            num_tokens = self._allocator.allocate(sequence, 1, num_tokens)
            self._budget.add_chunk(chunk, num_tokens)
            self._step.add_prefill(sequence, num_tokens)

    def _break_deadlock(self) -> bool:
        """Frees some room if nothing else ever would, and tells whether it did."""
        running = self.queues.running
        is_short = self._allocator.is_short_of_blocks or self._adapters.lacks_lent_pages
        if not (is_short or self._admission.blocked):
            return False
        if self._in_flight or any(sequence.awaited_transfer for sequence in running):
            return False
        # Beams that wait for their siblings may hold the very room that those need.
        if beams := stalled_beams(self.queues):
            self.queues.preempt(beams[-1])
        elif self.kv.pins and not any(sequence.num_holds for sequence in running):
            self.kv.pins.end_oldest()
        else:
            return False
        return True

    def _finish_step(self, step: StepPlan) -> None:
        """Adds what depends on the step's rows, and counts the step as in flight."""
        if self._limits.min_shared_tokens:
            step.cascade_spans = self._cascades.find(step.scheduled_tokens)
        for drafts in self.drafts.choose(step, self._limits.max_batch_tokens):
            self._add_drafts(step, *drafts)
        for resource in self._resources:
            resource.finish_step(step)
        number = step.number
        for sequence, num_tokens in step.scheduled_tokens.items():
            sequence.num_tokens_in_flight += num_tokens
            sequence.num_steps_in_flight += 1
            sequence.last_step = number
        self.queues.tenants.charge(step.scheduled_tokens)
        if step.encodings:
            self.queues.tenants.charge(step.encodings)
        self._in_flight.add(step)

    def _add_drafts(
        self, step: StepPlan, sequence: Sequence, count: int, guess: Guess | None
    ) -> None:
        """Adds as many drafts as the length limit and the free blocks allow, preempting nobody."""
        num_known = step.scheduled_tokens[sequence]
        for resource in self._draft_resources:
            if resource.applies_to(sequence):
                count = resource.limit_drafts(sequence, sequence.num_scheduled + num_known, count)
        most = min(num_known + count, sequence.max_len - 1 - sequence.num_scheduled)
        if (num_tokens := self._allocator.extend(sequence, num_known, most)) > num_known:
            step.scheduled_tokens[sequence] = num_tokens
            step.drafts[sequence] = num_tokens - num_known
            if guess:
                step.guesses[sequence] = guess
