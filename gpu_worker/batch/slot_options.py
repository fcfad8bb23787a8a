"""One sequence's options, for as long as it has its slot."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.attachments import Attachment
from gpu_worker.guided.matchers import Matcher
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_floats, unpack_ints

# These ask nothing of a step that only generates.
_PROMPT_FIELDS = {"num_prompt_tokens", "attachment_id", "request_number", "image_pieces"}


class SlotOptions:
    """Nothing here outlasts a pause: all of it follows from the tokens and the request."""

    def __init__(self, sequence: worker_pb2.NewSequence, attachment: Attachment | None) -> None:
        # A copy, because a part of a message keeps the whole step alive.
        self.asked = asked = worker_pb2.SequenceOptions()
        asked.CopyFrom(sequence.options)
        self.attachment = attachment
        self.slot = sequence.slot
        self.num_prompt_tokens = asked.num_prompt_tokens
        self.end_ids = list(asked.end_ids)
        self.first_top_p = sequence.top_p
        self.temperature, self.seed = sequence.temperature, sequence.seed
        self.first_token_ids = unpack_ints(sequence.token_ids)
        self.edited_logits = unpack_floats(sequence.edited_logits)
        self.penalties = (
            asked.repetition_penalty or 1.0,
            asked.presence_penalty,
            asked.frequency_penalty,
        )
        self.has_penalties = self.penalties != (1, 0, 0)
        # For a greedy sequence, the test comes to matching.
        self.tests_ratios = bool(attachment and attachment.draft_logits.size and self.temperature)
        self.edits_scores = bool(
            self.has_penalties
            or self.tests_ratios
            or asked.posterior_threshold
            or asked.no_repeat_ngram_size
            or asked.num_candidates
            or asked.logits_processor
            or (attachment and (attachment.grammar or attachment.bias_ids.size))
            or (attachment and attachment.bad_words.size)
        )

        # If so, the sequence is a plain one after its prompt, and its picks replay a graph.
        self.ends_with_prompt = not (
            self.edits_scores
            or sequence.edited_logits
            or self.position_offset > 0
            or (attachment and attachment.cross_attention_mask.size)
        ) and all(field.name in _PROMPT_FIELDS for field, _ in asked.ListFields())

        self.matcher: Matcher | None = None
        # Kept only for what needs them on the host. The newest come through `read_newest`.
        self.token_ids: list[int] = []
        self.read_newest: Callable[[], list[int]] | None = None
        if attachment and attachment.grammar:
            output = self.first_token_ids[asked.num_prompt_tokens :].tolist()
            self.matcher = attachment.grammar.start(output)
        if asked.logits_processor:
            self.token_ids = self.first_token_ids.tolist()

    @property
    def follows_tokens(self) -> bool:
        return bool(self.matcher or self.token_ids)

    @property
    def position_offset(self) -> int:
        """From a generated token's place in the sequence to its position."""
        if self.attachment and self.attachment.rotations:
            return self.attachment.rotations.delta
        if self.attachment is None or not len(given := self.attachment.position_ids):
            return 0
        return int(given[-1]) + 1 - len(given)

    def catch_up(self) -> list[int]:
        """The tokens of the step before, if they are new. Waits until the device has them."""
        if self.read_newest is None:
            return []
        new_ids, self.read_newest = self.read_newest(), None
        if self.token_ids:
            self.token_ids += new_ids
        return new_ids


class OptionRow(NamedTuple):
    """A row of a step that has options."""

    row: int
    options: SlotOptions
    start: int  # the tokens that it computes, by their places in the sequence
    end: int
    first_token: int  # its place among the step's tokens
    yields: bool
    num_unsure: int = 0  # by so many, `start` and `end` may be too high
    node: int = 0  # if not 0, it is a draft of the row so many before it

    @property
    def prompt_part(self) -> range:
        return range(self.start, min(self.end, self.options.num_prompt_tokens))

    @property
    def may_be_below_min_tokens(self) -> bool:
        least = self.end - self.num_unsure - self.options.num_prompt_tokens
        return max(least, 0) < self.options.asked.min_tokens

    def step_places(self) -> NDArray[np.int64]:
        """Of the tokens of `prompt_part`."""
        return np.arange(len(self.prompt_part), dtype=np.int64) + self.first_token
