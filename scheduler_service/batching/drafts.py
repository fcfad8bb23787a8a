"""Adaptive speculative decoding: who gets how many drafts, by their acceptance and their cost.

Costs and savings are shares of a step's time. A step of n tokens is taken to last in proportion to
`free_tokens` + n, and a draft that is accepted saves its sequence one step.
"""

from dataclasses import dataclass
from math import ceil
from operator import attrgetter

from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan, StepResult

# Having any drafts at all adds this to a step.
_FIXED_COST = 0.05
# Sequences whose drafts were turned off try them again now and then. Those trials get this share of
# the time, and of the time that drafts save.
_TRIAL_SHARE_OF_TIME = 0.01
_TRIAL_SHARE_OF_SAVINGS = 0.1
_MAX_CREDIT = 1.0
# Trials are grouped in rounds of about this cost, so that they share the fixed cost of drafting.
_ROUND_COST = 0.3
# Each step has this weight in a sequence's running mean of accepted drafts.
_GAIN_WEIGHT = 0.2


@dataclass(frozen=True)
class DraftLimits:
    """The worker reports all of these but `is_adaptive` and `free_tokens`, in GetInfoResponse."""

    max_drafts: int = 0
    max_step_picks: int = 0
    is_adaptive: bool = True
    # Computing this many tokens takes about as long as reading the weights.
    free_tokens: int = 128
    draft_cost: float = 0.0
    catch_up_cost: float = 0.0


class DraftPolicy:
    """Drafts take only what a step has left, and a caller's own come first."""

    def __init__(self, limits: DraftLimits) -> None:
        self.num_verified = self.num_accepted = 0  # for sequences that were still there
        self._limits = limits
        self._credit = _MAX_CREDIT  # for trials
        # This pays for a drafter's first reading of a sequence. If a long prompt's debt held up
        # trials too, one wrong draft would waste all that had been read.
        self._reading_credit = _MAX_CREDIT

    def choose(self, step: StepPlan, max_tokens: int) -> list[tuple[Sequence, int]]:
        limits = self._limits
        scheduled = step.scheduled_tokens
        room = min(limits.max_step_picks - len(scheduled), max_tokens - sum(scheduled.values()))
        if room <= 0:
            return []
        chosen = []
        for sequence in step.prefill_rows:
            given = len(sequence.options.draft_token_ids) if sequence.options else 0
            reach = sequence.num_scheduled + step.scheduled_tokens[sequence]
            if given and room and reach == sequence.num_prompt_tokens:
                chosen.append((sequence, min(given, room)))
                room -= chosen[-1][1]
        wishes = self._wishes(step) if limits.max_drafts else []
        for index, (sequence, wish) in enumerate(wishes):
            share = max(room // (len(wishes) - index), 1)
            if count := min(wish, share, room, sequence.max_drafts, limits.max_drafts):
                chosen.append((sequence, count))
                sequence.last_drafted_step = step.number
                room -= count
        return chosen

    def observe(self, step: StepPlan, result: StepResult) -> None:
        rows = zip(
            step.scheduled_tokens,
            result.epochs,
            result.num_drafts,
            result.num_new_tokens,
            strict=True,
        )
        for sequence, epoch, count, num_new in rows:
            if not count or epoch != sequence.epoch:
                continue
            num_accepted = max(num_new - 1, 0)
            self.num_verified += count
            self.num_accepted += num_accepted
            sequence.stats.num_drafts += count
            sequence.stats.num_accepted_drafts += num_accepted
            # A trial has one draft, and its success must be enough for more.
            weight = 0.5 if count == 1 and sequence.draft_gain < num_accepted else _GAIN_WEIGHT
            sequence.draft_gain += weight * (num_accepted - sequence.draft_gain)
            share = _TRIAL_SHARE_OF_SAVINGS * num_accepted / len(step.scheduled_tokens)
            self._credit += share
            self._reading_credit += share

    def _wishes(self, step: StepPlan) -> list[tuple[Sequence, int]]:
        """Returns how many drafts each decode would like, with the most promising first."""
        limits, unable = self._limits, {*step.prefill_rows, *step.new_sequences}
        able = [s for s in step.scheduled_tokens if s.max_drafts and s not in unable]
        if not (limits.is_adaptive and able):
            return [(sequence, limits.max_drafts) for sequence in able]
        num_decodes = len(step.scheduled_tokens) - len(step.prefill_rows)
        token_cost = 1 / (limits.free_tokens + num_decodes)
        # A draft must gain at least what the step would lose if every decode had one.
        price = limits.draft_cost + num_decodes * token_cost
        gaining = [sequence for sequence in able if sequence.draft_gain > price]
        least_cost = _FIXED_COST + limits.draft_cost
        saving = sum(s.draft_gain / num_decodes - token_cost for s in gaining)
        if saving <= least_cost:
            gaining = []
        gaining.sort(key=attrgetter("draft_gain"), reverse=True)
        # Each sequence spends half of what it gains on further drafts.
        wishes = [(sequence, ceil(sequence.draft_gain / (2 * price))) for sequence in gaining]
        if price + _FIXED_COST >= 1:
            return wishes
        trials = self._choose_trials(step.number, able, set(gaining), token_cost)
        self._credit -= least_cost * bool(trials and not gaining)
        return wishes + [(sequence, 1) for sequence in trials]

    def _choose_trials(
        self, number: int, able: list[Sequence], busy: set[Sequence], token_cost: float
    ) -> list[Sequence]:
        """Picks the sequences that have gone longest without drafts, to try one draft each."""
        self._credit = min(self._credit + _TRIAL_SHARE_OF_TIME, _MAX_CREDIT)
        self._reading_credit = min(self._reading_credit + _TRIAL_SHARE_OF_TIME, _MAX_CREDIT)
        if self._credit <= 0:
            return []
        trials, cost, read_cost = [], 0.0, token_cost * self._limits.catch_up_cost
        for sequence in sorted(able, key=attrgetter("last_drafted_step")):
            if sequence in busy or cost >= _ROUND_COST:
                continue
            if sequence.last_drafted_step:
                cost += read_cost * min(
                    number - sequence.last_drafted_step, len(sequence.token_ids)
                )
            elif self._reading_credit > 0:
                self._reading_credit -= read_cost * len(sequence.token_ids)
            else:
                continue
            trials.append(sequence)
            cost += token_cost
        self._credit -= cost
        return trials
