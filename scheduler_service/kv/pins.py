"""Pins keep a tenant's blocks from being evicted after their sequence has ended."""

import secrets
from collections import Counter
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from octavo_api.runtime.quota import TenantQuota
from octavo_api.settings.kv import MAX_PIN_SHARE
from scheduler_service.kv.block_pool import BlockPool

# Pins of the same blocks cost no quota, so the number of pins has a bound of its own.
_MAX_PINS = 16_384


class _Pin(NamedTuple):
    tenant: str
    expiry: float
    blocks: list[list[int]]  # by cache group


class _PinnedBlocks:
    """The pinned blocks of one pool. Each counts against the tenant that pinned it first."""

    def __init__(self, pool: BlockPool, share: float) -> None:
        self.counts = Counter[int]()
        self._pool = pool
        self._quota = TenantQuota(int(share * pool.num_blocks))
        self._tenants: dict[int, str] = {}

    def has_room(self, tenant: str, blocks: list[int]) -> bool:
        num_new = sum(block not in self.counts for block in blocks)
        fits_pool = len(self.counts) + num_new <= MAX_PIN_SHARE * self._pool.num_blocks
        return not num_new or (fits_pool and self._quota.has_room(tenant, num_new))

    def add(self, tenant: str, blocks: list[int]) -> None:
        self._pool.share(blocks)
        new = dict.fromkeys((block for block in blocks if block not in self.counts), tenant)
        self._tenants |= new
        self._quota.add(tenant, len(new))
        self.counts.update(blocks)

    def remove(self, blocks: list[int]) -> None:
        self._pool.release(blocks, 0)
        for block in blocks:
            self.counts[block] -= 1
            if not self.counts[block]:
                del self.counts[block]
                self._quota.add(self._tenants.pop(block), -1)


class Pins:
    def __init__(self, pools: list[BlockPool], share: float) -> None:
        self._groups = [_PinnedBlocks(pool, share) for pool in pools]
        self._num_pins = TenantQuota(_MAX_PINS)
        self._pins: dict[int, _Pin] = {}  # oldest first
        self._timers: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._pins)

    @property
    def num_blocks(self) -> int:
        return sum(len(group.counts) for group in self._groups)

    def held(self, group: int) -> list[int]:
        return list(self._groups[group].counts.elements())

    def add(self, tenant: str, blocks: list[list[int]], expiry: float) -> int:
        """Pins the blocks and returns the pin's id, or 0 if they exceed the tenant's share."""
        by_group = list(zip(self._groups, blocks, strict=True))
        fits = all(group.has_room(tenant, own) for group, own in by_group)
        if not (fits and any(blocks) and self._num_pins.has_room(tenant, 1)):
            return 0
        for group, own in by_group:
            group.add(tenant, own)
        self._num_pins.add(tenant, 1)
        pin_id = secrets.randbits(52) + 1
        self._pins[pin_id] = _Pin(tenant, expiry, blocks)
        heappush(self._timers, (expiry, pin_id))
        if len(self._timers) > 2 * _MAX_PINS:
            self._timers = [(pin.expiry, number) for number, pin in self._pins.items()]
            heapify(self._timers)
        return pin_id

    def has(self, tenant: str, pin_id: int) -> bool:
        return pin_id in self._pins and self._pins[pin_id].tenant == tenant

    def remove(self, tenant: str, pin_id: int) -> bool:
        if is_own := self.has(tenant, pin_id):
            self._end(pin_id)
        return is_own

    def end_oldest(self) -> None:
        self._end(next(iter(self._pins)))

    def refresh(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            if (pin_id := heappop(self._timers)[1]) in self._pins:
                self._end(pin_id)

    def _end(self, pin_id: int) -> None:
        pin = self._pins.pop(pin_id)
        self._num_pins.add(pin.tenant, -1)
        for group, own in zip(self._groups, pin.blocks, strict=True):
            group.remove(own)
