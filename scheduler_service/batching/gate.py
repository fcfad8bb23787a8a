"""The seam for what a sequence needs, besides blocks and a slot, before it can start."""

from scheduler_service.batching.sequence import Sequence

# How far into the queue a step looks. It keeps planning cheap however long the queue is.
LOOKAHEAD = 512


class Gate:
    """Lets every sequence through. The planner tells it of each change."""

    def admissible(self, waiting: list[Sequence]) -> list[Sequence]:
        """Those that may start now, in order of rank, in a list of its own."""
        return waiting[:LOOKAHEAD]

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
