"""The suffix drafter, which guesses that a sequence will go on as its last tokens did before.

It looks in the sequence itself, and in earlier outputs of the same tenant, cache salt and adapter.
Steps are pipelined, so the tokens that it sees are a step or two old. A guess therefore starts at
the last token that the scheduler knows, and the worker drafts from where its own tokens end.
"""

from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import compress, count
from math import exp, log
from operator import ne

import numpy as np
from numpy.typing import NDArray

from octavo_api.wire.limits import MAX_GUESS_TOKENS
from scheduler_service.batching.sequence import Sequence

# This follows each output in a history, so that no match or guess runs from one into the next.
_END = -1
_MAX_HISTORY_TOKENS = 1 << 17
_MAX_TENANT_TOKENS = 1 << 20
_MAX_TOTAL_TOKENS = 1 << 22
# A history counts as this many tokens more than it has, which bounds the number of histories.
_OVERHEAD_TOKENS = 256

# A search treats matches of this length or more as equally good.
_MAX_MATCH_TOKENS = 32
# These bound a search's time in repetitive text. The latest occurrences are the ones kept.
_MAX_OCCURRENCES = 8192
_MAX_COMPARED = 64
_MAX_VOTES = 16

# Searches may take this share of the time, or the least time in each step if that is more. Their
# cost is estimated from the tokens searched, so that planning reads no clock.
_SEARCH_SHARE = 0.02
_LEAST_SEARCH_SECONDS = 60e-6
_MAX_SAVED_STEPS = 8
_SECONDS_PER_SEARCH = 40e-6
_SECONDS_PER_TOKEN = 1e-9
# A sequence whose long matches have a lower hazard is quoting, and gets its searches sooner.
_QUOTING_HAZARD = 1.0
_QUOTING_LEAD_STEPS = 64

# Short matches are mostly chance, and long ones quotations, so each kind has a hazard of its own.
_LONG_MATCH_TOKENS = 6
_FIRST_SHORT_HAZARD, _FIRST_LONG_HAZARD = 2.5, 1.3
# Each wrong guess reduces the weight of all that was observed before by this factor.
_FORGETTING = 0.9
# Each new guess has this weight in a sequence's running mean of how many began right.
_HIT_WEIGHT = 1 / 32

Tokens = NDArray[np.int32]


