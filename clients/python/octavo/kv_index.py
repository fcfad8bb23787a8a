"""The workers' KV caches, rebuilt from their events."""

from octavo_api.kv_index import KvEventError, KvIndex

__all__ = ["KvEventError", "KvIndex"]
