"""A limit on what open requests hold, which no tenant can use up for the others."""

from collections import Counter


class TenantQuota:
    """Counts an amount for each tenant, such as its open requests or their bytes.

    A tenant has room while its own amount, plus three quarters of everyone else's, is within the
    limit. So a tenant that is alone gets the whole limit and still leaves a quarter as much for the
    next, busy tenants settle at equal shares, and the total stays under four thirds of the limit.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._held = Counter[str]()

    def held_by(self, tenant: str) -> int:
        return self._held[tenant]

    def by_tenant(self) -> Counter[str]:
        return self._held.copy()

    def has_room(self, tenant: str, amount: int) -> bool:
        own = self._held[tenant]
        return 4 * (own + amount) + 3 * (self.total - own) <= 4 * self.limit

    def room_for(self, tenant: str) -> int:
        """Returns the largest amount that the tenant has room for."""
        own = self._held[tenant]
        return max((4 * self.limit - 3 * (self.total - own)) // 4 - own, 0)

    def add(self, tenant: str, amount: int) -> None:
        """Counts the amount whether or not there is room. A negative amount gives some back."""
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]
