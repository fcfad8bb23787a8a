"""Reports each request in the metrics and, if they are turned on, in spans and a log line."""

import logging
import time
from itertools import pairwise

from octavo_api.errors import OctavoError
from octavo_api.runtime.logs import log_event
from octavo_api.runtime.tracing import Span, start_span
from octavo_api.v1 import request_pb2, response_pb2
from octavo_api.wire.prompt_batches import num_prompts
from octavo_api.wire.scoring import is_pooled
from scheduler_service.admission.validation import MAX_NAME_CHARS
from scheduler_service.output.request_state import RequestState
from scheduler_service.telemetry.metrics import Metrics

_STAGES = ("scheduler.queue", "scheduler.prefill", "scheduler.decode")

logger = logging.getLogger(__name__)


class RequestTelemetry:
    """Observes requests. An error's message may quote one, so only its code and field are shown."""

    def __init__(self, metrics: Metrics, logs_requests: bool) -> None:
        self._metrics = metrics
        self._logs_requests = logs_requests
        self._spans: dict[RequestState, Span] = {}

    def refused(self, request: request_pb2.GenerateRequest, error: OctavoError) -> None:
        outcome = error.code.name.lower()
        self._metrics.requests.labels(outcome).inc(num_prompts(request))
        if self._logs_requests:
            fields = {**_names(request), "outcome": outcome, "field": error.field}
            log_event(logger, "request refused", fields)

    def opened(self, state: RequestState) -> None:
        self._metrics.open_requests.inc()
        state.on_first_token = self._note_first_token
        parent, arrival_time = state.request.traceparent, state.timeline.arrival_time
        if span := start_span("scheduler.generate", parent, arrival_time):
            self._spans[state] = span
            state.traceparent = span.traceparent if span.is_recorded else ""

    def closed(self, state: RequestState) -> None:
        metrics, times, outcome = self._metrics, state.timeline, _outcome(state)
        metrics.open_requests.dec()
        metrics.requests.labels(outcome).inc(num_prompts(state.request))
        if times.num_yields and outcome != "cancelled" and not state.error:
            metrics.request.observe(times.last_token_time - times.arrival_time)
        if times.num_yields:
            metrics.tokens_per_step.observe(times.tokens_per_step)
        if (num_later := state.num_generated - 1) > 0:
            metrics.per_token.observe((times.last_token_time - times.first_token_time) / num_later)
        if times.first_scheduled_time and (state.model.encoder or is_pooled(state.request)):
            self._note_encoding(state, outcome)
        span = self._spans.pop(state, None)
        if span or self._logs_requests:
            self._describe(state, outcome, span)

    def _note_first_token(self, state: RequestState) -> None:
        metrics, times = self._metrics, state.timeline
        metrics.queue.observe(times.first_scheduled_time - times.arrival_time)
        metrics.first_token.observe(times.first_token_time - times.arrival_time)
        metrics.prompt_tokens.inc(state.num_prompt_tokens)
        metrics.cached_tokens.inc(state.stats.num_cached_tokens or 0)

    def _note_encoding(self, state: RequestState, outcome: str) -> None:
        metrics, times = self._metrics, state.timeline
        metrics.encoder_tokens.inc(state.num_encoder_tokens)
        metrics.cached_encoder_tokens.inc(state.stats.num_cached_encoder_tokens)
        if not state.model.encoder:
            metrics.prompt_tokens.inc(state.num_prompt_tokens)
            metrics.cached_tokens.inc(state.stats.num_cached_tokens or 0)
        # A request that generates nothing has no token to be timed by.
        if not state.model.config.encoder.has_decoder and outcome == "length":
            count = num_prompts(state.request)
            metrics.queue.observe_many(times.first_scheduled_time - times.arrival_time, count)
            metrics.request.observe_many(time.time() - times.arrival_time, count)

    def _describe(self, state: RequestState, outcome: str, span: Span | None) -> None:
        times, now = state.timeline, time.time()
        facts: dict[str, str | int] = {
            **_names(state.request),
            "outcome": outcome,
            "field": state.error.field if state.error else "",
            "prompt_tokens": state.num_prompt_tokens,
            "cached_tokens": state.stats.num_cached_tokens or 0,
            "output_tokens": state.num_output_tokens,
            "preemptions": state.stats.num_preemptions,
        }
        if encoder := state.model.encoder:
            facts["prompt_tokens"] = state.num_prompt_tokens * encoder.has_decoder
            facts["encoder_tokens"] = state.num_encoder_tokens
            facts["cached_encoder_tokens"] = state.stats.num_cached_encoder_tokens
        # A stage that was cut short lasts until now, and those after it never began.
        boundaries = [times.first_scheduled_time, times.first_token_time, times.last_token_time]
        stages = [
            (name, start, end or now)
            for name, (start, end) in zip(
                _STAGES, pairwise([times.arrival_time, *boundaries]), strict=True
            )
            if start
        ]
        if span:
            for name, start, end in stages:
                if stage := start_span(name, span.traceparent, start, is_call=False):
                    stage.end(end)
            attributes = {f"octavo.{name}": value for name, value in facts.items() if value != ""}
            span.end(now, attributes, outcome if state.error else "")
        if self._logs_requests:
            spent = {f"{n.partition('.')[2]}_ms": round(1000 * (e - s), 1) for n, s, e in stages}
            trace = {"trace_id": span and span.trace_id}
            log_event(logger, "request ended", {**facts, **spent, **trace})


def _names(request: request_pb2.GenerateRequest) -> dict[str, str]:
    lora = request.lora
    adapter = str(lora.task_id) if lora.HasField("task_id") else lora.name
    names = {"request_id": request.request_id, "tenant": request.tenant, "adapter": adapter}
    return {key: name[:MAX_NAME_CHARS] for key, name in names.items()}


def _outcome(state: RequestState) -> str:
    if state.error:
        return state.error.code.name.lower()
    name = response_pb2.FinishReason.Name(state.finish_reason)
    return name.removeprefix("FINISH_REASON_").lower()
