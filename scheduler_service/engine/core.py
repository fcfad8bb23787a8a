"""The engine core of one worker: requests and results go in, and steps and outputs come out.

It is synchronous and does no I/O, so a test can drive it with a model runner in its own process.
In a scheduler, `EngineDriver` connects it to the worker.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Protocol

from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import executor_pb2, worker_pb2
from scheduler_service.batching.adapter_admission import AdapterAdmission
from scheduler_service.batching.planner import Planner
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import RequestStats, Sequence
from scheduler_service.batching.step import Progress, StepPlan, StepResult
from scheduler_service.engine.device_defaults import kv_manager, planner_limits
from scheduler_service.engine.step_codec import decode_result, encode_step
from scheduler_service.kv.lent_pages import LentPages

# This is called with a request's first token, while all of its prompt's blocks are still cached.
AfterPrefill = Callable[[Progress], None]

_request_numbers = count(1)


class Clock(Protocol):
    """The `time` module, or a test's stand-in for it."""

    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class CoreRequest(Protocol):
    """A request as the core sees it. `output.local.LocalRequest` implements this."""

    first: Sequence
    stats: RequestStats

    @property
    def sequences(self) -> list[Sequence]: ...

    def join(self, queues: RequestQueues) -> None:
        """Queues the request's sequences, whether it is new or comes from another worker."""

    def mark_scheduled(self, now: float) -> None:
        """Notes that one of its sequences has entered the batch."""

    def accept(self, progress: Progress, step_number: int, now: float) -> None:
        """Takes one sequence's output from a step, and removes the sequences that have ended."""


class PlannedStep(NamedTuple):
    plan: StepPlan
    message: worker_pb2.StepRequest


class FinishedStep(NamedTuple):
    plan: StepPlan
    result: StepResult
    time: float
    num_preemptions: int  # since the step before it finished


class EngineCore:
    """Runs continuous batching for the requests of one worker, for the length of one lease."""

    def __init__(
        self,
        info: worker_pb2.GetInfoResponse,
        settings: SchedulerSettings,
        fencing_token: int,
        clock: Clock,
        adapters: AdapterAdmission | None = None,
    ) -> None:
        self.info = info
        self.kv = kv_manager(info, settings)
        policy = POLICIES[settings.capacity_policy]
        self.planner = Planner(self.kv, planner_limits(info, settings), policy, adapters)
        if adapters and info.adapters.HasField("lent"):
            lent = LentPages(self.kv.groups[0], info.adapters.lent)
            if policy.promises_blocks:
                lent.reclaim(len(lent.pages))
            else:
                adapters.lend(lent)
        self.requests: dict[RequestStats, CoreRequest] = {}
        # Only the fields that add up over the finished steps are set.
        self.counters = executor_pb2.WorkerStatus()
        self._fencing_token = fencing_token
        self._clock = clock
        self._after_prefill: dict[RequestStats, AfterPrefill] = {}
        self._progress_time = 0.0
        self._growing_groups = [
            it for it in self.kv.groups if it.spec.max_grown_host_blocks and settings.block_reuse
        ]

    @property
    def seconds_without_progress(self) -> float:
        """How long steps have been in flight without any of them finishing."""
        is_busy = self.planner.num_steps_in_flight
        return self._clock.monotonic() - self._progress_time if is_busy else 0.0

    def add_request(
        self,
        request: CoreRequest,
        num_public_tokens: int = 0,
        has_attachment: bool = False,
        after_prefill: AfterPrefill | None = None,
    ) -> int:
        """Registers a request, and returns the number by which the worker will know it.

        Call `start_request` once the worker has its attachment under that number, and
        `remove_request` when it ends or leaves.
        """
        number = next(_request_numbers)
        self.requests[request.stats] = request
        if after_prefill:
            self._after_prefill[request.stats] = after_prefill
        for sequence in request.sequences or [request.first]:
            sequence.blocks.num_public_blocks = num_public_tokens // self.kv.tokens_per_block
            if sequence.options:
                sequence.options.request_number = number
                sequence.options.attachment_id = number if has_attachment else 0
        return number

    def start_request(self, stats: RequestStats) -> None:
        """Queues a request's sequences, unless it was removed while its inputs were on the way."""
        if request := self.requests.get(stats):
            request.join(self.planner.queues)

    def remove_request(self, stats: RequestStats) -> None:
        """Forgets a request. It takes its own sequences out of the queues."""
        del self.requests[stats]
        self._after_prefill.pop(stats, None)

    def requests_in_flight(self) -> set[RequestStats]:
        """Returns the requests that have a row in a step which has not finished."""
        return {it.stats for it in self.planner.queues.running if it.num_steps_in_flight}

    def unpin(self, tenant: str, pin_id: int) -> bool:
        self.kv.refresh(self._clock.monotonic())
        return self.kv.pins.remove(tenant, pin_id)

    def next_step(self) -> PlannedStep | None:
        """Returns the next step to send, or None if there is none until something changes."""
        now = self._clock.monotonic()
        self.kv.refresh(now)
        if (step := self.planner.plan()) is None:
            return None
        if self.planner.num_steps_in_flight == 1:
            self._progress_time = now
        for sequence in step.new_sequences:
            self.requests[sequence.stats].mark_scheduled(self._clock.time())
        message = encode_step(step, self._fencing_token)
        if any(it.wanted_host_blocks() > it.host.num_blocks for it in self._growing_groups):
            message.wanted_host_blocks.extend(it.wanted_host_blocks() for it in self.kv.groups)
        return PlannedStep(step, message)

    def finish_step(self, message: worker_pb2.StepResponse) -> FinishedStep:
        """Takes the result of the oldest step in flight, and gives each request its outputs."""
        result, now = decode_result(message), self._clock.time()
        self._progress_time = self._clock.monotonic()
        self.kv.refresh(self._progress_time)
        for group, num_blocks in zip(self.kv.groups, message.num_host_blocks, strict=False):
            group.host.grow(num_blocks)
        step, outputs = self.planner.reconcile(result)
        # A request that ends with its first token is removed as it accepts it, so these come first.
        prefills = self._take_finished_prefills(outputs) if self._after_prefill else ()
        for progress in outputs:
            if request := self.requests.get(progress.sequence.stats):
                request.accept(progress, step.number, now)
        for after_prefill, progress in prefills:
            after_prefill(progress)
        num_preemptions = self.planner.num_preemptions - self.counters.num_preemptions
        self._count(step, outputs, message)
        return FinishedStep(step, result, now, num_preemptions)

    def _take_finished_prefills(
        self, outputs: list[Progress]
    ) -> list[tuple[AfterPrefill, Progress]]:
        return [
            (after_prefill, progress)
            for progress in outputs
            if progress.token_ids
            and (after_prefill := self._after_prefill.pop(progress.sequence.stats, None))
        ]

    def _count(
        self, step: StepPlan, outputs: list[Progress], message: worker_pb2.StepResponse
    ) -> None:
        counters, num_tokens = self.counters, sum(step.scheduled_tokens.values())
        counters.num_steps += 1
        counters.num_step_tokens += num_tokens
        counters.num_encoder_tokens += sum(step.encodings.values())
        counters.num_new_tokens += sum([len(progress.token_ids) for progress in outputs])
        counters.peak_step_tokens = max(counters.peak_step_tokens, num_tokens)
        counters.num_shared_tokens += sum(span.num_saved for span in step.cascade_spans)
        counters.num_preemptions = self.planner.num_preemptions
        counters.busy_seconds += message.busy_seconds
        if message.HasField("memory"):
            counters.memory.CopyFrom(message.memory)
