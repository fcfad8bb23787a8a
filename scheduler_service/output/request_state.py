"""A request as its client sees it: whether it has ended, and the responses that are due.

Its output comes from a `LocalRequest` if this process runs it, from a `ForwardedRequest` if an
engine process does, and from a `RelayedRequest` if a peer does. After a failure that may change.
"""

from collections import abc
from collections.abc import Callable
from typing import Protocol

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2, request_pb2, usage_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.multiplex import NewTokens
from octavo_api.wire.resume import has_logits
from octavo_api.wire.scoring import is_pooled
from scheduler_service.batching.sequence import RequestStats, Sequence
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.callbacks import LogitsCallbacks
from scheduler_service.output.forwarded import ClientStream
from scheduler_service.output.local import LocalRequest
from scheduler_service.output.logits import Backlog, EncoderResults, LogitsQueue
from scheduler_service.output.relayed import RelayedRequest, RelayHandle, append_response
from scheduler_service.output.sent import SentOutput
from scheduler_service.output.timeline import Timeline

# A response may exceed this by a beam or a chunk of logits, and stays under gRPC's default 4 MiB.
RESPONSE_BYTES = 1 << 20


class OutputSource(Protocol):
    """Runs a request, and keeps its tokens and text until the client takes them."""

    @property
    def has_started(self) -> bool: ...

    @property
    def has_unsent(self) -> bool: ...

    @property
    def num_output_tokens(self) -> int: ...

    @property
    def num_generated(self) -> int: ...

    @property
    def finish_reason(self) -> pb.FinishReason.ValueType: ...

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        """Moves unsent output into the response, and returns roughly how many bytes that was."""

    def on_logits_sent(self) -> None:
        """Notes that the client has taken all the logits that were waiting for it."""

    def write_totals(self, response: pb.GenerateResponse) -> None:
        """Adds the usage, and whatever else only the last response has."""

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None:
        """Takes the client's answer to a logits callback, or raises OctavoError."""

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        """Ends the request early. It completes now, or once the last output has arrived."""

    def abandon(self) -> None:
        """Stops the work on a request that has failed."""

    def close(self) -> None:
        """Stops the work on a request whose client has gone, and lets go of its state."""


