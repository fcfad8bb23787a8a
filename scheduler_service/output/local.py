"""Output processing for a request that runs on one of this scheduler's own workers."""

from typing import TYPE_CHECKING

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2, kv_pb2, request_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.columns import ROW_FAILED
from octavo_api.wire.multiplex import NewTokens
from octavo_api.wire.resume import has_logits
from octavo_api.wire.scoring import is_pooled
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import Progress, RowExtras
from scheduler_service.output.beam_search import BeamSearch, beam_width
from scheduler_service.output.decoding import Decoding, Samples, stop_returning_encodings
from scheduler_service.output.logits import Pooled
from scheduler_service.output.pooled_batch import PooledBatch
from scheduler_service.output.prompt_scores import PromptScores
from scheduler_service.output.scores import labelled_scores
from scheduler_service.output.sequence_output import Output, bytes_per_token

if TYPE_CHECKING:
    from scheduler_service.output.request_state import RequestState

# With `output.in_bulk`, tokens gather for this many steps. A failover computes them again.
_BULK_STEPS = 32


class LocalRequest:
    """Queues a request's sequences, and turns the rows of each step's result into its output.

    It is the engine core's `CoreRequest`, and the request state's `OutputSource`.
    """

    # This sequence holds the prompt. `RequestState.run_locally` sets it.
    first: Sequence
    _queues: RequestQueues

    def __init__(self, state: "RequestState") -> None:
        self.stats = state.stats
        # A request for only the prefill returns these with its usage.
        self.context_phase_params: request_pb2.ContextPhaseParams | None = None
        self._state = state
        self._token_bytes = bytes_per_token(state.request.output)
        # After the first token, the client is woken once in this many yields of tokens.
        self._yields_per_response = _yields_per_response(state.request)
        self._decoding: Decoding | None = None
        self._prompt_scores: PromptScores | None = None
        self._kv_result: kv_pb2.KvCacheResult | None = None
        self._unsent_origin: request_pb2.Origin | None = None
        self._reasoning_state = pb.REASONING_STATE_UNSPECIFIED
        self._is_acknowledgement_due = self._is_prompt_usage_due = False
        self._held_for_reader: list[Sequence] = []
        # A plain request has one sequence, whose responses hold only tokens and text, except for
        # the first and the last.
        self._is_plain = False
        # This is a plain request's output, once the client has been sent the first of it.
        self._streamed: Output | None = None
        # This is a plain request's output while that takes plain tokens, which skip the decoding.
        self._steady: Output | None = None

    @property
    def has_started(self) -> bool:
        return self._decoding is not None

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._decoding.live) if self._decoding else []

    @property
    def outputs(self) -> list[Output]:
        return self._decoding.outputs if self._decoding else []

    @property
    def num_generated(self) -> int:
        """The length of the longest output."""
        return max((output.num_tokens for output in self.outputs), default=0)

    @property
    def num_output_tokens(self) -> int:
        return sum(output.num_tokens for output in self._decoding.outputs) if self._decoding else 0

    @property
    def finish_reason(self) -> pb.FinishReason.ValueType:
        assert self._decoding
        return max(self._decoding.outputs, key=lambda output: output.num_tokens).finish_reason

    @property
    def has_unsent(self) -> bool:
        return bool(
            (self._decoding and self._decoding.unsent)
            or (self._steady and self._steady.num_unsent)
            or self._is_acknowledgement_due
            or (self._prompt_scores and self._prompt_scores.has_unsent)
        )

    def join(self, queues: RequestQueues) -> None:
        self._queues = queues
        try:
            if self._decoding:
                self._decoding.move_to(queues)
            else:
                self._start()
        except OctavoError as refusal:
            self._state.fail(refusal)

    def leave(self) -> None:
        """Gives up all that the request has at its worker, so that it can join another."""
        assert self._decoding
        self._decoding.leave()
        self._state.on_end()

    def mark_scheduled(self, now: float) -> None:
        timeline = self._state.timeline
        timeline.first_scheduled_time = timeline.first_scheduled_time or now

    def accept(self, progress: Progress, step_number: int, now: float) -> None:
        state, decoding = self._state, self._decoding
        sequence, token_ids, _, fault, extras = progress
        steady = None if extras else self._steady
        if steady and len(token_ids) == 1 and steady.push_plain(token_ids[0]):
            state.timeline.note_tokens(1, step_number, now)
            is_due = (state.timeline.num_yields - 1) % self._yields_per_response == 0
            return state.on_output() if is_due else None
        # An earlier row of the step may have ended the request.
        if decoding is None or sequence not in decoding.live:
            return None
        try:
            if fault == ROW_FAILED:
                problem = f"the model's logits for this request overflowed {state.model.dtype}"
                raise OctavoError(grpc.StatusCode.INTERNAL, f"{problem} or were NaN")
            if extras:
                self._accept_extras(decoding, sequence, extras)
            if not (token_ids or fault) or sequence not in decoding.live:
                pass  # The row was a chunk of the prompt, or has given its embedding or scores.
            elif extras and state.callbacks and not sequence.edited_logits:
                index = decoding.live[sequence]
                state.callbacks.ask(sequence, index, extras.output.logits, state.fail)
            else:
                if token_ids:
                    state.timeline.note_tokens(len(token_ids), step_number, now)
                    if state.timeline.num_yields == 1:
                        state.on_first_token(state)
                decoding.accept(progress)
        except OctavoError as error:
            return state.fail(error)
        if not decoding.live:
            return state.complete()
        if self._is_plain and token_ids:
            output = decoding.outputs[0]
            self._steady = output if output.takes_plain_tokens else None
        if extras and state.logits.chunks and sequence in decoding.live:
            self._queues.hold(sequence)
            self._held_for_reader.append(sequence)
        goes_on = token_ids and sequence in decoding.live
        if goes_on and (state.timeline.num_yields - 1) % self._yields_per_response:
            return None
        return state.on_output()

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        max_tokens = num_left = max_bytes // self._token_bytes or 1
        self._is_acknowledgement_due = False
        if self._unsent_origin:
            response.origin.CopyFrom(self._unsent_origin)
            self._unsent_origin = None
            response.reasoning_state = self._reasoning_state
        if self._prompt_scores:
            num_left -= self._prompt_scores.move(response, num_left)
        decoding = self._decoding
        if decoding and self._steady and self._steady.num_unsent:
            decoding.unsent[0] = None
        while decoding and decoding.unsent and num_left > 0:
            index = next(iter(decoding.unsent))
            message = response.outputs.add()
            # This runs for every token, and each access to a protobuf field is slow.
            if index:
                message.index = index
            num_left -= decoding.move(index, message, num_left) + 1
            if self._is_plain:
                self._streamed = decoding.outputs[0]
        if self._is_prompt_usage_due and response.outputs:
            self._is_prompt_usage_due = False
            self._count_prompt(response.prompt_usage)
        return (max_tokens - num_left) * self._token_bytes

    def take_tokens(self, max_tokens: int) -> NewTokens | None:
        """Takes a plain request's unsent output, unless it is the first or has too many tokens."""
        if not ((output := self._streamed) and (decoding := self._decoding)):
            return None
        if (row := output.take_tokens(max_tokens)) and decoding.unsent:
            decoding.unsent.clear()
        return row

    def on_logits_sent(self) -> None:
        held, self._held_for_reader = self._held_for_reader, []
        for sequence in held:
            if self._decoding and sequence in self._decoding.live:
                self._queues.release(sequence)

    def write_totals(self, response: pb.GenerateResponse) -> None:
        state, usage = self._state, response.usage
        usage.num_output_tokens = self.num_output_tokens
        if self._reasoning_state and self._decoding:
            trackers = (output.reasoning for output in self._decoding.outputs)
            usage.num_reasoning_tokens = sum(it.num_tokens for it in trackers if it)
        self._count_prompt(usage)
        if self._kv_result:
            response.kv_cache.CopyFrom(self._kv_result)
        if self.context_phase_params is not None:
            response.context_phase_params.CopyFrom(self.context_phase_params)
        if state.request.output.metrics:
            response.metrics.CopyFrom(state.timeline.metrics(self.stats))

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None:
        if not self._state.callbacks:
            raise OctavoError.invalid("callback_results", "the request has no logits_callback")
        sequence = self._state.callbacks.settle(result)
        self._queues.resample(sequence, result.logits)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        state = self._state
        if self._decoding is None:
            # The request never started, and its client still gets an ending for each sequence.
            self._decoding = self._make_decoding(Output(state.request, state.model, (), 0), 0)
            for received in state.request.resume.sequences:
                self._decoding.outputs[received.index].count_as_sent(received)
        self._decoding.finish(reason)
        state.complete()

    def abandon(self) -> None:
        if self._decoding:
            self._decoding.abandon()

    def close(self) -> None:
        self._state.finish(pb.FINISH_REASON_CANCELLED)
        # With this cycle broken, a large prompt is freed without waiting for the collector.
        del self._state

    def _count_prompt(self, usage: pb.Usage) -> None:
        state = self._state
        usage.num_prompt_tokens = state.num_prompt_tokens
        usage.num_cached_tokens = self.stats.num_cached_tokens or 0
        if encoder := state.model.encoder:
            usage.num_prompt_tokens *= encoder.has_decoder
            usage.num_encoder_tokens = state.num_encoder_tokens
            usage.num_cached_encoder_tokens = self.stats.num_cached_encoder_tokens

    def _start(self) -> None:
        state, first = self._state, self.first
        request, config, prompt = state.request, state.request.output, first.token_ids
        first.stats, first.traceparent = self.stats, state.traceparent
        state.num_prompt_tokens = len(prompt) + sum(map(len, first.later_prompts))
        state.num_encoder_tokens = sum(it.num_tokens for it in first.request_encodings)
        self._kv_result = first.kv_result
        max_tokens = first.max_len - len(prompt)
        resume = request.resume if request.HasField("resume") else None
        if config.prompt_token_ids or (first.num_scored is not None and not is_pooled(request)):
            self._prompt_scores = PromptScores(config, prompt, state.logits)
            if resume:
                self._prompt_scores.skip(first, resume)
        if config.generation_logits and (width := beam_width(request.sampling)):
            # A beam's logits cannot be sent until it is known to have won.
            state.logits.reserve(width * max_tokens * state.logits.row_bytes)
        output = Output(request, state.model, prompt, max_tokens)
        if output.reasoning:
            self._reasoning_state = output.reasoning.first_state
        self._decoding = decoding = self._make_decoding(output, max_tokens, resume)
        self._is_plain = not (self._prompt_scores or _has_more_than_tokens(request))
        self._unsent_origin = request_pb2.Origin(
            seed=first.sampling.seed,
            adapter_digest=first.adapter.digest if first.adapter else "",
            model_digest=state.model.digest,
        )
        if request.request_type == request_pb2.REQUEST_TYPE_GENERATION_ONLY:
            assert isinstance(decoding, Samples)
            params = request.context_phase_params
            decoding.begin_with(first, params.first_token_id, params.first_logprob)
        decoding.start(first, self._queues)
        self._is_acknowledgement_due = self._is_prompt_usage_due = config.acknowledge
        if not decoding.live:
            state.complete()
        elif state.has_response:
            state.on_output()

    def _make_decoding(
        self, output: Output, max_tokens: int, resume: request_pb2.Resume | None = None
    ) -> Decoding:
        request = self._state.request
        logits = self._state.logits if request.output.generation_logits else None
        if beam_width(request.sampling):
            return BeamSearch(output, request, max_tokens, logits)
        if is_pooled(request):
            return PooledBatch(output, resume)
        return Samples(output, request.sampling.num_sequences or 1, logits, resume)

    def _accept_extras(self, decoding: Decoding, sequence: Sequence, extras: RowExtras) -> None:
        state, row = self._state, extras.output
        if row.error:
            raise OctavoError(grpc.StatusCode.ABORTED, row.error)
        if state.encoder_results is not None and (
            row.encoder_output or row.embedding or row.scores
        ):
            pooled = None
            if isinstance(decoding, PooledBatch):
                values = decoding.accept_values(sequence, row.embedding or row.scores)
                if decoding.live:
                    return
                pooled = self._pooled(values)
            state.encoder_results.put(row.encoder_output, pooled)
            stop_returning_encodings(sequence)
            if not state.model.config.encoder.has_decoder:
                decoding.finish(pb.FINISH_REASON_LENGTH)
        if self._prompt_scores and row.HasField("first_scored"):
            self._prompt_scores.accept(sequence, row)

    def _pooled(self, values: bytes) -> Pooled:
        request, config = self._state.request, self._state.model.config.pooling
        if request.output.embedding:
            return Pooled(embedding=values)
        is_raw = request.pooling.raw_scores
        scores, labels = labelled_scores(values, config, self.first.adapter, is_raw)
        return Pooled(scores=scores, labels=labels)


def _yields_per_response(request: request_pb2.GenerateRequest) -> int:
    # Logits cannot gather, since their sequence waits for the client. A beam search decides itself.
    if not request.output.in_bulk or has_logits(request) or beam_width(request.sampling):
        return 1
    return _BULK_STEPS * max(request.sampling.num_sequences, 1)


def _has_more_than_tokens(request: request_pb2.GenerateRequest) -> bool:
    return bool(
        request.output.logprobs
        or request.sampling.num_sequences > 1
        or beam_width(request.sampling)
        or request.HasField("client_id")
        or has_logits(request)
    )
