"""Writes the state of a tenant's rate limits in OpenAI's and Anthropic's headers."""

import math
from datetime import UTC, datetime, timedelta

from octavo_api.v1.usage_pb2 import RateLimit, RateLimits


def rate_limit_headers(limits: RateLimits) -> dict[str, str]:
    headers: dict[str, str] = {}
    for unit, state in (("requests", limits.requests), ("tokens", limits.tokens)):
        if state.limit:
            headers |= _headers_of(unit, state)
    if limits.retry_seconds:
        headers["Retry-After"] = str(math.ceil(limits.retry_seconds))
        headers["retry-after-ms"] = str(math.ceil(1000 * limits.retry_seconds))
    return headers


def _headers_of(unit: str, state: RateLimit) -> dict[str, str]:
    minutes, milliseconds = divmod(math.ceil(1000 * state.reset_seconds), 60_000)
    duration = f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"
    # The time is written in whole seconds, so one more rounds it up.
    reset_time = datetime.now(UTC) + timedelta(seconds=state.reset_seconds + 1)
    return {
        f"x-ratelimit-limit-{unit}": str(state.limit),
        f"x-ratelimit-remaining-{unit}": str(state.remaining),
        f"x-ratelimit-reset-{unit}": duration,
        f"anthropic-ratelimit-{unit}-limit": str(state.limit),
        f"anthropic-ratelimit-{unit}-remaining": str(state.remaining),
        f"anthropic-ratelimit-{unit}-reset": f"{reset_time:%Y-%m-%dT%H:%M:%SZ}",
    }


HEADER_NAMES = tuple(
    rate_limit_headers(
        RateLimits(requests=RateLimit(limit=1), tokens=RateLimit(limit=1), retry_seconds=1)
    )
)