class OutputHistory:
    """Keeps recent outputs, apart for each tenant, cache salt and adapter.

    A tenant that is over its share loses its own least recent history. When all tenants together
    are over the limit, the least recent tenant loses one.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._tenants: OrderedDict[str, OrderedDict[tuple[str, str], array[int]]] = OrderedDict()
        self._tenant_tokens: Counter[str] = Counter()

    def of(self, sequence: Sequence) -> "array[int] | None":
        """Returns the outputs that a sequence may draw on."""
        blocks = sequence.blocks
        histories = self._tenants.get(blocks.salt)
        return histories.get((blocks.cache_salt, blocks.adapter_digest)) if histories else None

    def add(self, sequence: Sequence) -> None:
        blocks = sequence.blocks
        tenant, key = blocks.salt, (blocks.cache_salt, blocks.adapter_digest)
        histories = self._tenants.setdefault(tenant, OrderedDict())
        history = histories.setdefault(key, array("i"))
        self._tenants.move_to_end(tenant)
        histories.move_to_end(key)
        before = len(history) or -_OVERHEAD_TOKENS
        history.extend(sequence.token_ids[sequence.num_prompt_tokens :])
        history.append(_END)
        del history[:-_MAX_HISTORY_TOKENS]
        self._count(tenant, len(history) - before)
        while self._tenant_tokens[tenant] > _MAX_TENANT_TOKENS:
            self._evict(tenant)
        while self.num_tokens > _MAX_TOTAL_TOKENS:
            self._evict(next(iter(self._tenants)))

    def _evict(self, tenant: str) -> None:
        _, history = self._tenants[tenant].popitem(last=False)
        self._count(tenant, -len(history) - _OVERHEAD_TOKENS)
        if not self._tenants[tenant]:
            del self._tenants[tenant], self._tenant_tokens[tenant]

    def _count(self, tenant: str, num_tokens: int) -> None:
        self._tenant_tokens[tenant] += num_tokens
        self.num_tokens += num_tokens


@dataclass(slots=True)
class _Hazard:
    """A match that grows from m tokens to n is taken to hold with the chance (m / n) ** rate.

    The rate is the number of matches that broke, over the logarithm of how much matches grew.
    """

    first_rate: float
    breaks: float = 0.0
    growth: float = 0.0

    @property
    def rate(self) -> float:
        return (self.first_rate + self.breaks) / (1 + self.growth)

    def add_break(self) -> None:
        self.breaks = self.breaks * _FORGETTING + 1
        self.growth *= _FORGETTING


@dataclass(eq=False, slots=True)
class SuffixMatch:
    """A sequence's current guess, and how well its guesses have held.

    Guesses are checked whether or not they were drafted, so learning the hazards costs no drafts.
    """

    start: int = 0  # the position in the sequence of the guess's first token
    guess: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0  # of the match that ends at `start`
    search_turn: int = 0
    # The worker's lookup should be right as often as a new guess's first token is.
    hit_rate: float = 0.0
    is_new: bool = False
    short: _Hazard = field(default_factory=lambda: _Hazard(_FIRST_SHORT_HAZARD))
    long: _Hazard = field(default_factory=lambda: _Hazard(_FIRST_LONG_HAZARD))

    def first_chance(self, num_steps_in_flight: int) -> float:
        """Returns the first column of `draft_chances`, in far less time."""
        is_lost = 1 - self._chance_to_hold(num_steps_in_flight)
        return self._chance_to_hold(num_steps_in_flight + 1) + is_lost * self.hit_rate

    def most_drafts(self, num_steps_in_flight: int) -> int:
        """With no guess, only the tokens in flight can give the worker's lookup a match."""
        return len(self.guess) or MAX_GUESS_TOKENS * bool(num_steps_in_flight)

    def follow(self, token_ids: "array[int]") -> None:
        """Checks the guess against the tokens that have come since it was made."""
        new, guess = token_ids[self.start :], self.guess
        num_right = len(new)
        if is_wrong := new != guess[:num_right]:
            num_right = _num_equal(new, guess)
        if self.is_new and new:
            self.hit_rate += _HIT_WEIGHT * (bool(num_right) - self.hit_rate)
            self.is_new = False
        short, long = self._growth(num_right + 0.5 * is_wrong)
        self.short.growth += short
        self.long.growth += long
        self.start, self.length = len(token_ids), self.length + num_right
        del guess[:num_right]
        if is_wrong:
            self._break()

    def search(self, token_ids: "array[int]", history: "array[int] | None") -> None:
        """Guesses the commonest continuation of the longest matches of the sequence's end."""
        own = np.frombuffer(token_ids, np.int32)
        tail = own[-_MAX_MATCH_TOKENS:]
        length, starts = longest_matches(own, tail)
        continuations = [_looped(token_ids, start) for start in starts[-_MAX_VOTES:]]
        if history:
            past_length, starts = longest_matches(np.frombuffer(history, np.int32), tail)
            if past_length >= length:
                past = [_to_end(history, at) for at in starts[-_MAX_VOTES:]]
                continuations = past + continuations * (past_length == length)
                length = past_length
        self.start, self.is_new = len(token_ids), not self.guess
        # A guess that still holds may have a longer match than a search looks for.
        self.length = max(length, self.length if self.guess else 0)
        self.guess = _commonest(continuations) if continuations else array("i")
        if not self.guess:
            self.hit_rate *= 1 - _HIT_WEIGHT
            self._break()

    def _chance_to_hold(self, num_tokens: int) -> float:
        short, long = self._growth(num_tokens)
        return exp(-self.short.rate * short - self.long.rate * long)

    def _growth(self, num_tokens: float) -> tuple[float, float]:
        """Returns the logarithm of the match's growth by so many tokens, while short and long."""
        before = self.length + 1
        after = before + num_tokens
        turn = min(max(before, _LONG_MATCH_TOKENS), after)
        return log(turn / before), log(after / turn)

    def _break(self) -> None:
        (self.short if self.length + 1 < _LONG_MATCH_TOKENS else self.long).add_break()
        self.length = 0
        del self.guess[:]


