"""The RPCs of octavo_api.v1.Worker."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from gpu_worker.batch.errors import BadStepError
from gpu_worker.service.block_stream import BlockFiller, Scatterer, chunks, gathered_chunks
from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.direct_pulls import DirectPulls
from gpu_worker.service.lease import TTL_SECONDS, HeldLease, LeaseHeldError, Leases
from gpu_worker.service.spans import SequenceSpans
from octavo_api.adapter_format import AdapterFormatError
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.runtime.process import wait_until
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1 import worker_pb2_grpc
from octavo_api.wire.columns import unpack_ints
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH

if TYPE_CHECKING:
    from gpu_worker.distributed.followers import Followers
    from gpu_worker.kv.mover import Mover
    from gpu_worker.kv.stored_blocks import Jobs, StoredBlocks
    from gpu_worker.lora.caches import AdapterCaches
    from gpu_worker.startup.replica import Replica

Context = grpc.aio.ServicerContext[Any, Any]
# The step stream's queue holds results to wait for, notices, the error that ends the stream, or
# None at its normal end.
_Pending = asyncio.Future[pb.StepResponse] | pb.StepResponse | OctavoError | None

_FILE_CHUNK_BYTES = 1 << 20
_FENCED = "fencing_token is not that of the current lease, or the lease has a stream already"

logger = logging.getLogger(__name__)


class WorkerServicer:
    """Serves the lease and steps, adapter loads, KV offloading, and transfers between workers."""

    def __init__(self, device: DeviceThread, credentials: Credentials | None = None) -> None:
        """`credentials` are for calls to other workers."""
        self.replica: Replica | None = None
        self._device = device
        self._credentials = credentials or Credentials()
        self._leases = Leases()
        self._leaving: asyncio.Future[float] = asyncio.Future()

    async def drain(self, seconds: float) -> None:
        """Announce that the worker is leaving, and wait for the scheduler to end its stream."""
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
        # The reset runs after every step of the previous lease, which can send no more.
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
        # This is queued before the answer is sent, and so before any step that can use it.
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
                if replica.mover and replica.mover.growth:
                    response.num_host_blocks.extend(replica.mover.growth.sizes())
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
        ending, growth = None, replica.mover and replica.mover.growth
        try:
            while step is not None:
                if self._leases.current is not lease or step.fencing_token != lease.fencing_token:
                    raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, _FENCED)
                lease.renew()
                spans.note_request(step)
                for transfer in step.transfers:
                    self._start_transfer(lease, transfer)
                if growth and step.wanted_host_blocks:
                    growth.request(step.wanted_host_blocks)
                awaited = lease.transfers.unfinished(step.after_transfer)
                if step.slots:
                    # Relaying here, and not on the launch thread, lets earlier stages run ahead.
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

    async def PutAdapter(
        self, pieces: AsyncIterator[pb.PutAdapterRequest], context: Context
    ) -> pb.PutAdapterResponse:
        pieces = aiter(pieces)
        first = await anext(pieces, pb.PutAdapterRequest())
        caches = await self._adapter_caches(first.fencing_token, context)
        if not 0 < first.num_bytes <= caches.max_file_bytes:
            problem = f"num_bytes must be from 1 to {caches.max_file_bytes}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        data, size = np.empty(first.num_bytes, np.uint8), 0
        piece: pb.PutAdapterRequest | None = first
        while piece is not None and size + len(chunk := piece.data) <= len(data):
            # NumPy lets the launch thread run during the copy.
            data[size : size + len(chunk)] = np.frombuffer(chunk, np.uint8)
            size += len(chunk)
            piece = await anext(pieces, None)
        if piece is not None or size != len(data):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "data does not match num_bytes")
        # The lease may have changed hands while the data came.
        await self._adapter_caches(first.fencing_token, context)
        job = caches.put(read_pages(first.host_pages), data.data)
        if self.replica and self.replica.followers:
            job = self.replica.followers.put_adapter(first.host_pages, data, job)
        await _finish_load(job, context)
        return pb.PutAdapterResponse()

    async def EnsureAdapter(
        self, request: pb.EnsureAdapterRequest, context: Context
    ) -> pb.EnsureAdapterResponse:
        caches = await self._adapter_caches(request.fencing_token, context)
        pages = read_pages(request.host_pages), read_pages(request.device_pages)
        try:
            transfers = self._leases.require(request.fencing_token).transfers
            await transfers.wait_for(request.after_transfer)
        except OctavoError as error:
            await error.abort(context)
        job = caches.ensure(*pages, request.slot)
        if self.replica and self.replica.followers:
            job = self.replica.followers.ensure_adapter(request, job)
        await _finish_load(job, context)
        return pb.EnsureAdapterResponse()

    async def _adapter_caches(self, fencing_token: int, context: Context) -> "AdapterCaches":
        try:
            self._leases.require(fencing_token)
        except OctavoError as error:
            await error.abort(context)
        if self.replica is None or self.replica.adapters is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "adapters are off")
        return self.replica.adapters

    async def WaitForTransfer(
        self, request: pb.WaitForTransferRequest, context: Context
    ) -> pb.WaitForTransferResponse:
        try:
            transfers = self._leases.require(request.fencing_token).transfers
            if request.number:
                self._mover("number")
            if request.number < 0:
                raise OctavoError.invalid("number", "must not be negative")
            await transfers.wait_for(request.number)
        except OctavoError as error:
            await error.abort(context)
        return pb.WaitForTransferResponse(onboard_seconds=transfers.onboard_seconds)

    async def FindBlocks(
        self, request: pb.StoredBlocksRequest, context: Context
    ) -> pb.StoredBlocksResponse:
        return await self._use_connector(request, context, lambda stored: stored.find(request))

    async def LoadBlocks(
        self, request: pb.StoredBlocksRequest, context: Context
    ) -> pb.StoredBlocksResponse:
        return await self._use_connector(request, context, lambda stored: stored.load(request))

    async def SaveBlocks(
        self, request: pb.StoredBlocksRequest, context: Context
    ) -> pb.StoredBlocksResponse:
        return await self._use_connector(request, context, lambda stored: stored.save(request))

    async def _use_connector(
        self,
        request: pb.StoredBlocksRequest,
        context: Context,
        start: "Callable[[StoredBlocks], Jobs]",
    ) -> pb.StoredBlocksResponse:
        try:
            transfers = self._leases.require(request.fencing_token).transfers
            if self.replica is None or self.replica.stored_blocks is None:
                raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, "there is no KV connector")
            if request.after_transfer < 0:
                raise OctavoError.invalid("after_transfer", "must not be negative")
            await transfers.wait_for(request.after_transfer)
            # Nothing is awaited in between, so the next lease's reset sees these jobs.
            jobs = start(self.replica.stored_blocks)
        except OctavoError as error:
            await error.abort(context)
        outcomes = await asyncio.gather(*map(asyncio.wrap_future, jobs))
        return pb.StoredBlocksResponse(succeeded=[each for some in outcomes for each in some])

    def _start_transfer(self, lease: HeldLease, transfer: pb.Transfer) -> None:
        mover = self._mover("transfers")
        if transfer.number != (expected := lease.transfers.num_started + 1):
            raise OctavoError.invalid("transfers", f"the next number is {expected}")
        job = mover.start(transfer)
        if self.replica and self.replica.followers:
            job = self.replica.followers.transfer(transfer, job)
        self._device.report_failure_of(job)
        lease.transfers.add(job, transfer.is_offload)

    def _mover(self, field: str) -> "Mover":
        if self.replica is None or self.replica.mover is None:
            raise OctavoError.invalid(field, "the worker has no host pool")
        return self.replica.mover

    async def ReadBlocks(self, request: pb.ReadBlocksRequest, context: Context) -> None:
        """Send host blocks to another worker.

        A new lease gives host blocks other contents. So both this and `PullBlocks` check the lease
        at every chunk, and await nothing between that check and the copy.
        """
        try:
            count = len(request.host_block_ids) // 4
            block_ids = await self._host_block_ids(request, request.group, count)
            async for chunk in self._chunks(request.group, block_ids):
                self._leases.require(request.fencing_token)
                await context.write(pb.ReadBlocksResponse(data=chunk))
        except OctavoError as error:
            await error.abort(context)

    async def PullBlocks(
        self, request: pb.PullBlocksRequest, context: Context
    ) -> pb.PullBlocksResponse:
        await self._ready(context)
        try:
            if request.block_ids:
                started = time.perf_counter()
                num_blocks = await self._direct_pulls.pull(request)
            else:
                group, count = request.source.group, len(request.source.host_block_ids) // 4
                filler = self._filler(group, await self._host_block_ids(request, group, count))
                started = time.perf_counter()
                num_blocks = await self._pull(request, filler)
        except OctavoError as error:
            await error.abort(context)
        return pb.PullBlocksResponse(num_blocks=num_blocks, seconds=time.perf_counter() - started)

    async def SharePools(self, request: pb.SharePoolsRequest, context: Context) -> None:
        pools = pb.SharePoolsResponse(fencing_token=request.fencing_token)
        pools.MergeFrom((await self._ready(context)).direct_reader.shared)
        try:
            lease = self._leases.require(request.fencing_token)
        except OctavoError as error:
            await error.abort(context)
        await context.write(pools)
        await lease.transfers.wait_until_closed()

    @cached_property
    def _direct_pulls(self) -> DirectPulls:
        assert self.replica
        return DirectPulls(self.replica, self._leases, self._credentials)

    async def _chunks(self, group: int, block_ids: list[int]) -> AsyncIterator[bytes]:
        if self.replica and self.replica.whole_blocks:
            async for chunk in gathered_chunks(self.replica.whole_blocks, group, block_ids):
                yield chunk
        else:
            for chunk in chunks(map(self._mover("group").pools[group].block, block_ids)):
                yield chunk

    def _filler(self, group: int, block_ids: list[int]) -> BlockFiller | Scatterer:
        if self.replica and self.replica.whole_blocks:
            return Scatterer(self.replica.whole_blocks, group, block_ids)
        return BlockFiller(map(self._mover("group").pools[group].block, block_ids))

    async def _pull(self, request: pb.PullBlocksRequest, filler: BlockFiller | Scatterer) -> int:
        address = request.source_address
        # Each pull has its own connection, so that none is kept to a worker that has left.
        async with open_async_channel(address, self._credentials, OWN_CONNECTION) as channel:
            stub = worker_pb2_grpc.WorkerStub(channel)
            call = stub.ReadBlocks(request.source, timeout=request.timeout_seconds)
            try:
                async for message in call:
                    self._leases.require(request.fencing_token)
                    await filler.write(message.data)
            except grpc.RpcError as error:
                logger.warning("warning: cannot fetch KV from %s: %s", address, error.details())
            except ValueError as error:
                logger.warning("warning: cannot use the KV of %s: %s", address, error)
                return 0
            finally:
                call.cancel()
        return filler.num_full

    async def _host_block_ids(
        self, request: pb.ReadBlocksRequest | pb.PullBlocksRequest, group: int, count: int
    ) -> list[int]:
        """Check the request's block ids, and return them once no transfer touches the blocks."""
        transfers = self._leases.require(request.fencing_token).transfers
        ids = self._mover("host_block_ids").host_block_ids(group, request.host_block_ids, count)
        if request.after_transfer < 0:
            raise OctavoError.invalid("after_transfer", "must not be negative")
        await transfers.wait_for(request.after_transfer)
        return ids

    async def _ready(self, context: Context) -> "Replica":
        if self.replica is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is loading its model")
        return self.replica


def read_pages(column: bytes) -> list[int]:
    pages: list[int] = unpack_ints(column).tolist() if len(column) % 4 == 0 else []
    return pages


async def _finish_load(job: Future[None], context: Context) -> None:
    """Wait for an adapter load. One that fails, even for want of memory, fails only its call."""
    try:
        await asyncio.wrap_future(job)
    except AdapterFormatError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except Exception as error:
        await context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"[:400])
