"""The interface through which a sequence waits for its LoRA adapter before it can start."""

from itertools import chain

from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.lent_pages import LentPages

# A step looks this far into the queue, which keeps planning cheap however long the queue is.
LOOKAHEAD = 512


def heads(queues: list[list[Sequence]], count: int) -> list[list[Sequence]]:
    """Returns the fronts of the first queues, `count` sequences in all, shared out evenly."""
    queues = queues[:count]
    depth = num_left = count
    for place, length in enumerate(sorted(map(len, queues))):
        depth = num_left // (len(queues) - place)
        if length > depth:
            break
        num_left -= length
    return [queue[:depth] for queue in queues]


class AdapterAdmission:
    """Admits every sequence, as a worker without adapters does. The adapter cache overrides it."""

    # Whether the next sequence's adapter fits only once KV blocks give back their pages.
    lacks_lent_pages = False

    def lend(self, lent: LentPages) -> None:
        """Is called before any sequence is added, if some of the device's pages hold KV."""

    def admissible(self, queues: list[list[Sequence]]) -> list[Sequence]:
        """Returns a new list of the sequences that may start, each tenant's in scheduling order.

        Each queue is one tenant's, and the tenant whose turn is next comes first.
        """
        return list(chain.from_iterable(heads(queues, LOOKAHEAD)))

    def on_add(self, sequence: Sequence) -> None:
        """Is called when a sequence joins the queue."""

    def on_add_paused(self, sequence: Sequence) -> None:
        """Is called when a sequence joins as if preempted, because its request has begun."""

    def reorder(self, sequence: Sequence, order: tuple[float, int, int]) -> None:
        """Changes the scheduling order of a sequence that has no slot."""
        sequence.scheduling_order = order

    def on_start(self, sequence: Sequence) -> None:
        """Is called when a sequence starts or resumes."""

    def on_pause(self, sequence: Sequence) -> None:
        """Is called when a sequence leaves its slot. Its `last_step` may still be in flight."""

    def on_remove(self, sequence: Sequence) -> None:
        """Is called when a sequence has ended, and after `on_pause` if it was running."""

    def on_step_finished(self, step_number: int) -> None:
        """Is called when the worker has finished all steps up to this one."""
