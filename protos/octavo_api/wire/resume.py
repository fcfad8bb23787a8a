"""The resume state that a client keeps, so that another scheduler can continue its stream."""

import time
from array import array
from collections.abc import Sequence

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest, Resume, ResumedSequence
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.wire.options import RequestFeature, allows

STREAM_ID_BYTES = 16


def has_logits(request: GenerateRequest) -> bool:
    """Says whether the request gets logits or encoder outputs, and so cannot be resumed."""
    return not allows(request, RequestFeature.RESUME)


class ResumeState:
    """Records what a stream has delivered. Pass it every response and row, in order."""

    def __init__(self, request: GenerateRequest) -> None:
        self.has_begun = False
        self._request = request
        self._started = time.monotonic()
        self._resume = Resume()
        if request.HasField("resume"):
            self._resume.CopyFrom(request.resume)
        self._sequences = {sequence.index: sequence for sequence in self._resume.sequences}
        # Rows of token columns gather in these two, because writing to a message is slow.
        self._row_ids = array("i")
        self._num_row_bytes = 0

    @property
    def sequences(self) -> Sequence[ResumedSequence]:
        self._record_rows()
        return self._resume.sequences

    def note_tokens(self, token_ids: list[int], text: str) -> None:
        """Records a row of token columns, which continues sequence 0 after a response for it."""
        self._row_ids.fromlist(token_ids)
        self._num_row_bytes += len(text.encode())

    def note(self, response: GenerateResponse) -> None:
        self._record_rows()
        resume, self.has_begun = self._resume, True
        if response.HasField("origin"):
            resume.origin.CopyFrom(response.origin)
        if response.prompt_token_ids or response.HasField("prompt_logprobs"):
            resume.num_prompt_token_ids += len(response.prompt_token_ids)
            resume.num_prompt_logprobs += len(response.prompt_logprobs.values)
        for output in response.outputs:
            # A beam search starts again, and its outputs replace those that were seen.
            if output.HasField("beam_score"):
                continue
            sequence: ResumedSequence | None = self._sequences.get(output.index)
            if sequence is None:
                sequence = self._sequences[output.index] = resume.sequences.add(index=output.index)
            sequence.token_ids.extend(output.token_ids)
            if text := output.text:
                sequence.num_text_bytes += len(text.encode())
            if logprob := output.cumulative_logprob:
                sequence.cumulative_logprob = logprob
            if reason := output.finish_reason:
                sequence.has_ended = bool(reason)

    def can_resume(self, error: OctavoError) -> bool:
        is_lost = error.code == grpc.StatusCode.UNAVAILABLE
        return is_lost and not (self.has_begun and has_logits(self._request))

    def request(self) -> GenerateRequest:
        """Returns the request that continues the stream from what has been delivered."""
        self._record_rows()
        request = GenerateRequest()
        request.CopyFrom(self._request)
        request.resume.CopyFrom(self._resume)
        if request.allotted_time_ms:
            spent_ms = int(1000 * (time.monotonic() - self._started))
            request.allotted_time_ms = max(request.allotted_time_ms - spent_ms, 1)
        return request

    def _record_rows(self) -> None:
        if self._row_ids:
            self._sequences[0].token_ids.extend(self._row_ids)
            self._sequences[0].num_text_bytes += self._num_row_bytes
            self._row_ids, self._num_row_bytes = array("i"), 0
