"""Drives one worker for the length of one lease."""

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import grpc

from octavo_api.errors import OctavoError
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import executor_pb2, stats_pb2, worker_pb2
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.batching.planner import Planner
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.queues import IDLE_TICKS
from scheduler_service.batching.sequence import RequestStats, Sequence
from scheduler_service.batching.step import Progress, StepPlan, StepResult
from scheduler_service.engine.adapter_loader import AdapterLoader
from scheduler_service.engine.attachments import Attachments
from scheduler_service.engine.block_traffic import BlockTraffic
from scheduler_service.engine.device_defaults import kv_manager, planner_limits, step_timeout
from scheduler_service.engine.exports import Claim, Exports
from scheduler_service.engine.kv_stats import cross_stats, kv_stats
from scheduler_service.engine.stats import StatsLog
from scheduler_service.engine.step_codec import decode_result, encode_step
from scheduler_service.events.feed import EventFeed
from scheduler_service.output.request_state import RequestState

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

StepStream = grpc.aio.StreamStreamCall[worker_pb2.StepRequest, worker_pb2.StepResponse]

_RENEWALS_PER_TTL = 4
_WATCH_SECONDS = 0.05
# A side call can fail a moment before the step stream shows that the worker is lost.
_LOSS_GRACE_SECONDS = 1.0

_request_numbers = count(1)


class Displaced(NamedTuple):
    state: RequestState
    engine_request: EngineRequest
    is_suspect: bool  # whether the worker was at work on it


