"""The seam for what a sequence needs, besides blocks and a slot, before it can start."""

from itertools import chain

from scheduler_service.batching.sequence import Sequence

# How far into the queue a step looks. It keeps planning cheap however long the queue is.
LOOKAHEAD = 512


def heads(queues: list[list[Sequence]], count: int) -> list[list[Sequence]]:
    """The fronts of the first queues, so many sequences in all. None crowds out another."""
    queues = queues[:count]
    depth = num_left = count
    for place, length in enumerate(sorted(map(len, queues))):
        depth = num_left // (len(queues) - place)
        if length > depth:
            break
        num_left -= length
    return [queue[:depth] for queue in queues]


class Gate:
    """Lets every sequence through. The planner tells it of each change."""

    def admissible(self, queues: list[list[Sequence]]) -> list[Sequence]:
        """Those that may start now, in a list of its own. Each tenant's are in order of rank.

        Each queue is one tenant's, and the tenant whose turn is next comes first.
        """
        return list(chain.from_iterable(heads(queues, LOOKAHEAD)))

    def on_add(self, sequence: Sequence) -> None:
        """It joins the queue."""

    def on_add_paused(self, sequence: Sequence) -> None:
        """It joins as if it had been paused: its request has begun, and cannot end without it."""

    def on_start(self, sequence: Sequence) -> None:
        """It starts or resumes."""

    def on_pause(self, sequence: Sequence) -> None:
        """It leaves its slot. Steps up to its `last_step` may still be in flight."""

    def on_remove(self, sequence: Sequence) -> None:
        """It has ended. If it was running, it was paused first."""

    def on_step_finished(self, step_number: int) -> None:
        """The worker is done with all steps up to this one."""
