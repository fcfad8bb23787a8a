"""Keeps prompts' blocks in one worker's pools, for other workers to fetch."""

import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import NamedTuple, Protocol

from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.group import CacheGroup
from scheduler_service.kv.manager import KvManager


class Loan(NamedTuple):
    """Blocks that a worker keeps while another reads them."""

    address: str
    fencing_token: int
    is_on_device: bool  # Otherwise they are in the host pool.
    after_transfer: int  # Host blocks are filled once this transfer is complete.
    length: int  # of the prefix that the worker has in either pool, in blocks
    blocks: list[dict[bytes, int]]  # by cache group, and then by hash
    expiry: float = math.inf  # Blocks that arrive after this time may have been overwritten.


class BlockSource(Protocol):
    """Another worker's blocks, whichever process its engine runs in."""

    @property
    def address(self) -> str: ...

    def release(self, tenant: str, hold_id: int) -> None: ...

    def borrow(
        self, hashes: list[bytes], transport: str
    ) -> AbstractAsyncContextManager[Loan | None]:
        """Lends the longest cached prefix's blocks, or gives None if the engine has ended.

        They are lent on the device if the worker has the borrower's transport.
        """


class BlockHolder(BlockSource, Protocol):
    def has(self, tenant: str, hold_id: int) -> bool: ...


class Exports:
    def __init__(
        self,
        address: str,
        fencing_token: int,
        transport: str,
        kv: KvManager,
        hold_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self.address = address
        self.num_readers = 0
        self._fencing_token = fencing_token
        self._transport = transport
        self._kv = kv
        self._hold_seconds = hold_seconds
        self._on_change = on_change

    def hold(self, sequence: Sequence, is_brief: bool = False) -> "Claim":
        """Keeps the blocks of a prompt that was just computed. The id is 0 if they do not fit.

        A brief hold pins them on the device, if other workers can read them there.
        """
        kv, tenant = self._kv, sequence.blocks.salt
        hashes = sequence.blocks.hashes[: sequence.num_prompt_tokens // kv.tokens_per_block]
        for is_on_device in (True, False) if is_brief and self._transport else (False,):
            with self.lend(hashes, is_on_device) as loan:
                blocks = [list(own.values()) for own in loan.blocks]
                pins = kv.pins if is_on_device else kv.holds
                if hold_id := pins.add(tenant, blocks, time.monotonic() + self._hold_seconds):
                    break
        return Claim(self, tenant, hold_id)

    def has(self, tenant: str, hold_id: int) -> bool:
        return self._kv.holds.has(tenant, hold_id)

    def release(self, tenant: str, hold_id: int) -> None:
        if self._kv.holds.remove(tenant, hold_id) or self._kv.pins.remove(tenant, hold_id):
            self._on_change()

    @asynccontextmanager
    async def borrow(self, hashes: list[bytes], transport: str) -> AsyncIterator[Loan | None]:
        with self.lend(hashes, bool(transport) and transport == self._transport) as loan:
            yield loan

    @contextmanager
    def lend(self, hashes: list[bytes], is_on_device: bool) -> Iterator[Loan]:
        """Keeps each cache group's blocks of the longest cached prefix while they are read."""
        kv = self._kv
        length = kv.longest(hashes, len(hashes))
        keep = _keep_on_device if is_on_device else CacheGroup.stage
        kept = [keep(it.group, [hashes[i] for i in it.needed(length)]) for it in kv.listed]
        self._on_change()
        self.num_readers += 1
        try:
            last_transfer = kv.transfers.last_number
            yield Loan(self.address, self._fencing_token, is_on_device, last_transfer, length, kept)
        finally:
            self.num_readers -= 1
            for group, own in zip(kv.groups, kept, strict=True):
                (group.device if is_on_device else group.host).release(list(own.values()), 0)
            self._on_change()


def _keep_on_device(group: CacheGroup, hashes: list[bytes]) -> dict[bytes, int]:
    find = group.device.index.find
    found = {block_hash: block for block_hash in hashes if (block := find(block_hash)) is not None}
    group.device.share(found.values())
    return found


class Claim(NamedTuple):
    """Says where a prompt's blocks are held. The claimant fetches them by its own hashes."""

    source: BlockSource
    tenant: str
    hold_id: int

    def release(self) -> None:
        """Ends the hold. Later calls have no effect."""
        self.source.release(self.tenant, self.hold_id)
