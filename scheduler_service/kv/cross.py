"""The keys and values that cross-attention reads, which come from an encoder's output."""

from octavo_api.block_hash import adapter_hash, cross_hashes, salt_hash
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1 import kv_pb2
from scheduler_service.kv.block_pool import Retention
from scheduler_service.kv.events import EventLog
from scheduler_service.kv.group import Group, OffloadRules
from scheduler_service.kv.sequence_blocks import SequenceBlocks
from scheduler_service.kv.transfers import TransferLog

_NO_CONTENTS = (b"", b"", b"", "")


class CrossCache:
    """Each block depends on the whole input, so an input is found whole or not at all.

    Its blocks never grow or change, and are in no prefix tree: they make no events.
    """

    def __init__(self, root_hash: bytes, tokens_per_block: int, spec: kv_pb2.CacheGroup) -> None:
        silent = EventLog([0], tokens_per_block, KvCacheSettings.kv_event_tokens)
        rules = OffloadRules(min_priority=0, num_ahead=0, saves_all=False)
        self.group = Group(0, spec, tokens_per_block, rules, TransferLog(), silent)
        self.pool = self.group.device
        self.num_reused = self.num_missed = 0
        self._root_hash = root_hash
        self._size = tokens_per_block

    def find(self, blocks: SequenceBlocks) -> list[int]:
        """All of its blocks, or none."""
        if not blocks.cross_hashes:
            root = adapter_hash(self._root_hash, blocks.adapter_digest)
            parent = salt_hash(root, blocks.salt, blocks.cache_salt)
            count = -(-blocks.num_encoder_tokens // self._size)
            blocks.cross_hashes = cross_hashes(parent, blocks.encoder_digest, count)
        found = [b for it in blocks.cross_hashes if (b := self.pool.offers.find(it)) is not None]
        return found if len(found) == len(blocks.cross_hashes) else []

    def start(self, blocks: SequenceBlocks, hits: list[int], num_new: int) -> None:
        self.pool.share(hits)
        blocks.cross_table = hits or self.pool.allocate(num_new)
        blocks.is_cross_due = not hits
        self.num_reused += len(hits)
        self.num_missed += num_new

    def share(self, source: SequenceBlocks, twin: SequenceBlocks) -> None:
        self.pool.share(source.cross_table)
        twin.cross_table = source.cross_table

    def publish(self, blocks: SequenceBlocks) -> None:
        for block, block_hash in zip(blocks.cross_table, blocks.cross_hashes, strict=True):
            self.group.publish(block, block_hash, _NO_CONTENTS, Retention())
        blocks.is_cross_due = False
