"""The cache of the keys and values that cross-attention reads, made from an encoder's output."""

from collections.abc import Iterable, Sequence

from octavo_api.block_hash import adapter_hash, cross_hashes, salt_hash
from scheduler_service.kv.block_pool import Retention
from scheduler_service.kv.kinds.base import CacheKind, HasBlock
from scheduler_service.kv.match import Hit, PrefixMatch
from scheduler_service.kv.sequence_blocks import SequenceBlocks

_NO_CONTENTS = (b"", b"", b"", "")


class CrossCache(CacheKind):
    """Each block depends on the encoder's whole input, so an input is found whole or not at all.

    The blocks never grow or change, and they put no limit on the decoder's prefix.
    """

    follows_steps = True

    def needed(self, length: int) -> Iterable[int]:
        return ()

    def longest(self, hashes: Sequence[bytes], limit: int, has: HasBlock) -> int:
        return limit

    def match(self, blocks: SequenceBlocks, match: PrefixMatch) -> Hit:
        if not blocks.cross_hashes:
            root = adapter_hash(self._root_hash, blocks.adapter_digest)
            parent = salt_hash(root, blocks.salt, blocks.cache_salt)
            count = -(-blocks.num_encoder_tokens // self._size)
            blocks.cross_hashes = cross_hashes(parent, blocks.encoder_digest, count)
        found = [b for it in blocks.cross_hashes if (b := self.pool.index.find(it)) is not None]
        if len(found) == len(blocks.cross_hashes) and not match.must_encode:
            match.num_encoder_tokens = 0
            return Hit(found, {})
        match.next_hash = None
        match.wanted_hashes = () if match.must_encode else blocks.cross_hashes[:1]
        return Hit([], {})

    def num_to_start(self, match: PrefixMatch, num_tokens: int) -> int:
        return -(-match.num_encoder_tokens // self._size)

    def take_hit(self, blocks: SequenceBlocks, hit: Hit) -> None:
        self.pool.share(hit.table)

    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, num_cached: int, num_tokens: int
    ) -> None:
        table = blocks.tables[self.index]
        self.num_reused += len(table)
        if not table:
            table += self.group.allocate(len(blocks.cross_hashes))
            self.num_missed += len(table)
            blocks.promised_hashes += (blocks.cross_hashes[0],)

    def advance(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> None:
        """Caches the blocks after the sequence's first step, in which the encoder wrote them."""
        if blocks.promised_hashes and blocks.withdraw_promise(blocks.cross_hashes[0]):
            for block, it in zip(blocks.tables[self.index], blocks.cross_hashes, strict=True):
                self.group.cache(block, it, _NO_CONTENTS, Retention())
