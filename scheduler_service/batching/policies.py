"""Capacity policies: how much room must be left for a waiting sequence to start."""

from collections.abc import Callable
from dataclasses import dataclass

from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.kinds.base import PagedCache
from scheduler_service.kv.manager import KvManager


@dataclass(frozen=True)
class CapacityPolicy:
    # This takes a candidate and the running sequences. It returns the blocks of each paged group
    # that must stay free after the candidate starts, or None if it may not start at all.
    spare_blocks: Callable[[Sequence, list[Sequence], KvManager], list[int] | None]
    preempts_for_priority: bool = False
    starts_together: bool = False
    promises_blocks: bool = True  # The pool must then never shrink.


def _headroom(candidate: Sequence, running: list[Sequence], kv: KvManager) -> list[int]:
    # Without a block of headroom each, the newcomer would be preempted within a few steps.
    return [len(running)] * len(kv.paged)


def _to_finish(candidate: Sequence, running: list[Sequence], kv: KvManager) -> list[int]:
    if not running:
        # One sequence always fits. Beams that do not fit together take turns.
        return [0] * len(kv.paged)

    def demand(sequence: Sequence, kind: PagedCache) -> int:
        table: list[int] = []
        if sequence.is_beam:
            # Beams may come to share no more than the prompt's full blocks.
            length = kind.num_up_front(sequence.num_prompt_tokens // kv.tokens_per_block)
        elif sequence is candidate:
            length = kind.num_up_front(kv.blocks_for(len(sequence.token_ids)))
        else:
            table = sequence.blocks.tables[kind.index]
            length = len(table)
        num_to_add = kv.blocks_for(sequence.max_len - 1) - length
        return sequence.width * kind.num_to_finish(num_to_add, table)

    everyone = (candidate, *running)
    return [sum(demand(sequence, kind) for sequence in everyone) for kind in kv.paged]


def _before_any_output(
    candidate: Sequence, running: list[Sequence], kv: KvManager
) -> list[int] | None:
    def has_output(sequence: Sequence) -> bool:
        return len(sequence.token_ids) > sequence.num_prompt_tokens

    if any(map(has_output, running)) and not has_output(candidate):
        return None
    return _to_finish(candidate, running, kv)


POLICIES = {
    "max-utilization": CapacityPolicy(_headroom, preempts_for_priority=True, promises_blocks=False),
    "guaranteed-no-evict": CapacityPolicy(_to_finish),
    "static-batch": CapacityPolicy(_before_any_output, starts_together=True),
}
