"""Arranges, over gRPC, for this worker's ranks to read other workers' device pools."""

import asyncio
import logging
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import grpc

from gpu_worker.kv.ids import pool_of, read_ids
from gpu_worker.service.lease import Leases
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1 import worker_pb2_grpc

if TYPE_CHECKING:
    from gpu_worker.startup.replica import Replica

logger = logging.getLogger(__name__)


class _Source(NamedTuple):
    stub: "worker_pb2_grpc.WorkerAsyncStub"
    pools: pb.SharePoolsResponse


class DirectPulls:
    """Stays connected to each worker that it has read from, until that worker's lease ends."""

    def __init__(self, replica: "Replica", leases: Leases, credentials: Credentials) -> None:
        self._reader = replica.direct_reader
        self._followers = replica.followers
        self._leases = leases
        self._credentials = credentials
        # These are by the source's fencing token. One whose pools cannot be opened gives None.
        self._sources: dict[int, asyncio.Future[_Source | None]] = {}
        self._watches: dict[int, asyncio.Task[None]] = {}

    async def pull(self, request: pb.PullBlocksRequest) -> int:
        """Returns how many blocks came. It raises if the blocks may yet be written."""
        transfers = self._leases.require(request.fencing_token).transfers
        _check_ids("block_ids", request, self._reader.shared)
        if request.after_transfer < 0:
            raise OctavoError.invalid("after_transfer", "must not be negative")
        token, seconds = request.source.fencing_token, request.timeout_seconds
        if token not in self._sources:
            self._sources[token] = asyncio.get_running_loop().create_future()
            self._watches[token] = asyncio.create_task(self._watch(request.source_address, token))
        opening = self._sources[token]
        await asyncio.wait([opening], timeout=seconds)
        await transfers.wait_for(request.after_transfer)
        if not (opening.done() and (source := opening.result())):
            return 0
        if self._sources.get(token) is not opening:
            return 0
        _check_ids("source_block_ids", request, source.pools)
        # Nothing is awaited from the wait above until the copy is queued. So a new lease's reset
        # waits for the copy, and the source's pools are not closed before it.
        job = self._reader.read(request)
        if self._followers:
            job = self._followers.read_source(request, job)
        if error := await _error_of(job):
            problem = f"cannot read the KV of {request.source_address}: {error}"
            raise OctavoError(grpc.StatusCode.ABORTED, problem)
        # A new lease on the source could have given its blocks other contents during the copy.
        check = pb.WaitForTransferRequest(fencing_token=token)
        try:
            await source.stub.WaitForTransfer(check, timeout=seconds)
        except grpc.RpcError as refusal:
            _warn(request.source_address, refusal.details())
            return 0
        return len(request.block_ids) // 4

    async def _watch(self, address: str, token: int) -> None:
        opening = self._sources[token]
        try:
            async with open_async_channel(address, self._credentials, OWN_CONNECTION) as channel:
                stub = worker_pb2_grpc.WorkerStub(channel)
                async for pools in stub.SharePools(pb.SharePoolsRequest(fencing_token=token)):
                    if problem := await self._connect(pools):
                        _warn(address, problem)
                    opening.set_result(None if problem else _Source(stub, pools))
        except grpc.RpcError as error:
            if not opening.done():
                _warn(address, error.details())
        finally:
            del self._sources[token], self._watches[token]
            if not opening.done():
                opening.set_result(None)
            self._reader.disconnect(token)
            if self._followers:
                self._followers.disconnect_source(token)

    async def _connect(self, pools: pb.SharePoolsResponse) -> str:
        """Opens a source's pools on every rank, and says why not if that fails."""
        if _layout(pools) != _layout(self._reader.shared):
            return "its transport or the layout of its blocks is not this worker's"
        job = self._reader.connect(pools)
        if self._followers:
            job = self._followers.connect_source(pools, job)
        return await _error_of(job)


def _layout(pools: pb.SharePoolsResponse) -> object:
    return pools.transport, [(list(it.layers), it.block_bytes) for it in pools.cache_groups]


def _check_ids(field: str, request: pb.PullBlocksRequest, pools: pb.SharePoolsResponse) -> None:
    group = pool_of(pools.cache_groups, request.source.group)
    read_ids(field, getattr(request, field), len(request.block_ids) // 4, group.num_blocks)


async def _error_of(job: Future[None]) -> str:
    try:
        # The shield keeps a call that is cancelled from cancelling the job on one rank only.
        await asyncio.shield(asyncio.wrap_future(job))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _warn(address: str, problem: str | None) -> None:
    logger.warning("warning: cannot read the device pools of %s: %s", address, problem)
