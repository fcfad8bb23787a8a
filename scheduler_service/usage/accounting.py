"""Works out what a stream counts as, from the attempts that schedulers have made at it.

A client that resumes a stream makes another attempt, often at another scheduler. The result does
not depend on the order in which attempts are reported, and trusts nothing that a client says.
"""

from bisect import bisect_left
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

# A masked token id is four bytes, written in hex.
CHARS_PER_TOKEN = 8


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*(own + theirs for own, theirs in zip(self, other, strict=True)))

    def minus(self, other: "Counts") -> "Counts":
        return Counts(*(own - theirs for own, theirs in zip(self, other, strict=True)))


class Ending(StrEnum):
    # The attempt still runs, or the server lost it. A client cannot bring about either for long.
    NONE = "none"
    # The client cancelled or lost its connection, or asked only for the prefill.
    INTERRUPTED = "interrupted"
    FINISHED = "finished"


class Attempt(NamedTuple):
    """One call of a stream. Its token ids are masked, in a way that keeps prefixes comparable."""

    ending: Ending
    num_prompt_tokens: int
    num_cached_tokens: int | None  # A peer that runs the request reports this only at the end.
    num_claimed_tokens: int  # These are the output tokens that the client said it already had.
    num_output_tokens: int  # This includes the claimed ones.
    # These two hold token ids by the sequence's index. `sent` includes the claimed ones, and is
    # empty unless the attempt resumes another, or has ended and may be resumed.
    claimed: dict[str, str]
    sent: dict[str, str]
    num_prompts: int = 1  # Each prompt of a batch counts as a request.

    def continues(self, earlier: "Attempt") -> bool:
        """Whether this attempt claims only tokens that one which has ended really sent.

        A finished attempt's last responses may have been lost. But an attempt that only repeats a
        finished resume is a replay.
        """
        is_replay = 0 < earlier.num_claimed_tokens == self.num_claimed_tokens
        lost_its_end = earlier.ending == Ending.FINISHED and bool(earlier.sent) and not is_replay
        return (earlier.ending == Ending.INTERRUPTED or lost_its_end) and all(
            earlier.sent.get(index, "").startswith(ids) for index, ids in self.claimed.items()
        )

    def num_repeated_tokens(self, earlier: "Attempt") -> int:
        """Counts the output that both have, which includes any that was lost and sent again."""
        shared = (_num_shared(ids, earlier.sent.get(i, "")) for i, ids in self.sent.items())
        return max(sum(shared), self.num_claimed_tokens)


def count_stream(attempts: Iterable[Attempt]) -> Counts:
    """Counts a stream once, and once more for each attempt that was not an honest resume.

    Every attempt that ended counts in full, unless a later one continues it. An attempt that the
    server lost adds nothing to that, because the one that resumes it counts the claimed tokens.
    """
    ordered = sorted(attempts, key=_position)
    if not ordered:
        return Counts()
    ended = [attempt for attempt in ordered if attempt.ending != Ending.NONE]
    num_requests, num_output = len(ended), sum(attempt.num_output_tokens for attempt in ended)
    waiting: list[Attempt] = []
    for attempt in ordered:
        if earlier := next(filter(attempt.continues, reversed(waiting)), None):
            waiting.remove(earlier)
            num_requests -= 1
            num_output -= attempt.num_repeated_tokens(earlier)
        waiting.append(attempt)
    num_requests = max(num_requests, 1)
    # A resume finds the prompt in the cache, which must not make the first reading look cached.
    cached = (it.num_cached_tokens for it in ordered if it.num_cached_tokens is not None)
    return Counts(
        num_requests * ordered[0].num_prompts,
        num_requests * max(attempt.num_prompt_tokens for attempt in ordered),
        num_requests * min(cached, default=0),
        max(num_output, *(attempt.num_output_tokens for attempt in ordered)),
    )


def _num_shared(ids: str, others: str) -> int:
    """Returns the number of masked token ids with which both start, by binary search."""
    ends = range(CHARS_PER_TOKEN, len(ids) + 1, CHARS_PER_TOKEN)
    return bisect_left(ends, True, key=lambda end: ids[:end] != others[:end])


def _position(attempt: Attempt) -> tuple[int, bool, int]:
    """Orders attempts as an honest client made them, without comparing machines' clocks."""
    is_last = attempt.ending != Ending.INTERRUPTED
    return attempt.num_claimed_tokens, is_last, attempt.num_output_tokens
