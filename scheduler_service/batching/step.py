"""What the planner hands out, and what it takes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from octavo_api.v1 import worker_pb2
from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import Copies
from scheduler_service.kv.sequence_blocks import NO_BLOCK


@dataclass(slots=True)
class BlockAppends:
    slots: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    block_ids: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)  # from, to, from, to and so on


class SharedSpan(NamedTuple):
    """Positions whose KV is equal for some of a step's rows."""

    start: int
    end: int
    rows: list[int]

    @property
    def num_saved(self) -> int:
        return (len(self.rows) - 1) * (self.end - self.start)


@dataclass(slots=True)
class StepPlan:
    """A diff against the steps before. Read its sequences before the planner next runs."""

    number: int
    block_appends: list[BlockAppends]  # by cache group
    new_sequences: list[Sequence] = field(default_factory=list)
    grants: dict[Sequence, int] = field(default_factory=dict)  # tokens, in row order
    drafts: dict[Sequence, int] = field(default_factory=dict)  # how many of those are drafts
    context_rows: list[Sequence] = field(default_factory=list)  # those that are not streaming
    shared_spans: list[SharedSpan] = field(default_factory=list)
    encodings: dict[Sequence, int] = field(default_factory=dict)  # for an encoder or a tower
    state_sources: dict[int, int] = field(default_factory=dict)  # by the slot that gets a copy

    def add_copies(self, copies: Copies) -> None:
        for appends, pair in zip(self.block_appends, copies, strict=bool(copies)):
            appends.copies += pair

    def announce(self, sequence: Sequence) -> None:
        """Tells the worker of the new blocks, or of the whole sequence if it lacks that."""
        blocks = sequence.blocks
        if not sequence.is_announced:
            sequence.is_announced, blocks.num_announced = True, [0] * len(blocks.tables)
            self.new_sequences.append(sequence)
        for group, (appends, table) in enumerate(
            zip(self.block_appends, blocks.tables, strict=True)
        ):
            indices = [
                i for i in range(blocks.num_announced[group], len(table)) if table[i] != NO_BLOCK
            ]
            appends.slots += [sequence.slot] * len(indices)
            appends.indices += indices
            appends.block_ids += map(table.__getitem__, indices)
            blocks.num_announced[group] = len(table)


class RowExtras(NamedTuple):
    """What a row's options add to its result."""

    output: worker_pb2.RowOutput
    top_ids: list[int]  # these two for each token in turn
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
    """A sequence's news from one step. Its owner removes it once it has ended or failed."""

    sequence: Sequence
    token_ids: list[int]
    logprobs: list[float]
    fault: int = 0  # or ROW_FAILED or ROW_STUCK, with no tokens
    extras: RowExtras | None = None
