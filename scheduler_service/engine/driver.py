"""Connects an engine core to its worker: the step stream, the calls beside it, and the timers."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import grpc

from octavo_api.errors import OctavoError
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import adapter_pb2, executor_pb2, request_pb2, worker_pb2
from octavo_api.v1.response_pb2 import FINISH_REASON_LENGTH
from scheduler_service.adapter import Adapter
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.batching.queues import IDLE_TICKS
from scheduler_service.batching.sequence import RequestStats
from scheduler_service.batching.step import Progress
from scheduler_service.engine.adapter_loader import AdapterLoader
from scheduler_service.engine.attachments import Attachments
from scheduler_service.engine.block_traffic import BlockTraffic
from scheduler_service.engine.connection import WorkerStubs
from scheduler_service.engine.core import AfterPrefill, EngineCore
from scheduler_service.engine.device_defaults import step_timeout
from scheduler_service.engine.exports import Claim, Exports
from scheduler_service.engine.interface import ChooseSuccessor, Displaced, Engine
from scheduler_service.engine.stats import StatsLog, iteration_stats, worker_status
from scheduler_service.events.feed import EventSink
from scheduler_service.output.request_state import RequestState

StepStream = grpc.aio.StreamStreamCall[worker_pb2.StepRequest, worker_pb2.StepResponse]

_RENEWALS_PER_TTL = 4
_DRAIN_POLL_SECONDS = 0.05
# A call beside the step stream can fail a moment before that stream shows that the worker is lost.
_LOSS_GRACE_SECONDS = 1.0


class _Submission(NamedTuple):
    state: RequestState
    engine_request: EngineRequest
    claim: Claim | None
    number: int


class EngineDriver(Engine):
    """Does the I/O of one `EngineCore`, for the length of one lease on its worker."""

    exports: Exports

    def __init__(
        self,
        address: str,
        info: worker_pb2.GetInfoResponse,
        lease: worker_pb2.LeaseResponse,
        settings: SchedulerSettings,
        stubs: WorkerStubs,
        stats: StatsLog,
        events: EventSink,
    ) -> None:
        super().__init__(address, info)
        self._stubs = stubs
        self._lease = lease
        self._settings = settings
        self._stats = stats
        self._events = events
        self._submissions: dict[RequestStats, _Submission] = {}
        self._is_renewal_due = True
        self._has_given_notice = False
        self._changed = asyncio.Event()

        token, wake, bulk_stub = lease.fencing_token, self._changed.set, stubs.bulk
        self.adapters = None
        if info.HasField("adapters"):
            self.adapters = AdapterLoader(
                bulk_stub, info.adapters, token, wake, lambda it, error: self._fail(it.stats, error)
            )
        adapter_cache = self.adapters.cache if self.adapters else None
        self._core = core = EngineCore(info, settings, token, time, adapter_cache)
        core.planner.queues.on_change = wake
        self._attachments = Attachments(bulk_stub, token, settings.max_compile_seconds, wake)
        self._traffic = BlockTraffic(bulk_stub, token, core.planner, info.kv_transport)
        self.exports = Exports(
            address, token, info.kv_transport, core.kv, settings.context_hold_seconds, wake
        )

    @property
    def num_requests(self) -> int:
        return len(self._submissions)

    def cached_tokens(self, hashes: list[bytes]) -> int:
        return self._core.kv.num_cached_tokens(hashes)

    @property
    def device_adapters(self) -> Collection[str]:
        return self.adapters.cache.device.residents if self.adapters else ()

    def submit(
        self,
        state: RequestState,
        engine_request: EngineRequest,
        claim: Claim | None = None,
        choose_successor: ChooseSuccessor | None = None,
    ) -> None:
        engine_request.check_fits(self.info)
        after_prefill: AfterPrefill | None = None
        if state.request.request_type == request_pb2.REQUEST_TYPE_CONTEXT_ONLY:
            after_prefill = partial(self._hold_for_client, state)
        elif choose_successor:
            after_prefill = partial(self._hand_over, state, engine_request, choose_successor)
        first, attachment, num_public_tokens, _ = engine_request
        number = self._core.add_request(
            state.run_locally(first), num_public_tokens, attachment is not None, after_prefill
        )
        submission = _Submission(state, engine_request, claim, number)
        self._submissions[state.stats] = submission
        state.on_end = partial(self._remove, state.stats)
        self._upload_attachment(submission, then=partial(self._load_kv_and_start, submission))

    def prefetch(self, adapter: Adapter) -> None:
        if self.adapters:
            self.adapters.prefetch(adapter)

    async def residency(self, digests: list[str]) -> dict[str, adapter_pb2.AdapterResidency]:
        if not self.adapters:
            return {}
        find = self.adapters.cache.residency
        return {digest: it for digest in digests if (it := find(digest)) is not None}

    async def reset_device_adapters(self) -> int:
        return self.adapters.reset_device() if self.adapters else 0

    async def unpin(self, tenant: str, pin_id: int) -> bool:
        self._changed.set()
        return self._core.unpin(tenant, pin_id)

    async def reset_prefix_cache(self) -> None:
        self._core.kv.reset()
        self._core.planner.drafts.suffixes.forget_outputs()
        self._changed.set()

    def status(self) -> executor_pb2.WorkerStatus:
        adapter_cache = self.adapters.cache if self.adapters else None
        status = worker_status(self._core, self._traffic, adapter_cache)
        status.is_draining, status.role = self.is_draining, self.role
        return status

    async def run(self) -> None:
        stream = self._stubs.steps.Step()
        jobs = (
            self._send_steps(stream),
            self._read_results(stream),
            self._renew_lease(),
            self._count_idle_time(),
            self._watch_progress(),
        )
        tasks = [asyncio.create_task(job) for job in jobs]
        self._events.open(self.address, self._lease.fencing_token, self._core.kv)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stream.cancel()
            self._events.close(self.address)
            self._traffic.close()
            self._attachments.close()
            for task in tasks:
                # Reading a failed task's exception keeps asyncio from logging its traceback.
                _ = task.cancel() or task.cancelled() or task.exception()
            if self.adapters:
                self.adapters.close()
        done.pop().result()

    def evacuate(self) -> list[Displaced]:
        # A worker that said that it would leave was not killed by a request.
        suspects = set() if self._has_given_notice else self._core.requests_in_flight()
        displaced = [
            Displaced(it.state, it.engine_request, stats in suspects)
            for stats, it in self._submissions.items()
        ]
        for stats in list(self._submissions):
            self._forget(stats)
        return displaced

    def _hand_over(
        self,
        state: RequestState,
        engine_request: EngineRequest,
        choose_successor: ChooseSuccessor,
        progress: Progress,
    ) -> None:
        """Moves a request to a decode worker. If none can take it, it goes on where it is."""
        if not state.has_ended and (successor := choose_successor()):
            claim = self.exports.hold(progress.sequence, is_brief=True)
            state.local.leave()
            successor.submit(state, engine_request, claim)

    def _hold_for_client(self, state: RequestState, progress: Progress) -> None:
        """Holds a prefill-only request's blocks, and adds their id to the response not yet sent."""
        if state.error:
            return
        params = request_pb2.ContextPhaseParams(
            first_token_id=progress.token_ids[0], first_logprob=progress.logprobs[0]
        )
        if adapter := progress.sequence.adapter:
            params.adapter_digest = adapter.digest
        # After any other ending, there is nothing left to generate.
        if state.finish_reason == FINISH_REASON_LENGTH:
            params.hold_id = self.exports.hold(progress.sequence).hold_id
        state.local.context_phase_params = params

    def _upload_attachment(self, submission: _Submission, then: Callable[[], None]) -> None:
        _, attachment, _, media = submission.engine_request
        if attachment is None:
            return then()

        def on_done(error: OctavoError | None) -> None:
            return self._fail(submission.state.stats, error) if error else then()

        attachment.attachment_id = submission.number
        return self._attachments.send(attachment, media.num_pixel_bytes if media else 0, on_done)

    def _load_kv_and_start(self, submission: _Submission) -> None:
        """Fetches any KV blocks that a prefill worker or the connector has for the prompt."""
        state, first = submission.state, submission.engine_request.first
        start = partial(self._core.start_request, state.stats)
        has_connector = self.info.has_connector and self._settings.block_reuse
        if submission.claim:
            self._traffic.pull(first, submission.claim, start)
        elif has_connector and first.num_scored is None and not state.has_started:
            self._traffic.load(first, start)
        else:
            start()

    def _remove(self, stats: RequestStats) -> None:
        # An evacuated request still calls this when it ends, unless another engine has taken it.
        if submission := self._submissions.get(stats):
            self._forget(stats)
            if submission.engine_request.attachment is not None:
                self._attachments.release(submission.number)

    def _forget(self, stats: RequestStats) -> None:
        self._core.remove_request(stats)
        if claim := self._submissions.pop(stats).claim:
            claim.release()

    def _fail(self, stats: RequestStats, error: OctavoError) -> None:
        def fail() -> None:
            if submission := self._submissions.get(stats):
                submission.state.fail(error)

        if error.code == grpc.StatusCode.UNAVAILABLE:
            asyncio.get_running_loop().call_later(_LOSS_GRACE_SECONDS, fail)
        else:
            fail()

    async def _send_steps(self, stream: StepStream) -> None:
        while True:
            self._changed.clear()
            message = self._next_message()
            if message is not None:
                try:
                    await stream.write(message)
                except (asyncio.InvalidStateError, grpc.RpcError):
                    # The stream has ended, and `_read_results` raises the reason.
                    await asyncio.Future()
            self._events.flush(self.address)
            if message is None:
                await self._changed.wait()

    def _next_message(self) -> worker_pb2.StepRequest | None:
        """Returns a step, or a message without rows if only a renewal, release or copy is due."""
        step = self._core.next_step()
        if self.adapters:
            self.adapters.start_loads()
        released = self._attachments.take_released()
        if step:
            message = step.message
        elif self._is_renewal_due or released or self._core.kv.transfers.has_pending:
            message = worker_pb2.StepRequest(fencing_token=self._lease.fencing_token)
        else:
            return None
        self._is_renewal_due = False
        message.released_attachments.extend(released)
        self._traffic.add_transfers(message)
        return message

    async def _read_results(self, stream: StepStream) -> None:
        core, stats = self._core, self._stats
        async for message in stream:
            if message.HasField("leaves_in_seconds"):
                self.is_draining = self._has_given_notice = True
                continue
            # The sender wakes before the clients' handlers, so the next step precedes responses.
            self._changed.set()
            # Requests that end in this step must be in its statistics too.
            states = [it.state for it in self._submissions.values()] if stats.has_requests else []
            step = core.finish_step(message)
            if stats.is_on:
                entry = iteration_stats(core, self._traffic, step, self._settings)
                entry.worker = self.address
                stats.record(entry, step.plan, states)
        raise ConnectionError("the worker ended the step stream")

    async def _renew_lease(self) -> None:
        while True:
            await asyncio.sleep(self._lease.ttl_seconds / _RENEWALS_PER_TTL)
            self._is_renewal_due = True
            self._changed.set()

    async def _count_idle_time(self) -> None:
        while True:
            await asyncio.sleep(self._settings.max_sequence_idle_seconds / IDLE_TICKS)
            self._core.planner.queues.tick()

    async def _watch_progress(self) -> None:
        """Returns once the engine has drained, and raises if the worker stops finishing steps."""
        limit = step_timeout(self.info, self._settings)
        while self._submissions or self.exports.num_readers or not self.is_draining:
            if self._core.seconds_without_progress > limit:
                raise ConnectionError(f"it finished no step in step_timeout_seconds ({limit:g})")
            await asyncio.sleep(_DRAIN_POLL_SECONDS if self.is_draining else min(limit / 4, 0.5))
