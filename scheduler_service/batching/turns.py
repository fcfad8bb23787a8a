"""Shares a step's prompt tokens and free room between tenants."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush, heapreplace

from scheduler_service.batching.accounts import Account, Accounts
from scheduler_service.batching.budget import TokenBudget
from scheduler_service.batching.sequence import Sequence

# A tenant's work in a step. It stops after each sequence, and tells whether that one started.
Turns = Iterator[bool]


def by_tenant(sequences: Iterable[Sequence]) -> defaultdict[str, list[Sequence]]:
    groups = defaultdict(list)
    for sequence in sequences:
        groups[sequence.share.tenant].append(sequence)
    return groups


def take_turns(
    accounts: Accounts, budget: TokenBudget, turns_of: Callable[[Account], Turns | None]
) -> None:
    """Each turn goes to the tenant with the least usage, counting the turns that it has had."""
    begun: list[tuple[float, int, Account, Turns]] = []
    line = accounts.line
    place = 0
    while budget.num_left_for_prompts:
        # The line is in order, so a tenant need not be looked at until it is the least.
        while place < len(line) and not (begun and begun[0][0] < line[place].usage):
            account, place = line[place], place + 1
            if turns := turns_of(account):
                heappush(begun, (account.usage, place, account, turns))
                break
        if not begun:
            return
        usage, order, account, turns = begun[0]
        num_left = budget.num_left
        has_started = next(turns, None)
        if has_started is None:
            heappop(begun)
            continue
        if has_started:
            accounts.advance_to(usage)
        usage += (num_left - budget.num_left) / account.weight
        heapreplace(begun, (usage, order, account, turns))
