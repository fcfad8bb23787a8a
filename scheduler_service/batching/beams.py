"""Keeps beam searches from deadlocking when their beams do not all fit at once.

A beam that has computed its token is held in its slot until every beam of its request has.
"""

from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence


def make_room_for_beam(queues: RequestQueues, queued: Sequence) -> None:
    """If every running beam of a request is waiting for this queued one, preempts one of them."""
    siblings = [sequence for sequence in queues.running if sequence.stats is queued.stats]
    if siblings and all(sequence.num_holds for sequence in siblings):
        queues.preempt(siblings[-1])


def stalled_beams(queues: RequestQueues) -> list[Sequence]:
    """Returns the beams that hold a slot while they wait for a sibling that has yet to run."""
    held = [sequence for sequence in queues.running if sequence.num_holds and sequence.is_beam]
    if not held:
        return []
    unfinished = {it.stats for it in (*queues.running, *queues.waiting) if not it.num_holds}
    return [sequence for sequence in held if sequence.stats in unfinished]
