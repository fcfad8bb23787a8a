"""Pins keep a tenant's blocks from being evicted after their sequence has ended."""

import secrets
from collections import Counter
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from scheduler_service.kv.block_pool import BlockPool

# Pins of the same blocks cost no quota, so the number of pins has a bound of its own.
_MAX_PINS = 16_384


class _Pin(NamedTuple):
    tenant: str
    expiry: float
    blocks: list[list[int]]  # by cache group


class Pins:
    def __init__(self, pools: list[BlockPool], share: float) -> None:
        self._pools = pools
        self._share = share
        self._pins: dict[int, _Pin] = {}  # oldest first
        self._counts: list[Counter[int]] = [Counter() for _ in pools]
        self._timers: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._pins)

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self._counts))

    def held(self, group: int) -> list[int]:
        return list(self._counts[group].elements())

    def add(self, tenant: str, blocks: list[list[int]], expiry: float) -> int:
        """Pins the blocks and returns the pin's id, or 0 if the quota cannot hold them all."""
        fits = all(
            len(counts) + sum(block not in counts for block in own) <= self._share * pool.num_blocks
            for pool, counts, own in zip(self._pools, self._counts, blocks, strict=True)
        )
        if not (fits and any(blocks) and len(self._pins) < _MAX_PINS):
            return 0
        for pool, counts, own in zip(self._pools, self._counts, blocks, strict=True):
            pool.share(own)
            counts.update(own)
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
        blocks = self._pins.pop(pin_id).blocks
        for pool, counts, own in zip(self._pools, self._counts, blocks, strict=True):
            pool.release(own, 0)
            for block in own:
                counts[block] -= 1
                if not counts[block]:
                    del counts[block]
