"""Validates a request's KvCacheOptions, and converts its retention ranges."""

from math import inf

from octavo_api.errors import OctavoError
from octavo_api.v1 import kv_pb2, request_pb2
from scheduler_service.admission import bounds
from scheduler_service.kv.block_pool import Retention
from scheduler_service.kv.eviction import DEFAULT_PRIORITY, MAX_PRIORITY
from scheduler_service.kv.sequence_blocks import RetentionRange
from scheduler_service.model.served_model import RequestLimits

MAX_RANGES = 64
MAX_SALT_CHARS = 256
_NO_END = 1 << 31


def check_kv_options(request: request_pb2.GenerateRequest, limits: RequestLimits) -> None:
    options, field = request.kv_cache, "kv_cache.retention_ranges"
    bounds.at_most("kv_cache.cache_salt", len(options.cache_salt), MAX_SALT_CHARS, "characters")
    bounds.at_most(field, len(options.retention_ranges), MAX_RANGES, "ranges")
    last_end = 0
    for own in options.retention_ranges:
        end = own.end if own.HasField("end") else _NO_END
        if not last_end <= own.start < end:
            raise OctavoError.invalid(field, "must be in order from 0, not empty or overlapping")
        bounds.within(f"{field}.priority", own.retention.priority, 0, MAX_PRIORITY)
        last_end = end
    priority = options.decode_retention.priority
    bounds.within("kv_cache.decode_retention.priority", priority, 0, MAX_PRIORITY)
    bounds.within("kv_cache.pin_ms", options.pin_ms, 0, int(1000 * limits.max_pin_seconds))


def retention_ranges(
    options: kv_pb2.KvCacheOptions, num_prompt_tokens: int
) -> list[RetentionRange]:
    ranges = [
        RetentionRange(
            own.start,
            min(own.end if own.HasField("end") else _NO_END, num_prompt_tokens),
            _retention(own.retention),
        )
        for own in options.retention_ranges
    ]
    if options.HasField("decode_retention"):
        ranges.append(
            RetentionRange(num_prompt_tokens, _NO_END, _retention(options.decode_retention))
        )
    return ranges


def _retention(message: kv_pb2.Retention) -> Retention:
    priority = message.priority if message.HasField("priority") else DEFAULT_PRIORITY
    return Retention(priority, message.duration_ms / 1000 or inf)
