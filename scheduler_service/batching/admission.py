"""Admission: which waiting sequences start in a step."""

from operator import add, attrgetter

from scheduler_service.batching.allocation import BlockAllocator
from scheduler_service.batching.budget import Chunk, TokenBudget
from scheduler_service.batching.conversations import Conversations
from scheduler_service.batching.fairness import TenantWork
from scheduler_service.batching.policies import CapacityPolicy
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan
from scheduler_service.kv.match import PendingPrefixes, PrefixMatch

# A step looks past this many waiting sequences for one that can start, for each tenant and in all.
_MAX_PASSED_OVER = 32
_MAX_PASSED_OVER_IN_ALL = 128

_width = attrgetter("width")


class Admission:
    """Starts waiting sequences in one step.

    A sequence starts when there is a slot for it and blocks for its prefill. Others of its priority
    pass it while another computes its prefix, or while the step has no tokens for it.
    """

    def __init__(
        self,
        queues: RequestQueues,
        policy: CapacityPolicy,
        conversations: Conversations,
        step: StepPlan,
        budget: TokenBudget,
        allocator: BlockAllocator,
    ) -> None:
        self.blocked: Sequence | None = None  # the waiting sequence that lacks a slot or blocks
        self._queues = queues
        self._policy = policy
        self._conversations = conversations
        self._step = step
        self._budget = budget
        self._allocator = allocator
        self._is_resource_spent = False
        self._num_passed_over = 0
        self._num_kept_slots = 0  # for the sequences that wait for a prefix
        self._started = PendingPrefixes()

    @property
    def is_open(self) -> bool:
        """Room that one sequence waits for must not go to another that has less claim to it."""
        if self._allocator.is_short_of_blocks or self.blocked or self._is_resource_spent:
            return False
        return self._num_passed_over <= _MAX_PASSED_OVER_IN_ALL

    def admit(self, candidates: list[Sequence], min_priority: float) -> TenantWork:
        """Starts one tenant's candidates in order, and yields after each that starts."""
        queues, budget, policy = self._queues, self._budget, self._policy
        pending: PendingPrefixes | None = None
        num_passed_over = 0
        for sequence in candidates:
            if not (self.is_open and budget.num_left_for_prefill):
                return
            if num_passed_over > _MAX_PASSED_OVER or sequence.priority < min_priority:
                return
            spare = None
            if _has_slots(queues, sequence, self._num_kept_slots):
                spare = policy.spare_blocks(sequence, queues.running, queues.kv)
            if spare is None:
                self.blocked = sequence
                return
            # It is matched only now, because an earlier start in this step may have evicted blocks.
            match = _match(queues, sequence)
            pending = pending or _pending(queues, sequence, min_priority, self._step.number - 1)
            waits_for_prefix = not policy.starts_together and (
                pending.would_extend(match) or self._started.would_extend(match)
            )
            chunk = budget.new_chunk(sequence, match.num_tokens)
            if not (waits_for_prefix or all(it.fits_start(match) for it in chunk.resources)):
                self._is_resource_spent = True
                return
            if waits_for_prefix or not (num_tokens := budget.allowance(chunk)):
                num_passed_over += 1
                self._num_passed_over += 1
                self._num_kept_slots += waits_for_prefix
                # One of lower priority would take its room, only to be preempted for it.
                min_priority = sequence.priority
            elif not queues.kv.can_start(match, len(sequence.token_ids), spare):
                self.blocked = sequence
                return
            elif self._would_evict_held_context(sequence, match, spare):
                # A hold binds only its own tenant, so admission stays open to the others.
                return
            else:
                self._start(chunk, match, num_tokens)
                yield True

    def _would_evict_held_context(
        self, sequence: Sequence, match: PrefixMatch, spare: list[int]
    ) -> bool:
        if not (held := self._conversations.held_blocks(sequence)):
            return False
        fits = self._queues.kv.can_start(match, len(sequence.token_ids), [*map(add, spare, held)])
        return not (fits or self._conversations.must_end_holds(sequence))

    def _start(self, chunk: Chunk, match: PrefixMatch, most: int) -> None:
        sequence, step = chunk.sequence, self._step
        step.add_copies(self._queues.start(sequence, match, step.number))
        self._started.add(sequence.blocks)
        for resource in chunk.resources:
            resource.spend_on_start(step, sequence, match)
        if not sequence.awaited_transfer:
            # Only now is it known whether part of a block was reused, and where snapshots are due.
            chunk.start = sequence.num_computed
            # The reused part may have led up to an image, for which this step has no room left.
            if num_tokens := self._budget.limit(chunk, most):
                num_tokens = self._allocator.allocate(sequence, 1, num_tokens)
                self._budget.add_chunk(chunk, num_tokens)
                step.add_prefill(sequence, num_tokens)


def preempt_lower_priorities(
    queues: RequestQueues, policy: CapacityPolicy, sequence: Sequence, last_step: int
) -> None:
    """Makes room for a waiting sequence by preempting its tenant's sequences of lower priority."""
    own = queues.tenants.of(sequence).running
    while own and own[-1].priority < sequence.priority:
        match = _match(queues, sequence)
        # How much room it needs is not known until its prefix is there.
        if _pending(queues, sequence, sequence.priority, last_step).would_extend(match):
            return
        spare = policy.spare_blocks(sequence, queues.running, queues.kv) or []
        num_tokens = len(sequence.token_ids)
        has_blocks = queues.kv.can_start(match, num_tokens, spare, counts_draining=True)
        if has_blocks and _has_slots(queues, sequence, 0):
            return
        queues.preempt(own[-1])


def _match(queues: RequestQueues, sequence: Sequence) -> PrefixMatch:
    match = queues.kv.match(
        sequence.blocks, sequence.token_ids, sequence.num_scored, sequence.must_encode
    )
    # With partial reuse, the first chunk can start anywhere in the block after the match.
    reach = match.num_tokens + queues.kv.tokens_per_block
    match.first_chunk_end = max(
        (it.stop for it in sequence.whole_spans if it.start < reach), default=0
    )
    return match


def _pending(
    queues: RequestQueues, sequence: Sequence, min_priority: float, last_step: int
) -> PendingPrefixes:
    """Collects the prefixes that are being computed, and that the sequence may wait for.

    A sequence of lower priority might never get the tokens to finish one. Nor might another
    tenant's, which therefore counts only while it advances.
    """
    tenant = sequence.share.tenant
    return PendingPrefixes(
        blocks
        for other in queues.running
        if ((blocks := other.blocks).num_published < len(blocks.hashes) or blocks.promised_hashes)
        and not other.num_holds
        and (
            other.priority >= min_priority
            if other.share.tenant == tenant
            else other.last_step == last_step
        )
    )


def _has_slots(queues: RequestQueues, sequence: Sequence, num_kept: int) -> bool:
    """Counts a slot for each beam that has yet to fork. The first to run always has room."""
    num_free, running = queues.num_free_slots - num_kept, queues.running
    if num_free <= 0 or not running:
        return num_free > 0
    return num_free >= sequence.width + sum(map(_width, running)) - len(running)