class Engine:
    def __init__(
        self,
        address: str,
        info: worker_pb2.GetInfoResponse,
        lease: worker_pb2.LeaseResponse,
        settings: SchedulerSettings,
        bulk_stub: "WorkerAsyncStub",
        stats: StatsLog,
        events: EventFeed,
    ) -> None:
        # It gets no new requests, and `run` returns once it has none.
        self.is_draining = False
        self.info = info
        self._address = address
        self._lease = lease
        self._settings = settings
        self._stats = stats
        self._events = events
        self.kv = kv = kv_manager(info, settings)
        self._states: dict[RequestStats, RequestState] = {}
        self._engine_requests: dict[RequestStats, tuple[EngineRequest, Claim | None]] = {}
        self._changed = changed = asyncio.Event()
        token = lease.fencing_token
        self._attachments = Attachments(bulk_stub, token, settings.max_compile_seconds, changed.set)
        self.adapters = None
        if info.HasField("adapters"):
            self.adapters = AdapterLoader(bulk_stub, info.adapters, token, changed.set, self._fail)
        adapter_admission = self.adapters.cache if self.adapters else None
        policy = POLICIES[settings.capacity_policy]
        self._planner = Planner(kv, planner_limits(info, settings), policy, adapter_admission)
        self._planner.queues.on_change = changed.set
        self._traffic = BlockTraffic(bulk_stub, token, self._planner)
        self.role = info.role or "both"
        self.has_host_pool = any(group.num_host_blocks for group in info.cache_groups)
        self.exports = Exports(address, token, kv, settings.context_hold_seconds, changed.set)
        self._after_context: dict[RequestStats, Callable[[Progress], None]] = {}
        self._is_renewal_due = True
        self._has_given_notice = False
        self._counters = executor_pb2.WorkerStatus()
        self._progress_time = 0.0

    @property
    def num_requests(self) -> int:
        return len(self._states)

    @property
    def max_batch_size(self) -> int:
        return self.info.max_batch_size

    def cached_tokens(self, hashes: list[bytes]) -> int:
        return self.kv.num_cached_tokens(hashes)

    def has_adapter(self, digest: str) -> bool:
        return bool(self.adapters and digest in self.adapters.cache.device.residents)

    def submit(
        self,
        state: RequestState,
        engine_request: EngineRequest,
        claim: Claim | None = None,
        after_context: Callable[[Progress], None] | None = None,
    ) -> None:
        """The request may have started on another worker.

        It first fetches the blocks of the claim. `after_context` is told of its first token once
        the request has accepted it, while all its prompt's blocks are still cached.
        """
        first, attachment, num_public_tokens, media = engine_request
        if first.max_len > self.info.max_model_len:
            message = f"the worker's context limit is {self.info.max_model_len}"
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, message)
        if first.blocks.num_encoder_tokens > (most := self.info.model_config.encoder.max_tokens):
            raise OctavoError(
                grpc.StatusCode.UNAVAILABLE, f"the worker's encoder takes {most} tokens"
            )
        number, stats = next(_request_numbers), state.stats
        self._states[stats], self._engine_requests[stats] = state, (engine_request, claim)
        if after_context:
            self._after_context[stats] = after_context

        def start() -> None:
            try:
                if stats not in self._states:
                    return
                if state.has_started:
                    state.move_to(self._planner.queues)
                else:
                    state.start(first, self._planner.queues)
            except OctavoError as refusal:
                state.fail(refusal)

        def load(error: OctavoError | None) -> None:
            can_load = self.info.has_connector and self._settings.block_reuse
            if error:
                self._fail_request(stats, error)
            elif claim:
                self._traffic.pull(first, claim, start)
            elif can_load and first.num_scored is None and not state.has_started:
                self._traffic.load(first, start)
            else:
                start()

        def forget() -> None:
            if self._states.pop(stats, None):
                del self._engine_requests[stats]
                self._after_context.pop(stats, None)
                if claim:
                    claim.release()
                if attachment:
                    self._attachments.release(number)

        state.on_end = forget
        for sequence in state.sequences or [first]:
            sequence.blocks.num_public_blocks = num_public_tokens // self.info.tokens_per_block
            if sequence.options:
                sequence.options.request_number = number
                sequence.options.attachment_id = number if attachment else 0
        if attachment:
            attachment.attachment_id = number
            self._attachments.send(attachment, media.num_pixel_bytes if media else 0, load)
        else:
            load(None)

    def unpin(self, tenant: str, pin_id: int) -> bool:
        self._refresh()
        self._changed.set()
        return self.kv.pins.remove(tenant, pin_id)

    def reset_prefix_cache(self) -> None:
        self.kv.reset()
        self._changed.set()

    async def run(self, stream: StepStream) -> None:
        """Returns when it has drained, and raises when the worker is lost. Then call `evacuate`."""
        jobs = (
            self._send_steps(stream),
            self._read_results(stream),
            self._renew(),
            self._tick(),
            self._watch(),
        )
        tasks = [asyncio.create_task(job) for job in jobs]
        self._events.open(self._address, self._lease.fencing_token, self.kv)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stream.cancel()
            self._events.close(self._address)
            self._traffic.close()
            self._attachments.close()
            for task in tasks:
                # One that failed as the scheduler was stopping would log its traceback.
                _ = task.cancel() or task.cancelled() or task.exception()
            if self.adapters:
                self.adapters.close()
        done.pop().result()

    def evacuate(self) -> list[Displaced]:
        """Gives up its requests, oldest first."""
        # A worker that said it would leave was not killed by a request.
        is_abrupt = not self._has_given_notice
        busy = {
            s.stats for s in self._planner.queues.running if s.num_steps_in_flight and is_abrupt
        }
        states, self._states = self._states, {}
        for _, claim in self._engine_requests.values():
            if claim:
                claim.release()
        return [
            Displaced(it, self._engine_requests[stats][0], stats in busy)
            for stats, it in states.items()
        ]

    def status(self) -> executor_pb2.WorkerStatus:
        pools = self.kv.all_pools
        status = executor_pb2.WorkerStatus(
            is_live=True,
            is_draining=self.is_draining,
            num_requests=self.num_requests,
            max_batch_size=self.max_batch_size,
            device_name=self.info.device_name,
            num_running=len(self._planner.queues.running),
            num_waiting=len(self._planner.queues.waiting) + len(self._planner.queues.parked),
            num_blocks=sum(pool.num_blocks for pool in pools),
            num_free_blocks=sum(pool.num_free for pool in pools),
            num_cached_blocks=sum(pool.num_cached for pool in pools),
            tokens_per_block=self.info.tokens_per_block,
            kv_cache=kv_stats(self.kv, self._traffic),
            cross_kv_cache=cross_stats(self.kv),
            role=self.role,
            num_draft_tokens=self._planner.drafts.num_verified,
            num_accepted_draft_tokens=self._planner.drafts.num_accepted,
            num_held_blocks=self.kv.holds.num_blocks,
        )
        status.MergeFrom(self._counters)
        status.MergeFrom(self._traffic.pull_counters)
        if self._planner.num_steps_in_flight:
            status.seconds_without_progress = time.monotonic() - self._progress_time
        status.num_preemptions = self._planner.num_preemptions
        if self.adapters:
            status.adapter_cache.CopyFrom(self.adapters.cache.status())
            status.adapter_cache.page_elements = self.info.adapters.page_elements
        return status

    def _refresh(self) -> None:
        self.kv.refresh(time.monotonic())

    def _fail(self, sequence: Sequence, error: OctavoError) -> None:
        self._fail_request(sequence.stats, error)

    def _fail_request(self, stats: RequestStats, error: OctavoError) -> None:
        def fail() -> None:
            if state := self._states.get(stats):
                state.fail(error)

        if error.code == grpc.StatusCode.UNAVAILABLE:
            asyncio.get_running_loop().call_later(_LOSS_GRACE_SECONDS, fail)
        else:
            fail()

    async def _watch(self) -> None:
        limit = step_timeout(self.info, self._settings)
        while self._states or self.exports.num_readers or not self.is_draining:
            if self._planner.num_steps_in_flight and time.monotonic() > self._progress_time + limit:
                raise ConnectionError(f"it finished no step in step_timeout_seconds ({limit:g})")
            await asyncio.sleep(_WATCH_SECONDS if self.is_draining else min(limit / 4, 0.5))

    async def _send_steps(self, stream: StepStream) -> None:
        token = self._lease.fencing_token
        while True:
            self._changed.clear()
            self._refresh()
            step = self._planner.plan()
            if self.adapters:
                self.adapters.start_loads()
            released = self._attachments.take_released()
            if step:
                message = encode_step(step, token)
                if self._planner.num_steps_in_flight == 1:
                    self._progress_time = time.monotonic()
                for sequence in step.new_sequences:
                    timeline = self._states[sequence.stats].timeline
                    timeline.first_scheduled_time = timeline.first_scheduled_time or time.time()
            elif self._is_renewal_due or released or self.kv.transfers.has_pending:
                message = worker_pb2.StepRequest(fencing_token=token)
            else:
                self._events.flush(self._address)
                await self._changed.wait()
                continue
            self._is_renewal_due = False
            message.released_attachments.extend(released)
            self._traffic.add_transfers(message)
            try:
                await stream.write(message)
            except (asyncio.InvalidStateError, grpc.RpcError):
                # The stream has ended, and the reader gets the reason.
                await asyncio.Future()
            self._events.flush(self._address)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._settings.max_sequence_idle_seconds / IDLE_TICKS)
            self._planner.queues.tick()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._lease.ttl_seconds / _RENEWALS_PER_TTL)
            self._is_renewal_due = True
            self._changed.set()

    async def _read_results(self, stream: StepStream) -> None:
        async for message in stream:
            if message.HasField("leaves_in_seconds"):
                self.is_draining = self._has_given_notice = True
                continue
            # Woken before the clients' handlers, so that the next step goes out ahead of responses.
            self._changed.set()
            result, now = decode_result(message), time.time()
            self._progress_time = time.monotonic()
            described = list(self._states.values()) if self._stats.has_requests else []
            self._refresh()
            step, outputs = self._planner.reconcile(result)
            # Taken first: a request that ends with its first token is forgotten as it accepts it.
            contexts = self._take_finished_contexts(outputs) if self._after_context else ()
            for progress in outputs:
                if state := self._states.get(progress.sequence.stats):
                    state.accept(progress, step.number, now)
            for after_context, progress in contexts:
                after_context(progress)
            if message.HasField("memory"):
                self._counters.memory.CopyFrom(message.memory)
            if self._stats.is_on:
                self._stats.record(self._describe(step, result, now), step, described)
            counters, num_tokens = self._counters, sum(step.scheduled_tokens.values())
            counters.num_steps += 1
            counters.num_step_tokens += num_tokens
            counters.num_encoder_tokens += sum(step.encodings.values())
            counters.num_new_tokens += sum(len(progress.token_ids) for progress in outputs)
            counters.peak_step_tokens = max(counters.peak_step_tokens, num_tokens)
            counters.num_shared_tokens += sum(span.num_saved for span in step.shared_spans)
            counters.num_preemptions = self._planner.num_preemptions
            counters.busy_seconds += message.busy_seconds
        raise ConnectionError("the worker ended the step stream")

    def _take_finished_contexts(
        self, outputs: list[Progress]
    ) -> list[tuple[Callable[[Progress], None], Progress]]:
        return [
            (after_context, progress)
            for progress in outputs
            if progress.token_ids
            and (after_context := self._after_context.pop(progress.sequence.stats, None))
        ]

    def _describe(self, step: StepPlan, result: StepResult, now: float) -> stats_pb2.IterationStats:
        planner, num_accepted = self._planner, result.num_accepted_drafts
        return stats_pb2.IterationStats(
            time=now,
            worker=self._address,
            latency_ms=1000 * result.busy_seconds,
            num_active=len(planner.queues.running),
            max_num_active=self.info.max_batch_size,
            num_queued=len(planner.queues.waiting) + len(planner.queues.parked),
            num_context_rows=len(step.prefill_rows),
            num_context_tokens=sum(
                step.scheduled_tokens[sequence] for sequence in step.prefill_rows
            ),
            num_generation_rows=len(step.scheduled_tokens) - len(step.prefill_rows),
            num_new_tokens=len(result.token_ids),
            num_draft_tokens=sum(result.num_drafts),
            num_accepted_draft_tokens=num_accepted,
            tokens_per_step=len(result.token_ids) / max(len(result.token_ids) - num_accepted, 1),
            num_paused=planner.num_preemptions - self._counters.num_preemptions,
            is_static_batch=self._settings.capacity_policy == "static-batch",
            kv_cache=kv_stats(self.kv, self._traffic),
            cross_kv_cache=cross_stats(self.kv),
            memory=self._counters.memory,
        )
