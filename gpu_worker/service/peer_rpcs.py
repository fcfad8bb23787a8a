"""The Worker RPCs that move blocks from one worker's host pool to another's."""

import logging
import time
from collections.abc import AsyncIterator

import grpc

from gpu_worker.service.block_stream import BlockFiller, chunks
from gpu_worker.service.kv_rpcs import Context, KvRpcs
from gpu_worker.service.whole_stream import Scatterer, gathered_chunks
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1 import worker_pb2_grpc

logger = logging.getLogger(__name__)


class PeerRpcs(KvRpcs):
    """Part of the servicer.

    A new lease gives host blocks other contents. So the lease is checked at every chunk, and
    nothing waits between that check and the copy.
    """

    _credentials: Credentials

    async def ReadBlocks(self, request: pb.ReadBlocksRequest, context: Context) -> None:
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
        try:
            group, count = request.source.group, len(request.source.host_block_ids) // 4
            filler = self._filler(group, await self._host_block_ids(request, group, count))
            started = time.perf_counter()
            num_blocks = await self._pull(request, filler)
        except OctavoError as error:
            await error.abort(context)
        return pb.PullBlocksResponse(num_blocks=num_blocks, seconds=time.perf_counter() - started)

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
        # A connection for each pull: none is kept to a worker that has left.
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
        """Returns once no transfer touches them."""
        transfers = self._leases.require(request.fencing_token).transfers
        ids = self._mover("host_block_ids").host_block_ids(group, request.host_block_ids, count)
        if request.after_transfer < 0:
            raise OctavoError.invalid("after_transfer", "must not be negative")
        await transfers.wait_for(request.after_transfer)
        return ids
