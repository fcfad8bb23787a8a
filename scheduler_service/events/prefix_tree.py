"""Turns all of a scheduler's KV events into those of one vLLM server, for outside routers."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from octavo_api.v1 import kv_pb2 as pb

# An event is its type's name, followed by its fields in the order of vLLM's classes.
Event = list[object]

_ROOT = b""
_MEDIUM = "GPU"


@dataclass(slots=True)
class _Block:
    parent: bytes
    token_ids: "array[int]"
    adapter_digest: str
    num_workers: int = 1
    is_announced: bool = False


@dataclass(slots=True)
class _Cache:
    group: int  # the one whose blocks are followed
    tokens_per_block: int
    hashes: set[bytes] = field(default_factory=set)


class PrefixTree:
    """Follows the full blocks that any worker has.

    The routers drop a block whose parent they do not know, and Octavo caches and lists blocks in
    any order. So a block is announced only for as long as all the blocks before it are.
    """

    def __init__(self, adapter_names: Mapping[str, str]) -> None:
        self._adapter_names = adapter_names
        self._caches: dict[str, _Cache] = {}  # by worker
        self._blocks: dict[bytes, _Block] = {}
        self._children: defaultdict[bytes, set[bytes]] = defaultdict(set)

    def apply(self, batch: pb.KvEventBatch) -> Iterator[Event]:
        """Yields the events for a batch, which is applied as they are read."""
        starts = batch.HasField("created")
        if (starts or batch.is_closed) and (old := self._caches.pop(batch.worker, None)):
            yield from self._remove(old, list(old.hashes))
        if starts:
            # A group with a window drops a prompt's first blocks, so one without is preferred.
            windows = [it.window_tokens for it in batch.created.groups]
            group = windows.index(0) if 0 in windows else 0
            self._caches[batch.worker] = _Cache(group, batch.created.tokens_per_block)
        cache = self._caches.get(batch.worker)
        for event in batch.events:
            if cache and event.group == cache.group:
                yield from self._remove(cache, event.removed.hashes)
                for block in event.stored.blocks:
                    yield from self._store(cache, block)

    def replay(self) -> Iterator[Event]:
        """Yields events that replace whatever a reader knew."""
        yield ["AllBlocksCleared"]
        for first in self._children.get(_ROOT, ()):
            yield from map(self._announce, self._subtree(first))

    def _store(self, cache: _Cache, new: pb.KvBlock) -> Iterator[Event]:
        if new.num_tokens < cache.tokens_per_block or new.hash in cache.hashes:
            return
        cache.hashes.add(new.hash)
        if known := self._blocks.get(new.hash):
            known.num_workers += 1
            return
        token_ids = array("i", new.token_ids)
        self._blocks[new.hash] = _Block(new.parent_hash, token_ids, new.adapter_digest)
        self._children[new.parent_hash].add(new.hash)
        parent = self._blocks.get(new.parent_hash)
        if new.parent_hash == _ROOT or (parent and parent.is_announced):
            yield from map(self._announce, self._subtree(new.hash))

    def _remove(self, cache: _Cache, hashes: Iterable[bytes]) -> Iterator[Event]:
        for block_hash in filter(cache.hashes.__contains__, hashes):
            cache.hashes.remove(block_hash)
            block = self._blocks[block_hash]
            block.num_workers -= 1
            if block.num_workers:
                continue
            if block.is_announced:
                lost = list(self._subtree(block_hash))[::-1]
                for each in lost:
                    self._blocks[each].is_announced = False
                yield ["BlockRemoved", list(map(_short, lost)), _MEDIUM]
            del self._blocks[block_hash]
            self._children[block.parent].remove(block_hash)
            if not self._children[block.parent]:
                del self._children[block.parent]

    def _subtree(self, block_hash: bytes) -> Iterator[bytes]:
        """Yields a block and all that follow from it, with each parent before its children."""
        pending = [block_hash]
        while pending:
            yield (block_hash := pending.pop())
            pending += self._children.get(block_hash, ())

    def _announce(self, block_hash: bytes) -> Event:
        block = self._blocks[block_hash]
        block.is_announced = True
        parent = _short(block.parent) if block.parent != _ROOT else None
        digest, token_ids = block.adapter_digest, block.token_ids.tolist()
        adapter = self._adapter_names.get(digest, digest) or None
        size, lora_id = len(token_ids), None
        return [
            "BlockStored",
            [_short(block_hash)],
            parent,
            token_ids,
            size,
            lora_id,
            _MEDIUM,
            adapter,
        ]


def _short(block_hash: bytes) -> int:
    """The routers take 64 bits. The top one is set, since llm-d refuses a shorter encoding."""
    return int.from_bytes(block_hash[-8:], "big") | 1 << 63
