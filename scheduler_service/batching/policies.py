"""Capacity policies: how much room must be left for a waiting sequence to start."""

from collections.abc import Callable
from dataclasses import dataclass

from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import KvManager


@dataclass(frozen=True)
class CapacityPolicy:
    # The blocks that must stay free beyond the candidate's known tokens, or None to admit nothing.
    spare_blocks: Callable[[Sequence, list[Sequence], KvManager], int | None]
    pauses_for_priority: bool = False
    starts_together: bool = False


def _headroom(candidate: Sequence, running: list[Sequence], kv: KvManager) -> int:
    # Without a block of headroom each, the newcomer would be preempted within a few steps.
    return len(running)


def _to_finish(candidate: Sequence, running: list[Sequence], kv: KvManager) -> int:
    if not running:
        return 0  # One sequence always fits. Beams that do not fit together take turns.

    def demand(sequence: Sequence, num_held: int) -> int:
        total = kv.blocks_for(sequence.max_len - 1)
        if not sequence.is_beam:
            return total - num_held
        # A beam may come to share no more than the prompt's full blocks.
        return sequence.width * (total - sequence.num_prompt_tokens // kv.tokens_per_block)

    own = demand(candidate, kv.blocks_for(len(candidate.token_ids)))
    return own + sum(demand(sequence, sequence.blocks.num_blocks) for sequence in running)


def _before_any_output(candidate: Sequence, running: list[Sequence], kv: KvManager) -> int | None:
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
