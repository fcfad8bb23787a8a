"""A worker's KV cache in numbers."""

from octavo_api.v1 import stats_pb2
from scheduler_service.engine.block_traffic import BlockTraffic
from scheduler_service.kv.group import Group
from scheduler_service.kv.manager import KvManager


def kv_stats(kv: KvManager, traffic: BlockTraffic) -> stats_pb2.KvCacheStats:
    stats = _device_stats(kv.groups, kv.tokens_per_block, kv.num_reused, kv.num_missed)
    stats.pinned_blocks = kv.pins.num_blocks
    stats.loaded_blocks, stats.saved_blocks = traffic.num_loaded, traffic.num_saved
    stats.onboard_seconds = traffic.onboard_seconds
    for group in kv.groups:
        stats.num_free_blocks_per_window_size[group.window] += group.device.num_free
        stats.max_host_blocks += group.host.num_blocks
        stats.cached_host_blocks += group.host.num_cached
        stats.offloaded_blocks += group.num_offloaded
        stats.onboarded_blocks += group.num_onboarded
    return stats


def cross_stats(kv: KvManager) -> stats_pb2.KvCacheStats | None:
    if not (cross := kv.cross):
        return None
    return _device_stats([cross.group], kv.tokens_per_block, cross.num_reused, cross.num_missed)


def _device_stats(
    groups: list[Group], tokens_per_block: int, num_reused: int, num_missed: int
) -> stats_pb2.KvCacheStats:
    stats = stats_pb2.KvCacheStats(
        tokens_per_block=tokens_per_block,
        reused_blocks=num_reused,
        missed_blocks=num_missed,
        cache_hit_rate=num_reused / max(num_reused + num_missed, 1),
    )
    for group in groups:
        pool = group.device
        stats.alloc_total_blocks += pool.num_allocations
        stats.alloc_new_blocks += pool.num_allocations - pool.num_evictions
        stats.max_num_blocks += pool.num_blocks
        stats.free_num_blocks += pool.num_free
        stats.used_num_blocks += pool.num_blocks - pool.num_free
        stats.allocated_bytes += pool.num_blocks * group.spec.block_bytes
    return stats
