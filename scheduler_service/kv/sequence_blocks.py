"""One sequence's blocks, and all that goes into their names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from octavo_api.block_hash import adapter_hash, block_hashes, salt_hash
from octavo_api.wire.columns import pack_ints
from scheduler_service.kv.block_pool import Retention
from scheduler_service.kv.offers import Contents

NO_BLOCK = -1


class RetentionRange(NamedTuple):
    start: int
    end: int
    retention: Retention


@dataclass(slots=True)
class SequenceBlocks:
    """The hashes outlast a preemption; the tables do not."""

    salt: str = ""  # the tenant
    adapter_digest: str = ""
    marks: dict[int, bytes] = field(default_factory=dict)  # as `block_hashes` takes them
    cache_salt: str = ""
    num_public_blocks: int = 0  # the salts enter after these
    retention_ranges: Sequence[RetentionRange] = ()
    hashes: list[bytes] = field(default_factory=list)
    encoder_digest: bytes = b""
    num_encoder_tokens: int = 0
    cross_hashes: Sequence[bytes] = ()

    # By cache group. Under a window, a table is longer only by the steps in flight.
    tables: list[list[int]] = field(default_factory=list)
    num_announced: list[int] = field(default_factory=list)  # of each table, to the worker
    num_blocks: int = 0  # in the shortest table
    num_published: int = 0
    num_written: int = 0  # tokens
    cross_table: Sequence[int] = ()
    is_cross_due: bool = False  # the encoder has yet to be heard to have written those

    def without_tables(self) -> "SequenceBlocks":
        twin = replace(self, hashes=self.hashes[:])
        twin.clear()
        return twin

    def clear(self) -> None:
        self.tables, self.num_announced = [], []
        self.num_blocks = self.num_published = self.num_written = 0
        self.cross_table, self.is_cross_due = (), False

    @property
    def next_hash(self) -> bytes | None:
        """Of the block that it will publish next, if all of that block's tokens are known."""
        if self.is_cross_due:
            return self.cross_hashes[0]
        return self.hashes[self.num_published] if self.num_published < len(self.hashes) else None

    def extend_hashes(self, root: bytes, token_ids: Sequence[int], count: int, size: int) -> None:
        for end in (min(self.num_public_blocks, count), count):
            if (first := len(self.hashes)) < end:
                tokens, parent = (
                    token_ids[first * size : end * size],
                    self.chained_from(root, first),
                )
                self.hashes += block_hashes(parent, tokens, size, self.marks, first * size)

    def chained_from(self, root: bytes, index: int) -> bytes:
        parent = self.hashes[index - 1] if index else adapter_hash(root, self.adapter_digest)
        if index == self.num_public_blocks:
            return salt_hash(parent, self.salt, self.cache_salt)
        return parent

    def sibling_key(self, root: bytes, index: int, size: int) -> bytes:
        """Equal for the blocks whose tokens alone tell how far they match. Or b"", for none."""
        places = range(index * size, (index + 1) * size)
        if index < self.num_public_blocks or (
            self.marks and not self.marks.keys().isdisjoint(places)
        ):
            return b""
        return self.chained_from(root, index)

    def contents(self, root: bytes, index: int, token_ids: Sequence[int], size: int) -> Contents:
        """`token_ids` are the block's own."""
        parent = self.hashes[index - 1] if index else b""
        return (
            parent,
            self.sibling_key(root, index, size),
            pack_ints(token_ids),
            self.adapter_digest,
        )

    def retention(self, index: int, size: int) -> Retention | None:
        """A tenant has no say in what becomes of public blocks."""
        if index >= self.num_public_blocks:
            for start, end, retention in self.retention_ranges:
                if start <= index * size < end:
                    return retention
        return None
