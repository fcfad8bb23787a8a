"""Keeps prompts' blocks in one worker's host pool, for other workers to fetch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from scheduler_service.batching.sequence import Sequence
from scheduler_service.kv.manager import KvManager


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
        """For a sequence that has just computed its prompt. The id is 0 if nothing is held."""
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
        """By cache group, host blocks for the longest prefix here. They outlast any hold's end."""
        kv = self._kv
        length = kv.longest(hashes, len(hashes), [group.has for group in kv.groups])
        staged = [group.stage([hashes[i] for i in group.needed(length)]) for group in kv.groups]
        self._on_change()
        self.num_readers += 1
        try:
            yield staged
        finally:
            self.num_readers -= 1
            for group, own in zip(kv.groups, staged, strict=True):
                group.host.release(list(own.values()), 0)

    def read_request(self, group: int, host_blocks: list[int]) -> worker_pb2.ReadBlocksRequest:
        """For blocks that are lent."""
        return worker_pb2.ReadBlocksRequest(
            fencing_token=self._fencing_token,
            group=group,
            host_block_ids=pack_ints(host_blocks),
            after_transfer=self._kv.transfers.last_number,
        )


class Claim(NamedTuple):
    """Where a prompt's blocks are. Which blocks are fetched goes by the claimant's own hashes."""

    source: Exports
    tenant: str
    hold_id: int

    def release(self) -> None:
        """Only the first call has an effect."""
        self.source.release(self.tenant, self.hold_id)
