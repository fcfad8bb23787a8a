"""The output of a request that runs at a peer, on its way to the client."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from octavo_api.v1 import executor_pb2, request_pb2
from octavo_api.v1 import response_pb2 as pb
from scheduler_service.output.beam_search import beam_width
from scheduler_service.output.logits import LogitsQueue

_PIECE_BYTES = 256 << 10


class RelayHandle(Protocol):
    def cancel(self) -> None: ...

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None: ...


@dataclass(slots=True)
class _Piece:
    response: pb.GenerateResponse
    num_bytes: int


class Relayed:
    """The peer's stream is shared, so it cannot wait for one reader.

    Tokens gather here up to the request's max_tokens, a beam replaces the one before it, and
    logits count against the scheduler's limit.
    """

    def __init__(
        self, request: request_pb2.GenerateRequest, handle: RelayHandle, logits: LogitsQueue
    ) -> None:
        self.handle: RelayHandle | None = handle  # until the peer is lost
        self.has_heard = False
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        # Why this scheduler cancelled it, which the peer does not know.
        self.cancel_reason = pb.FINISH_REASON_CANCELLED
        self.is_cancelled = False
        self.totals: pb.GenerateResponse | None = None  # what only the last response has
        received = request.resume.sequences
        self.num_tokens = sum(len(sequence.token_ids) for sequence in received)
        count = request.sampling.num_sequences or beam_width(request.sampling) or 1
        self._unfinished = set(range(count)) - {s.index for s in received if s.has_ended}
        self._logits = logits
        self._pieces: deque[_Piece] = deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._pieces)

    def put(self, response: pb.GenerateResponse) -> None:
        """Takes the response apart. Raises if its logits do not fit."""
        self.has_heard = True
        for chunk in response.logits:
            self._logits.reserve(len(chunk.data))
            self._logits.put(chunk.index if chunk.HasField("index") else None, chunk.data)
        response.ClearField("logits")
        for output in response.outputs:
            if output.HasField("beam_score"):
                self._drop_beam(output.index)
            else:
                self.num_tokens += len(output.token_ids)
            if output.finish_reason == pb.FINISH_REASON_CANCELLED:
                output.finish_reason = self.cancel_reason
            if output.finish_reason:
                self.finish_reason = output.finish_reason
                self._unfinished.discard(output.index)
        if response.HasField("usage"):
            self.num_tokens, self.totals = response.usage.num_output_tokens, pb.GenerateResponse()
            for name in ("usage", "metrics", "kv_cache", "context_phase_params"):
                if response.HasField(name):
                    getattr(self.totals, name).CopyFrom(getattr(response, name))
                    response.ClearField(name)
        if num_bytes := response.ByteSize():
            if not self._pieces or self._pieces[-1].num_bytes + num_bytes > _PIECE_BYTES:
                self._pieces.append(_Piece(pb.GenerateResponse(), 0))
            _append(self._pieces[-1].response, response)
            self._pieces[-1].num_bytes += num_bytes

    def last_words(self, num_prompt_tokens: int) -> pb.GenerateResponse:
        """In place of those that the peer would have sent for a cancel."""
        usage = pb.Usage(num_prompt_tokens=num_prompt_tokens, num_output_tokens=self.num_tokens)
        response = pb.GenerateResponse(usage=usage)
        for index in sorted(self._unfinished):
            response.outputs.add(index=index, finish_reason=self.cancel_reason)
        return response

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        """Moves one piece, and more while they fit. Returns about their size."""
        num_bytes, pieces = 0, self._pieces
        while pieces and (not num_bytes or num_bytes + pieces[0].num_bytes <= max_bytes):
            num_bytes += pieces[0].num_bytes
            _append(response, pieces.popleft().response)
        return num_bytes

    def _drop_beam(self, index: int) -> None:
        for piece in list(self._pieces):
            outputs = piece.response.outputs
            for place in reversed(range(len(outputs))):
                if outputs[place].index == index:
                    del outputs[place]
            # Its count of bytes stays, so that it is soon closed, and its memory freed here.
            if not piece.response.ByteSize():
                self._pieces.remove(piece)


def _append(whole: pb.GenerateResponse, part: pb.GenerateResponse) -> None:
    """Leaves one output for each index, and takes them out of the part."""
    if whole.outputs:
        known = {output.index: output for output in whole.outputs}
        for output in part.outputs:
            if (earlier := known.get(output.index)) is None:
                whole.outputs.append(output)
            else:
                text = earlier.text + output.text
                earlier.MergeFrom(output)
                earlier.text = text
        part.ClearField("outputs")
    whole.MergeFrom(part)
