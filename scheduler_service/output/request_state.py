"""One request, from the worker's results to the client's responses."""

from collections.abc import Callable

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2, kv_pb2, request_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.columns import ROW_FAILED
from octavo_api.wire.resume import Bookmark, has_logits
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import RequestStats, Sequence
from scheduler_service.batching.step import Progress, RowExtras
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.beam_search import BeamSearch, beam_width
from scheduler_service.output.callbacks import Callbacks
from scheduler_service.output.decoding import Decoding, Samples
from scheduler_service.output.encoder_results import EncoderResults
from scheduler_service.output.logits import Backlog, LogitsQueue
from scheduler_service.output.prompt_scores import PromptScores
from scheduler_service.output.relayed import Relayed, RelayHandle
from scheduler_service.output.sequence_output import Output, bytes_per_token
from scheduler_service.output.timeline import Timeline

# A response may go over by a beam or a chunk of logits, and stays under gRPC's default 4 MiB.
RESPONSE_BYTES = 1 << 20


class RequestState:
    """Tokens gather until the client's handler takes them, up to the request's own max_tokens.

    Logits are too large for that, so a sequence waits while the client has some to take.
    """

    def __init__(
        self,
        request: request_pb2.GenerateRequest,
        model: ServedModel,
        on_output: Callable[[], None],
        backlog: Backlog,
        max_callback_seconds: float,
    ) -> None:
        self.request = request
        self.has_ended = False
        self.error: OctavoError | None = None
        # Stops whatever is working on the request. Its setter may rely on one call at most.
        self.on_end: Callable[[], object] = lambda: None
        self.on_first_token: Callable[[RequestState], None] = lambda _: None
        self.traceparent = ""  # for the worker's spans
        self.context_phase_params: request_pb2.ContextPhaseParams | None = None  # to return
        self.stats = RequestStats()
        self.timeline = Timeline()
        self.callbacks = (
            Callbacks(max_callback_seconds, self.fail) if request.logits_callback else None
        )
        self.num_prompt_tokens = 0
        self._on_output = on_output
        self.model = model
        self._token_bytes = bytes_per_token(request.output)
        self._has_client_id = request.HasField("client_id")
        self._logits = LogitsQueue(backlog, model.config.vocab_size_padded)
        self._encoded = EncoderResults(backlog, model.config.hidden_size) if model.encoder else None
        self.num_encoder_tokens = 0
        self._awaiting_reader: list[Sequence] = []
        self._prompt_scores: PromptScores | None = None
        self._kv_result: kv_pb2.KvCacheResult | None = None
        self._is_usage_due = self._is_acknowledgement_due = False
        self._origin: request_pb2.Origin | None = None  # until it is sent
        self._queues: RequestQueues
        self._decoding: Decoding | None = None
        self._relayed: Relayed | None = None  # in place of that, if a peer runs it
        self._resume_state: Bookmark | None = None

    @property
    def was_relayed(self) -> bool:
        return self._relayed is not None

    @property
    def can_rewind(self) -> bool:
        has_begun = self.has_started or (self._relayed and self._relayed.has_heard)
        return bool(self._resume_state) and not (has_begun and has_logits(self.request))

    @property
    def has_started(self) -> bool:
        return self._decoding is not None

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._decoding.live) if self._decoding else []

    @property
    def num_generated(self) -> int:
        outputs = self._decoding.outputs if self._decoding else []
        return max((output.num_tokens for output in outputs), default=0)

    @property
    def num_output_tokens(self) -> int:
        if self._relayed:
            return self._relayed.num_tokens
        return sum(output.num_tokens for output in self._decoding.outputs) if self._decoding else 0

    @property
    def finish_reason(self) -> pb.FinishReason.ValueType:
        """Of its longest output, which is the last to end."""
        if self._relayed:
            return self._relayed.finish_reason
        assert self._decoding
        return max(self._decoding.outputs, key=lambda output: output.num_tokens).finish_reason

    def start(self, first: Sequence, queues: RequestQueues) -> None:
        """`first` holds the prompt."""
        config, prompt = self.request.output, first.token_ids
        self.num_prompt_tokens, self._queues, first.stats = len(prompt), queues, self.stats
        self._kv_result, first.traceparent = first.kv_result, self.traceparent
        self.num_encoder_tokens = first.blocks.num_encoder_tokens
        max_tokens = first.max_len - len(prompt)
        resume = self.request.resume if self.request.HasField("resume") else None
        if config.prompt_token_ids or first.num_scored is not None:
            self._prompt_scores = PromptScores(config, prompt, self._logits)
            if resume:
                self._prompt_scores.skip(first, resume)
        if config.generation_logits and (width := beam_width(self.request.sampling)):
            # A beam's logits cannot be sent until it is known to have won.
            self._logits.reserve(width * max_tokens * self._logits.row_bytes)
        self._decoding = self._make_decoding(
            Output(self.request, self.model, prompt, max_tokens), max_tokens, resume
        )
        self._origin = request_pb2.Origin(
            seed=first.sampling.seed,
            adapter_digest=first.adapter.digest if first.adapter else "",
            model_digest=self.model.digest,
        )
        if self.request.request_type == request_pb2.REQUEST_TYPE_GENERATION_ONLY:
            assert isinstance(self._decoding, Samples)
            params = self.request.context_phase_params
            self._decoding.begin_with(first, params.first_token_id, params.first_logprob)
        self._decoding.start(first, queues)
        self._is_acknowledgement_due = config.acknowledge
        if not self._decoding.live:
            self._is_usage_due = True
            self._end()
        elif self.has_response:
            self._on_output()

    def leave(self) -> None:
        """Gives up all that it has at its worker, to go on at another."""
        assert self._decoding
        self._decoding.leave()
        self.on_end()

    def move_to(self, queues: RequestQueues) -> None:
        """Goes on at another worker, after it has started."""
        assert self._decoding
        self._queues = queues
        self._decoding.move_to(queues)

    def keep_resume_state(self) -> None:
        self._resume_state = self._resume_state or Bookmark(self.request)

    def rewind(self) -> None:
        """Drops what the client has not been sent. `request` then resumes from what it has."""
        assert self._resume_state
        self.request = self._resume_state.request()
        self._decoding = self._relayed = self._prompt_scores = self._origin = None
        self._is_acknowledgement_due = False

    def start_relayed(self, handle: RelayHandle, num_prompt_tokens: int) -> None:
        self._relayed = Relayed(self.request, handle, self._logits)
        self.num_prompt_tokens = num_prompt_tokens

    def accept_relayed(self, response: pb.GenerateResponse) -> None:
        assert self._relayed
        self.timeline.num_tokens += sum(len(output.token_ids) for output in response.outputs)
        try:
            if self._encoded is not None:
                self._encoded.take_relayed(response)
            self._relayed.put(response)
        except OctavoError as error:
            return self.fail(error)
        self._is_usage_due = self._relayed.totals is not None
        return self._end() if self._is_usage_due else self._on_output()

    def accept_relayed_callback(self, callback: executor_pb2.LogitsCallback) -> None:
        assert self._relayed and self.callbacks
        self._relayed.has_heard = True
        self.callbacks.unsent.append(callback)
        self._on_output()

    def lose_relay(self) -> None:
        """Nothing more comes from the peer."""
        assert self._relayed
        self._relayed.handle = None
        if self._relayed.is_cancelled:
            self.accept_relayed(self._relayed.last_words(self.num_prompt_tokens))

    def accept(self, progress: Progress, step_number: int, now: float) -> None:
        decoding, sequence = self._decoding, progress.sequence
        # An earlier row of the step may have ended the request.
        if decoding is None or sequence not in decoding.live:
            return
        try:
            if progress.fault == ROW_FAILED:
                problem = f"the model's logits for this request overflowed {self.model.dtype}"
                raise OctavoError(grpc.StatusCode.INTERNAL, f"{problem} or were NaN")
            if progress.extras:
                self._accept_extras(sequence, progress.extras)
            if not (progress.token_ids or progress.fault):
                pass
            elif self.callbacks and progress.extras and not sequence.edited_logits:
                self.callbacks.ask(sequence, decoding.live[sequence], progress.extras.output.logits)
            else:
                if progress.token_ids:
                    self.timeline.note_tokens(len(progress.token_ids), step_number, now)
                    if self.timeline.num_yields == 1:
                        self.on_first_token(self)
                decoding.accept(progress)
        except OctavoError as error:
            return self.fail(error)
        if not decoding.live:
            self._is_usage_due = True
            return self._end()
        if progress.extras and self._logits and sequence in decoding.live:
            self._queues.hold(sequence)
            self._awaiting_reader.append(sequence)
        return self._on_output()

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None:
        if self.has_ended:
            return
        try:
            if not self.callbacks:
                raise OctavoError.invalid("callback_results", "the request has no logits_callback")
            if self._relayed and self._relayed.handle:
                self._relayed.handle.answer(result)
            else:
                sequence = self.callbacks.settle(result)
                self._queues.resample(sequence, result.logits)
        except OctavoError as error:
            self.fail(error)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        if not self.has_ended and (relayed := self._relayed):
            # The peer may hold text back, so the request ends with its last response.
            if not relayed.is_cancelled:
                relayed.is_cancelled, relayed.cancel_reason = True, reason
            (relayed.handle.cancel if relayed.handle else self.lose_relay)()
        elif not self.has_ended:
            if self._decoding is None:
                self._decoding = self._make_decoding(Output(self.request, self.model, (), 0), 0)
                for received in self.request.resume.sequences:
                    self._decoding.outputs[received.index].count_as_sent(received)
            self._decoding.finish(reason)
            self._is_usage_due = True
            self._end()

    def fail(self, error: OctavoError) -> None:
        if not self.has_ended:
            if self._decoding:
                self._decoding.abandon()
            self.error = error
            self._end()

    def close(self) -> None:
        if self._relayed:
            self._relayed.handle = None
        self.finish(pb.FINISH_REASON_CANCELLED)
        self._logits.close()
        if self._encoded is not None:
            self._encoded.close()

    @property
    def has_response(self) -> bool:
        return self._is_usage_due or self._is_acknowledgement_due or self._has_unsent()

    def take_response(self, response: pb.GenerateResponse, max_bytes: int = RESPONSE_BYTES) -> int:
        """Moves unsent output into the response, the prompt's first. Returns about its size."""
        max_tokens = num_left = max(max_bytes // self._token_bytes, 1)
        self._is_acknowledgement_due = False
        if self._origin:
            response.origin.CopyFrom(self._origin)
            self._origin = None
        if self._prompt_scores:
            num_left -= self._prompt_scores.move(response, num_left)
        decoding = self._decoding
        while decoding and decoding.unsent and num_left > 0:
            index = next(iter(decoding.unsent))
            message = response.outputs.add(index=index)
            decoding.move(index, message, num_left)
            num_left -= len(message.token_ids) + 1
        num_bytes = (max_tokens - num_left) * self._token_bytes
        if relayed := self._relayed:
            num_bytes += relayed.move(response, max_bytes)
        if self._logits and not (
            (decoding and decoding.unsent) or (relayed and relayed.has_unsent)
        ):
            num_bytes += self._logits.move(response, max_bytes - num_bytes)
            if not self._logits:
                self._release_for_reader()
        if self._encoded:
            num_bytes += self._encoded.move(response, max_bytes - num_bytes)
        if self._has_client_id:
            response.client_id = self.request.client_id
        if self._is_usage_due and not self._has_unsent():
            self._is_usage_due = False
            self._write_totals(response)
        if self._resume_state:
            self._resume_state.note(response)
        return num_bytes

    def _make_decoding(
        self, output: Output, max_tokens: int, resume: request_pb2.Resume | None = None
    ) -> Decoding:
        config = self.request.sampling
        logits = self._logits if self.request.output.generation_logits else None
        if beam_width(config):
            return BeamSearch(output, config, max_tokens, logits)
        return Samples(output, config.num_sequences or 1, logits, resume)

    def _accept_extras(self, sequence: Sequence, extras: RowExtras) -> None:
        if extras.output.error:
            raise OctavoError(grpc.StatusCode.ABORTED, extras.output.error)
        if self._encoded is not None and (extras.output.encoder_output or extras.output.embedding):
            self._encoded.accept(sequence, extras.output)
            if self._decoding and not self.model.config.encoder.has_decoder:
                self._decoding.finish(pb.FINISH_REASON_LENGTH)
        if self._prompt_scores and extras.output.HasField("first_scored"):
            self._prompt_scores.accept(sequence, extras.output)

    def _has_unsent(self) -> bool:
        return bool(
            (self._decoding and self._decoding.unsent)
            or (self._relayed and self._relayed.has_unsent)
            or self._logits
            or self._encoded
            or (self._prompt_scores and self._prompt_scores.has_unsent)
        )

    def _release_for_reader(self) -> None:
        held, self._awaiting_reader = self._awaiting_reader, []
        for sequence in held:
            if self._decoding and sequence in self._decoding.live:
                self._queues.release(sequence)

    def _write_totals(self, response: pb.GenerateResponse) -> None:
        if self._relayed and self._relayed.totals:
            response.MergeFrom(self._relayed.totals)
            return
        response.usage.num_output_tokens = self.num_output_tokens
        response.usage.num_prompt_tokens = self.num_prompt_tokens
        response.usage.num_cached_tokens = self.stats.num_cached_tokens or 0
        if encoder := self.model.encoder:
            response.usage.num_prompt_tokens *= encoder.has_decoder
            response.usage.num_encoder_tokens = self.num_encoder_tokens
            response.usage.num_cached_encoder_tokens = self.stats.num_cached_encoder_tokens
        if self._kv_result:
            response.kv_cache.CopyFrom(self._kv_result)
        if self.context_phase_params is not None:
            response.context_phase_params.CopyFrom(self.context_phase_params)
        if self.request.output.metrics:
            response.metrics.CopyFrom(self.timeline.metrics(self.stats))

    def _end(self) -> None:
        self.has_ended = True
        if self.callbacks:
            self.callbacks.close()
        self.on_end()
        self._on_output()
