"""Capacity policies: how much room must be left for a waiting sequence to start."""

from collections.abc import Callable

from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import KvManager

# The blocks that must stay free beyond the candidate's known tokens, or None to admit nothing.
CapacityPolicy = Callable[[Sequence, list[Sequence], KvManager], int | None]


def max_utilization(candidate: Sequence, running: list[Sequence], kv: KvManager) -> int:
    # Without a block of headroom each, the newcomer would be preempted within a few steps.
    return len(running)


def guaranteed_no_evict(candidate: Sequence, running: list[Sequence], kv: KvManager) -> int:
    own = kv.blocks_for(candidate.max_len - 1) - kv.blocks_for(len(candidate.token_ids))
    return own + sum(kv.blocks_for(s.max_len - 1) - s.blocks.num_blocks for s in running)


def static_batch(candidate: Sequence, running: list[Sequence], kv: KvManager) -> int | None:
    if any(len(s.token_ids) > s.num_prompt_tokens for s in running):
        return None
    return guaranteed_no_evict(candidate, running, kv)


POLICIES: dict[str, CapacityPolicy] = {
    "max-utilization": max_utilization,
    "guaranteed-no-evict": guaranteed_no_evict,
    "static-batch": static_batch,
}
