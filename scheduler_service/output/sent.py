"""The record of what a client has been sent, from which another engine continues its request."""

from collections import Counter

from octavo_api.v1.request_pb2 import GenerateRequest, Resume
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.wire.resume import ResumeState
from scheduler_service.batching.sequence import Sequence
from scheduler_service.output.decoding import stop_returning_encodings, stop_scoring

# Rows of a sequence's logits are counted under its index, and other rows under these keys.
_PROMPT, _ENCODER, _POOLED = -1, -2, -3

# This has a serialised Resume, and the counts of rows.
Exported = tuple[bytes, dict[int, int]]


class SentOutput(ResumeState):
    """A resume state that also counts rows of logits and of the encoder's output.

    A client cannot resume a request that has those, but one of this scheduler's engines can.
    """

    def __init__(self, request: GenerateRequest) -> None:
        super().__init__(request)
        self._num_rows: dict[int, int] = {}

    @property
    def num_tokens(self) -> int:
        return len(self._row_ids) + sum(len(it.token_ids) for it in self._sequences.values())

    def note(self, response: GenerateResponse) -> None:
        super().note(response)
        if response.logits or response.encoder_output or response.embedding or response.scores:
            rows = Counter(self._num_rows)
            for chunk in response.logits:
                rows[chunk.index if chunk.HasField("index") else _PROMPT] += chunk.num_rows
            rows[_ENCODER] += sum(chunk.num_rows for chunk in response.encoder_output)
            rows[_POOLED] += bool(response.embedding or response.scores)
            self._num_rows = dict(+rows)

    def export(self) -> Exported:
        self._record_rows()
        return self._resume.SerializeToString(), self._num_rows

    def restore(self, exported: Exported) -> None:
        """Replaces the record with the one that another process has kept."""
        self._record_rows()
        self._resume, self._num_rows = Resume.FromString(exported[0]), exported[1]
        self._sequences = {sequence.index: sequence for sequence in self._resume.sequences}

    def can_continue(self, first: Sequence) -> bool:
        """Whether each token has come with its rows. A very large output may be cut between."""
        rows, config = self._num_rows, self._request.output
        if config.generation_logits:
            num_tokens = {it.index: len(it.token_ids) for it in self.sequences if it.token_ids}
            if num_tokens != {index: count for index, count in rows.items() if index >= 0}:
                return False
        if config.context_logits and (num_scored := rows.get(_PROMPT, 0)) < first.num_prompt_tokens:
            has_logprobs = self._resume.num_prompt_logprobs == num_scored * config.prompt_logprobs
            is_last_due = config.prompt_logprobs and num_scored == first.num_prompt_tokens - 1
            if not has_logprobs or is_last_due or self.sequences:
                return False
        num_encoded = sum(it.num_tokens for it in first.request_encodings)
        return rows.get(_ENCODER, 0) in (0, num_encoded)

    def skip_rows(self, first: Sequence) -> None:
        """Keeps a restarting sequence from computing the rows that the client has."""
        if num_scored := self._num_rows.get(_PROMPT):
            first.num_scored = num_scored
            if num_scored >= first.num_prompt_tokens:
                stop_scoring(first)
        if self.sequences and self._num_rows.keys() & {_ENCODER, _POOLED}:
            stop_returning_encodings(first)
