"""Keeps prompts' blocks in one worker's host pool, for other workers to fetch."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import NamedTuple, Protocol

from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import KvManager


class Loan(NamedTuple):
    """Host blocks that a worker keeps while another reads them."""

    address: str
    fencing_token: int
    after_transfer: int  # The blocks are filled once this transfer is complete.
    host_blocks: list[dict[bytes, int]]  # by cache group, and then by hash

    def read_request(self, group: int, host_blocks: list[int]) -> worker_pb2.ReadBlocksRequest:
        return worker_pb2.ReadBlocksRequest(
            fencing_token=self.fencing_token,
            group=group,
            host_block_ids=pack_ints(host_blocks),
            after_transfer=self.after_transfer,
        )


class BlockSource(Protocol):
    """Another worker's blocks, whichever process its engine runs in."""

    @property
    def address(self) -> str: ...

    def release(self, tenant: str, hold_id: int) -> None: ...

    def borrow(self, hashes: list[bytes]) -> AbstractAsyncContextManager[Loan | None]:
        """Lends the longest cached prefix's blocks, or gives None if the engine has ended."""


class BlockHolder(BlockSource, Protocol):
    def has(self, tenant: str, hold_id: int) -> bool: ...


class Exports:
    def __init__(
        self,
        address: str,
        fencing_token: int,
        kv: KvManager,
        hold_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self.address = address
        self.num_readers = 0
        self._fencing_token = fencing_token
        self._kv = kv
        self._hold_seconds = hold_seconds
        self._on_change = on_change

    def hold(self, sequence: Sequence) -> "Claim":
        """Keeps the blocks of a prompt that was just computed. The id is 0 if they do not fit."""
        tenant, count = (
            sequence.blocks.salt,
            sequence.num_prompt_tokens // self._kv.tokens_per_block,
        )
        with self.lend(sequence.blocks.hashes[:count]) as staged:
            blocks = [list(own.values()) for own in staged]
            hold_id = self._kv.holds.add(tenant, blocks, time.monotonic() + self._hold_seconds)
        return Claim(self, tenant, hold_id)

    def has(self, tenant: str, hold_id: int) -> bool:
        return self._kv.holds.has(tenant, hold_id)

    def release(self, tenant: str, hold_id: int) -> None:
        self._kv.holds.remove(tenant, hold_id)

    @contextmanager
    def lend(self, hashes: list[bytes]) -> Iterator[list[dict[bytes, int]]]:
        """Keeps each cache group's host blocks of the longest cached prefix while they are read."""
        kv = self._kv
        length = kv.longest(hashes, len(hashes))
        staged = [it.group.stage([hashes[i] for i in it.needed(length)]) for it in kv.listed]
        self._on_change()
        self.num_readers += 1
        try:
            yield staged
        finally:
            self.num_readers -= 1
            for group, own in zip(kv.groups, staged, strict=True):
                group.host.release(list(own.values()), 0)

    @asynccontextmanager
    async def borrow(self, hashes: list[bytes]) -> AsyncIterator[Loan | None]:
        with self.lend(hashes) as staged:
            yield Loan(self.address, self._fencing_token, self._kv.transfers.last_number, staged)


class Claim(NamedTuple):
    """Says where a prompt's blocks are held. The claimant fetches them by its own hashes."""

    source: BlockSource
    tenant: str
    hold_id: int

    def release(self) -> None:
        """Ends the hold. Later calls have no effect."""
        self.source.release(self.tenant, self.hold_id)
