"""The Worker RPCs that move blocks from one worker's host pool to another's."""

import logging
import time

import grpc

from gpu_worker.service.block_stream import BlockFiller, chunks
from gpu_worker.service.kv_rpcs import Context, KvRpcs
from octavo_api.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.errors import OctavoError
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1 import worker_pb2_grpc

logger = logging.getLogger(__name__)


class PeerRpcs(KvRpcs):
    """Part of the servicer.

    A new lease gives host blocks other contents. So the lease is checked at every chunk, and
    nothing is awaited between that check and the copy.
    """

    _credentials: Credentials

    async def ReadBlocks(self, request: pb.ReadBlocksRequest, context: Context) -> None:
        try:
            count = len(request.host_block_ids) // 4
            for chunk in chunks(await self._host_blocks(request, request.group, count)):
                self._leases.require(request.fencing_token)
                await context.write(pb.ReadBlocksResponse(data=chunk))
        except OctavoError as error:
            await error.abort(context)

    async def PullBlocks(
        self, request: pb.PullBlocksRequest, context: Context
    ) -> pb.PullBlocksResponse:
        try:
            count = len(request.source.host_block_ids) // 4
            filler = BlockFiller(await self._host_blocks(request, request.source.group, count))
            started = time.perf_counter()
            num_blocks = await self._pull(request, filler)
        except OctavoError as error:
            await error.abort(context)
        return pb.PullBlocksResponse(num_blocks=num_blocks, seconds=time.perf_counter() - started)

    async def _pull(self, request: pb.PullBlocksRequest, filler: BlockFiller) -> int:
        address = request.source_address
        # A connection for each pull: none is kept to a worker that has left.
        async with open_async_channel(address, self._credentials, OWN_CONNECTION) as channel:
            stub = worker_pb2_grpc.WorkerStub(channel)
            call = stub.ReadBlocks(request.source, timeout=request.timeout_seconds)
            try:
                async for message in call:
                    self._leases.require(request.fencing_token)
                    filler.write(message.data)
            except grpc.RpcError as error:
                logger.warning("warning: cannot fetch KV from %s: %s", address, error.details())
            except ValueError as error:
                logger.warning("warning: cannot use the KV of %s: %s", address, error)
                return 0
            finally:
                call.cancel()
        return filler.num_full

    async def _host_blocks(
        self, request: pb.ReadBlocksRequest | pb.PullBlocksRequest, group: int, count: int
    ) -> list[memoryview]:
        """Returns once no transfer touches them."""
        transfers = self._leases.require(request.fencing_token).transfers
        blocks = self._mover("host_block_ids").host_blocks(group, request.host_block_ids, count)
        if request.after_transfer < 0:
            raise OctavoError.invalid("after_transfer", "must not be negative")
        await transfers.wait_for(request.after_transfer)
        return blocks
