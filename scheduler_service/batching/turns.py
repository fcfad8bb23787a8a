"""Shares a step's prompt tokens and free room between tenants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush, heapreplace
from itertools import count

from scheduler_service.batching.accounts import Account
from scheduler_service.batching.budget import TokenBudget
from scheduler_service.batching.sequence import Sequence

# A tenant's work in a step. It stops after each sequence, and tells whether that one started.
Turns = Iterator[bool]


def by_tenant(sequences: Iterable[Sequence]) -> defaultdict[str, list[Sequence]]:
    groups = defaultdict(list)
    for sequence in sequences:
        groups[sequence.share.tenant].append(sequence)
    return groups


def take_turns(line: Iterator[tuple[Account, Turns]], budget: TokenBudget) -> float:
    """Each turn goes to the tenant with the least usage, counting the turns that it has had.

    The line has the least first, and is read only as far as needed. Returns the usage at which a
    sequence last started, or 0.
    """
    begun: list[tuple[float, int, Account, Turns]] = []
    places, upcoming, reached = count(), next(line, None), 0.0
    while budget.num_left_for_prompts and (begun or upcoming):
        if upcoming and not (begun and begun[0][0] <= upcoming[0].usage):
            heappush(begun, (upcoming[0].usage, next(places), *upcoming))
            upcoming = next(line, None)
        usage, place, account, turns = begun[0]
        num_left = budget.num_left
        has_started = next(turns, None)
        if has_started is None:
            heappop(begun)
            continue
        if has_started:
            reached = usage
        usage += (num_left - budget.num_left) / account.weight
        heapreplace(begun, (usage, place, account, turns))
    return reached
