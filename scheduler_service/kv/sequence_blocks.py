"""One sequence's block tables, and everything that goes into its block hashes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from octavo_api.block_hash import adapter_hash, block_hashes, salt_hash
from octavo_api.wire.columns import pack_ints
from scheduler_service.kv.block_pool import Retention
from scheduler_service.kv.prefix_index import Contents

NO_BLOCK = -1


class RetentionRange(NamedTuple):
    start: int
    end: int
    retention: Retention


@dataclass(eq=False, slots=True)
class SequenceBlocks:
    """The hashes outlast a preemption, and the tables do not."""

    salt: str = ""  # the tenant
    adapter_digest: str = ""
    # The adapter applies from this position on. If that is not 0, the chain starts as the base
    # model's does, and an extra hash key at the position brings in the digest.
    adapter_start: int = field(default=0, kw_only=True)
    # Extra hash keys say, by position, what a token's KV depends on besides the token ids.
    extra_keys: dict[int, bytes] = field(default_factory=dict)
    cache_salt: str = ""
    # The two salts enter the hash chain after this many blocks, which all tenants share.
    num_public_blocks: int = 0
    retention_ranges: Sequence[RetentionRange] = ()
    has_retention_hint: bool = False
    num_earlier_turns: int = 0  # of its conversation, which make its blocks stay cached longer
    hashes: list[bytes] = field(default_factory=list)
    encoder_digest: bytes = b""
    num_encoder_tokens: int = 0
    cross_hashes: Sequence[bytes] = ()

    # There is one table for each cache kind, in the order of `KvManager.kinds`.
    tables: list[list[int]] = field(default_factory=list)
    # The worker has been sent this many entries of each paged table.
    num_announced: list[int] = field(default_factory=list)
    num_blocks: int = 0  # in the shortest paged table
    num_published: int = 0  # blocks
    num_written: int = 0  # tokens
    # The blocks at these indices were computed although an equal block was cached already.
    duplicates: set[int] = field(default_factory=set)
    # The sequence is about to cache these state snapshots or cross-attention blocks.
    promised_hashes: tuple[bytes, ...] = ()
    # The sequence has restored or cached state snapshots after these numbers of blocks.
    snapshot_lengths: tuple[int, ...] = ()

    @property
    def cross_table(self) -> Sequence[int]:
        """The blocks that cross-attention reads, whose cache kind is the last if there is one."""
        return self.tables[-1] if self.cross_hashes and self.tables else ()

    def without_tables(self) -> "SequenceBlocks":
        copy = replace(self, hashes=self.hashes[:])
        copy.clear()
        return copy

    def clear(self) -> None:
        self.tables, self.num_announced, self.duplicates = [], [], set()
        self.num_blocks = self.num_published = self.num_written = 0
        self.promised_hashes = self.snapshot_lengths = ()

    def withdraw_promise(self, block_hash: bytes) -> bool:
        """Removes a hash from `promised_hashes`, and tells whether it was there."""
        before = self.promised_hashes
        self.promised_hashes = tuple(it for it in before if it != block_hash)
        return self.promised_hashes != before

    def extend_hashes(self, root: bytes, token_ids: Sequence[int], count: int, size: int) -> None:
        """Makes sure that the first `count` blocks are hashed."""
        for end in (min(self.num_public_blocks, count), count):
            if (first := len(self.hashes)) < end:
                parent, tokens = self._parent(root, first), token_ids[first * size : end * size]
                self.hashes += block_hashes(parent, tokens, size, self.extra_keys, first * size)

    def sibling_key(self, root: bytes, index: int, size: int) -> bytes:
        """Returns a key that is shared by the blocks that could match this one in part.

        A public block, or one with extra hash keys, is never reused in part and gets b"".
        """
        keys, start = self.extra_keys, index * size
        if index < self.num_public_blocks or (
            keys and not keys.keys().isdisjoint(range(start, start + size))
        ):
            return b""
        return self._parent(root, index)

    def contents(self, root: bytes, index: int, token_ids: Sequence[int], size: int) -> Contents:
        """Describes a block for the prefix index. `token_ids` are that block's tokens alone."""
        parent = self.hashes[index - 1] if index else b""
        return (
            parent,
            self.sibling_key(root, index, size),
            pack_ints(token_ids),
            self.adapter_digest if (index + 1) * size > self.adapter_start else "",
        )

    def retention(self, index: int, size: int) -> Retention | None:
        """Returns what the request asked for a block. A tenant has no say over public blocks."""
        if index >= self.num_public_blocks:
            for start, end, retention in self.retention_ranges:
                if start <= index * size < end:
                    return retention
        return None

    def _parent(self, root: bytes, index: int) -> bytes:
        if index > self.num_public_blocks:
            return self.hashes[index - 1]
        digest = "" if self.adapter_start else self.adapter_digest
        parent = self.hashes[index - 1] if index else adapter_hash(root, digest)
        if index == self.num_public_blocks:
            return salt_hash(parent, self.salt, self.cache_salt)
        return parent


def live_blocks(table: list[int]) -> list[int]:
    return [block for block in table if block != NO_BLOCK] if NO_BLOCK in table else table
