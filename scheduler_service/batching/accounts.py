"""What each tenant has been served, and so whose turn it is.

A tenant's usage is its computed tokens divided by its weight, and the least goes first. The clock
is the usage that a tenant which wants more has reached. All others are brought up to it, so
tokens that a tenant left unused earn it nothing, and cost nothing to the one that took them.
"""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from scheduler_service.batching.sequence import Sequence

# How many tenants that left ahead of the clock are remembered.
MAX_DEBTORS = 4096

_usage = attrgetter("usage")


@dataclass(eq=False, slots=True)
class Account:
    tenant: str
    weight: float
    usage: float
    num_sequences: int = 0  # the parked too
    # Both in order of rank.
    running: list[Sequence] = field(default_factory=list)
    waiting: list[Sequence] = field(default_factory=list)

    @property
    def is_outranked(self) -> bool:
        """Whether one that waits has a higher priority than one that runs."""
        if not (self.running and self.waiting):
            return False
        return self.waiting[0].priority > self.running[-1].priority

    @property
    def wants_more(self) -> bool:
        return bool(self.waiting) or not all(s.is_streaming or s.num_holds for s in self.running)


class Accounts:
    """One for each tenant that has sequences."""

    def __init__(self) -> None:
        self.line: list[Account] = []  # least usage first, as of `line_up`
        self._open: dict[str, Account] = {}
        # Were these forgotten, sending requests in waves would be a way to a larger share.
        self._debts: dict[str, float] = {}
        self._clock = 0.0

    def __len__(self) -> int:
        return len(self._open)

    def of(self, sequence: Sequence) -> Account:
        return self._open[sequence.share.tenant]

    def join(self, sequence: Sequence) -> None:
        tenant, weight = sequence.share.tenant, sequence.share.weight
        if (account := self._open.get(tenant)) is None:
            account = self._open[tenant] = Account(tenant, weight, self._debts.pop(tenant, 0.0))
        account.weight, account.usage = weight, max(account.usage, self._clock)
        account.num_sequences += 1

    def leave(self, sequence: Sequence) -> None:
        account = self.of(sequence)
        account.num_sequences -= 1
        if account.num_sequences:
            return
        del self._open[account.tenant]
        if not self._open:
            self.line, self._debts, self._clock = [], {}, 0.0
        elif account.usage > self._clock:
            self._debts[account.tenant] = account.usage
            if len(self._debts) > MAX_DEBTORS:
                del self._debts[next(iter(self._debts))]

    def line_up(self, streams_compete: bool) -> None:
        """`streams_compete` is whether a step may be too small to give each stream its token."""
        self.line = line = sorted(self._open.values(), key=_usage)
        for account in line:
            if account is line[-1] or (streams_compete and account.running) or account.wants_more:
                self.advance_to(account.usage)
                break
        for account in line:
            if account.usage >= self._clock:
                break
            account.usage = self._clock

    def advance_to(self, usage: float) -> None:
        """For when every tenant with less has had all that it could take."""
        self._clock = max(self._clock, usage)

    def charge(self, grants: dict[Sequence, int]) -> None:
        if len(self.line) == 1:
            self.line[0].usage += sum(grants.values()) / self.line[0].weight
            return
        for sequence, num_tokens in grants.items():
            account = self._open[sequence.share.tenant]
            account.usage += num_tokens / account.weight

    def check(
        self, running: list[Sequence], waiting: list[Sequence], parked: set[Sequence]
    ) -> None:
        """Asserts that the accounts agree with the roster."""
        counts = Counter(sequence.share.tenant for sequence in (*running, *waiting, *parked))
        assert counts == {tenant: a.num_sequences for tenant, a in self._open.items()}
        assert self._open or not self._debts
        for tenant, account in self._open.items():
            assert account.running == [s for s in running if s.share.tenant == tenant]
            assert account.waiting == [s for s in waiting if s.share.tenant == tenant]

    def queues(self) -> list[list[Sequence]]:
        return [account.waiting for account in self.line if account.waiting]

    def by_claim_to_blocks(self) -> list[Sequence]:
        """The running sequences. The last is the lowest in rank of the tenant furthest ahead.

        Usage changes with every step, so two could pause each other for ever. Hence the oldest of
        the tenants' first sequences leads, whatever its tenant's usage.
        """
        accounts = [account for account in self.line if account.running]
        if not accounts:
            return []
        accounts.sort(key=lambda account: (account.usage, len(account.running) / account.weight))
        sequences = [sequence for account in accounts for sequence in account.running]
        elder = min((account.running[0] for account in accounts), key=attrgetter("arrival"))
        sequences.remove(elder)
        return [elder, *sequences]
