"""The Worker RPCs of the host pool and the connector."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import grpc

from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.lease import HeldLease, Leases
from octavo_api.errors import OctavoError
from octavo_api.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    from gpu_worker.kv.mover import Mover
    from gpu_worker.kv.stored_blocks import Jobs, StoredBlocks
    from gpu_worker.startup.replica import Replica

Context = grpc.aio.ServicerContext[Any, Any]


class KvRpcs:
    """Part of the servicer."""

    replica: "Replica | None"
    _device: DeviceThread
    _leases: Leases

    async def WaitForTransfer(
        self, request: pb.WaitForTransferRequest, context: Context
    ) -> pb.WaitForTransferResponse:
        try:
            transfers = self._leases.require(request.fencing_token).transfers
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
