"""Drives one worker for the length of one lease."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import grpc

from octavo_api.block_hash import root_hash
from octavo_api.errors import OctavoError
from octavo_api.settings import SchedulerSettings
from octavo_api.v1 import executor_pb2, worker_pb2
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import Sequence
from scheduler_service.fleet.adapter_loader import AdapterLoader
from scheduler_service.fleet.step_codec import decode_result, encode_step
from scheduler_service.kv.manager import KvManager
from scheduler_service.requests.generation import Generation

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

StepStream = grpc.aio.StreamStreamCall[worker_pb2.StepRequest, worker_pb2.StepResponse]

_RENEWALS_PER_TTL = 4
_GPU_STEP_TARGET_MS = 40


class Engine:
    def __init__(
        self,
        info: worker_pb2.GetInfoResponse,
        lease: worker_pb2.LeaseResponse,
        settings: SchedulerSettings,
        bulk_stub: "WorkerAsyncStub",
    ) -> None:
        self.info = info
        self._lease = lease
        kv = KvManager(
            root_hash(info.model_digest, info.dtype, info.tokens_per_block),
            info.tokens_per_block,
            [group.num_blocks for group in info.cache_groups],
        )
        target_ms = settings.step_target_ms
        if target_ms is None:
            target_ms = 0 if info.device_name == "CPU" else _GPU_STEP_TARGET_MS
        limits = PlannerLimits(
            info.max_batch_size,
            info.max_batch_tokens,
            settings.pipeline_depth,
            target_ms / 1000,
            info.min_shared_tokens,
        )
        self._generations: dict[Sequence, Generation] = {}
        self._changed = asyncio.Event()
        self.adapters = None
        if info.HasField("adapters"):
            self.adapters = AdapterLoader(
                bulk_stub, info.adapters, lease.fencing_token, self._changed.set, self._fail
            )
        gate = self.adapters.cache if self.adapters else None
        self._planner = Planner(kv, limits, POLICIES[settings.capacity_policy], gate)
        self._is_renewal_due = True
        self._counters = executor_pb2.WorkerStatus()

    @property
    def num_sequences(self) -> int:
        return len(self._generations)

    def submit(self, generation: Generation, sequence: Sequence) -> None:
        self._planner.add(sequence)
        self._generations[sequence] = generation
        generation.on_end = partial(self._remove, sequence)
        self._changed.set()

    async def run(self, stream: StepStream) -> NoReturn:
        """Raises when the stream breaks. The caller then fails what is left."""
        tasks = [
            asyncio.create_task(job)
            for job in (self._send_steps(stream), self._read_results(stream), self._pace_renewals())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stream.cancel()
            for task in tasks:
                task.cancel()
            if self.adapters:
                self.adapters.close()
        raise done.pop().exception() or ConnectionError("the worker ended the step stream")

    def fail_all(self, error: OctavoError) -> None:
        for generation in list(self._generations.values()):
            generation.fail(error)

    def status(self) -> executor_pb2.WorkerStatus:
        pools = self._planner.kv.pools
        status = executor_pb2.WorkerStatus(
            is_live=True,
            device_name=self.info.device_name,
            num_running=len(self._planner.running),
            num_waiting=len(self._planner.waiting),
            num_blocks=sum(pool.num_blocks for pool in pools),
            num_free_blocks=sum(pool.num_free for pool in pools),
            num_cached_blocks=sum(pool.num_cached for pool in pools),
            tokens_per_block=self.info.tokens_per_block,
            num_preemptions=self._planner.num_preemptions,
        )
        status.MergeFrom(self._counters)
        if self.adapters:
            status.adapter_cache.CopyFrom(self.adapters.cache.status())
            status.adapter_cache.page_elements = self.info.adapters.page_elements
        return status

    def _fail(self, sequence: Sequence, error: OctavoError) -> None:
        self._generations[sequence].fail(error)

    def _remove(self, sequence: Sequence) -> None:
        del self._generations[sequence]
        self._planner.remove(sequence)
        self._changed.set()

    async def _send_steps(self, stream: StepStream) -> None:
        token = self._lease.fencing_token
        while True:
            self._changed.clear()
            step = self._planner.plan()
            if self.adapters:
                self.adapters.start_loads()
            if step:
                message = encode_step(step, token)
            elif self._is_renewal_due:
                message = worker_pb2.StepRequest(fencing_token=token)
            else:
                await self._changed.wait()
                continue
            self._is_renewal_due = False
            try:
                await stream.write(message)
            except (asyncio.InvalidStateError, grpc.RpcError):
                # The stream has ended, and the reader gets the reason.
                await asyncio.Future()

    async def _pace_renewals(self) -> None:
        while True:
            await asyncio.sleep(self._lease.ttl_seconds / _RENEWALS_PER_TTL)
            self._is_renewal_due = True
            self._changed.set()

    async def _read_results(self, stream: StepStream) -> None:
        async for message in stream:
            # Woken before the clients' handlers, so that the next step goes out ahead of responses.
            self._changed.set()
            step, news = self._planner.reconcile(decode_result(message))
            for sequence, token_ids, logprobs, has_failed in news:
                if has_failed:
                    problem = f"the model's logits for this request overflowed {self.info.dtype}"
                    error = OctavoError(grpc.StatusCode.INTERNAL, f"{problem} or were NaN")
                    self._fail(sequence, error)
                else:
                    self._generations[sequence].accept(token_ids, logprobs)
            counters, num_tokens = self._counters, sum(step.grants.values())
            counters.num_steps += 1
            counters.num_step_tokens += num_tokens
            counters.peak_step_tokens = max(counters.peak_step_tokens, num_tokens)
            counters.num_shared_tokens += sum(span.num_saved for span in step.shared_spans)
            counters.busy_seconds += message.busy_seconds
