"""Runs a batch of prompts as one or more sequences, and joins their embeddings."""

from dataclasses import replace

from octavo_api.v1.request_pb2 import Resume
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.output.decoding import Samples
from scheduler_service.output.sequence_output import Output


class EmbeddingBatch(Samples):
    """The client sees one output. Each live sequence's index is its place in the batch."""

    def __init__(self, output: Output, resume: Resume | None) -> None:
        super().__init__(output, 1, None, resume)
        self._vectors: dict[int, bytes] = {}

    def start(self, first: Sequence, queues: RequestQueues) -> None:
        others = [
            replace(
                first,
                token_ids=first.token_ids[:],
                blocks=replace(first.blocks.without_tables(), num_encoder_tokens=own.num_tokens),
                encoding=own,
            )
            for own in first.request_encodings[1:]
        ]
        super().start(first, queues)
        # A request that resumes may have ended already.
        for index, sequence in enumerate(others if self.live else (), 1):
            self.live[sequence] = index
            queues.add(sequence)

    def accept_vectors(self, sequence: Sequence, vectors: bytes) -> bytes:
        """Ends the sequence. Returns the whole batch's vectors if it was the last, or else none."""
        self._vectors[self.live[sequence]] = vectors
        self._remove(sequence)
        return b"" if self.live else b"".join(it for _, it in sorted(self._vectors.items()))
