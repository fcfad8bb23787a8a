"""Output processing for a request that has been relayed to a peer scheduler."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2
from octavo_api.v1 import response_pb2 as pb
from scheduler_service.output.beam_search import beam_width

if TYPE_CHECKING:
    from scheduler_service.output.request_state import RequestState

_PIECE_BYTES = 256 << 10


class RelayHandle(Protocol):
    """Sends messages about one relayed request to the peer that runs it."""

    def cancel(self) -> None: ...

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None: ...


@dataclass(slots=True)
class _Piece:
    response: pb.GenerateResponse
    num_bytes: int


class RelayedRequest:
    """Buffers a peer's responses, because its stream is shared and cannot wait for one client.

    The buffer is bounded: `max_tokens` limits the tokens, a beam replaces the one before it, and
    logits count against the tenant's backlog. This is the request state's `OutputSource`.
    """

    num_generated = 0  # The peer times the tokens, so their number is not needed here.

    def __init__(self, state: "RequestState", handle: RelayHandle) -> None:
        request, received = state.request, state.request.resume.sequences
        self.has_started = False
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self.num_output_tokens = sum(len(sequence.token_ids) for sequence in received)
        self._state = state
        self._handle: RelayHandle | None = handle  # This is None once the peer is lost.
        # The peer is only told to cancel, so the reason to give the client is kept here.
        self._cancel_reason = pb.FINISH_REASON_UNSPECIFIED
        self._totals = pb.GenerateResponse()
        count = request.sampling.num_sequences or beam_width(request.sampling) or 1
        self._unfinished = set(range(count)) - {it.index for it in received if it.has_ended}
        self._open_callbacks: set[int] = set()
        self._pieces: deque[_Piece] = deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._pieces)

    def accept(self, response: pb.GenerateResponse) -> None:
        """Takes the peer's next response, and empties it."""
        state, is_last = self._state, response.HasField("usage")
        self.has_started = True
        state.timeline.num_tokens += sum(len(output.token_ids) for output in response.outputs)
        try:
            self._take_rows(response)
        except OctavoError as error:
            return state.fail(error)
        for output in response.outputs:
            self._note(output)
        if is_last:
            self._take_totals(response)
        if num_bytes := response.ByteSize():
            if not self._pieces or self._pieces[-1].num_bytes + num_bytes > _PIECE_BYTES:
                self._pieces.append(_Piece(pb.GenerateResponse(), 0))
            append_response(self._pieces[-1].response, response)
            self._pieces[-1].num_bytes += num_bytes
        return state.complete() if is_last else state.on_output()

    def accept_callback(self, callback: executor_pb2.LogitsCallback) -> None:
        assert self._state.callbacks
        self.has_started = True
        self._open_callbacks.add(callback.callback_id)
        self._state.callbacks.unsent.append(callback)
        self._state.on_output()

    def lose_peer(self) -> None:
        """Notes that nothing more will come from the peer, which completes a cancelled request."""
        self._handle = None
        if self._cancel_reason:
            last = pb.GenerateResponse()
            last.usage.num_prompt_tokens = self._state.num_prompt_tokens
            last.usage.num_output_tokens = self.num_output_tokens
            for index in sorted(self._unfinished):
                last.outputs.add(index=index, finish_reason=self._cancel_reason)
            self.accept(last)

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        num_bytes, pieces = 0, self._pieces
        while pieces and (not num_bytes or num_bytes + pieces[0].num_bytes <= max_bytes):
            num_bytes += pieces[0].num_bytes
            append_response(response, pieces.popleft().response)
        return num_bytes

    def on_logits_sent(self) -> None:
        """Does nothing, because a relay cannot hold a sequence for a slow client."""

    def write_totals(self, response: pb.GenerateResponse) -> None:
        response.MergeFrom(self._totals)

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None:
        if not self._handle or result.callback_id not in self._open_callbacks:
            raise OctavoError.invalid("callback_id", f"{result.callback_id} awaits no answer")
        self._open_callbacks.remove(result.callback_id)
        self._handle.answer(result)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        # The peer may be holding text back, so the request ends with the peer's last response.
        self._cancel_reason = self._cancel_reason or reason
        if self._handle:
            self._handle.cancel()
        else:
            self.lose_peer()

    def abandon(self) -> None:
        """Does nothing, because the relay cancels the request when it learns of its end."""

    def close(self) -> None:
        self._handle = None
        self._state.finish(pb.FINISH_REASON_CANCELLED)
        # With this cycle broken, a large prompt is freed without waiting for the collector.
        del self._state

    def _take_rows(self, response: pb.GenerateResponse) -> None:
        """Moves logits and encoder outputs to their queues, and raises if they do not fit."""
        state = self._state
        if state.encoder_results is not None:
            for chunk in response.encoder_output:
                state.encoder_results.put(chunk.data)
            response.ClearField("encoder_output")
        for chunk in response.logits:
            state.logits.reserve(len(chunk.data))
            state.logits.put(chunk.index if chunk.HasField("index") else None, chunk.data)
        response.ClearField("logits")

    def _note(self, output: pb.SequenceOutput) -> None:
        if output.HasField("beam_score"):
            self._drop_beam(output.index)
        else:
            self.num_output_tokens += len(output.token_ids)
        if output.finish_reason == pb.FINISH_REASON_CANCELLED and self._cancel_reason:
            output.finish_reason = self._cancel_reason
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            self._unfinished.discard(output.index)

    def _take_totals(self, response: pb.GenerateResponse) -> None:
        self.num_output_tokens = response.usage.num_output_tokens
        for name in ("usage", "metrics", "kv_cache", "context_phase_params"):
            if response.HasField(name):
                getattr(self._totals, name).CopyFrom(getattr(response, name))
                response.ClearField(name)

    def _drop_beam(self, index: int) -> None:
        for piece in list(self._pieces):
            outputs = piece.response.outputs
            for position in reversed(range(len(outputs))):
                if outputs[position].index == index:
                    del outputs[position]
            # A message frees memory only as a whole. The piece keeps its count of bytes, so that
            # a new piece soon takes over and this one is removed.
            if not piece.response.ByteSize():
                self._pieces.remove(piece)


def append_response(whole: pb.GenerateResponse, part: pb.GenerateResponse) -> None:
    """Merges `part` into `whole`, which keeps one output for each index. This may empty `part`."""
    if whole.outputs:
        known = {output.index: output for output in whole.outputs}
        for output in part.outputs:
            if (earlier := known.get(output.index)) is None:
                whole.outputs.append(output)
            elif output.HasField("beam_score"):
                earlier.CopyFrom(output)
            else:
                text = earlier.text + output.text
                earlier.MergeFrom(output)
                earlier.text = text
        part.ClearField("outputs")
    whole.MergeFrom(part)
