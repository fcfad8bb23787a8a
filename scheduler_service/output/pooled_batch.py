"""Runs a batch of prompts as one or more sequences, and joins their embeddings or scores."""

from array import array
from dataclasses import replace

from octavo_api.v1 import worker_pb2
from octavo_api.v1.request_pb2 import Resume
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.output.decoding import Samples
from scheduler_service.output.sequence_output import Output


class PooledBatch(Samples):
    """The client sees one output. Each live sequence's index is its place in the batch."""

    def __init__(self, output: Output, resume: Resume | None) -> None:
        super().__init__(output, 1, None, resume)
        self._values: dict[int, bytes] = {}

    def start(self, first: Sequence, queues: RequestQueues) -> None:
        others = [_with_encoding(first, own) for own in first.request_encodings[1:]]
        others += (_with_prompt(first, own) for own in first.later_prompts)
        super().start(first, queues)
        # A request that resumes may have ended already.
        for index, sequence in enumerate(others if self.live else (), 1):
            self.live[sequence] = index
            queues.add(sequence)

    def accept_values(self, sequence: Sequence, values: bytes) -> bytes:
        """Ends the sequence. Returns the whole batch's values if it was the last, or else none."""
        self._values[self.live[sequence]] = values
        self._remove(sequence)
        return b"" if self.live else b"".join(it for _, it in sorted(self._values.items()))


def _with_encoding(first: Sequence, encoding: worker_pb2.Encoding) -> Sequence:
    blocks = replace(first.blocks.without_tables(), num_encoder_tokens=encoding.num_tokens)
    return replace(first, token_ids=first.token_ids[:], blocks=blocks, encoding=encoding)


def _with_prompt(first: Sequence, token_ids: "array[int]") -> Sequence:
    assert first.options
    count, options = len(token_ids), worker_pb2.SequenceOptions()
    options.CopyFrom(first.options)
    options.num_prompt_tokens = count
    blocks = first.blocks.without_tables()
    blocks.hashes = []
    return replace(
        first,
        token_ids=token_ids[:],
        num_prompt_tokens=count,
        max_len=count + 1,
        blocks=blocks,
        options=options,
    )
