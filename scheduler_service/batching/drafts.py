"""Adaptive speculative decoding: who gets how many drafts, by their acceptance and their cost.

Drafts come from a request's caller, from the suffix drafter, or from the worker's own drafter.
Costs and savings are shares of a step's time, and an accepted draft saves its sequence one step.
"""

from dataclasses import dataclass, field
from math import ceil
from operator import attrgetter, mul
from typing import NamedTuple

import numpy as np

from octavo_api.wire.limits import MAX_DRAFT_GRAPH_TOKENS
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import Guess, StepPlan, StepResult
from scheduler_service.batching.step_times import StepLoad, StepSizes, StepTimes
from scheduler_service.batching.suffixes import SuffixDrafter, SuffixMatch, draft_chances

# A guess is not priced unless its first draft has this chance.
_LEAST_CHANCE = 0.08
# Only this share of what a guess promises is counted, since the best of many estimates runs high.
_TRUST = 0.75
# To take a sequence from the worker's drafter, a guess must promise at least this many tokens.
_CONFIDENT_GAIN = 1.0
# Decodes that take this long hide the launches of a step that is too large for a CUDA graph.
_UNGRAPHED_STEP_SECONDS = 0.012
# Sequences for which the worker's drafter was turned off try it again now and then. Those trials
# get this share of the time, and of the time that drafts save.
_TRIAL_SHARE_OF_TIME = 0.01
_TRIAL_SHARE_OF_SAVINGS = 0.1
_MAX_CREDIT = 1.0
# Trials are grouped in rounds of about this cost, so that they share the fixed cost of drafting.
_ROUND_COST = 0.3
# Each step has this weight in a sequence's running mean of accepted drafts.
_GAIN_WEIGHT = 0.2


@dataclass(frozen=True)
class DraftLimits:
    """The worker reports these in GetInfoResponse, except for `is_adaptive`."""

    max_drafter_drafts: int = 0
    max_step_picks: int = 0
    is_adaptive: bool = True
    max_suffix_drafts: int = 0
    sizes: StepSizes = field(default_factory=StepSizes)
    catch_up_cost: float = 0.0


class Drafts(NamedTuple):
    sequence: Sequence
    num_drafts: int
    guess: Guess | None = None  # if they are the suffix drafter's


