"""A class for each kind of cache that a layer can declare."""

from collections.abc import Sequence

from octavo_api.v1 import kv_pb2
from scheduler_service.kv.group import CacheGroup
from scheduler_service.kv.kinds.base import CacheKind
from scheduler_service.kv.kinds.cross import CrossCache
from scheduler_service.kv.kinds.full import EmptyCache, FullCache
from scheduler_service.kv.kinds.state import StateCache
from scheduler_service.kv.kinds.window import WindowCache


def make_kinds(groups: Sequence[CacheGroup], root_hash: bytes) -> list[CacheKind]:
    """A worker lists its paged groups first, and always has at least one."""
    paged = (it for it in groups if it.spec.kind != kv_pb2.CACHE_KIND_CROSS)
    full = [it for it in paged if not it.spec.window_tokens]

    def make(group: CacheGroup) -> CacheKind:
        match group.spec.kind:
            case kv_pb2.CACHE_KIND_STATE:
                return StateCache(group, root_hash, history=groups[0])
            case kv_pb2.CACHE_KIND_CROSS:
                return CrossCache(group, root_hash)
            case kv_pb2.CACHE_KIND_EMPTY:
                return EmptyCache(group, root_hash)
        if not group.spec.window_tokens:
            return FullCache(group, root_hash)
        larger = (it for it in full if it.spec.num_blocks > group.spec.num_blocks)
        return WindowCache(group, root_hash, history=next(larger, None))

    return [make(group) for group in groups]
