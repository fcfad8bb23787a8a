"""Lends KV blocks between schedulers, so that one's worker can fetch them from another's."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

import grpc

from octavo_api.v1 import kv_pb2 as pb
from scheduler_service.engine.exports import Loan
from scheduler_service.routing.disaggregation import RolePools

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub

# A loan that is not returned ends after this long. The borrower counts from before it asked.
_LOAN_SECONDS = 30.0
_CALL_SECONDS = 2.0


class Lender:
    def __init__(self, own: RolePools) -> None:
        self._own = own
        self._loans: dict[int, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    async def lend(self, request: pb.LendBlocksRequest) -> pb.LendBlocksResponse:
        claim = self._own.find_claim(request.tenant, request.hold_id)
        source = claim.source if claim else self._own.find_direct(request.worker, request.transport)
        if not source:
            return pb.LendBlocksResponse()
        hashes = list(request.hashes)
        async with AsyncExitStack() as stack:
            loan = await stack.enter_async_context(source.borrow(hashes, request.transport))
            if not (loan and loan.length):
                return pb.LendBlocksResponse()
            loan_id, is_returned = secrets.randbits(63) + 1, asyncio.Event()
            task = asyncio.create_task(self._keep(loan_id, is_returned, stack.pop_all()))
            self._loans[loan_id] = is_returned, task
        # If the device has evicted the end of the prefix, the borrower will ask for the host's.
        is_whole = all(hashes[loan.length - 1] in blocks for blocks in loan.blocks)
        if claim and (is_whole or not loan.is_on_device):
            claim.release()
        return pb.LendBlocksResponse(
            loan_id=loan_id,
            worker=loan.address,
            fencing_token=loan.fencing_token,
            is_on_device=loan.is_on_device,
            after_transfer=loan.after_transfer,
            length=loan.length,
            groups=[pb.LentBlocks(hashes=it.keys(), block_ids=it.values()) for it in loan.blocks],
        )

    def take_back(self, loan_id: int) -> None:
        if loan := self._loans.get(loan_id):
            loan[0].set()

    async def _keep(self, loan_id: int, is_returned: asyncio.Event, blocks: AsyncExitStack) -> None:
        async with blocks:
            with suppress(TimeoutError):
                await asyncio.wait_for(is_returned.wait(), _LOAN_SECONDS)
            del self._loans[loan_id]


class PeerBlocks:
    """The blocks of one worker of a peer, or those of a hold that any of the peers may have.

    The address says which, so that an engine process can name them to the main process.
    """

    def __init__(
        self, address: str, find_stubs: Callable[[str], Sequence["ExecutorAsyncStub"]]
    ) -> None:
        self.address = address
        self._find_stubs = find_stubs

    @staticmethod
    def address_of(*, peer: str = "", worker: str = "", tenant: str = "", hold_id: int = 0) -> str:
        return json.dumps([peer, worker, tenant, hold_id])

    @staticmethod
    def is_address(address: str) -> bool:
        return address.startswith('["')

    def release(self, tenant: str, hold_id: int) -> None:
        """The peer ends its hold as it lends the blocks."""

    @asynccontextmanager
    async def borrow(self, hashes: list[bytes], transport: str) -> AsyncIterator[Loan | None]:
        peer, worker, tenant, hold_id = json.loads(self.address)
        request = pb.LendBlocksRequest(
            is_relayed=True,
            worker=worker,
            tenant=tenant,
            hold_id=hold_id,
            hashes=hashes,
            transport=transport,
        )
        expiry = time.monotonic() + _LOAN_SECONDS
        if not (found := await _first_loan(self._find_stubs(peer), request)):
            yield None
            return
        stub, lent = found
        blocks = [dict(zip(it.hashes, it.block_ids, strict=True)) for it in lent.groups]
        try:
            yield Loan(
                lent.worker,
                lent.fencing_token,
                lent.is_on_device,
                lent.after_transfer,
                lent.length,
                blocks,
                expiry,
            )
        finally:
            with suppress(grpc.RpcError):
                returned = pb.ReturnBlocksRequest(loan_id=lent.loan_id)
                await stub.ReturnBlocks(returned, timeout=_CALL_SECONDS)


async def _first_loan(
    stubs: Sequence["ExecutorAsyncStub"], request: pb.LendBlocksRequest
) -> tuple["ExecutorAsyncStub", pb.LendBlocksResponse] | None:
    async def ask(stub: "ExecutorAsyncStub") -> tuple["ExecutorAsyncStub", pb.LendBlocksResponse]:
        try:
            return stub, await stub.LendBlocks(request, timeout=_CALL_SECONDS)
        except grpc.RpcError:
            return stub, pb.LendBlocksResponse()

    for answer in asyncio.as_completed(map(ask, stubs)):
        if (found := await answer)[1].loan_id:
            return found
    return None
