"""A worker's KV cache in numbers."""

from octavo_api.v1 import stats_pb2
from scheduler_service.fleet.block_traffic import BlockTraffic
from scheduler_service.kv.manager import KvManager


def kv_stats(kv: KvManager, traffic: BlockTraffic) -> stats_pb2.KvCacheStats:
    stats = stats_pb2.KvCacheStats(
        tokens_per_block=kv.tokens_per_block,
        reused_blocks=kv.num_reused,
        missed_blocks=kv.num_missed,
        cache_hit_rate=kv.num_reused / max(kv.num_reused + kv.num_missed, 1),
        pinned_blocks=kv.pins.num_blocks,
        loaded_blocks=traffic.num_loaded,
        saved_blocks=traffic.num_saved,
        onboard_seconds=traffic.onboard_seconds,
    )
    stats.alloc_total_blocks, stats.alloc_new_blocks = kv.num_allocations
    for group in kv.groups:
        pool = group.device
        stats.max_num_blocks += pool.num_blocks
        stats.free_num_blocks += pool.num_free
        stats.used_num_blocks += pool.num_blocks - pool.num_free
        stats.num_free_blocks_per_window_size[group.window] += pool.num_free
        stats.allocated_bytes += pool.num_blocks * group.spec.block_bytes
        stats.max_host_blocks += group.host.num_blocks
        stats.cached_host_blocks += group.host.num_cached
        stats.offloaded_blocks += group.num_offloaded
        stats.onboarded_blocks += group.num_onboarded
    return stats


def cross_stats(kv: KvManager) -> stats_pb2.KvCacheStats | None:
    if not (cross := kv.cross):
        return None
    pool = cross.pool
    return stats_pb2.KvCacheStats(
        tokens_per_block=kv.tokens_per_block,
        reused_blocks=cross.num_reused,
        missed_blocks=cross.num_missed,
        cache_hit_rate=cross.num_reused / max(cross.num_reused + cross.num_missed, 1),
        alloc_total_blocks=pool.num_allocations,
        alloc_new_blocks=pool.num_allocations - pool.num_evictions,
        max_num_blocks=pool.num_blocks,
        free_num_blocks=pool.num_free,
        used_num_blocks=pool.num_blocks - pool.num_free,
        allocated_bytes=pool.num_blocks * cross.group.spec.block_bytes,
    )
