"""Capacity policies: how much room must be left for a waiting sequence to start."""

from collections.abc import Callable
from dataclasses import dataclass

from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import NO_BLOCK


@dataclass(frozen=True)
class CapacityPolicy:
    # By group, the blocks that must stay free after the candidate's start. None admits nothing.
    spare_blocks: Callable[[Sequence, list[Sequence], KvManager], list[int] | None]
    pauses_for_priority: bool = False
    starts_together: bool = False


def _headroom(candidate: Sequence, running: list[Sequence], kv: KvManager) -> list[int]:
    # Without a block of headroom each, the newcomer would be preempted within a few steps.
    return [len(running)] * len(kv.groups)


def _to_finish(candidate: Sequence, running: list[Sequence], kv: KvManager) -> list[int]:
    if not running:
        # One sequence always fits. Beams that do not fit together take turns.
        return [0] * len(kv.groups)

    def demand(sequence: Sequence, index: int) -> int:
        total, group = kv.blocks_for(sequence.max_len - 1), kv.groups[index]
        if sequence.is_beam:
            # A beam may come to share no more than the prompt's full blocks.
            num_held = sequence.num_prompt_tokens // kv.tokens_per_block * (not group.window)
        elif sequence is candidate:
            num_held = kv.blocks_for(len(sequence.token_ids)) * (not group.window)
        else:
            num_held = len(sequence.blocks.tables[index])
        if not group.window:
            return sequence.width * (total - num_held)
        # It needs a block for a step in flight before it gives up the one that left the window.
        num_live = num_held - (num_held and sequence.blocks.tables[index].count(NO_BLOCK))
        return sequence.width * max(
            min(total - num_held, group.num_window_blocks + 1 - num_live), 0
        )

    everyone = (candidate, *running)
    return [sum(demand(s, index) for s in everyone) for index in range(len(kv.groups))]


def _before_any_output(
    candidate: Sequence, running: list[Sequence], kv: KvManager
) -> list[int] | None:
    def has_output(sequence: Sequence) -> bool:
        return len(sequence.token_ids) > sequence.num_prompt_tokens

    if any(map(has_output, running)) and not has_output(candidate):
        return None
    return _to_finish(candidate, running, kv)


POLICIES = {
    "max-utilization": CapacityPolicy(_headroom, pauses_for_priority=True),
    "guaranteed-no-evict": CapacityPolicy(_to_finish),
    "static-batch": CapacityPolicy(_before_any_output, starts_together=True),
}
