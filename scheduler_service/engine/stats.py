"""The statistics of an engine: its status now, and a log of its recent steps."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import chain, islice, repeat

from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import executor_pb2
from octavo_api.v1 import stats_pb2 as pb
from scheduler_service.batching.sequence import NO_SLOT, RequestStats
from scheduler_service.batching.step import StepPlan
from scheduler_service.engine.block_traffic import BlockTraffic
from scheduler_service.engine.core import EngineCore, FinishedStep
from scheduler_service.engine.kv_stats import cross_stats, kv_stats
from scheduler_service.output.request_state import RequestState
from scheduler_service.peft.cache.cache import AdapterCache

_PAGE_BYTES = 1 << 20

# This describes a step, and if they are kept, each tenant's requests during it.
StepStats = tuple[pb.IterationStats, dict[str, pb.IterationStats]]


class StatsLog:
    """Keeps the latest steps of all workers for GetStats. A tenant sees only its own requests."""

    def __init__(self, settings: SchedulerSettings) -> None:
        num_with_requests = settings.request_stats_max_iterations
        num_steps = max(settings.iter_stats_max_iterations, num_with_requests)
        self.is_on = num_steps > 0
        self.has_requests = num_with_requests > 0
        self._last_iteration = 0
        self._steps: deque[pb.IterationStats] = deque(maxlen=num_steps)
        # These describe the requests of the latest of those steps, by tenant.
        self._requests: deque[dict[str, pb.IterationStats]] = deque(maxlen=num_with_requests)

    def record(
        self, stats: pb.IterationStats, step: StepPlan, states: Iterable[RequestState]
    ) -> None:
        by_tenant: dict[str, pb.IterationStats] = defaultdict(pb.IterationStats)
        if self.has_requests:
            scheduled = {sequence.stats for sequence in step.scheduled_tokens}
            for state in states:
                by_tenant[state.request.tenant].requests.append(_describe(state, scheduled))
        self.add(stats, dict(by_tenant))

    def add(self, stats: pb.IterationStats, by_tenant: dict[str, pb.IterationStats]) -> None:
        self._last_iteration = stats.iteration = self._last_iteration + 1
        self._steps.append(stats)
        self._requests.append(by_tenant)

    def take(self) -> list[StepStats]:
        """Removes and returns all the steps, for the log of another process."""
        num_without = len(self._steps) - len(self._requests)
        steps = list(zip(self._steps, chain(repeat({}, num_without), self._requests), strict=True))
        self._steps.clear()
        self._requests.clear()
        return steps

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


def worker_status(
    core: EngineCore, traffic: BlockTraffic, adapters: AdapterCache | None
) -> executor_pb2.WorkerStatus:
    """Returns the load and the counters of a live worker."""
    info, kv, planner, queues = core.info, core.kv, core.planner, core.planner.queues
    status = executor_pb2.WorkerStatus(
        is_live=True,
        num_requests=len(core.requests),
        max_batch_size=info.max_batch_size,
        device_name=info.device_name,
        num_running=len(queues.running),
        num_waiting=len(queues.waiting) + len(queues.parked),
        num_blocks=sum(pool.num_blocks for pool in kv.all_pools),
        num_free_blocks=sum(pool.num_free for pool in kv.all_pools),
        num_cached_blocks=sum(pool.num_cached for pool in kv.all_pools),
        tokens_per_block=info.tokens_per_block,
        kv_cache=kv_stats(kv, traffic),
        cross_kv_cache=cross_stats(kv),
        num_draft_tokens=planner.drafts.num_verified,
        num_accepted_draft_tokens=planner.drafts.num_accepted,
        num_held_blocks=kv.holds.num_blocks,
        seconds_without_progress=core.seconds_without_progress,
    )
    status.MergeFrom(core.counters)
    status.MergeFrom(traffic.pull_counters)
    status.num_preemptions = planner.num_preemptions
    if adapters:
        status.adapter_cache.CopyFrom(adapters.status())
        status.adapter_cache.page_elements = info.adapters.page_elements
    return status


def iteration_stats(
    core: EngineCore, traffic: BlockTraffic, step: FinishedStep, settings: SchedulerSettings
) -> pb.IterationStats:
    """Describes a step that has just finished, in the terms of TensorRT-LLM's statistics."""
    plan, result, queues = step.plan, step.result, core.planner.queues
    num_accepted = result.num_accepted_drafts
    return pb.IterationStats(
        time=step.time,
        latency_ms=1000 * result.busy_seconds,
        num_active=len(queues.running),
        max_num_active=core.info.max_batch_size,
        num_queued=len(queues.waiting) + len(queues.parked),
        num_context_rows=len(plan.prefill_rows),
        num_context_tokens=sum(plan.scheduled_tokens[it] for it in plan.prefill_rows),
        num_generation_rows=len(plan.scheduled_tokens) - len(plan.prefill_rows),
        num_new_tokens=len(result.token_ids),
        num_draft_tokens=sum(result.num_drafts),
        num_accepted_draft_tokens=num_accepted,
        tokens_per_step=len(result.token_ids) / max(len(result.token_ids) - num_accepted, 1),
        num_paused=step.num_preemptions,
        is_static_batch=settings.capacity_policy == "static-batch",
        kv_cache=kv_stats(core.kv, traffic),
        cross_kv_cache=cross_stats(core.kv),
        memory=core.counters.memory,
    )


def _describe(state: RequestState, scheduled: set[RequestStats]) -> pb.RequestStats:
    sequences, num_generated = state.local.sequences, state.local.num_generated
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
