"""Enforces each tenant's requests and tokens a minute, with a token bucket for each."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from octavo_api.auth.key_files import TenantRules
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.usage_pb2 import RateLimit, RateLimits
from octavo_api.wire.prompt_batches import num_prompts

_UNITS = ("requests", "tokens")
_MINUTE_SECONDS = 60
_MAX_REMEMBERED_BATCHES = 4096


@dataclass(slots=True)
class _Bucket:
    """Holds a minute's allowance, and refills evenly. Using more leaves a debt to be repaid."""

    limit: int
    updated: float
    used: float = 0.0

    def seconds_until(self, used: float) -> float:
        return max(self.used - used, 0) * _MINUTE_SECONDS / self.limit

    def describe(self) -> RateLimit:
        remaining = max(self.limit - math.ceil(self.used), 0)
        return RateLimit(limit=self.limit, remaining=remaining, reset_seconds=self.seconds_until(0))


class _Verdict(NamedTuple):
    limits: RateLimits
    problem: str  # This is empty if the request is admitted.


class RateLimiter:
    """Only tenants that the keys file gives a limit have buckets, so their number is bounded."""

    def __init__(
        self, rules_of: Callable[[str], TenantRules], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._rules_of = rules_of
        self._clock = clock
        self._buckets: dict[tuple[str, str], _Bucket] = {}
        self._batches: OrderedDict[tuple[str, str], _Verdict] = OrderedDict()

    def admit(self, request: GenerateRequest) -> RateLimits | None:
        """Counts a request and returns its tenant's limits, if it has any, or refuses it."""
        batch = request.tenant, request.batch_id
        if not (verdict := self._batches.get(batch) or self._judge(request)):
            return None
        if request.batch_id:
            self._batches[batch] = verdict
            if len(self._batches) > _MAX_REMEMBERED_BATCHES:
                self._batches.popitem(last=False)
        if verdict.problem:
            refusal = OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, verdict.problem)
            refusal.rate_limits = verdict.limits
            raise refusal
        return verdict.limits

    def spend(self, tenant: str, num_tokens: int) -> None:
        if bucket := self._bucket(tenant, "tokens"):
            bucket.used += num_tokens

    def _judge(self, request: GenerateRequest) -> _Verdict | None:
        buckets = {unit: it for unit in _UNITS if (it := self._bucket(request.tenant, unit))}
        if not buckets:
            return None
        # A stream must survive a failover, but anyone can claim to resume. A resume may therefore
        # borrow the next minute's allowance, and no more.
        num_minutes = 2 if request.HasField("resume") else 1
        waits = {unit: it.seconds_until(num_minutes * it.limit - 1) for unit, it in buckets.items()}
        unit, problem = max(waits, key=waits.__getitem__), ""
        if waits[unit]:
            problem = f"the tenant is at its max_{unit}_per_minute of {buckets[unit].limit}. "
            problem += f"Try again in {math.ceil(waits[unit])} s."
        elif "requests" in buckets:
            buckets["requests"].used += 1 if request.batch_id else num_prompts(request)
        states = {name: bucket.describe() for name, bucket in buckets.items()}
        return _Verdict(RateLimits(retry_seconds=waits[unit], **states), problem)

    def _bucket(self, tenant: str, unit: str) -> _Bucket | None:
        """Returns a bucket that has been refilled until now, with the keys file's latest limit."""
        if not (limit := getattr(self._rules_of(tenant), f"max_{unit}_per_minute")):
            return None
        now = self._clock()
        bucket = self._buckets.setdefault((tenant, unit), _Bucket(limit, now))
        refill = (now - bucket.updated) * bucket.limit / _MINUTE_SECONDS
        bucket.limit, bucket.updated, bucket.used = limit, now, max(bucket.used - refill, 0)
        return bucket