class DraftPolicy:
    """Drafts take only what a step has left, and a caller's own come first."""

    def __init__(self, limits: DraftLimits) -> None:
        self.num_verified = self.num_accepted = 0  # for sequences that were still there
        self.suffixes = SuffixDrafter(limits.max_suffix_drafts)
        self._limits = limits
        self._has_drafts = bool(limits.max_drafter_drafts or limits.max_suffix_drafts)
        self._times = StepTimes(limits.sizes)
        self._credit = _MAX_CREDIT  # for trials
        # This pays for a drafter's first reading of a sequence. If a long prompt's debt held up
        # trials too, one wrong draft would waste all that had been read.
        self._reading_credit = _MAX_CREDIT

    def choose(self, step: StepPlan, max_tokens: int) -> list[Drafts]:
        limits, scheduled = self._limits, step.scheduled_tokens
        num_tokens = sum(scheduled.values())
        room = min(limits.max_step_picks - len(scheduled), max_tokens - num_tokens)
        if room <= 0:
            return []
        chosen = []
        for sequence in step.prefill_rows:
            given = len(sequence.options.draft_token_ids) if sequence.options else 0
            reach = sequence.num_scheduled + step.scheduled_tokens[sequence]
            if given and room and reach == sequence.num_prompt_tokens:
                chosen.append(Drafts(sequence, min(given, room)))
                room -= chosen[-1].num_drafts
        if limits.is_adaptive and self._times.last_seconds < _UNGRAPHED_STEP_SECONDS:
            room = min(room, MAX_DRAFT_GRAPH_TOKENS - num_tokens)
        if room > 0 and self._has_drafts:
            chosen += self._choose_own(step, room)
        return chosen

    def observe(self, step: StepPlan, result: StepResult) -> None:
        if self._has_drafts and result.busy_seconds and not step.prefill_rows:
            self._time(step, result)
        if result.num_drafts:
            self._count_accepted(step, result)

    def remove(self, sequence: Sequence) -> None:
        if self._limits.max_suffix_drafts:
            self.suffixes.remove(sequence)

    def _choose_own(self, step: StepPlan, room: int) -> list[Drafts]:
        """Shares the room: first as requests demand, then among guesses, then for the drafter."""
        limits, unable = self._limits, {*step.prefill_rows, *step.new_sequences}
        able = [s for s in step.scheduled_tokens if s.max_drafts and s not in unable]
        matches = self._confident_matches(able, step.number)
        counts: dict[Sequence, int] = {}

        def uses_suffix(sequence: Sequence) -> bool:
            return sequence in matches or not limits.max_drafter_drafts

        def share_out(wishes: list[tuple[Sequence, int]]) -> None:
            left = room - sum(counts.values())
            for index, (sequence, wish) in enumerate(wishes):
                share = max(left // (len(wishes) - index), 1)
                own = limits.max_drafter_drafts
                most = limits.max_suffix_drafts if uses_suffix(sequence) else own
                if count := min(wish, share, left, sequence.max_drafts, most):
                    counts[sequence] = count
                    left -= count

        if limits.is_adaptive:
            share_out([(s, s.min_drafts) for s in able if s.min_drafts])
            if matches:
                counts |= self._price_guesses(step, matches, counts, room)
            if limits.max_drafter_drafts:
                matches = {s: match for s, match in matches.items() if s in counts}
                share_out(self._drafter_wishes(step, [s for s in able if s not in counts]))
        else:
            share_out([(s, s.max_drafts) for s in able])

        chosen = []
        for sequence, count in counts.items():
            guess = None
            if uses_suffix(sequence):
                match = matches.get(sequence) or SuffixMatch()
                guess = Guess(match.start, match.guess[: sequence.num_tokens_in_flight + count])
            else:
                sequence.last_drafted_step = step.number
            chosen.append(Drafts(sequence, count, guess))
        return chosen

    def _confident_matches(self, able: list[Sequence], number: int) -> dict[Sequence, SuffixMatch]:
        """Returns the matches that may be worth drafts, and that promise more than the drafter."""
        limits = self._limits
        if not (limits.max_suffix_drafts and able):
            return {}
        matches = {
            sequence: match
            for sequence, match in self.suffixes.update(
                able, number, self._times.last_seconds
            ).items()
            if match.first_chance(sequence.num_steps_in_flight) >= _LEAST_CHANCE
        }
        if not (matches and limits.max_drafter_drafts):
            return matches
        gains = draft_chances(matches, limits.max_suffix_drafts).sum(axis=1).tolist()
        return {
            sequence: match
            for (sequence, match), gain in zip(matches.items(), gains, strict=True)
            if gain > max(sequence.draft_gain, _CONFIDENT_GAIN)
        }

    def _price_guesses(
        self,
        step: StepPlan,
        matches: dict[Sequence, SuffixMatch],
        demanded: dict[Sequence, int],
        room: int,
    ) -> dict[Sequence, int]:
        """Adds drafts from the likeliest down, and stops where tokens come at the highest rate."""
        width, sequences = self._limits.max_suffix_drafts, list(matches)
        chances = draft_chances(matches, width)
        least, most, contexts = np.array(
            [
                (
                    demanded.get(s, 0),
                    min(s.max_drafts, match.most_drafts(s.num_steps_in_flight)),
                    s.num_computed,
                )
                for s, match in matches.items()
            ]
        ).T
        depths = np.arange(width)
        rows, columns = ((depths >= least[:, None]) & (depths < most[:, None])).nonzero()
        num_demanded = sum(demanded.values())
        order = np.argsort(-chances[rows, columns], kind="stable")[: room - num_demanded]
        rows, columns = rows[order], columns[order]
        # Entry n of each of these describes the step with the n likeliest drafts.
        gains, draft_contexts = np.zeros((2, len(rows) + 1))
        gains[1:], draft_contexts[1:] = chances[rows, columns].cumsum(), contexts[rows].cumsum()
        num_decodes, num_kv_tokens = _decode_load(step)
        num_drafts = num_demanded + np.arange(len(gains))
        load = StepLoad(num_decodes, num_kv_tokens, num_drafts, draft_contexts)
        rates = (num_decodes + _TRUST * gains) / self._times.predict(load)
        counts = least + np.bincount(rows[: rates.argmax()], minlength=len(sequences))
        return {s: count for s, count in zip(sequences, counts.tolist(), strict=True) if count}

    def _drafter_wishes(self, step: StepPlan, able: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Returns how many of the drafter's drafts each would like, the most promising first."""
        if not able:
            return []
        num_decodes, num_kv_tokens = _decode_load(step)
        # The steps compared have no drafts, and then one and two for every decode.
        each = np.arange(3)
        load = StepLoad(num_decodes, num_kv_tokens, each * num_decodes, each * num_kv_tokens, each)
        plain, with_one, with_two = self._times.predict(load).tolist()
        # A draft must gain at least what the step would lose if every decode had one more.
        price, first_price = (with_two - with_one) / plain, with_one / plain - 1
        token_cost = max(price - self._limits.sizes.draft_cost, price / 4) / num_decodes
        least_cost = first_price - token_cost * num_decodes
        gaining = [sequence for sequence in able if sequence.draft_gain > price]
        saving = sum(s.draft_gain / num_decodes - token_cost for s in gaining)
        if saving <= least_cost:
            gaining = []
        gaining.sort(key=attrgetter("draft_gain"), reverse=True)
        # Each sequence spends half of what it gains on further drafts.
        wishes = [(sequence, ceil(sequence.draft_gain / (2 * price))) for sequence in gaining]
        if first_price >= 1:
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

    def _time(self, step: StepPlan, result: StepResult) -> None:
        contexts, counts = result.num_computed_tokens, result.num_drafts
        num_kv_tokens = sum(contexts) - sum(span.num_saved for span in step.cascade_spans)
        rows = zip(step.scheduled_tokens, counts, strict=False)
        most = max((count for s, count in rows if s not in step.guesses), default=0)
        load = (len(contexts), num_kv_tokens, sum(counts), sum(map(mul, counts, contexts)), most)
        self._times.observe(load, result.busy_seconds)

    def _count_accepted(self, step: StepPlan, result: StepResult) -> None:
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
            if sequence in step.guesses:
                continue
            # A trial has one draft, and its success must be enough for more.
            weight = 0.5 if count == 1 and sequence.draft_gain < num_accepted else _GAIN_WEIGHT
            sequence.draft_gain += weight * (num_accepted - sequence.draft_gain)
            share = _TRIAL_SHARE_OF_SAVINGS * num_accepted / len(step.scheduled_tokens)
            self._credit += share
            self._reading_credit += share


def _decode_load(step: StepPlan) -> tuple[int, int]:
    """Counts a step's decodes, and the tokens whose KV they read."""
    count = attrgetter("num_computed")
    num_kv_tokens = sum(map(count, step.scheduled_tokens)) - sum(map(count, step.prefill_rows))
    num_shared = sum(span.num_saved for span in step.cascade_spans)
    return len(step.scheduled_tokens) - len(step.prefill_rows), max(num_kv_tokens - num_shared, 0)
