"""A worker's KV cache in numbers."""

from collections.abc import Sequence

from octavo_api.v1 import stats_pb2
from scheduler_service.engine.block_traffic import BlockTraffic
from scheduler_service.kv.kinds.base import CacheKind
from scheduler_service.kv.kinds.cross import CrossCache
from scheduler_service.kv.manager import KvManager


def kv_stats(kv: KvManager, traffic: BlockTraffic) -> stats_pb2.KvCacheStats:
    stats = _device_stats(kv.listed, kv.tokens_per_block)
    stats.pinned_blocks = kv.pins.num_blocks
    stats.loaded_blocks, stats.saved_blocks = traffic.num_loaded, traffic.num_saved
    stats.onboard_seconds = traffic.onboard_seconds
    for kind in kv.paged:
        stats.num_free_blocks_per_window_size[kind.group.spec.window_tokens] += kind.pool.num_free
    for group in kv.groups:
        stats.max_host_blocks += group.host.num_blocks
        stats.cached_host_blocks += group.host.num_cached
        stats.offloaded_blocks += group.num_offloaded
        stats.onboarded_blocks += group.num_onboarded
    return stats


def cross_stats(kv: KvManager) -> stats_pb2.KvCacheStats | None:
    cross = kv.kind(CrossCache)
    return _device_stats([cross], kv.tokens_per_block) if cross else None


def _device_stats(kinds: Sequence[CacheKind], tokens_per_block: int) -> stats_pb2.KvCacheStats:
    stats = stats_pb2.KvCacheStats(tokens_per_block=tokens_per_block)
    for kind in kinds:
        pool = kind.pool
        stats.reused_blocks += kind.num_reused
        stats.missed_blocks += kind.num_missed
        stats.alloc_total_blocks += pool.num_allocations
        stats.alloc_new_blocks += pool.num_allocations - pool.num_evictions
        stats.max_num_blocks += pool.num_blocks
        stats.free_num_blocks += pool.num_free
        stats.used_num_blocks += pool.num_blocks - pool.num_free
        stats.allocated_bytes += pool.num_blocks * kind.group.spec.block_bytes
    stats.cache_hit_rate = stats.reused_blocks / max(stats.reused_blocks + stats.missed_blocks, 1)
    return stats