class SuffixDrafter:
    """Keeps the decodes' guesses up to date, in a small and bounded part of each step's time."""

    def __init__(self, max_drafts: int) -> None:
        self.history = OutputHistory()
        self._max_drafts = max_drafts
        self._matches: dict[Sequence, SuffixMatch] = {}
        self._search_seconds = 0.0  # that may still be spent

    def update(
        self, decodes: list[Sequence], step_number: int, step_seconds: float
    ) -> dict[Sequence, SuffixMatch]:
        """Returns the matches that are up to date. The other decodes wait their turn to search."""
        allowance = max(_SEARCH_SHARE * step_seconds, _LEAST_SEARCH_SECONDS)
        self._search_seconds = min(self._search_seconds + allowance, _MAX_SAVED_STEPS * allowance)
        current = {}
        due: list[tuple[int, int, Sequence, SuffixMatch]] = []
        for sequence in decodes:
            match = self._matches.get(sequence) or self._matches.setdefault(sequence, SuffixMatch())
            if match.guess:
                match.follow(sequence.token_ids)
            if match.guess:
                current[sequence] = match
                needed = sequence.num_tokens_in_flight + self._max_drafts
                if len(match.guess) >= min(needed, MAX_GUESS_TOKENS // 2):
                    continue
            due.append((match.search_turn, len(due), sequence, match))
        for _, _, sequence, match in sorted(due):
            if self._search_seconds <= 0:
                break
            history = self.history.of(sequence)
            match.search(sequence.token_ids, history)
            num_searched = len(sequence.token_ids) + len(history or ())
            self._search_seconds -= _SECONDS_PER_SEARCH + _SECONDS_PER_TOKEN * num_searched
            is_quoting = match.long.rate < _QUOTING_HAZARD
            match.search_turn = step_number - _QUOTING_LEAD_STEPS * is_quoting
            current[sequence] = match
        return current

    def forget_outputs(self) -> None:
        self.history = OutputHistory()

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence's match, and keeps its output for later requests."""
        self._matches.pop(sequence, None)
        if sequence.max_drafts and len(sequence.token_ids) > sequence.num_prompt_tokens + 1:
            self.history.add(sequence)


def draft_chances(matches: dict[Sequence, SuffixMatch], max_drafts: int) -> NDArray[np.float64]:
    """Returns the chance that each draft is accepted, as [matches, max_drafts].

    A guess must first hold for a token of each step in flight. If it does not, the worker drafts
    by its own lookup, whose matches are mostly short.
    """
    rows = [
        (it.length + 1, sequence.num_steps_in_flight, it.short.rate, it.long.rate, it.hit_rate)
        for sequence, it in matches.items()
    ]
    before, num_in_flight, short, long, hit_rate = np.array(rows).T[:, :, None]
    depths = np.arange(max_drafts + 1)
    after = before + num_in_flight + depths
    turn = np.minimum(np.maximum(before, _LONG_MATCH_TOKENS), after)
    holds = (before / turn) ** short * (turn / after) ** long
    lookups = hit_rate * (2 / (1 + depths[1:])) ** _FIRST_SHORT_HAZARD
    chances: NDArray[np.float64] = holds[:, 1:] + (1 - holds[:, :1]) * lookups
    return chances


def longest_matches(text: Tokens, tail: Tokens) -> tuple[int, list[int]]:
    """Finds the longest end of `tail` that occurs in `text` with a token after it.

    Returns its length, and the positions of the tokens that follow its latest occurrences.
    """
    ends, length = (text[:-1] == tail[-1]).nonzero()[0][-_MAX_OCCURRENCES:], 1
    while len(ends) > _MAX_COMPARED and length < len(tail):
        longer = ends[text[ends - length] == tail[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if not len(ends := ends[-_MAX_COMPARED:]):
        return 0, []
    places = ends[:, None] - np.arange(len(tail))
    is_equal = (text.take(places, mode="clip") == tail[::-1]) & (places >= 0)
    lengths = np.logical_and.accumulate(is_equal, axis=1).sum(axis=1)
    length = int(lengths.max())
    return length, (ends[lengths == length] + 1).tolist()


def _looped(token_ids: "array[int]", start: int) -> "array[int]":
    """Returns the tokens from `start`. At the sequence's end they start again, as in a loop."""
    following = token_ids[start : start + MAX_GUESS_TOKENS]
    return (following * -(-MAX_GUESS_TOKENS // len(following)))[:MAX_GUESS_TOKENS]


def _to_end(history: "array[int]", start: int) -> "array[int]":
    """Returns the tokens from `start`, as far as the mark that ends their output."""
    following = history[start : start + MAX_GUESS_TOKENS]
    return following[: following.index(_END) + 1] if _END in following else following


def _commonest(continuations: "list[array[int]]") -> "array[int]":
    """Takes the token that most continuations have, and then only those that have it, and so on.

    In a tie the later continuation wins.
    """
    index = 0
    # The lowest and the highest first differ where any two do.
    while (lowest := min(continuations)) != (highest := max(continuations)):
        index += _num_equal(lowest[index:], highest[index:])
        votes = Counter(it[index] for it in reversed(continuations))
        winner = max(votes, key=votes.__getitem__)
        continuations = [it for it in continuations if it[index] == winner]
    return lowest[:-1] if lowest[-1] == _END else lowest


def _num_equal(first: "array[int]", second: "array[int]") -> int:
    """Returns the length of the two arrays' common prefix."""
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))
