"""Retention hints, which make a tenant's blocks stay cached longer, within its share of a pool."""

from collections import deque
from itertools import islice

from octavo_api.runtime.quota import TenantQuota
from scheduler_service.kv.block_pool import BlockPool
from scheduler_service.kv.eviction import MAX_LEVEL


class RetentionHints:
    """A hinted block gets the eviction level of a long conversation's blocks.

    It stays evictable, and counts against its tenant for as long as that level gives it a lead.
    """

    def __init__(self, pool: BlockPool, share: float, seconds_per_level: float) -> None:
        self._order = pool.order
        self._quota = TenantQuota(int(share * pool.num_blocks))
        self._lead_seconds = MAX_LEVEL * seconds_per_level
        # Each entry is a time, a tenant, and how many blocks stop counting against it at that time.
        self._expiries: deque[tuple[float, str, int]] = deque()

    def apply(self, tenant: str, blocks: list[int], now: float) -> None:
        """Favours as many of a sequence's blocks as the share has room for, from the first on."""
        while self._expiries and self._expiries[0][0] <= now:
            _, earlier_tenant, count = self._expiries.popleft()
            self._quota.add(earlier_tenant, -count)
        levels = self._order.levels
        unfavoured = (block for block in blocks if levels[block] < MAX_LEVEL)
        if new := list(islice(unfavoured, self._quota.room_for(tenant))):
            self._order.favour(new, MAX_LEVEL)
            self._quota.add(tenant, len(new))
            self._expiries.append((now + self._lead_seconds, tenant, len(new)))
