"""The scheduler's memory of recent steps."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import stats_pb2 as pb
from scheduler_service.batching.sequence import NO_SLOT, RequestStats
from scheduler_service.batching.step import StepPlan
from scheduler_service.output.request_state import RequestState

_PAGE_BYTES = 1 << 20


class StatsLog:
    def __init__(self, settings: SchedulerSettings) -> None:
        num_with_requests = settings.request_stats_max_iterations
        num_steps = max(settings.iter_stats_max_iterations, num_with_requests)
        self.is_on = num_steps > 0
        self.has_requests = num_with_requests > 0
        self._last_iteration = 0
        self._steps: deque[pb.IterationStats] = deque(maxlen=num_steps)
        # For the last of those steps, by tenant.
        self._requests: deque[dict[str, pb.IterationStats]] = deque(maxlen=num_with_requests)

    def record(
        self, stats: pb.IterationStats, step: StepPlan, states: Iterable[RequestState]
    ) -> None:
        self._last_iteration = stats.iteration = self._last_iteration + 1
        self._steps.append(stats)
        if self.has_requests:
            scheduled = {sequence.stats for sequence in step.scheduled_tokens}
            by_tenant: dict[str, pb.IterationStats] = defaultdict(pb.IterationStats)
            for state in states:
                by_tenant[state.request.tenant].requests.append(_describe(state, scheduled))
            self._requests.append(dict(by_tenant))

    def page(self, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
        response, num_bytes = pb.GetStatsResponse(), 0
        num_later = min(max(self._last_iteration - request.after_iteration, 0), len(self._steps))
        for stats in islice(self._steps, len(self._steps) - num_later, None):
            if num_bytes >= _PAGE_BYTES:
                response.has_more = True
                break
            entry, age = response.iterations.add(), self._last_iteration - stats.iteration
            entry.CopyFrom(stats)
            if age < len(self._requests) and (own := self._requests[-1 - age].get(request.tenant)):
                entry.MergeFrom(own)
            num_bytes += entry.ByteSize()
        return response


def _describe(state: RequestState, scheduled: set[RequestStats]) -> pb.RequestStats:
    sequences, num_generated = state.sequences, state.num_generated
    has_started = state.stats.num_cached_tokens is not None
    position = state.num_prompt_tokens
    if state.has_ended:
        stage = pb.REQUEST_STAGE_GENERATION_COMPLETE
    elif num_generated:
        stage = pb.REQUEST_STAGE_GENERATION_IN_PROGRESS
    else:
        stage = pb.REQUEST_STAGE_CONTEXT_IN_PROGRESS if has_started else pb.REQUEST_STAGE_QUEUED
        position = max((sequence.num_computed for sequence in sequences), default=0)
    return pb.RequestStats(
        request_id=state.request.request_id,
        stage=stage,
        context_prefill_position=position,
        num_generated_tokens=num_generated,
        tokens_per_step=state.timeline.tokens_per_step,
        num_draft_tokens=state.stats.num_drafts,
        num_accepted_draft_tokens=state.stats.num_accepted_drafts,
        scheduled=state.stats in scheduled,
        paused=has_started and bool(sequences) and all(s.slot == NO_SLOT for s in sequences),
    )
