"""The RPCs of octavo_api.v1.Worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError

from gpu_worker.batch.errors import BadStepError
from gpu_worker.service.adapter_rpcs import AdapterRpcs
from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.lease import TTL_SECONDS, HeldLease, LeaseHeldError, Leases
from gpu_worker.service.peer_rpcs import PeerRpcs
from gpu_worker.service.spans import SequenceSpans
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.process import wait_until
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH

if TYPE_CHECKING:
    from gpu_worker.distributed.followers import Followers
    from gpu_worker.startup.replica import Replica

Context = grpc.aio.ServicerContext[Any, Any]
# A result to wait for, a notice, the reason that the stream must end, or None at its normal end.
_Pending = asyncio.Future[pb.StepResponse] | pb.StepResponse | OctavoError | None

_FILE_CHUNK_BYTES = 1 << 20
_FENCED = "fencing_token is not that of the current lease, or the lease has a stream already"

logger = logging.getLogger(__name__)


class WorkerServicer(AdapterRpcs, PeerRpcs):
    def __init__(self, device: DeviceThread, credentials: Credentials | None = None) -> None:
        """`credentials` are for calls to other workers."""
        self.replica: Replica | None = None
        self._device = device
        self._credentials = credentials or Credentials()
        self._leases = Leases()
        self._leaving: asyncio.Future[float] = asyncio.Future()

    async def drain(self, seconds: float) -> None:
        """The scheduler ends the stream once it has no more requests here."""
        self._leaving.set_result(seconds)
        await wait_until(
            lambda: not (self._leases.current and self._leases.current.has_stream), seconds
        )

    async def GetInfo(self, request: pb.GetInfoRequest, context: Context) -> pb.GetInfoResponse:
        return (await self._ready(context)).info

    async def ReadTokenizer(
        self, request: pb.ReadTokenizerRequest, context: Context
    ) -> AsyncIterator[pb.ReadTokenizerResponse]:
        for path in (await self._ready(context)).tokenizer_paths:
            data = await asyncio.to_thread(path.read_bytes)
            for start in range(0, len(data) or 1, _FILE_CHUNK_BYTES):
                chunk = data[start : start + _FILE_CHUNK_BYTES]
                yield pb.ReadTokenizerResponse(name=path.name, data=chunk)

    async def Lease(self, request: pb.LeaseRequest, context: Context) -> pb.LeaseResponse:
        replica = await self._ready(context)
        if not 0 < request.num_valid_token_ids <= replica.info.vocab_size:
            problem = f"num_valid_token_ids must be from 1 to {replica.info.vocab_size}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        if self._leaving.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is shutting down")
        try:
            lease = self._leases.grant(request.holder[:200])
        except LeaseHeldError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        if replica.followers:
            replica.followers.reset(request)
        # This runs after every step of the lease before, and no later one of those is let in.
        reset = partial(replica.reset, request.num_valid_token_ids)
        await self._device.call_within(reset, request.step_timeout_seconds)
        lease.renew()
        logger.info("leased to %s", lease.holder)
        return pb.LeaseResponse(fencing_token=lease.fencing_token, ttl_seconds=TTL_SECONDS)

    async def Attach(self, request: pb.AttachRequest, context: Context) -> pb.AttachResponse:
        replica = await self._ready(context)
        try:
            self._leases.require(request.fencing_token)
            attachment = await replica.attachments.read(request)
            self._leases.require(request.fencing_token)
            if replica.followers:
                await asyncio.gather(*map(asyncio.wrap_future, replica.followers.attach(request)))
                self._leases.require(request.fencing_token)
        except OctavoError as error:
            await error.abort(context)
        # Queued ahead of every step that can know of it.
        self._device.call(partial(replica.runner.attach, request.attachment_id, attachment))
        return pb.AttachResponse()

    async def Step(self, steps: AsyncIterator[pb.StepRequest], context: Context) -> None:
        replica = await self._ready(context)
        steps = aiter(steps)
        first = await anext(steps, None)
        if first is None:
            return
        lease = self._leases.current
        if lease is None or lease.has_stream or lease.fencing_token != first.fencing_token:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, _FENCED)
        lease.has_stream = True
        pending: asyncio.Queue[_Pending] = asyncio.Queue(MAX_PIPELINE_DEPTH)
        spans = SequenceSpans()
        reader = asyncio.create_task(self._read_steps(replica, lease, first, steps, pending, spans))
        announcer = asyncio.create_task(self._announce_leaving(pending))
        try:
            while (item := await pending.get()) is not None:
                if isinstance(item, pb.StepResponse):
                    await context.write(item)
                    continue
                if isinstance(item, OctavoError):
                    await item.abort(context)
                response = await item
                if replica.followers and self._leases.current is lease:
                    self._relay_result(replica, replica.followers, response)
                await context.write(response)
                spans.note_response(response)
        except BadStepError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"bad step: {error}")
        finally:
            reader.cancel()
            announcer.cancel()
            spans.close()
            self._leases.release(lease)

    def _relay_result(
        self, replica: "Replica", followers: "Followers", result: pb.StepResponse
    ) -> None:
        """Queue the result for every rank at once, so that all apply it between the same steps."""
        if followers.needs(result):
            followers.result(result)
            self._device.call(partial(replica.runner.take_result, result))

    async def _announce_leaving(self, pending: asyncio.Queue[_Pending]) -> None:
        await pending.put(pb.StepResponse(leaves_in_seconds=await asyncio.shield(self._leaving)))

    async def _read_steps(
        self,
        replica: "Replica",
        lease: HeldLease,
        step: pb.StepRequest | None,
        steps: AsyncIterator[pb.StepRequest],
        pending: asyncio.Queue[_Pending],
        spans: SequenceSpans,
    ) -> None:
        ending = None
        try:
            while step is not None:
                if self._leases.current is not lease or step.fencing_token != lease.fencing_token:
                    raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, _FENCED)
                lease.renew()
                spans.note_request(step)
                for transfer in step.transfers:
                    self._start_transfer(lease, transfer)
                awaited = lease.transfers.unfinished(step.after_transfer)
                if step.slots:
                    # From here and not from the launch thread, so that earlier stages run ahead.
                    if replica.followers:
                        replica.followers.step(step)
                    await pending.put(self._device.run_step(replica, step, awaited))
                elif step.new_sequences or step.block_appends or step.num_tokens:
                    raise OctavoError.invalid("slots", "only a renewal may have no rows")
                if released := list(step.released_attachments):
                    replica.attachments.release(step.fencing_token, released)
                    if replica.followers:
                        replica.followers.release(step.fencing_token, released)
                    self._device.call(partial(replica.runner.release, released))
                step = await anext(steps, None)
        except OctavoError as error:
            ending = error
        except DecodeError as error:
            ending = OctavoError(grpc.StatusCode.INVALID_ARGUMENT, f"bad step: {error}")
        await pending.put(ending)

    async def _ready(self, context: Context) -> "Replica":
        if self.replica is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is loading its model")
        return self.replica
