"""Follows the KV events that schedulers publish to Redis."""

from octavo_api.discovery.redis_events import RedisEvents

__all__ = ["RedisEvents"]
