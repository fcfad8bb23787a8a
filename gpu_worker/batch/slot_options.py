"""Holds a sequence's options on the worker, for as long as the sequence has its slot."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.attachments import Attachment
from gpu_worker.guided.matchers import Matcher
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_floats, unpack_ints
from octavo_api.wire.options import allows_drafts

# No decode reads these fields. Any other keeps a sequence's options in the batch to its end.
_PREFILL_FIELDS = {"num_prompt_tokens", "attachment_id", "request_number", "image_pieces"}


class SlotOp(Protocol):
    """The batch's view of a `LogitsOp`, which documents these methods."""

    def applies(self, options: "SlotOptions") -> bool: ...

    def start(self, options: "SlotOptions", num_valid_ids: int) -> None: ...

    def is_due(self, row: "OptionRow") -> bool: ...


class SlotOptions:
    """All of this follows from the request and the tokens, so preemption need not save it."""

    def __init__(
        self,
        sequence: worker_pb2.NewSequence,
        attachment: Attachment | None,
        ops: Sequence[SlotOp],
        num_valid_ids: int,
    ) -> None:
        # The options are copied because a part of a message would keep the whole step alive.
        self.asked = asked = worker_pb2.SequenceOptions()
        asked.CopyFrom(sequence.options)
        self.attachment = attachment
        self.num_valid_ids = num_valid_ids
        self.slot = sequence.slot
        self.num_prompt_tokens = asked.num_prompt_tokens
        self.end_ids = list(asked.end_ids)
        self.first_top_p = sequence.top_p
        self.temperature, self.seed = sequence.temperature, sequence.seed
        self.first_token_ids = unpack_ints(sequence.token_ids)
        self.edited_logits = unpack_floats(sequence.edited_logits)
        self.allows_drafts = allows_drafts(asked)

        # An op that needs each new token on the host sets one of these two when it starts.
        self.matcher: Matcher | None = None
        self.token_ids: list[int] = []
        # The runner then leaves a function here that waits for the tokens of the latest step.
        self.read_newest: Callable[[], list[int]] | None = None

        self.ops = [op for op in ops if op.applies(self)]
        for op in self.ops:
            op.start(self, num_valid_ids)
        # If this is true, the batch drops the options after the prefill, and decodes pay nothing.
        self.ends_with_prompt = not (
            self.ops
            or self.position_offset > 0
            or (attachment and attachment.cross_attention_mask.size)
        ) and all(field.name in _PREFILL_FIELDS for field, _ in asked.ListFields())

    @property
    def follows_tokens(self) -> bool:
        return bool(self.matcher or self.token_ids)

    @property
    def position_offset(self) -> int:
        """A generated token's position is its index in the sequence plus this offset."""
        if self.attachment and self.attachment.rotations:
            return self.attachment.rotations.delta
        if self.attachment is None or not len(given := self.attachment.position_ids):
            return 0
        return int(given[-1]) + 1 - len(given)

    def catch_up(self) -> list[int]:
        """Waits for the previous step's tokens and returns them. A second call returns none."""
        if self.read_newest is None:
            return []
        new_ids, self.read_newest = self.read_newest(), None
        if self.token_ids:
            self.token_ids += new_ids
        return new_ids


class OptionRow(NamedTuple):
    """Describes a row of a step whose sequence has options."""

    row: int
    options: SlotOptions
    # The row computes the sequence's tokens from index `start` up to `end`.
    start: int
    end: int
    # This is the index of its first token among all of the step's tokens.
    first_token: int
    yields: bool
    # `start` and `end` count this many drafts as accepted that may yet be rejected.
    num_unsure: int = 0
    # If this is not 0, the row is a draft, and its sequence's own row is so many rows earlier.
    node: int = 0

    @property
    def prompt_part(self) -> range:
        return range(self.start, min(self.end, self.options.num_prompt_tokens))

    def step_places(self) -> NDArray[np.int64]:
        """Returns the indices of the row's prompt tokens among all of the step's tokens."""
        return np.arange(len(self.prompt_part), dtype=np.int64) + self.first_token
