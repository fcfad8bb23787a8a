"""The plan of a step, which the planner hands out, and the result that it takes back."""

from array import array
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo_api.v1 import worker_pb2
from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import Copies
from scheduler_service.kv.sequence_blocks import NO_BLOCK, live_blocks


@dataclass(slots=True)
class BlockAppends:
    slots: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    block_ids: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)  # a source, its target, the next source...


class CascadeSpan(NamedTuple):
    """Positions whose KV is equal for some of a step's rows, which cascade attention reads once."""

    start: int
    end: int
    rows: list[int]

    @property
    def num_saved(self) -> int:
        return (len(self.rows) - 1) * (self.end - self.start)


class Guess(NamedTuple):
    """The tokens that the suffix drafter expects a sequence to have, from position `start` on."""

    start: int
    token_ids: "array[int]"


@dataclass(slots=True)
class StepPlan:
    """A diff against the steps before. Read its sequences before the planner next runs."""

    number: int
    block_appends: list[BlockAppends]  # by paged cache group
    new_sequences: list[Sequence] = field(default_factory=list)
    scheduled_tokens: dict[Sequence, int] = field(default_factory=dict)  # in the rows' order
    drafts: dict[Sequence, int] = field(default_factory=dict)  # how many of those are drafts
    guesses: dict[Sequence, Guess] = field(default_factory=dict)  # of the suffix drafter's rows
    prefill_rows: list[Sequence] = field(default_factory=list)  # the other rows are decodes
    cascade_spans: list[CascadeSpan] = field(default_factory=list)
    # This is the work of a text, audio or vision encoder, in tokens' worth.
    encodings: dict[Sequence, int] = field(default_factory=dict)
    vision_work: worker_pb2.VisionWork | None = None
    # Recurrent state is copied from the first of each pair to the second: between slots and then
    # from snapshots to slots before the step, and from slots to snapshots after it.
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    state_restores: list[tuple[int, int]] = field(default_factory=list)
    state_saves: list[tuple[int, int]] = field(default_factory=list)

    def add_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        self.scheduled_tokens[sequence] = num_tokens
        self.prefill_rows.append(sequence)

    def add_copies(self, copies: Copies) -> None:
        for appends, pair in zip(self.block_appends, copies, strict=bool(copies)):
            appends.copies += pair

    def announce(self, sequence: Sequence) -> None:
        """Tells the worker of a sequence's new blocks, and of the sequence if it is new."""
        blocks = sequence.blocks
        if not sequence.is_announced:
            sequence.is_announced, blocks.num_announced = True, [0] * len(self.block_appends)
            self.new_sequences.append(sequence)
        for group, (appends, table) in enumerate(
            zip(self.block_appends, blocks.tables, strict=False)
        ):
            start = blocks.num_announced[group]
            indices: abc.Sequence[int] = range(start, len(table))
            if NO_BLOCK in (block_ids := table[start:]):
                indices = [index for index in indices if table[index] != NO_BLOCK]
                block_ids = live_blocks(block_ids)
            appends.slots += [sequence.slot] * len(block_ids)
            appends.indices += indices
            appends.block_ids += block_ids
            blocks.num_announced[group] = len(table)


class RowExtras(NamedTuple):
    """What a row's options add to its result."""

    output: worker_pb2.RowOutput
    top_ids: list[int]  # these two list each new token's alternatives in turn
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class StepResult:
    """The columns of a StepResponse."""

    number: int
    epochs: list[int]
    num_computed_tokens: list[int]
    num_new_tokens: list[int]
    token_ids: list[int]
    logprobs: list[float]
    busy_seconds: float = 0.0
    extras: dict[int, RowExtras] = field(default_factory=dict)  # by row
    num_drafts: list[int] = field(default_factory=list)  # empty if there were none

    @property
    def num_accepted_drafts(self) -> int:
        return sum(n - 1 for n in self.num_new_tokens if n > 1) if self.num_drafts else 0


class Progress(NamedTuple):
    """A sequence's output from one step. Its request removes it once it has ended or failed."""

    sequence: Sequence
    token_ids: list[int]
    logprobs: list[float]
    fault: int = 0  # or ROW_FAILED or ROW_STUCK, with no tokens
    extras: RowExtras | None = None
