"""Follows one worker's transfers, and fills its pools from its connector and its peers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import grpc

from octavo_api.runtime.backoff import Backoff
from octavo_api.v1 import executor_pb2, worker_pb2
from octavo_api.wire.columns import pack_ints
from scheduler_service.batching.planner import Planner
from scheduler_service.batching.sequence import Sequence
from scheduler_service.engine.exports import Claim, Loan
from scheduler_service.kv.block_pool import BlockPool, Retention
from scheduler_service.kv.group import CacheGroup
from scheduler_service.kv.kinds.base import CacheKind
from scheduler_service.kv.sequence_blocks import SequenceBlocks

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

# A request waits this long for its blocks, and then computes what has not come.
_MAX_LOAD_SECONDS = 10
# More loads at once would evict each other's blocks from the host before their requests start.
_MAX_LOADS = 4
_RETRY_SECONDS = (0.05, 1.0)
_QUARANTINE_SECONDS = 60

# A fetch fills blocks with the contents that some hashes name, and says which are sound.
_Fetch = Callable[[list[bytes], list[int]], Awaitable[list[bool]]]

logger = logging.getLogger(__name__)


class BlockTraffic:
    """Its calls wait for their connection. If the worker is really lost, it is closed."""

    def __init__(
        self, stub: "WorkerAsyncStub", fencing_token: int, planner: Planner, transport: str = ""
    ) -> None:
        self.num_loaded = self.num_saved = 0
        self.onboard_seconds = 0.0
        self.pull_counters = executor_pb2.WorkerStatus()
        self._stub = stub
        self._fencing_token = fencing_token
        self._planner = planner
        self._transport = transport
        self._kv = planner.kv
        self._load_turns = asyncio.Semaphore(_MAX_LOADS)
        self._saving: set[int] = set()  # groups
        self._tasks: set[asyncio.Task[None]] = set()

    def add_transfers(self, message: worker_pb2.StepRequest) -> None:
        """Puts the transfers that are due in the message, and starts what follows from them."""
        for transfer in self._kv.transfers.take():
            message.transfers.add(
                number=transfer.number,
                group=transfer.group,
                is_offload=transfer.is_offload,
                block_ids=pack_ints(list(transfer.blocks.values())),
                host_block_ids=pack_ints(list(transfer.blocks)),
            )
            if not transfer.is_offload:
                self._spawn(self._follow(transfer.number))
        if message.slots:
            message.after_transfer = self._kv.transfers.awaited
        for index, group in enumerate(self._kv.groups):
            if group.unsaved and index not in self._saving:
                self._saving.add(index)
                self._spawn(self._save(index, group))

    def load(self, sequence: Sequence, on_done: Callable[[], None]) -> None:
        """Brings to the host what the connector has of the sequence's prompt."""
        self._spawn(self._wait(partial(self._load, sequence), on_done))

    def pull(self, sequence: Sequence, claim: Claim, on_done: Callable[[], None]) -> None:
        """Fetches what another worker has of the prompt, and ends the claim."""
        task = self._spawn(self._wait(partial(self._pull, sequence, claim), on_done))
        task.add_done_callback(lambda _: claim.release())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wait(self, job: Callable[[], Awaitable[None]], on_done: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _MAX_LOAD_SECONDS

        async def run() -> None:
            async with self._load_turns:
                if loop.time() <= deadline:
                    await job()

        # The job goes on: its blocks are not free until the worker is done with them.
        await asyncio.wait([self._spawn(run())], timeout=_MAX_LOAD_SECONDS)
        on_done()

    async def _follow(self, number: int) -> None:
        request = worker_pb2.WaitForTransferRequest(
            fencing_token=self._fencing_token, number=number
        )
        backoff = Backoff(*_RETRY_SECONDS)
        while True:
            try:
                response = await self._stub.WaitForTransfer(request, wait_for_ready=True)
            except grpc.RpcError:
                await asyncio.sleep(backoff.next_pause())
            else:
                self.onboard_seconds = max(self.onboard_seconds, response.onboard_seconds)
                return self._planner.queues.finish_transfer(number)

    async def _save(self, index: int, group: CacheGroup) -> None:
        while blocks := group.unsaved:
            group.unsaved = []
            # A reset may have removed some from the cache.
            cached = [block for block in blocks if group.host.index.hashes[block]]
            hashes = [group.host.index.hashes[block] for block in cached]
            saved = await self._call(self._stub.SaveBlocks, index, hashes, cached)
            self.num_saved += sum(saved)
            group.host.release(blocks, 0)
        self._saving.remove(index)

    def _name_blocks(self, sequence: Sequence, count: int) -> SequenceBlocks:
        """Returns a copy of the hashes, since the sequence may move before its blocks have come."""
        kv = self._kv
        sequence.blocks.extend_hashes(kv.root_hash, sequence.token_ids, count, kv.tokens_per_block)
        blocks = sequence.blocks.without_tables()
        del blocks.hashes[count:]
        return blocks

    async def _load(self, sequence: Sequence) -> None:
        kv = self._kv
        blocks = self._name_blocks(
            sequence, (sequence.num_prompt_tokens - 1) // kv.tokens_per_block
        )
        hashes = blocks.hashes
        stored = [await self._find(i, group, hashes) for i, group in enumerate(kv.groups)]
        length = kv.longest(hashes, len(hashes), [own.__contains__ for own in stored])
        for kind in kv.listed:
            fetch = partial(self._call, self._stub.LoadBlocks, kind.index)
            num_loaded = await self._fill(kind, sequence, blocks, length, fetch)
            self.num_loaded += num_loaded

    async def _pull(self, sequence: Sequence, claim: Claim) -> None:
        kv = self._kv
        blocks = self._name_blocks(sequence, sequence.num_prompt_tokens // kv.tokens_per_block)
        hashes = blocks.hashes
        async with claim.source.borrow(hashes, self._transport) as loan:
            await self._pull_loan(sequence, blocks, loan)
        # What did not move between the devices goes over gRPC. That is slower than computing it,
        # so it is only worth doing for a split request, to keep its prompt out of decode steps.
        if not (loan and loan.is_on_device and claim.hold_id):
            return
        if kv.longest(hashes, len(hashes)) < loan.length:
            async with claim.source.borrow(hashes, "") as loan:
                await self._pull_loan(sequence, blocks, loan)

    async def _pull_loan(
        self, sequence: Sequence, blocks: SequenceBlocks, loan: Loan | None
    ) -> None:
        if not loan:
            return
        kv, hashes = self._kv, blocks.hashes
        known = [
            {*own, *filter(group.has, hashes)}
            for own, group in zip(loan.blocks, kv.groups, strict=True)
        ]
        length = kv.longest(hashes, len(hashes), [own.__contains__ for own in known])
        for kind in kv.listed:
            fetch = partial(self._pull_group, loan, kind.group)
            await self._fill(kind, sequence, blocks, length, fetch, loan.is_on_device)

    async def _pull_group(
        self, loan: Loan, group: CacheGroup, hashes: list[bytes], targets: list[int]
    ) -> list[bool]:
        lent = loan.blocks[group.index]
        # A block that was cached here when the pull began may have been evicted since.
        wanted = [lent[block_hash] for block_hash in takewhile(lent.__contains__, hashes)]
        if not wanted:
            return [False] * len(hashes)
        request = worker_pb2.PullBlocksRequest(
            fencing_token=self._fencing_token,
            source_address=loan.address,
            source=worker_pb2.ReadBlocksRequest(
                fencing_token=loan.fencing_token,
                group=group.index,
                after_transfer=loan.after_transfer,
            ),
            after_transfer=self._kv.transfers.last_number,
            timeout_seconds=_MAX_LOAD_SECONDS,
        )
        columns = pack_ints(targets[: len(wanted)]), pack_ints(wanted)
        if loan.is_on_device:
            request.block_ids, request.source_block_ids = columns
        else:
            request.host_block_ids, request.source.host_block_ids = columns
        counters = self.pull_counters
        try:
            response = await self._stub.PullBlocks(request, wait_for_ready=True)
        except grpc.RpcError as error:
            logger.warning("a worker's call to fetch KV failed: %s", error.details())
            response = worker_pb2.PullBlocksResponse()
            pool = group.device if loan.is_on_device else group.host
            self._quarantine(pool, targets[: len(wanted)])
        if time.monotonic() > loan.expiry:
            response.num_blocks = 0
        counters.transfer_bytes += response.num_blocks * group.spec.block_bytes
        counters.transfer_seconds += response.seconds
        counters.num_failed_transfers += response.num_blocks < len(wanted)
        return [place < response.num_blocks for place in range(len(hashes))]

    async def _find(self, index: int, group: CacheGroup, hashes: list[bytes]) -> set[bytes]:
        """Returns the hashes that the group has on the device, on the host or in the connector."""
        if not group.host.num_blocks:
            return set(filter(group.has, hashes))
        missing = [block_hash for block_hash in hashes if not group.has(block_hash)]
        found = await self._call(self._stub.FindBlocks, index, missing, [])
        return set(hashes) - {h for h, is_found in zip(missing, found, strict=True) if not is_found}

    async def _fill(
        self,
        kind: CacheKind,
        sequence: Sequence,
        blocks: SequenceBlocks,
        length: int,
        fetch: _Fetch,
        is_on_device: bool = False,
    ) -> int:
        """Fetches what the group lacks of a prefix. Returns how many blocks came."""
        kv, group, size = self._kv, kind.group, self._kv.tokens_per_block
        places = [place for place in kind.needed(length) if not group.has(blocks.hashes[place])]
        pool = group.device if is_on_device else group.host
        # Owning the blocks that the pool has of this prompt keeps the rest from evicting them.
        found = (pool.index.find(blocks.hashes[place]) for place in kind.needed(length))
        kept = [block for block in found if block is not None]
        pool.share(kept)
        # On the device, each running sequence is left a block to grow into.
        num_spare = is_on_device * (kind in kv.paged) * len(self._planner.queues.running)
        del places[max(pool.num_free - num_spare, 0) :]
        hashes, targets = [blocks.hashes[p] for p in places], pool.allocate(len(places))
        # The blocks that were evicted may have queued transfers, which the fetch waits for.
        self._planner.queues.on_change()
        loaded = await fetch(hashes, targets)
        for place, block_hash, block, is_loaded in zip(
            places, hashes, targets, loaded, strict=True
        ):
            if is_loaded and pool.index.find(block_hash) is None:
                token_ids = sequence.token_ids[place * size : (place + 1) * size]
                contents = blocks.contents(kv.root_hash, place, token_ids, size)
                pool.cache(block, block_hash, contents, Retention())
        pool.release([*kept, *targets], 0)
        self._planner.queues.on_change()
        return sum(loaded)

    async def _call(
        self, method: Any, group: int, hashes: list[bytes], host_blocks: list[int]
    ) -> list[bool]:
        if not hashes:
            return []
        request = worker_pb2.StoredBlocksRequest(
            fencing_token=self._fencing_token,
            group=group,
            hashes=b"".join(hashes),
            host_block_ids=pack_ints(host_blocks),
            after_transfer=self._kv.transfers.last_number if host_blocks else 0,
        )
        try:
            return list((await method(request, wait_for_ready=True)).succeeded)
        except grpc.RpcError as error:
            logger.warning("a call to the KV connector failed: %s", error.details())
            self._quarantine(self._kv.groups[group].host, host_blocks)
            return [False] * len(hashes)

    def _quarantine(self, pool: BlockPool, blocks: list[int]) -> None:
        """After a call that broke off, the worker may not be done with its blocks."""

        async def release() -> None:
            await asyncio.sleep(_QUARANTINE_SECONDS)
            pool.release(blocks, 0)
            self._planner.queues.on_change()

        pool.share(blocks)
        self._spawn(release())
