"""Conversation-aware scheduling: a conversation's next turn gets the context of its last one.

When conversations outgrow the KV pool, first-come admission and LRU eviction together evict each
context just before it returns. So a turn that continues a cached context takes its conversation's
place in the queue, and newer requests leave that context alone for a moment between turns.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, starmap
from operator import countOf, eq
from typing import NamedTuple

from octavo_api.settings.kv import KvCacheSettings
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import NO_SLOT, Sequence

_MAX_ENDED_TURNS = 1 << 15
# Recognising a turn hashes its prompt, so a burst of arrivals is spread over several steps.
_MAX_TOKENS_PER_STEP = 1 << 16
# A tenant's return rate is a running mean of whether its contexts came back within the hold.
# Below the least rate, as with requests that have no next turn, holds would only waste room.
_RATE_WEIGHT = 0.125
_LEAST_RETURN_RATE = 0.1
_MAX_RATES = 1 << 12


class ConversationLimits(NamedTuple):
    hold_seconds: float = 0.0
    # While one of a tenant's requests has waited this long, its conversations get no preference.
    max_passed_over_seconds: float = 0.0

    @classmethod
    def of(cls, settings: KvCacheSettings) -> "ConversationLimits":
        return cls(settings.kv_hold_seconds, settings.max_passed_over_seconds)


@dataclass(eq=False, slots=True)
class _EndedTurn:
    tenant: str
    scheduling_order: tuple[float, int, int]
    num_prompt_tokens: int
    num_turns: int  # of its conversation, with this one
    num_blocks: list[int]  # that its end freed, in each paged group
    end_time: float
    held_hashes: list[bytes]  # of the blocks that its hold covers, from the first on


class Conversations:
    """Recognises a conversation by its block hashes, which are private to a tenant."""

    def __init__(self, queues: RequestQueues, limits: ConversationLimits) -> None:
        self._queues = queues
        self._kv = queues.kv
        self._limits = limits
        self._arrivals: dict[Sequence, None] = {}  # not yet recognised, oldest first
        # Each is filed under the hash of a block that its next turn should have too.
        self._ended: OrderedDict[bytes, _EndedTurn] = OrderedDict()
        self._holds: dict[_EndedTurn, None] = {}  # oldest first
        self._holds_by_first_hash: dict[bytes, _EndedTurn] = {}
        self._num_held = 0  # blocks, summed over the holds and the paged groups
        self._return_rates: OrderedDict[str, float] = OrderedDict()
        # A queue can be long, so each tenant's is searched for overdue sequences once in a step.
        self._may_pass: dict[str, bool] = {}
        queues.on_add = self._arrivals.setdefault
        queues.on_remove.append(self._end_turn)

    def begin_step(self) -> None:
        """Recognises the sequences that have arrived, and ends the holds that have run out."""
        num_tokens = 0
        self._may_pass.clear()
        while self._arrivals and num_tokens < _MAX_TOKENS_PER_STEP:
            del self._arrivals[sequence := next(iter(self._arrivals))]
            sequence.queued_time = self._kv.now
            num_tokens += self._recognise(sequence)
        oldest_end = self._kv.now - self._limits.hold_seconds
        while self._holds and (turn := next(iter(self._holds))).end_time <= oldest_end:
            self._end_hold(turn, has_returned=False)
        # Eviction has to spare the held contexts too, even for those of longer conversations.
        is_holding = bool(self._holds) and self._expects_returns(next(reversed(self._holds)).tenant)
        for pool in self._kv.all_pools:
            pool.order.hold_seconds = self._limits.hold_seconds * is_holding

    def held_blocks(self, candidate: Sequence) -> list[int]:
        """Returns how many free blocks of each paged group a waiting sequence must leave alone.

        They hold the contexts of its own tenant's conversations that come before it in the
        scheduling order. The list is empty if there are none, or if there is room for all.
        """
        tenant, order = candidate.share.tenant, candidate.scheduling_order
        self._share_holds(candidate)
        if not (self._holds and self._expects_returns(tenant)):
            return []
        num_wanted = self._num_held + self._kv.blocks_for(candidate.max_len)
        if all(pool.num_free >= num_wanted for pool in self._kv.pools):
            return []
        earlier = [it for it in self._holds if it.tenant == tenant and it.scheduling_order < order]
        return [sum(counts) for counts in zip(*(it.num_blocks for it in earlier), strict=True)]

    def must_end_holds(self, candidate: Sequence) -> bool:
        """Whether a sequence that lacks room only because of holds must start all the same."""
        is_idle = all(sequence.num_holds for sequence in self._queues.running)
        return is_idle or self._is_overdue(self._queues.tenants.of(candidate).waiting)

    def _share_holds(self, candidate: Sequence) -> None:
        """Takes the candidate's own prefix out of the holds, or its blocks would count twice."""
        by_first_hash, hashes = self._holds_by_first_hash, candidate.blocks.hashes
        for first in by_first_hash.keys() & hashes if by_first_hash else ():
            turn = by_first_hash.pop(first)
            pairs = zip(turn.held_hashes, hashes[hashes.index(first) :], strict=False)
            del turn.held_hashes[: countOf(starmap(eq, pairs), True)]
            before, most = sum(turn.num_blocks), len(turn.held_hashes)
            turn.num_blocks = [min(count, most) for count in turn.num_blocks]
            self._num_held -= before - sum(turn.num_blocks)
            self._index_hold(turn)

    def _index_hold(self, turn: _EndedTurn) -> None:
        if turn.held_hashes:
            self._holds_by_first_hash[turn.held_hashes[0]] = turn

    def _recognise(self, sequence: Sequence) -> int:
        """Returns how many tokens it had to hash."""
        if not self._ended:
            return 0
        kv, blocks = self._kv, sequence.blocks
        size, num_hashed = kv.tokens_per_block, len(blocks.hashes)
        count = (len(sequence.token_ids) - 1) // size
        blocks.extend_hashes(kv.root_hash, sequence.token_ids, count, size)
        key = next(filter(self._ended.__contains__, reversed(blocks.hashes)), None)
        # A prompt that is merely sent again is not a next turn.
        if key and self._ended[key].num_prompt_tokens < sequence.num_prompt_tokens:
            turn = self._ended.pop(key)
            blocks.num_earlier_turns = turn.num_turns
            if turn in self._holds:
                self._end_hold(turn, has_returned=True)
            is_cached = any(group.has(key) for group in kv.groups)
            if sequence.slot == NO_SLOT and is_cached and self._may_move_up(sequence):
                self._queues.move_up(sequence, turn.scheduling_order[1])
        return (len(blocks.hashes) - num_hashed) * size

    def _may_move_up(self, sequence: Sequence) -> bool:
        own = self._queues.tenants.of(sequence)
        if own.tenant not in self._may_pass:
            prefills = (other for other in own.running if not other.is_decode)
            self._may_pass[own.tenant] = not self._is_overdue(chain(own.waiting, prefills))
        return self._may_pass[own.tenant]

    def _end_turn(self, sequence: Sequence) -> None:
        self._arrivals.pop(sequence, None)
        blocks, size = sequence.blocks, self._kv.tokens_per_block
        num_full = (sequence.num_prompt_tokens - 1) // size
        if sequence.is_beam or not blocks.num_public_blocks < num_full <= blocks.num_published:
            return
        # A next turn may rewrite the end of this prompt, and strangers may share its start.
        # So the key lies in the middle of what was new in it.
        first_new = max((sequence.stats.num_cached_tokens or 0) // size, blocks.num_public_blocks)
        if first_new >= num_full and not blocks.num_earlier_turns:
            return
        key = blocks.hashes[min((first_new + num_full) // 2, num_full - 1)]
        num_freed = self._kv.num_unshared(blocks)
        turn = _EndedTurn(
            sequence.share.tenant,
            sequence.scheduling_order,
            sequence.num_prompt_tokens,
            blocks.num_earlier_turns + 1,
            num_freed,
            self._kv.now,
            blocks.hashes[max(blocks.num_blocks - max(num_freed), 0) :],
        )
        self._ended[key] = turn
        self._holds[turn] = None
        self._index_hold(turn)
        self._num_held += sum(turn.num_blocks)
        if len(self._ended) > _MAX_ENDED_TURNS:
            self._ended.popitem(last=False)

    def _end_hold(self, turn: _EndedTurn, *, has_returned: bool) -> None:
        del self._holds[turn]
        if turn.held_hashes:
            self._holds_by_first_hash.pop(turn.held_hashes[0], None)
            turn.held_hashes = []
        self._num_held -= sum(turn.num_blocks)
        rates = self._return_rates
        rate = rates.pop(turn.tenant, 0.0)
        rates[turn.tenant] = rate + _RATE_WEIGHT * (has_returned - rate)
        if len(rates) > _MAX_RATES:
            rates.popitem(last=False)

    def _expects_returns(self, tenant: str) -> bool:
        return self._return_rates.get(tenant, 0) >= _LEAST_RETURN_RATE

    def _is_overdue(self, sequences: Iterable[Sequence]) -> bool:
        latest = self._kv.now - self._limits.max_passed_over_seconds
        return any(sequence.queued_time <= latest for sequence in sequences)
