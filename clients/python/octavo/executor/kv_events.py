"""KV cache events and block hashes, in TensorRT-LLM's classes. A hash is a 128-bit integer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo.executor.errors import ExecutorError
from octavo_api.block_hash import HASH_BYTES, short_block_hash
from octavo_api.v1 import kv_pb2 as pb


@dataclass(slots=True)
class UniqueToken:
    token_id: int


@dataclass(slots=True)
class KVCacheCreatedData:
    """The group is now empty, whatever it held. Without blocks, its worker is gone."""

    num_blocks_per_cache_level: list[int]


@dataclass(slots=True)
class KVCacheStoredBlockData:
    block_hash: int
    tokens: list[UniqueToken]  # empty unless the server has kv_event_tokens
    adapter_digest: str
    cache_level: int
    priority: int


@dataclass(slots=True)
class KVCacheStoredData:
    """A chain: each block is the parent of the next."""

    parent_hash: int | None
    blocks: list[KVCacheStoredBlockData]


@dataclass(slots=True)
class KVCacheRemovedData:
    block_hashes: list[int]


@dataclass(slots=True)
class KVCacheEventDiff:
    old_value: int
    new_value: int


@dataclass(slots=True)
class KVCacheUpdatedData:
    block_hash: int
    cache_level: KVCacheEventDiff | None
    priority: KVCacheEventDiff | None


EventData = KVCacheCreatedData | KVCacheStoredData | KVCacheRemovedData | KVCacheUpdatedData


@dataclass(slots=True)
class KVCacheEvent:
    event_id: int
    data: EventData
    window_size: int
    worker: str
    group: int


@dataclass(slots=True)
class BlockKey:
    tokens: Sequence[int]

    @property
    def unique_tokens(self) -> list[UniqueToken]:
        return [UniqueToken(token_id) for token_id in self.tokens]


class BlockKeyHasher:
    @staticmethod
    def hash(block_key: BlockKey, parent_hash: int = 0) -> int:
        """A first block's parent is `Executor.get_root_hash()`."""
        if not 0 < parent_hash < 1 << 8 * HASH_BYTES:
            problem = "must be a block's hash, or Executor.get_root_hash() for a first block"
            raise ExecutorError.invalid("parent_hash", problem)
        return int.from_bytes(short_block_hash(parent_hash.to_bytes(HASH_BYTES), block_key.tokens))


def event_data(event: pb.KvEvent) -> Iterator[EventData]:
    """One of the wire's events may hold several chains, or several updates."""
    yield from _chains(event.stored.blocks)
    if event.removed.hashes:
        yield KVCacheRemovedData([int.from_bytes(each) for each in event.removed.hashes])
    for update in event.updated.updates:
        yield KVCacheUpdatedData(
            int.from_bytes(update.hash),
            _diff(update.old_cache_level, update.cache_level),
            _diff(update.old_priority, update.priority),
        )


def _chains(blocks: Sequence[pb.KvBlock]) -> list[KVCacheStoredData]:
    chains: list[KVCacheStoredData] = []
    for block in blocks:
        parent = int.from_bytes(block.parent_hash) if block.parent_hash else None
        if not chains or parent != chains[-1].blocks[-1].block_hash:
            chains.append(KVCacheStoredData(parent, []))
        chains[-1].blocks.append(
            KVCacheStoredBlockData(
                int.from_bytes(block.hash),
                [UniqueToken(token_id) for token_id in block.token_ids],
                block.adapter_digest,
                block.cache_level,
                block.priority,
            )
        )
    return chains


def _diff(old: int, new: int) -> KVCacheEventDiff | None:
    return None if old == new else KVCacheEventDiff(old, new)
