"""Sizes the pools of recurrent state: the running sequences' slots, and the snapshots."""

import logging

from gpu_worker.batch.groups import pool_bytes
from gpu_worker.batch.limits import Limits
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import DEFAULT_BATCH_SIZE, WorkerSettings

# By default the slots take at most this share of what the weights and the largest step leave.
_MAX_SHARE_FOR_SLOTS = 0.5
# By default there is a snapshot for this many tokens of KV, in at most this share of the memory.
_TOKENS_PER_SNAPSHOT = 256
_MAX_SHARE_BESIDE_KV = 1 / 3
# The scheduler keeps a record of each snapshot, which matters for a tiny model's tiny ones.
_MAX_DEFAULT_TOKENS = 1 << 24

logger = logging.getLogger(__name__)


def count_slots(settings: WorkerSettings, slot_bytes: int, free_bytes: int) -> int:
    """Return how many sequences can run at once, or raise StartupError if they do not fit."""
    num_affordable = max(int(free_bytes * _MAX_SHARE_FOR_SLOTS) // slot_bytes, 1)
    count = settings.max_batch_size or min(DEFAULT_BATCH_SIZE, num_affordable)
    if count * slot_bytes > free_bytes:
        raise StartupError(
            f"the recurrent state does not fit: it is {describe_slots(count, slot_bytes)}, and "
            f"{free_bytes / 2**30:.1f} GiB are free for it. "
            f"Lower --max-batch-size to below {free_bytes // slot_bytes + 1}."
        )
    return count


def describe_slots(count: int, slot_bytes: int) -> str:
    return f"{count} slots of {slot_bytes / 2**20:.2f} MiB, {count * slot_bytes / 2**30:.2f} GiB"


def count_snapshots(
    settings: WorkerSettings, limits: Limits, snapshot_bytes: int, free_bytes: int, fraction: float
) -> int:
    """The KV pools and the snapshots share `fraction` of the free bytes. Groups have one block."""
    size, block_bytes = limits.tokens_per_block, pool_bytes(limits.groups)
    num_bytes = free_bytes if settings.kv_blocks else int(free_bytes * fraction)
    num_fitting = (num_bytes - (settings.kv_blocks or 1) * block_bytes) // snapshot_bytes
    if not (count := settings.state_snapshots):
        share = 1.0
        if limits.groups[0].layers:
            kv_bytes = block_bytes * _TOKENS_PER_SNAPSHOT / size
            share = min(snapshot_bytes / (snapshot_bytes + kv_bytes), _MAX_SHARE_BESIDE_KV)
        # A small KV pool needs few snapshots, but still two for each sequence that it can run.
        num_tokens = (
            size * (settings.kv_blocks or 0) or settings.kv_max_tokens or _MAX_DEFAULT_TOKENS
        )
        num_useful = max(
            num_tokens // _TOKENS_PER_SNAPSHOT, min(2 * limits.max_batch_size, num_tokens // size)
        )
        num_affordable = int(free_bytes * fraction * share) // snapshot_bytes
        count = max(min(num_affordable, num_useful, num_fitting), 1)
    elif count > num_fitting:
        raise StartupError(
            f"--state-snapshots {count} does not fit: each takes {snapshot_bytes / 2**20:.2f} MiB, "
            f"and there is room for {max(num_fitting, 0)}"
        )
    logger.info("state snapshots: %d, %.2f GiB", count, count * snapshot_bytes / 2**30)
    return count