class RequestState:
    """Output gathers here until the client's handler takes it, so no step waits for a client.

    `max_tokens` bounds the tokens that can gather. Logits are too large for that, so a sequence
    is held while its client has logits to take.
    """

    def __init__(
        self,
        request: request_pb2.GenerateRequest,
        model: ServedModel,
        on_output: Callable[[], None],
        backlog: Backlog,
        callbacks: LogitsCallbacks | None = None,
    ) -> None:
        """`on_output` is called whenever there may be a response to take, and at the end."""
        self.request = request
        self.model = model
        self.on_output = on_output
        # Whoever is working on the request sets this, to learn that it has ended or left.
        self.on_end: Callable[[], object] = lambda: None
        self.on_first_token: Callable[[RequestState], None] = lambda _: None
        self.has_ended = False
        self.error: OctavoError | None = None
        self.traceparent = ""  # This is the parent of the worker's spans.
        self.stats = RequestStats()
        self.timeline = Timeline()
        self.num_prompt_tokens = self.num_encoder_tokens = 0
        # The client is sent these two with the origin.
        self.stream_id = b""
        self.rate_limits: usage_pb2.RateLimits | None = None
        self.sent_usage: pb.Usage | None = None
        # An engine process's output goes by this stream, under this tag.
        self.stream: ClientStream | None = None
        self.tag = 0
        # An engine process counts the tokens that it has sent more often than it lists them.
        self.num_forwarded_tokens = 0
        # This is set if no peer could continue the request, since it has been sent logits.
        self.must_stay_here = False
        # Callbacks up to this id were made by an engine that the request has left.
        self.last_stale_callback = 0
        self.callbacks = callbacks
        self.logits = LogitsQueue(backlog, model.config.vocab_size_padded)
        self.encoder_results = None
        if model.encoder or is_pooled(request):
            self.encoder_results = EncoderResults(backlog, model.config.hidden_size)
        self.local = LocalRequest(self)
        self._source: OutputSource = self.local
        self._has_client_id = request.HasField("client_id")
        self._is_origin_due = True
        self._is_usage_due = False
        self._resume_state: SentOutput | None = None
        # This is the stream of a call that has no other request, which `take_response` reads.
        self._own_stream: ClientStream | None = None

    @property
    def has_started(self) -> bool:
        """Whether its sequences have been queued at one of this scheduler's workers."""
        return self.local.has_started

    @property
    def was_relayed(self) -> bool:
        return isinstance(self._source, RelayedRequest)

    @property
    def ran_elsewhere(self) -> bool:
        """Whether a peer or an engine process has had the request, since it was last rewound."""
        return self._source is not self.local

    @property
    def can_rewind(self) -> bool:
        is_tied = self._source.has_started and has_logits(self.request)
        return self._resume_state is not None and not (is_tied or self.must_stay_here)

    @property
    def num_output_tokens(self) -> int:
        return self._source.num_output_tokens

    @property
    def num_generated(self) -> int:
        """The length of the longest output, where one of this scheduler's workers made it."""
        return self._source.num_generated

    @property
    def finish_reason(self) -> pb.FinishReason.ValueType:
        """The finish reason of the output that ended last."""
        return self._source.finish_reason

    @property
    def has_response(self) -> bool:
        return bool(
            self._is_usage_due
            or self._source.has_unsent
            or self.logits.chunks
            or self.encoder_results
            or (self._own_stream and self._own_stream.messages)
        )

    @property
    def num_sent_tokens(self) -> int:
        return self.num_forwarded_tokens or sum(map(len, self.sent_token_ids().values()))

    def sent_token_ids(self) -> dict[int, abc.Sequence[int]]:
        """Returns each sequence's tokens that the client has, from this call and earlier ones."""
        if self._resume_state:
            return {it.index: it.token_ids for it in self._resume_state.sequences}
        received = {it.index: it.token_ids for it in self.request.resume.sequences}
        return received | {index: it.sent_token_ids for index, it in enumerate(self.local.outputs)}

    def run_locally(self, first: Sequence) -> LocalRequest:
        """Returns what an engine core runs. `first` is the sequence that holds the prompt."""
        self.local.first = first
        return self.local

    def run_at_peer(self, handle: RelayHandle, num_prompt_tokens: int) -> RelayedRequest:
        """Returns what takes the peer's responses."""
        self.num_prompt_tokens = num_prompt_tokens
        self._source = relayed = RelayedRequest(self, handle)
        return relayed

    def run_in_process(self, source: OutputSource, first: Sequence) -> None:
        """Notes that an engine process runs the request. `first` holds the prompt."""
        self.num_prompt_tokens = first.num_prompt_tokens + sum(map(len, first.later_prompts))
        self.num_encoder_tokens = sum(it.num_tokens for it in first.request_encodings)
        self._source = source

    def client_stream(self) -> ClientStream:
        if not self.stream:
            self.stream = self._own_stream = ClientStream(self.on_output, is_multiplexed=False)
        return self.stream

    def keep_resume_state(self) -> SentOutput:
        """Starts recording what the client is sent, which `rewind` needs."""
        self._resume_state = self._resume_state or SentOutput(self.request)
        return self._resume_state

    def rewind(self) -> None:
        """Drops the output that the client lacks, and makes `request` resume from what it has."""
        assert self._resume_state
        self.request = self._resume_state.request()
        self._source = self.local = LocalRequest(self)
        self._is_origin_due, self.num_forwarded_tokens = True, 0

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None:
        """Takes the client's answer to a logits callback. A bad answer fails the request."""
        if self.has_ended or 0 < result.callback_id <= self.last_stale_callback:
            return
        try:
            self._source.answer(result)
        except OctavoError as error:
            self.fail(error)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        """Ends the request early, as a cancel or a timeout does. The client gets its usage."""
        if not self.has_ended:
            self._source.finish(reason)

    def complete(self) -> None:
        """Notes that the source has produced its last output."""
        self._is_usage_due = True
        self._end()

    def end_with(self, sent_usage: pb.Usage | None) -> None:
        """Ends a request for which this process has no last response to write."""
        self.sent_usage = sent_usage
        self._end()

    def fail(self, error: OctavoError) -> None:
        if not self.has_ended:
            self._source.abandon()
            self.error = error
            self._end()

    def close(self) -> None:
        """Stops the request if it still runs, and frees the output that nobody will take."""
        self._source.close()
        if self.ran_elsewhere:
            self.local.close()
        self.logits.close()
        if self.encoder_results is not None:
            self.encoder_results.close()
        if self._own_stream:
            self._own_stream.close()

    def take_tokens(self, max_tokens: int) -> NewTokens | None:
        """Takes the new tokens and text, if nothing else is due. If not, call `take_response`."""
        if self.has_ended or (row := self.local.take_tokens(max_tokens)) is None:
            return None
        if self._resume_state:
            self._resume_state.note_tokens(*row)
        return row

    def take_response(self, response: pb.GenerateResponse, max_bytes: int = RESPONSE_BYTES) -> int:
        """Moves unsent output into the response, and returns roughly how many bytes that was."""
        if not ((stream := self._own_stream) and stream.messages):
            return self._take_from_source(response, max_bytes)
        num_bytes = stream.move(response, max_bytes)
        if not stream.messages and self.has_response:
            num_bytes += self._take_from_source(rest := pb.GenerateResponse(), max_bytes)
            append_response(response, rest)
        return num_bytes

    def _take_from_source(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        source, logits = self._source, self.logits
        num_bytes = source.move(response, max_bytes)
        # A client gets a token before that token's logits.
        if logits.chunks and not source.has_unsent:
            num_bytes += logits.move(response, max_bytes - num_bytes)
            if not logits.chunks:
                source.on_logits_sent()
        if self.encoder_results:
            num_bytes += self.encoder_results.move(response, max_bytes - num_bytes)
        if self._has_client_id:
            response.client_id = self.request.client_id
        if self._is_origin_due and response.HasField("origin"):
            self._is_origin_due = False
            response.origin.stream_id = self.stream_id
            if self.rate_limits:
                response.rate_limits.CopyFrom(self.rate_limits)
        if self._is_usage_due and not (source.has_unsent or logits.chunks or self.encoder_results):
            self._is_usage_due = False
            source.write_totals(response)
            self.sent_usage = response.usage
            if response.HasField("context_phase_params"):
                response.context_phase_params.stream_id = self.stream_id
        if self._resume_state:
            self._resume_state.note(response)
        return num_bytes

    def _end(self) -> None:
        self.has_ended = True
        if self.callbacks:
            self.callbacks.close()
        self.on_end()
        self.on_output()
